rowstow_executable(example_drift SOURCES follow_drift.cpp
                   LIBRARIES rowstow::planner rowstow::runtime)
if(ROWSTOW_BUILD_TESTS)
  add_test(NAME example_drift COMMAND example_drift ${CMAKE_CURRENT_BINARY_DIR}/work)
endif()
