# A user's project. WAY says how it gets linrec: package, subdirectory or fetch.
cmake_minimum_required(VERSION 3.22)
project(outside LANGUAGES C CXX)

function(describe_flags result)
  get_directory_property(options COMPILE_OPTIONS)
  get_directory_property(definitions COMPILE_DEFINITIONS)
  set(${result} "${options} ${definitions} ${CMAKE_C_FLAGS} ${CMAKE_CXX_FLAGS} ${CMAKE_C_STANDARD} \
${CMAKE_BUILD_TYPE} ${CMAKE_POSITION_INDEPENDENT_CODE} ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} \
${BUILD_SHARED_LIBS} ${CMAKE_EXPORT_COMPILE_COMMANDS}" PARENT_SCOPE)
endfunction()

describe_flags(before)
cmake_path(SET source NORMALIZE ${PROJECT_SOURCE_DIR}/../..)
if(WAY STREQUAL package)
  find_package(linrec 0.1 REQUIRED)
elseif(WAY STREQUAL subdirectory)
  add_subdirectory(${source} _deps/linrec-build) # where FetchContent builds, to compile only once
else()
  include(FetchContent)
  FetchContent_Declare(linrec SOURCE_DIR ${source})
  FetchContent_MakeAvailable(linrec)
endif()
describe_flags(after)
if(NOT before STREQUAL after)
  message(FATAL_ERROR "linrec changed its parent's flags from ${before} to ${after}")
endif()

add_executable(shared ${source}/tools/examples/delta_rule.c)
target_link_libraries(shared PRIVATE linrec::linrec)

add_executable(static ${source}/tools/examples/delta_rule.c)
target_link_libraries(static PRIVATE linrec::linrec_static)

add_executable(cxx main.cpp)
target_link_libraries(cxx PRIVATE linrec::linrec)
