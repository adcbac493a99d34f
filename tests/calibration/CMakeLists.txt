rowstow_test(calibration SOURCES fit_test.cpp mlperf_test.cpp presets_test.cpp
             LIBRARIES rowstow::calibration nlohmann_json::nlohmann_json
             INCLUDES ${PROJECT_SOURCE_DIR}/calibration/src BUSY_LAYERS calibration cost_model)
add_dependencies(test_calibration rowstow)
