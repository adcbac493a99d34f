foreach(name lookahead copy_schedule pruning tbe_workload)
  rowstow_executable(benchmark_${name} SOURCES ${name}.cpp LIBRARIES rowstow::driver)
endforeach()

# cpu_peers.py loads it, so that all contenders run in one process on the same arrays.
add_library(benchmark_step MODULE step_library.cpp)
target_link_libraries(benchmark_step PRIVATE rowstow::runtime)
rowstow_compile_options(benchmark_step)

if(ROWSTOW_BUILD_TESTS)
  add_test(NAME benchmark_copy_schedule COMMAND benchmark_copy_schedule)
  add_test(NAME benchmark_pruning COMMAND benchmark_pruning --shrink 100)
  add_test(NAME benchmark_tbe_workload COMMAND benchmark_tbe_workload --shrink 500)
endif()
