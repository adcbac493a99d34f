rowstow_test(planner SOURCES cases_test.cpp claims_test.cpp diagnosis_test.cpp fbgemm_test.cpp
                             hashing_test.cpp pruning_test.cpp revision_test.cpp sizing_test.cpp
                             stress_test.cpp whatif_test.cpp
             LIBRARIES rowstow::planner)
