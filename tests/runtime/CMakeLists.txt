find_package(hwy QUIET) # an imported target is seen only where it was found

add_subdirectory(emulator)

set(runtime_sources ${PROJECT_SOURCE_DIR}/runtime/src)
add_library(rowstow_runtime_support STATIC
  support/cases.cpp support/machines.cpp support/training.cpp)
target_include_directories(rowstow_runtime_support PUBLIC ${runtime_sources})
target_compile_definitions(rowstow_runtime_support
                           PRIVATE ROWSTOW_SANITIZED=$<BOOL:${ROWSTOW_SANITIZERS}>)
target_link_libraries(rowstow_runtime_support PUBLIC rowstow::driver rowstow_emulator)
rowstow_compile_options(rowstow_runtime_support)

rowstow_test(runtime_ranks SOURCES random_plans_test.cpp
             LIBRARIES rowstow_runtime_support LABELS runtime)
rowstow_test(runtime SOURCES cache_test.cpp faults_test.cpp training_test.cpp
             LIBRARIES rowstow_runtime_support hwy::hwy LABELS runtime)
