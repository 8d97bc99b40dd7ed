set(kernels layout.h prelude.cl functions.cl copy.cl schedule.cl sequences.cl segments.cl strips.cl
            sums.cl quads.cl heads.cl chunks.cl legs.cl roster.cl seams.cl long_chunks.cl
            causal_conv.cl causal_conv_backward.cl causal_conv_forward.cl
            gated_delta.cl gated_delta_chunked.cl gated_delta_recurrent.cl
            linear.cl recurrence_finish.cl recurrence_gradients.cl recurrence_walk.cl
            rms_norm.cl rms_norm_backward.cl rms_norm_forward.cl
            selective_scan.cl selective_scan_backward.cl selective_scan_forward.cl
            ssd.cl ssd_chunked.cl ssd_gate_backward.cl ssd_recurrent.cl token_shift.cl wkv4.cl)
list(TRANSFORM kernels PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/kernels/)
list(APPEND kernels ${PROJECT_SOURCE_DIR}/core/index_fault.h)
add_custom_command(
  OUTPUT kernels.c
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=kernels.c "-DSOURCES=${kernels}" -P
          ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS embed.cmake ${kernels}
  VERBATIM)

linrec_add_part(
  linrec_opencl
  cache.c faults.c heads.c launch.c loader.c program.c runtime.c segments.c sequences.c
  ops/causal_conv.c ops/gated_delta.c ops/linear.c ops/recurrence.c ops/rms_norm.c
  ops/selective_scan.c ops/ssd.c ops/token_shift.c ops/wkv4.c
  ${CMAKE_CURRENT_BINARY_DIR}/kernels.c)
target_include_directories(linrec_opencl SYSTEM PRIVATE ${LINREC_OPENCL_HEADERS})
target_compile_definitions(linrec_core PRIVATE LINREC_WITH_OPENCL)
