function(rowstow_fuzzer name)
  set(target fuzz_${name})
  if(ROWSTOW_BUILD_FUZZERS)
    rowstow_executable(${target} SOURCES ${name}_fuzzer.cpp ../support/files.cpp)
    target_link_options(${target} PRIVATE -fsanitize=fuzzer)
    add_test(NAME ${target} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
             COMMAND scripts/fuzz ${name} -seed=1 -runs=3000)
    set_tests_properties(${target} PROPERTIES ENVIRONMENT ROWSTOW_BUILD_DIR=${PROJECT_BINARY_DIR})
  else()
    # Never built: this only tells the linters how it compiles.
    add_library(${target} OBJECT EXCLUDE_FROM_ALL ${name}_fuzzer.cpp)
  endif()
  target_link_libraries(${target} PRIVATE fmt::fmt ${ARGN})
  target_include_directories(${target} PRIVATE ..)
  target_compile_options(${target} PRIVATE -O0)
endfunction()

rowstow_fuzzer(spec rowstow::planner)
rowstow_fuzzer(plan rowstow::planner)
rowstow_fuzzer(sheet rowstow::spec)
rowstow_fuzzer(trace rowstow::profiler)
rowstow_fuzzer(checkpoint rowstow::runtime nlohmann_json::nlohmann_json)
target_include_directories(fuzz_checkpoint PRIVATE ${PROJECT_SOURCE_DIR}/runtime/src)
rowstow_fuzzer(weights rowstow::runtime)

if(ROWSTOW_BUILD_FUZZERS)
  # Coverage guides them through the readers alone, so that the other tests stay fast.
  target_compile_options(rowstow_base PRIVATE -fsanitize=fuzzer-no-link)
  target_compile_options(rowstow_spec PRIVATE -fsanitize=fuzzer-no-link)
  target_compile_options(rowstow_profiler PRIVATE -fsanitize=fuzzer-no-link)
  set(readers checkpoint/load checkpoint/manifest checkpoint/shard_file export/apply_deltas
              export/export_format export/import export/safetensors export/weights_file)
  list(TRANSFORM readers REPLACE .+ ${PROJECT_SOURCE_DIR}/runtime/src/\\0.cpp)
  set_source_files_properties(${readers}
    TARGET_DIRECTORY rowstow_runtime PROPERTIES COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
endif()
