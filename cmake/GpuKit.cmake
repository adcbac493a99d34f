# What scripts/gpu-kit/build installs: the programs that scripts/gpu-kit/run starts, and their files.

# Each program carries the runtime, its kernels and the emulator, so three test programs become one.
add_executable(test_runtime_all $<TARGET_OBJECTS:test_runtime> $<TARGET_OBJECTS:test_runtime_features>
                                $<TARGET_OBJECTS:test_runtime_ranks>)
target_link_libraries(test_runtime_all PRIVATE rowstow_test_support rowstow_runtime_support
                                               rowstow_file_calls)
set_target_properties(test_runtime_all PROPERTIES LINKER_LANGUAGE CXX)

set(programs rowstow benchmark_pruning benchmark_tbe_workload test_runtime_all test_runtime_footprint)
add_custom_target(gpu_kit)
add_dependencies(gpu_kit ${programs} rowstow_python)
set_target_properties(${programs} PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
set_target_properties(rowstow_python PROPERTIES INSTALL_RPATH "$ORIGIN/../../lib")

set(kit COMPONENT kit EXCLUDE_FROM_ALL)
install(TARGETS ${programs} rowstow_python RUNTIME_DEPENDENCY_SET kit_libraries
        RUNTIME DESTINATION bin ${kit} LIBRARY DESTINATION python/rowstow ${kit})
install(RUNTIME_DEPENDENCY_SET kit_libraries PRE_EXCLUDE_REGEXES ${ROWSTOW_BASE_LIBRARIES}
        LIBRARY DESTINATION lib ${kit})

# In the checkout's layout, so that scripts find their neighbours.
install(DIRECTORY benchmarks configs docs examples python tests DESTINATION . ${kit} FILES_MATCHING
        REGEX "\\.(csv|json|md|py|safetensors)$" PATTERN __pycache__ EXCLUDE)
install(FILES README.md scripts/gpu-kit/profile.json DESTINATION . ${kit})
install(PROGRAMS scripts/gpu-kit/run.py RENAME run DESTINATION . ${kit})
