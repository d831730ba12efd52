# The library, its header and the command line, with the files that let pkg-config and CMake find them. The installed
# tree can be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

file(RELATIVE_PATH libraries_from_programs ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(ferrule_cli PROPERTIES INSTALL_RPATH $ORIGIN/${libraries_from_programs})
install(TARGETS ferrule_cli)
install(TARGETS ferrule EXPORT ferrule INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES include/ferrule.h include/ferrule_device.h include/ferrule_network.h include/ferrule_plugin.h TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/ferrule)
write_basic_package_version_file(ferrule-config-version.cmake COMPATIBILITY SameMinorVersion)
install(EXPORT ferrule NAMESPACE ferrule:: FILE ferrule-config.cmake DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/ferrule-config-version.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH headers_from_libraries ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/ferrule.pc.in ferrule.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/ferrule.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
