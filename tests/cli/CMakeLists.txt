rowstow_test(cli SOURCES plan_test.cpp run_test.cpp LIBRARIES nlohmann_json::nlohmann_json)
add_dependencies(test_cli rowstow)
