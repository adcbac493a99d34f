rowstow_test(planner SOURCES cases_test.cpp claims_test.cpp diagnosis_test.cpp fbgemm_test.cpp
                             hashing_test.cpp pruning_test.cpp revision_test.cpp sizing_test.cpp
                             stress_test.cpp whatif_test.cpp
             LIBRARIES rowstow::planner BUSY_LAYERS planner proposers cost_model LONG)
# These only repeat, many times, the code that shorter tests run under a sanitizer.
if(ROWSTOW_SANITIZERS)
  set_tests_properties(planner_long PROPERTIES DISABLED ON)
endif()
