cmake_minimum_required(VERSION 3.22)
project(rowstow VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Planner and runtime for the embedding tables of recommendation models")

option(ROWSTOW_BUILD_TESTS "Build the tests" OFF)
option(ROWSTOW_BUILD_BENCHMARKS "Build the benchmarks and examples" OFF)
option(ROWSTOW_CUDA "Build the cuda device if nvcc is found" ON)
option(ROWSTOW_NCCL "Build the NCCL collectives if NCCL is found" ON)
option(ROWSTOW_MPI "Build the MPI collectives if MPI is found" ON)
option(ROWSTOW_WARNINGS_AS_ERRORS "Fail the build on a compiler warning" OFF)
set(ROWSTOW_SANITIZERS "" CACHE STRING "Passed to -fsanitize=, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

include(GNUInstallDirs)
include(cmake/Targets.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(spec)
add_subdirectory(cost_model)
add_subdirectory(proposers)
add_subdirectory(planner)
add_subdirectory(profiler)
add_subdirectory(runtime)
add_subdirectory(cli)

include(cmake/Install.cmake)

if(ROWSTOW_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
