rowstow_test(cli SOURCES plan_test.cpp)
add_dependencies(test_cli rowstow)
