rowstow_library(planner
  SOURCES
    src/alternatives.cpp
    src/boundary.cpp
    src/check.cpp
    src/confidence.cpp
    src/diagnosis.cpp
    src/diff.cpp
    src/enumerator.cpp
    src/explain.cpp
    src/find.cpp
    src/fixes.cpp
    src/group_search.cpp
    src/plan_sharing.cpp
    src/planner.cpp
    src/problem.cpp
    src/replan.cpp
    src/scenario.cpp
    src/setting_words.cpp
    src/tightening.cpp
    src/torchrec_groups.cpp
    src/variants.cpp
    src/whatif.cpp
  PUBLIC rowstow::proposers
  PRIVATE ${ROWSTOW_JSON})
