rowstow_executable(rowstow
  SOURCES
    src/calibrate_command.cpp
    src/check_command.cpp
    src/commands.cpp
    src/console.cpp
    src/diff_command.cpp
    src/explain_command.cpp
    src/export_command.cpp
    src/failure.cpp
    src/interrupts.cpp
    src/main.cpp
    src/outputs.cpp
    src/profile_command.cpp
    src/plan_command.cpp
    src/rendering.cpp
    src/report_command.cpp
    src/run_command.cpp
    src/search_arguments.cpp
    src/trace_arguments.cpp
    src/whatif_command.cpp
  LIBRARIES
    rowstow::calibration
    rowstow::driver
    rowstow::profiler
    rowstow::report_measured
    CLI11::CLI11
    nlohmann_json::nlohmann_json)
set_source_files_properties(src/main.cpp PROPERTIES
  COMPILE_DEFINITIONS ROWSTOW_VERSION="${PROJECT_VERSION}")
install(TARGETS rowstow)
