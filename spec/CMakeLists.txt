rowstow_library(spec
  SOURCES src/plan.cpp src/spec.cpp
  PRIVATE ${ROWSTOW_JSON})
