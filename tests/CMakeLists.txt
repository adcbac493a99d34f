add_library(rowstow_test_support STATIC support/files.cpp support/main.cpp support/specs.cpp)
target_include_directories(rowstow_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(rowstow_test_support PUBLIC Catch2::Catch2 rowstow::spec fmt::fmt)
rowstow_compile_options(rowstow_test_support)
# Optimising test code takes longer than running it.
target_compile_options(rowstow_test_support PUBLIC -O0)

# Tests find their files through the environment, so that objects do not depend on the checkout.
function(rowstow_add_test name labels)
  add_test(NAME ${name} COMMAND ${ARGN})
  set(environment ROWSTOW_SOURCE_DIR=${PROJECT_SOURCE_DIR} ROWSTOW_COMMAND=${PROJECT_BINARY_DIR}/bin/rowstow
                  PYTHONPATH=${PROJECT_BINARY_DIR}/python)
  set_tests_properties(${name} PROPERTIES LABELS "${labels}" TIMEOUT 1800 ENVIRONMENT "${environment}")
endfunction()

# One Catch2 program, test_<name>, run as one CTest test. It may include its layer's src/. With
# LONG, its cases tagged [long] are a second test, which `make test` leaves to `make test-long`.
function(rowstow_test name)
  cmake_parse_arguments(ARG "LONG" "" "SOURCES;LIBRARIES;INCLUDES;LABELS;BUSY_LAYERS" ${ARGN})
  rowstow_executable(test_${name} SOURCES ${ARG_SOURCES}
                     LIBRARIES rowstow_test_support ${ARG_LIBRARIES})
  target_include_directories(test_${name} PRIVATE ${ARG_INCLUDES})
  target_compile_definitions(test_${name} PRIVATE CATCH_CONFIG_FAST_COMPILE)
  # The linker keeps the first copy of a template, which must not be the tests' unoptimised one.
  foreach(layer ${ARG_BUSY_LAYERS})
    target_link_options(test_${name} PRIVATE
                        LINKER:--whole-archive,$<TARGET_FILE:rowstow_${layer}>,--no-whole-archive)
  endforeach()
  if(ARG_LONG)
    rowstow_add_test(${name} "${ARG_LABELS}" test_${name} "~[long]")
    rowstow_add_test(${name}_long "${ARG_LABELS};long" test_${name} "[long]" --warn NoTests)
  else()
    rowstow_add_test(${name} "${ARG_LABELS}" test_${name})
  endif()
endfunction()

add_subdirectory(spec)
add_subdirectory(cost_model)
add_subdirectory(proposers)
add_subdirectory(planner)
add_subdirectory(report)
add_subdirectory(cli)
add_subdirectory(profiler)
add_subdirectory(runtime)
add_subdirectory(calibration)
add_subdirectory(fuzz)
if(ROWSTOW_PYTHON)
  set(pytest ${Python_EXECUTABLE} -B -m pytest)
  rowstow_add_test(commands "" ${pytest} ${CMAKE_CURRENT_SOURCE_DIR}/commands -m "not long")
  rowstow_add_test(commands_long long ${pytest} ${CMAKE_CURRENT_SOURCE_DIR}/commands -m long)
  rowstow_add_test(python "" ${pytest} ${CMAKE_CURRENT_SOURCE_DIR}/python)
endif()
