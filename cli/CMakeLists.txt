rowstow_executable(rowstow
  SOURCES
    src/calibrate_command.cpp
    src/check_command.cpp
    src/commands.cpp
    src/console.cpp
    src/failure.cpp
    src/main.cpp
    src/profile_command.cpp
    src/profile_report.cpp
    src/plan_command.cpp
    src/run_command.cpp
    src/run_report.cpp
    src/search_arguments.cpp
    src/summary.cpp
    src/text_table.cpp
    src/trace_arguments.cpp
  LIBRARIES
    rowstow::calibration
    rowstow::driver
    rowstow::profiler
    rowstow::planner
    CLI11::CLI11
    nlohmann_json::nlohmann_json)
set_source_files_properties(src/main.cpp PROPERTIES
  COMPILE_DEFINITIONS ROWSTOW_VERSION="${PROJECT_VERSION}")
install(TARGETS rowstow)
