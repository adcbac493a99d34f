rowstow_library(cost_model
  SOURCES
    src/cost_model.cpp
    src/id_maps.cpp
    src/memory_slowdown.cpp
    src/miss_curve.cpp
    src/native_model.cpp
    src/native_terms.cpp
    src/row_exchange.cpp
    src/shard_traffic.cpp
    src/sharding_option.cpp
    src/step_time.cpp
    src/stress.cpp
    src/torchrec_model.cpp
    src/wire_bytes.cpp
  PUBLIC rowstow::spec
  PRIVATE ${ROWSTOW_EIGEN})
