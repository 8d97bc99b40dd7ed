# The library once more, on fake drivers and an allocator that can fail.
if(CMAKE_CROSSCOMPILING AND NOT WIN32)
  return()
elseif(LINREC_WITH_CUDA AND NOT (CUDAToolkit_VERSION_MAJOR EQUAL 13 AND LINREC_SERVES_HOPPER))
  return()
endif()

add_library(linrec_fakes SHARED fakes.c ${PROJECT_SOURCE_DIR}/core/system.c)
target_include_directories(linrec_fakes PRIVATE ${PROJECT_SOURCE_DIR})
set_target_properties(linrec_fakes PROPERTIES C_VISIBILITY_PRESET default)
target_compile_options(linrec_fakes PRIVATE -Wno-unused-parameter)
if(LINREC_WITH_CUDA)
  target_sources(linrec_fakes PRIVATE cublas.c cuda.c)
  target_include_directories(linrec_fakes SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()
if(LINREC_WITH_OPENCL)
  target_sources(linrec_fakes PRIVATE opencl.c)
  target_include_directories(linrec_fakes SYSTEM PRIVATE ${LINREC_OPENCL_HEADERS})
endif()

get_target_property(parts linrec PARTS)
list(TRANSFORM parts REPLACE "(.+)" "$<TARGET_OBJECTS:\\1>")
add_library(linrec_faked SHARED ${parts})
set_target_properties(linrec_faked PROPERTIES LINKER_LANGUAGE C)
target_link_libraries(linrec_faked PRIVATE linrec_fakes m OpenMP::OpenMP_C Threads::Threads
                                           ${CMAKE_DL_LIBS} $<$<BOOL:${LINREC_WITH_CUDA}>:stdc++>)
foreach(name malloc calloc realloc free allocate_aligned free_aligned open_library built_architectures)
  target_link_options(linrec_faked PRIVATE LINKER:--wrap=${name})
endforeach()
if(LINREC_WITH_OPENCL)
  target_sources(linrec_faked PRIVATE verdicts.c)
  target_link_options(linrec_faked PRIVATE LINKER:--wrap=run_tile_check,--wrap=run_trial)
endif()

# It comes before the library itself, and so takes its place.
add_executable(linrec_fake_tests test_drivers.c test_failures.c)
target_link_libraries(linrec_fake_tests PRIVATE linrec_faked linrec_fakes linrec_harness)
if(LINREC_WITH_CUDA)
  target_compile_definitions(linrec_fake_tests PRIVATE LINREC_WITH_CUDA)
endif()

# Windows binds by the name of a DLL, so there the fakes have the real names, in a folder apart.
if(WIN32)
  set_target_properties(linrec_fakes PROPERTIES OUTPUT_NAME OpenCL PREFIX "")
  set_target_properties(linrec_faked PROPERTIES OUTPUT_NAME linrec PREFIX "")
  set_target_properties(linrec_fakes linrec_faked linrec_fake_tests
                        PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  return()
endif()

# Core and the host's backends, with a list of backends of its own.
get_target_property(host_parts linrec PARTS)
list(FILTER host_parts EXCLUDE REGEX "cuda|sm90a|opencl")
list(TRANSFORM host_parts REPLACE "(.+)" "$<FILTER:$<TARGET_OBJECTS:\\1>,EXCLUDE,/registry.c.o$>")
add_executable(linrec_table_test test_table.c ${host_parts})
target_include_directories(linrec_table_test PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(linrec_table_test PRIVATE m OpenMP::OpenMP_C Threads::Threads ${CMAKE_DL_LIBS})
add_test(NAME fakes/null-entries COMMAND linrec_table_test)

add_test(NAME fakes COMMAND tests/summary.sh $<TARGET_FILE:linrec_fake_tests>
         WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(fakes PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)

# A failure within the gate changes the work, so the tests that make calls fail are left out.
if(LINREC_WITH_OPENCL)
  add_test(NAME fakes/matrix-units WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
           COMMAND tests/summary.sh $<TARGET_FILE:linrec_fake_tests> "!(*fails*|the_cache*)")
  set_tests_properties(fakes/matrix-units PROPERTIES ENVIRONMENT
                                                     "FAKE_MATRIX_UNITS=1;LINREC_TEST_BACKENDS=opencl")
endif()

