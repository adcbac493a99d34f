add_library(rowstow_test_support STATIC support/files.cpp support/main.cpp support/specs.cpp)
target_include_directories(rowstow_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(rowstow_test_support PUBLIC Catch2::Catch2 rowstow::spec fmt::fmt)
rowstow_compile_options(rowstow_test_support)
# Optimising test code takes longer than running it.
target_compile_options(rowstow_test_support PUBLIC -O0)

# One Catch2 program, test_<name>, run as one CTest test. It may include its layer's src/.
function(rowstow_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES;INCLUDES;LABELS" ${ARGN})
  rowstow_executable(test_${name} SOURCES ${ARG_SOURCES}
                     LIBRARIES rowstow_test_support ${ARG_LIBRARIES})
  target_include_directories(test_${name} PRIVATE ${ARG_INCLUDES})
  target_compile_definitions(test_${name} PRIVATE CATCH_CONFIG_FAST_COMPILE)
  # A test tagged [long] only repeats, many times, the code that shorter ones run under a sanitizer.
  if(ROWSTOW_SANITIZERS)
    set(filter "~[long]")
  endif()
  add_test(NAME ${name} COMMAND test_${name} ${filter})
  # Tests find their files through the environment, so that objects do not depend on the checkout.
  set_tests_properties(${name} PROPERTIES LABELS "${ARG_LABELS}" TIMEOUT 1800 ENVIRONMENT
    "ROWSTOW_SOURCE_DIR=${PROJECT_SOURCE_DIR};ROWSTOW_COMMAND=${PROJECT_BINARY_DIR}/bin/rowstow")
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
  foreach(name commands python)
    add_test(NAME ${name}
             COMMAND ${Python_EXECUTABLE} -B -m pytest ${CMAKE_CURRENT_SOURCE_DIR}/${name})
    set_tests_properties(${name} PROPERTIES TIMEOUT 900 ENVIRONMENT
      "PYTHONPATH=${PROJECT_BINARY_DIR}/python;ROWSTOW_COMMAND=${PROJECT_BINARY_DIR}/bin/rowstow")
  endforeach()
endif()
