find_path(LINREC_CMOCKA_HEADERS cmocka.h REQUIRED)
find_library(LINREC_CMOCKA_LIBRARY cmocka REQUIRED)
find_package(Threads REQUIRED)

add_executable(linrec_tests checks.c main.c test_api.c test_golden.c test_ops.c test_properties.c
                            test_refusals.c test_tensor.c cases/gated_delta.c)
target_include_directories(linrec_tests SYSTEM PRIVATE ${LINREC_CMOCKA_HEADERS})
target_link_libraries(linrec_tests PRIVATE linrec_problems ${LINREC_CMOCKA_LIBRARY}
                                           Threads::Threads)
if(LINREC_WITH_CUDA)
  target_sources(linrec_tests PRIVATE test_cuda.c)
  target_compile_definitions(linrec_tests PRIVATE LINREC_WITH_CUDA)
  target_link_libraries(linrec_tests PRIVATE CUDA::cudart_static)
endif()
find_library(LINREC_OPENCL_LIBRARY OpenCL)
if(LINREC_WITH_OPENCL AND LINREC_OPENCL_LIBRARY)
  target_sources(linrec_tests PRIVATE test_opencl.c)
  target_compile_definitions(linrec_tests PRIVATE LINREC_WITH_OPENCL)
  target_include_directories(linrec_tests SYSTEM PRIVATE ${LINREC_OPENCL_HEADERS})
  target_link_libraries(linrec_tests PRIVATE ${LINREC_OPENCL_LIBRARY})
endif()

add_test(NAME harness COMMAND linrec_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
