# The Python package: in a wheel when pip builds it, and otherwise in python/ of the build folder.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

Python_add_library(linrec_python MODULE native/arrays.c native/module.c native/ops.c)
target_compile_definitions(linrec_python PRIVATE Py_LIMITED_API=0x030A0000)
target_link_libraries(linrec_python PRIVATE linrec)
set(package ${PROJECT_BINARY_DIR}/python/linrec)
set_target_properties(linrec_python PROPERTIES OUTPUT_NAME _native SUFFIX .abi3.so
                                               LIBRARY_OUTPUT_DIRECTORY ${package})

if(NOT SKBUILD)
  file(MAKE_DIRECTORY ${package})
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/linrec linrec/*.py*)
  foreach(name ${sources} _transformers compat)
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/linrec/${name} ${package}/${name} SYMBOLIC)
  endforeach()
  return()
endif()

# A wheel cannot hold symbolic links, so each library goes in under its soname alone.
set_target_properties(linrec PROPERTIES VERSION 0)
set_target_properties(linrec_python linrec_command PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS linrec linrec_python linrec_command
        LIBRARY DESTINATION linrec NAMELINK_SKIP RUNTIME DESTINATION linrec)

# The command's cJSON comes along, with the licence that heads its header.
if(LINREC_CJSON_HEADERS AND LINREC_CJSON_LIBRARY)
  file(REAL_PATH ${LINREC_CJSON_LIBRARY} cjson)
  install(FILES ${cjson} DESTINATION linrec RENAME libcjson.so.1)
  file(READ ${LINREC_CJSON_HEADERS}/cjson/cJSON.h header)
  string(REGEX MATCH "Copyright[^*]*" licence "${header}")
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/LICENSE.cJSON "${licence}")
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/LICENSE.cJSON DESTINATION linrec)
endif()
