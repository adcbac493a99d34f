find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir COMMAND_ERROR_IS_FATAL ANY
                OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(rowstow_python NB_SUPPRESS_WARNINGS
                    src/answers.cpp src/exports.cpp src/interrupts.cpp src/module.cpp
                    src/profiling.cpp src/rank.cpp)
target_link_libraries(rowstow_python PRIVATE rowstow::report rowstow::profiler rowstow::runtime)
target_compile_definitions(rowstow_python PRIVATE ROWSTOW_VERSION="${PROJECT_VERSION}")
# The static libraries' symbols stay private, so that they cannot clash with PyTorch's.
target_link_options(rowstow_python PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
rowstow_compile_options(rowstow_python)

set(package ${CMAKE_CURRENT_BINARY_DIR}/rowstow)
set_target_properties(rowstow_python PROPERTIES OUTPUT_NAME _core
                                                LIBRARY_OUTPUT_DIRECTORY ${package})

if(SKBUILD)
  # The command lies in the package too, where rowstow/__main__.py starts it. The second path lets
  # both load the NCCL that pip installs for PyTorch.
  set_target_properties(rowstow rowstow_python PROPERTIES
                        INSTALL_RPATH "$ORIGIN;$ORIGIN/../nvidia/nccl/lib")
  install(TARGETS rowstow rowstow_python
          RUNTIME_DEPENDENCIES PRE_EXCLUDE_REGEXES ${ROWSTOW_BASE_LIBRARIES}
          RUNTIME DESTINATION rowstow COMPONENT python
          LIBRARY DESTINATION rowstow COMPONENT python)
  # Where Debian and Ubuntu keep the licences of those libraries.
  foreach(library archive bz2 fmt hwy lzma zstd)
    install(FILES /usr/share/doc/lib${library}-dev/copyright OPTIONAL RENAME ${library}.txt
            DESTINATION ${SKBUILD_METADATA_DIR}/licenses COMPONENT python)
  endforeach()
else()
  # Links to the sources make this build folder usable as PYTHONPATH.
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/rowstow rowstow/*)
  list(REMOVE_ITEM sources __pycache__)
  file(MAKE_DIRECTORY ${package})
  foreach(name IN LISTS sources)
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/rowstow/${name} ${package}/${name} SYMBOLIC)
  endforeach()
  file(CREATE_LINK ${PROJECT_BINARY_DIR}/bin/rowstow ${package}/rowstow SYMBOLIC)
endif()
