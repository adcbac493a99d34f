# The files that make find_package(rowstow) work, and the presets, examples and schemas.

include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/rowstow)
configure_package_config_file(cmake/rowstowConfig.cmake.in rowstowConfig.cmake
                              INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(rowstowConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT rowstow NAMESPACE rowstow:: FILE rowstowTargets.cmake DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/rowstowConfig.cmake
              ${PROJECT_BINARY_DIR}/rowstowConfigVersion.cmake DESTINATION ${package_dir})
install(DIRECTORY configs/ schemas DESTINATION ${CMAKE_INSTALL_DATADIR}/rowstow)
