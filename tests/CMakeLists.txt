find_path(LINREC_CMOCKA_HEADERS cmocka.h REQUIRED)
find_library(LINREC_CMOCKA_LIBRARY cmocka REQUIRED)

add_library(
  linrec_harness OBJECT
  bad_indices.c checks.c main.c
  cases/causal_conv.c cases/gated_delta.c cases/gated_delta_mixer.c cases/gated_linear.c
  cases/linear.c cases/mamba2.c cases/rms_norm.c cases/selective_scan.c cases/ssd.c
  cases/token_shift.c cases/wkv4.c)
target_include_directories(linrec_harness SYSTEM PUBLIC ${LINREC_CMOCKA_HEADERS})
target_link_libraries(linrec_harness PUBLIC linrec_problems ${LINREC_CMOCKA_LIBRARY})
if(WIN32)
  target_sources(linrec_harness PRIVATE windows/posix.c)
  target_include_directories(linrec_harness SYSTEM PUBLIC windows)
  target_compile_options(linrec_harness PUBLIC -include posix.h)
  target_link_libraries(linrec_harness PUBLIC shlwapi)
  target_link_options(linrec_harness PUBLIC LINKER:--stack=1048576) # what MSVC gives a program
endif()

add_executable(
  linrec_tests
  all.c test_accuracy.c test_api.c test_cache.c test_golden.c test_gradients.c test_host.c test_indices.c
  test_lanes.c test_ops.c test_portions.c test_properties.c test_refusals.c test_serving.c test_shard.c
  test_sizes.c test_snapshots.c test_speculation.c test_summaries.c test_tensor.c test_training.c
  test_wkv4.c)
target_link_libraries(linrec_tests PRIVATE linrec_harness OpenMP::OpenMP_C Threads::Threads)
if(LINREC_WITH_CUDA)
  target_sources(linrec_tests PRIVATE test_cuda.c)
  target_compile_definitions(linrec_tests PRIVATE LINREC_WITH_CUDA)
  target_link_libraries(linrec_tests PRIVATE CUDA::cudart_static)
endif()
find_library(LINREC_OPENCL_LIBRARY OpenCL)
if(LINREC_WITH_OPENCL AND LINREC_OPENCL_LIBRARY AND NOT WIN32)
  target_sources(linrec_tests PRIVATE test_opencl.c)
  target_compile_definitions(linrec_tests PRIVATE LINREC_WITH_OPENCL)
  target_include_directories(linrec_tests SYSTEM PRIVATE ${LINREC_OPENCL_HEADERS})
  target_link_libraries(linrec_tests PRIVATE ${LINREC_OPENCL_LIBRARY})
endif()

add_subdirectory(fakes)

function(linrec_add_tests name backend pattern)
  add_test(NAME ${name} COMMAND tests/summary.sh $<TARGET_FILE:linrec_tests> ${pattern}
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(
    ${name} PROPERTIES ENVIRONMENT "LINREC_TEST_BACKENDS=${backend};${ARGN}" SKIP_RETURN_CODE 77)
endfunction()

# Idle OpenMP threads must not spin while other tests want their cores. PoCL builds a kernel four
# times as fast if it neither vectorises nor specialises it. Its own cache tells such programs
# apart, and the library's does not, so that is off.
set(sharing OMP_WAIT_POLICY=passive LINREC_CACHE_DIR=/dev/null)
set(quick ${sharing} POCL_WORK_GROUP_METHOD=loops POCL_WORK_GROUP_SPECIALIZATION=0)

# One test for each op, so that they run side by side and ctest shows how far it has come.
set(ops gated_delta gated_linear ssd selective_scan causal_conv wkv4 token_shift rms_norm linear
        mamba2 gated_delta_mixer)
list(JOIN ops | any_op)
linrec_add_tests(reference reference * ${sharing})
foreach(backend opencl cpu cuda)
  foreach(op ${ops})
    linrec_add_tests(${backend}/${op} ${backend} ${op}/* ${quick})
  endforeach()
  linrec_add_tests(${backend}/others ${backend} "!(@(${any_op})/*)" ${quick})
endforeach()
# PoCL's own settings put kernels through other passes, which have gone wrong on a split in time.
linrec_add_tests(opencl/defaults opencl */case/long-one-head/* ${sharing}
                 POCL_EXTRA_BUILD_FLAGS=)

linrec_add_tests(opencl/tiles opencl "@(gated_delta|gated_linear|ssd|linear)/case/*/bf16/*" ${quick}
                 LINREC_OPENCL_TILES=plain)
set_tests_properties(opencl/tiles PROPERTIES COST 1) # it is the longest, so it starts first

get_target_property(objects linrec PARTS)
list(TRANSFORM objects REPLACE "(.+)" "$<TARGET_OBJECTS:\\1>")
file(GENERATE OUTPUT objects.txt CONTENT "${objects}")

set(parts command examples gate quickstart structure)
if(NOT CMAKE_CROSSCOMPILING AND NOT CMAKE_C_FLAGS MATCHES -fsanitize) # these link with plain cc
  list(APPEND parts promises)
  if(LINREC_INSTALL)
    list(APPEND parts install)
  endif()
endif()
foreach(part ${parts})
  add_test(NAME ${part} COMMAND python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/python/test_${part}.py)
  set_tests_properties(${part} PROPERTIES ENVIRONMENT LINREC_BUILD=${PROJECT_BINARY_DIR} TIMEOUT 600)
endforeach()
set_property(TEST command examples gate APPEND PROPERTY ENVIRONMENT ${quick})
