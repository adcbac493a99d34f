# For the command, the tests and the benchmarks. It is not installed.
add_library(rowstow_driver STATIC
  src/batch_source.cpp src/bookmark.cpp src/checkpoint_rows.cpp src/driver.cpp src/feed.cpp
  src/file_rows.cpp
  src/host_batch.cpp src/host_checks.cpp src/id_laws.cpp src/rank_run.cpp src/reference.cpp
  src/reference_keys.cpp src/reference_remap.cpp src/resumption.cpp src/saver.cpp
  src/trace_set.cpp)
add_library(rowstow::driver ALIAS rowstow_driver)
target_include_directories(rowstow_driver PUBLIC include)
target_link_libraries(rowstow_driver PUBLIC rowstow::runtime rowstow::profiler
                                     PRIVATE rowstow::cost_model fmt::fmt)
rowstow_compile_options(rowstow_driver)
