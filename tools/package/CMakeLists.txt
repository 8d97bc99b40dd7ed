# The static library, and what `cmake --install` gives.
include(CMakePackageConfigHelpers)
if(LINREC_INSTALL)
  include(GNUInstallDirs)
endif()

# The archive has one object, in which only lr_* is global. So no internal name, and none of the CUDA
# runtime inside, can meet one of the program's.
get_target_property(parts linrec PARTS)
list(TRANSFORM parts REPLACE "(.+)" "$<TARGET_OBJECTS:\\1>" OUTPUT_VARIABLE objects)
set(system_libraries m ${CMAKE_DL_LIBS})
if(LINREC_WITH_CUDA)
  list(APPEND objects $<TARGET_FILE:CUDA::cudart_static>)
  list(APPEND system_libraries rt stdc++)
endif()
add_custom_command(
  OUTPUT linrec.o
  COMMAND ${CMAKE_LINKER} -r --force-group-allocation -o linrec.o "${objects}"
  COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=lr_* linrec.o
  DEPENDS ${parts} ${objects}
  COMMAND_EXPAND_LISTS VERBATIM)

add_library(linrec_static STATIC linrec.o)
add_library(linrec::linrec_static ALIAS linrec_static)
set_target_properties(linrec_static PROPERTIES OUTPUT_NAME linrec LINKER_LANGUAGE C)
target_include_directories(linrec_static INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)

# OpenMP by name, since its imported target exists only in a project that has C.
list(APPEND system_libraries ${OpenMP_C_LIB_NAMES} pthread)
list(REMOVE_DUPLICATES system_libraries)
target_link_libraries(linrec_static INTERFACE ${system_libraries})

if(NOT LINREC_INSTALL)
  set_target_properties(linrec_static PROPERTIES EXCLUDE_FROM_ALL ON)
  return()
endif()

install(TARGETS linrec linrec_static EXPORT linrec INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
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
list(JOIN system_libraries " -l" private_libraries)
configure_file(linrec.pc.in linrec.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/linrec.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
