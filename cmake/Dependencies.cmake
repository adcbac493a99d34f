# The system's packages come first; a pinned download is the fallback for each that is missing.

include(FetchContent)
if(POLICY CMP0135)
  cmake_policy(SET CMP0135 NEW)
endif()

macro(rowstow_dependency package version repository tag)
  find_package(${package} ${version} QUIET)
  if(NOT ${package}_FOUND)
    message(STATUS "${package} is not installed: fetching ${tag}")
    FetchContent_Declare(${package} GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON
                         ${ARGN})
    FetchContent_MakeAvailable(${package})
  endif()
endmacro()

find_package(Threads REQUIRED)

set(FMT_INSTALL ON) # the installed libraries link to it
rowstow_dependency(fmt 8 https://github.com/fmtlib/fmt.git 10.2.1)
rowstow_dependency(nlohmann_json 3.10 https://github.com/nlohmann/json.git v3.11.3)
rowstow_dependency(CLI11 2 https://github.com/CLIUtils/CLI11.git v2.4.2)

# Only Eigen's headers are used: its own build would add its tests and install rules.
rowstow_dependency(Eigen3 "" https://gitlab.com/libeigen/eigen.git 3.4.0 SOURCE_SUBDIR none)
if(NOT TARGET Eigen3::Eigen)
  add_library(Eigen3::Eigen INTERFACE IMPORTED)
  target_include_directories(Eigen3::Eigen INTERFACE ${eigen3_SOURCE_DIR})
endif()

# Used as a header only, and it ships no CMake package on Debian.
find_path(XXHASH_INCLUDE_DIR xxhash.h)
if(NOT XXHASH_INCLUDE_DIR)
  rowstow_dependency(xxHash "" https://github.com/Cyan4973/xxHash.git v0.8.2 SOURCE_SUBDIR none)
  set(XXHASH_INCLUDE_DIR ${xxhash_SOURCE_DIR})
endif()

if(ROWSTOW_BUILD_TESTS)
  rowstow_dependency(Catch2 2.13 https://github.com/catchorg/Catch2.git v2.13.10)
endif()

# Header-only and private, so users of the installed package do not need them.
set(ROWSTOW_JSON $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
set(ROWSTOW_EIGEN $<BUILD_INTERFACE:Eigen3::Eigen>)
