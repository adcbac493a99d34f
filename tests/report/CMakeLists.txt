rowstow_test(report SOURCES commands_test.cpp LIBRARIES rowstow::report ${ROWSTOW_JSON})
add_dependencies(test_report rowstow)
