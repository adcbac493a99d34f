find_package(hwy QUIET) # an imported target is seen only where it was found

add_subdirectory(emulator)

add_library(rowstow_runtime_support STATIC
  support/cases.cpp support/machines.cpp support/training.cpp)
target_include_directories(rowstow_runtime_support PUBLIC ${PROJECT_SOURCE_DIR}/runtime/src ..)
string(COMPARE NOTEQUAL "${ROWSTOW_SANITIZERS}" "" sanitized)
target_compile_definitions(rowstow_runtime_support PRIVATE ROWSTOW_SANITIZED=${sanitized})
target_link_libraries(rowstow_runtime_support PUBLIC rowstow::driver rowstow_emulator)
rowstow_compile_options(rowstow_runtime_support)

add_library(rowstow_file_calls OBJECT support/file_calls.cpp)
target_link_options(rowstow_file_calls INTERFACE LINKER:--wrap=pread,--wrap=pwrite,--wrap=fsync)

rowstow_executable(runtime_child SOURCES child.cpp
                   LIBRARIES rowstow_runtime_support rowstow_file_calls)

rowstow_test(runtime SOURCES cache_test.cpp checkpoint_test.cpp faults_test.cpp pruning_test.cpp
                             training_test.cpp
             LIBRARIES rowstow_runtime_support rowstow_file_calls hwy::hwy LABELS runtime LONG)
rowstow_test(runtime_features SOURCES by_feature_test.cpp guards_test.cpp hashing_test.cpp
                                      rows_test.cpp
             LIBRARIES rowstow_runtime_support LABELS runtime)
rowstow_test(runtime_ranks SOURCES device_test.cpp exchange_test.cpp ordering_test.cpp
                                   processes_test.cpp random_plans_test.cpp
             LIBRARIES rowstow_runtime_support LABELS runtime LONG)
rowstow_test(runtime_runs SOURCES resuming_test.cpp saving_test.cpp
             LIBRARIES rowstow_runtime_support LABELS runtime LONG)
rowstow_test(runtime_export SOURCES export_test.cpp import_test.cpp
             LIBRARIES rowstow_runtime_support rowstow_file_calls LABELS runtime)
add_dependencies(test_runtime runtime_child)
add_dependencies(test_runtime_ranks runtime_child)

# It links MPI and starts it, as a trainer may. .ci/runtime runs it.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(ROWSTOW_MPI AND MPI_CXX_FOUND)
  rowstow_executable(mpi_trainer SOURCES mpi_trainer.cpp LIBRARIES rowstow::runtime MPI::MPI_CXX)
endif()

# It replaces operator new, as the sanitizers do.
if(NOT ROWSTOW_SANITIZERS)
  rowstow_test(runtime_footprint SOURCES footprint_test.cpp
               LIBRARIES rowstow_runtime_support LABELS runtime)
  # It maps terabytes, whose shadow a sanitizer would fill.
  rowstow_test(runtime_memory SOURCES memory_test.cpp
               LIBRARIES rowstow_runtime_support rowstow::planner LABELS runtime)
endif()
