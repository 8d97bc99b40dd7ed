linrec_add_part(
  linrec_cuda
  common/copy.cu common/partial_layouts.c common/partial_sums.cu common/intervals.cu
  common/schedule.cu common/schedule_plan.c common/upload.cu
  linear_attention/backward.c linear_attention/backward_empty.cu
  linear_attention/backward_epilogue.cu
  linear_attention/backward_finish.cu linear_attention/backward_gradients.cu
  linear_attention/backward_intra.cu linear_attention/backward_state.cu
  linear_attention/call.c linear_attention/checkpoints.c linear_attention/decode.cu
  linear_attention/decode_batch.cu
  linear_attention/decode_keyed.cu linear_attention/forward.c linear_attention/intra_delta.cu
  linear_attention/intra_ssd.cu linear_attention/keyed_backward.c linear_attention/keyed_gradients.cu
  linear_attention/keyed_intra.cu linear_attention/keyed_intra_exact.cu
  linear_attention/keyed_state.cu linear_attention/mixer.c
  linear_attention/mixer_conv.cu linear_attention/mixer_step.cu linear_attention/passes.c
  linear_attention/range_judge.cu linear_attention/range_measure.cu
  linear_attention/small_delta.cu
  linear_attention/split_carry_delta.cu linear_attention/split_carry_ssd.cu
  linear_attention/split_reduce_delta.cu linear_attention/split_reduce_ssd.cu
  linear_attention/state_delta.cu linear_attention/state_ssd.cu linear_attention/tf32x3_backward.cu
  linear_attention/tf32x3_forward.cu linear_attention/variants.c
  ops/causal_conv.c ops/causal_conv_backward_by_channel.cu ops/causal_conv_backward_by_time.cu
  ops/causal_conv_by_channel.cu ops/causal_conv_by_time.cu ops/causal_conv_history.cu
  ops/linear.c ops/linear_cublas.c ops/linear_stream.cu ops/linear_widen.cu ops/rms_norm.c
  ops/rms_norm_backward.cu ops/rms_norm_forward.cu ops/shared_norm.cu
  ops/token_shift.c ops/token_shift_kernels.cu
  runtime/architectures.c runtime/cublas.c runtime/device.c runtime/driver.c runtime/view.c
  scan/carry.cu scan/run_view.c scan/selective_scan.c scan/selective_scan_backward.cu
  scan/selective_scan_decode.cu scan/selective_scan_forward.cu scan/selective_scan_short.cu
  scan/wkv4.c scan/wkv4_backward.cu scan/wkv4_forward.cu
  table.c)
list(JOIN CMAKE_CUDA_ARCHITECTURES " " listed)
set_source_files_properties(runtime/architectures.c PROPERTIES COMPILE_DEFINITIONS
                                                               "LINREC_CUDA_ARCHITECTURES=\"${listed}\"")
# The range check only compares sizes.
set_source_files_properties(linear_attention/range_judge.cu linear_attention/range_measure.cu
                            PROPERTIES COMPILE_OPTIONS "-prec-div=false;-prec-sqrt=false")
if(LINREC_SERVES_HOPPER)
  linrec_add_part(
    linrec_sm90a
    linear_attention/sm90a/backward_fused.cu
    linear_attention/sm90a/backward_gradients.cu linear_attention/sm90a/backward_state.cu
    linear_attention/sm90a/keyed_state.cu
    linear_attention/sm90a/state_delta.cu linear_attention/sm90a/state_delta_256.cu
    linear_attention/sm90a/state_delta_fused.cu linear_attention/sm90a/state_ssd.cu)
  set_target_properties(linrec_sm90a PROPERTIES CUDA_ARCHITECTURES 90a-real)
else()
  linrec_add_part(linrec_sm90a linear_attention/sm90a/absent.c)
endif()
foreach(part linrec_cuda linrec_sm90a)
  target_link_libraries(${part} PRIVATE CUDA::cudart_static)
  target_compile_options(${part} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>)
  set_target_properties(${part} PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
endforeach()

target_link_libraries(linrec PRIVATE CUDA::cudart_static)
target_compile_definitions(linrec_core PRIVATE LINREC_WITH_CUDA)

# Launch stubs use a few functions of the C++ runtime. Loading the system's for them would keep out an
# OpenCL driver that brings a newer one, as Intel's CPU runtime does.
target_link_options(linrec PRIVATE -static-libstdc++)
