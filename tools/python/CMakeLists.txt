# The Python package: in a wheel when pip builds it, and otherwise in python/ of the build folder.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

Python_add_library(linrec_python MODULE native/arrays.c native/module.c native/ops.c)
target_link_libraries(linrec_python PRIVATE linrec)

# Free-threaded Python has no stable ABI, so there the extension serves one version.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "from sysconfig import get_config_var as v; print(v('EXT_SUFFIX') * bool(v('Py_GIL_DISABLED')))"
  OUTPUT_VARIABLE suffix OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
if(NOT suffix)
  set(suffix .abi3.so)
  target_compile_definitions(linrec_python PRIVATE Py_LIMITED_API=0x030A0000)
endif()
set(package ${PROJECT_BINARY_DIR}/python/linrec)
set_target_properties(linrec_python PROPERTIES OUTPUT_NAME _native SUFFIX ${suffix}
                                               LIBRARY_OUTPUT_DIRECTORY ${package})

if(NOT SKBUILD)
  file(MAKE_DIRECTORY ${package})
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/linrec linrec/*.py*)
  foreach(name ${sources} _transformers _vllm compat)
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/linrec/${name} ${package}/${name} SYMBOLIC)
  endforeach()
  return()
endif()

# A wheel cannot hold symbolic links, so each library goes in under its soname alone.
set_target_properties(linrec PROPERTIES VERSION 0)
set(programs linrec_python)
if(LINREC_TOOLS)
  list(APPEND programs linrec_command)
endif()
set_target_properties(${programs} PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS linrec ${programs} LIBRARY DESTINATION linrec NAMELINK_SKIP RUNTIME DESTINATION linrec)
