foreach(name lookahead copy_schedule pruning tbe_workload)
  rowstow_executable(benchmark_${name} SOURCES ${name}.cpp LIBRARIES rowstow::driver)
endforeach()
rowstow_executable(benchmark_step_time SOURCES step_time.cpp LIBRARIES rowstow::calibration rowstow::planner)

# step_cases.py loads it, so that all contenders run in one process on the same arrays.
add_library(benchmark_step MODULE step_library.cpp)
target_link_libraries(benchmark_step PRIVATE rowstow::runtime)
rowstow_compile_options(benchmark_step)

# The same with the update's guards compiled out, to measure what they cost. Its own copy of the
# SIMD operations is linked first, and so replaces the library's.
set(simd ${PROJECT_SOURCE_DIR}/runtime/src/cpu/simd.cpp)
get_source_file_property(simd_options ${simd} TARGET_DIRECTORY rowstow_runtime COMPILE_OPTIONS)
set_source_files_properties(${simd} PROPERTIES COMPILE_OPTIONS "${simd_options}"
                                               COMPILE_DEFINITIONS ROWSTOW_UNGUARDED)
add_library(benchmark_step_unguarded MODULE EXCLUDE_FROM_ALL step_library.cpp ${simd})
target_include_directories(benchmark_step_unguarded PRIVATE
                           $<TARGET_PROPERTY:rowstow_runtime,INCLUDE_DIRECTORIES>)
target_compile_definitions(benchmark_step_unguarded PRIVATE
                           $<TARGET_PROPERTY:rowstow_runtime,COMPILE_DEFINITIONS>)
target_link_libraries(benchmark_step_unguarded PRIVATE rowstow::runtime)
target_link_options(benchmark_step_unguarded PRIVATE LINKER:-Bsymbolic)
rowstow_compile_options(benchmark_step_unguarded)

# The kernels on the emulator, with a call before each load and store. GCC's kernel-address
# sanitizer inserts those calls and brings no runtime, so kernel_tracer.cpp can define them.
if(ROWSTOW_BUILD_TESTS AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT ROWSTOW_SANITIZERS)
  set(emulator ${PROJECT_SOURCE_DIR}/tests/runtime/emulator)
  rowstow_executable(benchmark_kernel_counts
    SOURCES kernel_counts.cpp kernel_tracer.cpp ${emulator}/kernels.cpp
    LIBRARIES rowstow::driver rowstow_emulator)
  set_target_properties(benchmark_kernel_counts PROPERTIES EXCLUDE_FROM_ALL ON) # slow to compile
  target_include_directories(benchmark_kernel_counts PRIVATE ${emulator} ${PROJECT_SOURCE_DIR}/runtime/src)
  set_source_files_properties(${emulator}/kernels.cpp PROPERTIES
    COMPILE_DEFINITIONS ROWSTOW_GPU=emulated
    COMPILE_OPTIONS "-fsanitize=kernel-address;--param=asan-instrumentation-with-call-threshold=0;-Wno-unknown-pragmas;-fno-strict-aliasing")
endif()

if(ROWSTOW_BUILD_TESTS)
  add_test(NAME benchmark_copy_schedule COMMAND benchmark_copy_schedule)
  add_test(NAME benchmark_pruning COMMAND benchmark_pruning --shrink 100)
  add_test(NAME benchmark_tbe_workload COMMAND benchmark_tbe_workload --shrink 500)
endif()
