linrec_add_part(
  linrec_cpu
  common/partial_sums.c common/sequences.c
  reference/attention.c reference/attention_backward.c reference/causal_conv.c reference/linear.c
  reference/reference.c reference/rms_norm.c reference/selective_scan.c reference/shared_norm.c
  reference/ssd.c reference/table.c reference/token_shift.c reference/wkv4.c
  runtime/device.c runtime/primary_thread.c runtime/threads.c)
target_link_libraries(linrec_cpu PRIVATE OpenMP::OpenMP_C)

string(TOLOWER "generic;${LINREC_CPU_ISAS}" isas)
string(REGEX MATCHALL "[^;, ]+" isas "${isas}")
foreach(isa IN LISTS isas)
  if(NOT isa MATCHES "^(generic|avx2|avx512|neon)$")
    message(FATAL_ERROR "LINREC_CPU_ISAS has ${isa}, but takes only avx2, avx512 and neon")
  endif()
endforeach()

# Compiles the vector code for one instruction set, with its SIMD header and the flags that follow.
function(linrec_add_isa isa header)
  if(NOT isa IN_LIST isas)
    target_compile_definitions(linrec_cpu PRIVATE KERNELS_${isa}=NULL)
    return()
  endif()
  target_compile_definitions(linrec_cpu PRIVATE KERNELS_${isa}=cpu_kernels_${isa})
  linrec_add_part(
    linrec_${isa}
    linear_attention/backward.c linear_attention/backward_gradients.c
    linear_attention/backward_keyed.c linear_attention/checkpoints.c linear_attention/chunked_delta.c
    linear_attention/chunked_keyed.c linear_attention/chunked_ssd.c linear_attention/decode.c
    linear_attention/decode_step.c linear_attention/forward.c linear_attention/keyed_chunk.c
    linear_attention/state_panels.c
    ops/causal_conv.c ops/causal_conv_backward.c ops/causal_conv_bands.c ops/causal_conv_history.c
    ops/linear.c ops/linear_blocks.c ops/linear_dots.c ops/rms_norm.c ops/rms_norm_backward.c
    ops/shared_norm.c ops/token_shift.c
    scan/run_tiles.c scan/selective_scan.c scan/selective_scan_backward.c scan/wkv4.c
    scan/wkv4_backward.c
    table.c)
  target_compile_definitions(linrec_${isa} PRIVATE ISA=${isa}
                             SIMD_HEADER="backend_cpu/primitives/simd/${header}.h")
  target_compile_options(linrec_${isa} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
endfunction()

linrec_add_isa(generic generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  linrec_add_isa(avx2 avx2 -mavx2 -mfma -mf16c)
  if(LINREC_AVX512_ON_AVX2)
    linrec_add_isa(avx512 generic -mavx2 -mfma -Wno-psabi -DLINREC_SIXTEEN_LANES)
    target_compile_definitions(linrec_cpu PRIVATE LINREC_AVX512_ON_AVX2)
  else()
    linrec_add_isa(avx512 avx512 -mavx512bw -mavx512dq -mavx512bf16 -mfma -mf16c)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  linrec_add_isa(neon neon)
endif()
