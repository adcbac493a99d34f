rowstow_test(profiler
  SOURCES command_test.cpp miss_curve_test.cpp profile_spec_test.cpp trace_reader_test.cpp
  LIBRARIES rowstow::profiler nlohmann_json::nlohmann_json)
add_dependencies(test_profiler rowstow)
