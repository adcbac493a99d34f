rowstow_library(planner
  SOURCES
    src/alternatives.cpp
    src/check.cpp
    src/diagnosis.cpp
    src/diff.cpp
    src/documents.cpp
    src/enumerator.cpp
    src/explain.cpp
    src/find.cpp
    src/fixes.cpp
    src/planner.cpp
    src/problem.cpp
    src/replan.cpp
    src/scenario.cpp
    src/variants.cpp
    src/whatif.cpp
  PUBLIC rowstow::proposers
  PRIVATE ${ROWSTOW_JSON})
