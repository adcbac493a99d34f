find_package(Boost 1.65 REQUIRED COMPONENTS context)

set(runtime_sources ${PROJECT_SOURCE_DIR}/runtime/src)
add_library(rowstow_emulator STATIC
  ${runtime_sources}/cuda/cuda_device.cpp ${runtime_sources}/cuda/nccl_collectives.cpp
  ${runtime_sources}/cuda/watchdog.cpp
  cuda_runtime.cpp fiber.cpp kernels.cpp nccl.cpp scheduler.cpp warps.cpp)
target_compile_definitions(rowstow_emulator PRIVATE ROWSTOW_GPU=emulated)
target_include_directories(rowstow_emulator PUBLIC include PRIVATE ${runtime_sources})
target_link_libraries(rowstow_emulator PUBLIC rowstow::runtime PRIVATE Boost::context fmt::fmt)
rowstow_compile_options(rowstow_emulator)
# An object of its own, which the benchmark that counts the kernels' loads can replace.
set_source_files_properties(kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                            COMPILE_OPTIONS "-Wno-unknown-pragmas;-fno-strict-aliasing")

if(ROWSTOW_SANITIZERS MATCHES "thread")
  set_source_files_properties(fiber.cpp PROPERTIES COMPILE_DEFINITIONS EMULATOR_TSAN)
  set_source_files_properties(fiber.cpp warps.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=thread)
elseif(ROWSTOW_SANITIZERS MATCHES "address")
  set_source_files_properties(fiber.cpp PROPERTIES COMPILE_DEFINITIONS EMULATOR_ASAN)
endif()
