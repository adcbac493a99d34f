rowstow_library(planner
  SOURCES
    src/check.cpp
    src/diagnosis.cpp
    src/documents.cpp
    src/enumerator.cpp
    src/fixes.cpp
    src/planner.cpp
    src/problem.cpp
  PUBLIC rowstow::proposers
  PRIVATE ${ROWSTOW_JSON})
