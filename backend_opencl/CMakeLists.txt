file(GLOB_RECURSE kernels CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cl)
file(GLOB_RECURSE headers CONFIGURE_DEPENDS *.h ${PROJECT_SOURCE_DIR}/core/*.h)
add_custom_command(
  OUTPUT kernels.c
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=kernels.c -DROOT=${PROJECT_SOURCE_DIR} "-DSOURCES=${kernels}" -P
          ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS embed.cmake ${kernels} ${headers}
  VERBATIM)

linrec_add_part(
  linrec_opencl
  common/copy.c common/partial_sums.c common/sequences.c common/tables.c common/trial.c
  common/trial_verdicts.c
  linear_attention/backward.c linear_attention/finish.c linear_attention/forward.c
  linear_attention/geometry.c linear_attention/keyed.c linear_attention/keyed_backward.c
  linear_attention/state_pass.c linear_attention/tiles.c
  ops/causal_conv.c ops/linear.c ops/rms_norm.c ops/token_shift.c
  runtime/cache.c runtime/device.c runtime/faults.c runtime/launch.c runtime/loader.c
  runtime/matrix_units.c runtime/program.c runtime/tile_check.c
  scan/scan.c scan/selective_scan.c scan/wkv4.c
  table.c
  ${CMAKE_CURRENT_BINARY_DIR}/kernels.c)
target_include_directories(linrec_opencl SYSTEM PRIVATE ${LINREC_OPENCL_HEADERS})
target_compile_definitions(linrec_core PRIVATE LINREC_WITH_OPENCL)
