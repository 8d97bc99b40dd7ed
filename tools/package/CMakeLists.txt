# The static library, and what `cmake --install` gives.
set(libraries linrec)
if(NOT WIN32)
  include(static.cmake)
  list(APPEND libraries linrec_static)
endif()
if(NOT LINREC_INSTALL)
  return()
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
install(TARGETS ${libraries} EXPORT linrec INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/linrec TYPE INCLUDE)

# Every path between installed files is relative, so that the tree can be moved.
if(LINREC_TOOLS)
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_property(TARGET linrec_command APPEND PROPERTY INSTALL_RPATH $ORIGIN/${bin_to_lib})
  install(TARGETS linrec_command)
endif()

set(config ${CMAKE_INSTALL_LIBDIR}/cmake/linrec)
write_basic_package_version_file(linrec-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT linrec NAMESPACE linrec:: FILE linrec-config.cmake DESTINATION ${config})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/linrec-config-version.cmake DESTINATION ${config})

file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(linrec.pc.in linrec.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/linrec.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
