rowstow_executable(example_trainer SOURCES train_clicks.cpp
                   LIBRARIES rowstow::planner rowstow::runtime)
if(ROWSTOW_BUILD_TESTS)
  add_test(NAME example_trainer COMMAND example_trainer)
endif()
