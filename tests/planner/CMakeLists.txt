rowstow_test(planner SOURCES cases_test.cpp diagnosis_test.cpp LIBRARIES rowstow::planner)
