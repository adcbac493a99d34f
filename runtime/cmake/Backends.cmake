# CUDA, NCCL and MPI are each used if they are found, and set ROWSTOW_HAS_<NAME>. NCCL and MPI
# give only their headers: the runtime loads the libraries when they are first used.

set(ROWSTOW_HAS_CUDA OFF)
set(ROWSTOW_HAS_NCCL OFF)
set(ROWSTOW_HAS_MPI OFF)

if(ROWSTOW_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(ROWSTOW_CUDA AND CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # Machine code for Ampere and Ada, and for Hopper with the PTX that later GPUs compile.
    set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "GPU architectures")
  endif()
  enable_language(CUDA)
  find_package(CUDAToolkit 12 QUIET)
  if(CUDAToolkit_FOUND)
    set(ROWSTOW_HAS_CUDA ON)
    # CMake learnt this flag in 3.25.2.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  else()
    message(WARNING "Building without CUDA: C++20 kernels need CUDA 12")
  endif()
endif()

if(ROWSTOW_HAS_CUDA)
  cmake_path(GET CUDAToolkit_BIN_DIR PARENT_PATH toolkit)
  find_path(ROWSTOW_NCCL_INCLUDE nccl.h HINTS ${toolkit} ENV NCCL_ROOT PATH_SUFFIXES include)
  if(ROWSTOW_NCCL AND ROWSTOW_NCCL_INCLUDE)
    set(ROWSTOW_HAS_NCCL ON)
  endif()
endif()

if(ROWSTOW_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET COMPONENTS CXX)
  set(ROWSTOW_HAS_MPI ${MPI_CXX_FOUND})
endif()
if(ROWSTOW_HAS_MPI)
  # The C library's SONAME, which names the one ABI that these headers fit.
  set(library ${MPI_CXX_LIBRARIES})
  list(FILTER library INCLUDE REGEX "/libmpi(ch)?\\.so")
  execute_process(COMMAND ${CMAKE_OBJDUMP} -p ${library} OUTPUT_VARIABLE headers ERROR_QUIET)
  if(library AND headers MATCHES "SONAME +([^\n]+)")
    set(ROWSTOW_MPI_SONAME ${CMAKE_MATCH_1})
  else()
    message(WARNING "Building without MPI: no shared libmpi is among \"${MPI_CXX_LIBRARIES}\"")
    set(ROWSTOW_HAS_MPI OFF)
  endif()
endif()

set(HWY_ENABLE_TESTS OFF)
set(HWY_ENABLE_EXAMPLES OFF)
set(HWY_ENABLE_CONTRIB OFF)
rowstow_dependency(hwy 1 https://github.com/google/highway.git 1.0.7)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()

configure_file(cmake/rowstowRuntimeDependencies.cmake.in rowstowRuntimeDependencies.cmake @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/rowstowRuntimeDependencies.cmake
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/rowstow)

message(STATUS "Runtime: CUDA ${ROWSTOW_HAS_CUDA}, NCCL ${ROWSTOW_HAS_NCCL}, MPI ${ROWSTOW_HAS_MPI}")
