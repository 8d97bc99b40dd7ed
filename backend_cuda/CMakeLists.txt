linrec_add_part(
  linrec_cuda
  chain.cu copy.cu cublas.c fold.cu operands.c runtime.c schedule.cu upload.cu
  ops/causal_conv.c ops/causal_conv_backward_by_channel.cu ops/causal_conv_backward_by_time.cu
  ops/causal_conv_by_channel.cu ops/causal_conv_by_time.cu ops/causal_conv_wide.cu
  ops/gated_delta.c ops/gated_delta_chain.cu ops/gated_delta_precise.cu
  ops/gated_delta_prepare.cu ops/gated_delta_recurrent.cu
  ops/gated_delta_summarise.cu ops/gated_delta_walk.cu
  ops/linear.c
  ops/range.c ops/range_judge.cu ops/range_summarise.cu
  ops/recurrence.c ops/recurrence_finish.cu ops/recurrence_gradients.cu ops/recurrence_precise.cu
  ops/recurrence_prepare.cu ops/recurrence_walk.cu
  ops/rms_norm.c ops/rms_norm_backward.cu ops/rms_norm_forward.cu
  ops/selective_scan.c ops/selective_scan_backward.cu ops/selective_scan_forward.cu
  ops/selective_scan_short.cu ops/selective_scan_step.cu
  ops/ssd.c ops/ssd_chain.cu ops/ssd_gate_backward.cu ops/ssd_precise.cu ops/ssd_prepare.cu ops/ssd_recurrent.cu
  ops/ssd_summarise.cu ops/ssd_walk.cu
  ops/token_shift.c ops/token_shift_kernels.cu
  ops/wkv4.c ops/wkv4_backward.cu ops/wkv4_forward.cu)
# The range check only compares sizes.
set_source_files_properties(ops/range_judge.cu ops/range_summarise.cu PROPERTIES COMPILE_OPTIONS
                            "-prec-div=false;-prec-sqrt=false")
linrec_add_part(linrec_sm90a sm90a/gated_delta_deep.cu sm90a/gated_delta_fused.cu
                sm90a/gated_delta_walk.cu sm90a/recurrence_gradients.cu sm90a/recurrence_walk.cu)
set_target_properties(linrec_sm90a PROPERTIES CUDA_ARCHITECTURES 90a-real)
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
