rowstow_test(calibration SOURCES fit_test.cpp mlperf_test.cpp presets_test.cpp
             LIBRARIES rowstow::calibration nlohmann_json::nlohmann_json
             INCLUDES ${PROJECT_SOURCE_DIR}/calibration/src)
add_dependencies(test_calibration rowstow)
