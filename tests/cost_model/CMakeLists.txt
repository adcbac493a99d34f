rowstow_test(cost_model SOURCES exchange_test.cpp miss_curve_test.cpp native_test.cpp torchrec_test.cpp
             LIBRARIES rowstow::planner)
