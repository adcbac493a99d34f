rowstow_test(proposers
  SOURCES contract_test.cpp line_search_test.cpp search_test.cpp
  LIBRARIES rowstow::planner BUSY_LAYERS planner proposers cost_model)
