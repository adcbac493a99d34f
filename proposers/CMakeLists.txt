rowstow_library(proposers
  SOURCES
    src/annealer.cpp
    src/auto.cpp
    src/cache_steps.cpp
    src/dual.cpp
    src/editor.cpp
    src/exact_search.cpp
    src/greedy.cpp
    src/least_movement.cpp
    src/line_search.cpp
    src/nearest_fit.cpp
    src/parallel.cpp
    src/partitioner.cpp
    src/priced.cpp
    src/proposer.cpp
    src/rank_loads.cpp
    src/relaxation.cpp
    src/revision.cpp
    src/scaleup.cpp
    src/search_space.cpp
    src/selection.cpp
    src/shortlist.cpp
    src/side_bound.cpp
    src/smooth_cost.cpp
    src/tidy.cpp
  PUBLIC rowstow::cost_model
  PRIVATE ${ROWSTOW_EIGEN} Threads::Threads)
