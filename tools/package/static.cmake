# The static library.
#
# The archive has one object, in which only lr_* is global. So no internal name, and none of the CUDA
# runtime inside, can meet one of the program's.
get_target_property(parts linrec PARTS)
list(TRANSFORM parts REPLACE "(.+)" "$<TARGET_OBJECTS:\\1>" OUTPUT_VARIABLE objects)
set(system_libraries m ${CMAKE_DL_LIBS})
if(LINREC_WITH_CUDA)
  list(APPEND objects $<TARGET_FILE:CUDA::cudart_static>)
  list(APPEND system_libraries rt stdc++)
endif()

# C++'s inline functions are in groups, which a linker merges by name even if their symbols are local.
add_custom_command(
  OUTPUT linrec.o
  COMMAND ${CMAKE_LINKER} -r -o linrec.o "${objects}"
  COMMAND ${CMAKE_OBJCOPY} --remove-section=.group --wildcard --keep-global-symbol=lr_* linrec.o
  DEPENDS ${parts} ${objects}
  COMMAND_EXPAND_LISTS VERBATIM)

add_library(linrec_static STATIC linrec.o)
add_library(linrec::linrec_static ALIAS linrec_static)
set_target_properties(linrec_static PROPERTIES OUTPUT_NAME linrec LINKER_LANGUAGE C)
target_include_directories(linrec_static INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)

# OpenMP by name, since its imported target exists only in a project that has C. Only clang finds
# LLVM's libomp by that name, so the library's folder goes with it.
list(APPEND system_libraries ${OpenMP_C_LIB_NAMES} pthread)
if(omp IN_LIST OpenMP_C_LIB_NAMES)
  cmake_path(GET OpenMP_omp_LIBRARY PARENT_PATH folder)
  target_link_directories(linrec_static INTERFACE ${folder})
  set(private_flags "-L${folder} ")
endif()
list(REMOVE_DUPLICATES system_libraries)
target_link_libraries(linrec_static INTERFACE ${system_libraries})

if(NOT LINREC_INSTALL)
  set_target_properties(linrec_static PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
list(JOIN system_libraries " -l" names)
string(APPEND private_flags -l${names})
