# How every target of the project is compiled, linked and installed.

if(ROWSTOW_SANITIZERS)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${ROWSTOW_SANITIZERS};-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=${ROWSTOW_SANITIZERS})
endif()

# What any Linux with Python has. The wheel and the GPU kit carry every other library that they link.
set(ROWSTOW_BASE_LIBRARIES "^(ld-linux.*|lib(c|dl|gcc_s|m|pthread|rt|stdc\\+\\+|z))\\.so")

function(rowstow_compile_options target)
  # Values are written as literals that leave out defaulted fields. Without contraction, results
  # are the same on machines with and without fused multiply-add.
  set(flags -Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffp-contract=off)
  if(ROWSTOW_UNITY AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    list(APPEND flags -Wno-subobject-linkage) # it takes an included source for a header
  endif()
  if(ROWSTOW_WARNINGS_AS_ERRORS)
    list(APPEND flags -Werror)
    if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
      list(APPEND flags -Wno-restrict) # GCC 12 warns inside std::string (GCC bug 105329)
    endif()
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
  # Most of a file's time goes to the same JSON, fmt and Catch2 templates as its neighbours'.
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${ROWSTOW_UNITY} UNITY_BUILD_BATCH_SIZE 0)
endfunction()

# One layer, as rowstow::<name>: include/ is public and installed, internal/ is for the project's
# other layers, and src/ is private.
function(rowstow_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  set(target rowstow_${name})
  add_library(${target} STATIC ${ARG_SOURCES})
  add_library(rowstow::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target}
    PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
           $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/internal>
           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
    PRIVATE src)
  target_link_libraries(${target} PUBLIC ${ARG_PUBLIC} PRIVATE fmt::fmt ${ARG_PRIVATE})
  rowstow_compile_options(${target})
  install(TARGETS ${target} EXPORT rowstow)
  install(DIRECTORY include/ TYPE INCLUDE)
endfunction()

function(rowstow_executable name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE fmt::fmt ${ARG_LIBRARIES})
  rowstow_compile_options(${name})
endfunction()
