find_path(LINREC_CJSON_HEADERS cjson/cJSON.h)
find_library(LINREC_CJSON_LIBRARY cjson)
if(NOT LINREC_CJSON_HEADERS OR NOT LINREC_CJSON_LIBRARY)
  message(FATAL_ERROR "The linrec command needs cJSON. Install it (libcjson-dev on Debian), or set "
                      "LINREC_TOOLS=OFF to build the library alone.")
endif()

# Problems, case files and their judging, which the tests share with the command.
add_library(
  linrec_problems STATIC
  cli/accuracy.c cli/case_file.c cli/draw.c cli/placement.c cli/presets.c cli/problem.c
  cli/quantised.c cli/report.c cli/safetensors.c cli/shape.c ${PROJECT_SOURCE_DIR}/core/system.c)
target_include_directories(linrec_problems PUBLIC cli ${PROJECT_SOURCE_DIR})
target_include_directories(linrec_problems SYSTEM PUBLIC ${LINREC_CJSON_HEADERS})
target_link_libraries(linrec_problems PUBLIC linrec m ${LINREC_CJSON_LIBRARY} Threads::Threads
                                             ${CMAKE_DL_LIBS})

add_executable(linrec_command cli/bench.c cli/main.c cli/measure.c cli/run.c cli/selftest.c
                              cli/stopwatch_host.c)
set_target_properties(linrec_command PROPERTIES OUTPUT_NAME linrec)
set_source_files_properties(cli/stopwatch_host.c PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
target_link_libraries(linrec_command PRIVATE linrec_problems)
if(WIN32) # with GCC's runtimes inside, as in the library
  target_compile_options(linrec_command PRIVATE ${OpenMP_C_FLAGS})
  target_link_options(linrec_command PRIVATE -static ${OpenMP_C_FLAGS})
else()
  target_link_libraries(linrec_command PRIVATE OpenMP::OpenMP_C)
endif()
if(LINREC_WITH_CUDA)
  target_sources(linrec_command PRIVATE cli/stopwatch_cuda.c)
  target_compile_definitions(linrec_command PRIVATE LINREC_WITH_CUDA)
  target_link_libraries(linrec_command PRIVATE CUDA::cudart_static)
endif()
if(LINREC_WITH_OPENCL)
  target_sources(linrec_command PRIVATE cli/stopwatch_opencl.c)
  target_compile_definitions(linrec_command PRIVATE LINREC_WITH_OPENCL)
  target_include_directories(linrec_command SYSTEM PRIVATE ${LINREC_OPENCL_HEADERS})
endif()

if(SKBUILD)
  return()
endif()

add_executable(example_delta_rule examples/delta_rule.c)
target_link_libraries(example_delta_rule PRIVATE linrec)

add_executable(example_speculative examples/speculative.c)
target_link_libraries(example_speculative PRIVATE linrec)

add_executable(example_rwkv4 examples/rwkv4.c)
target_link_libraries(example_rwkv4 PRIVATE linrec_problems)

if(NOT CMAKE_CROSSCOMPILING)
  find_package(MPI QUIET COMPONENTS C)
endif()
if(MPI_C_FOUND)
  add_executable(example_tensor_parallel examples/tensor_parallel.c)
  target_link_libraries(example_tensor_parallel PRIVATE linrec MPI::MPI_C m)
endif()
