linrec_add_part(
  linrec_cpu
  cpu.c deputy.c fold.c sequences.c threads.c reference/reference.c reference/causal_conv.c
  reference/gated_delta.c reference/linear.c reference/recurrence.c reference/rms_norm.c
  reference/selective_scan.c reference/ssd.c reference/token_shift.c reference/wkv4.c)
target_link_libraries(linrec_cpu PRIVATE OpenMP::OpenMP_C)

# Compiles the vector code for one instruction set, with simd/HEADER.h and the flags that follow.
function(linrec_add_isa isa header)
  linrec_add_part(
    linrec_${isa}
    kernels.c states.c steps.c strips.c ops/causal_conv.c ops/causal_conv_backward.c
    ops/gated_delta.c ops/gated_delta_chunked.c ops/gated_delta_recurrent.c
    ops/linear.c ops/recurrence.c ops/recurrence_advance.c ops/recurrence_retreat.c
    ops/rms_norm.c ops/rms_norm_backward.c
    ops/selective_scan.c ops/selective_scan_backward.c
    ops/ssd.c ops/ssd_chunked.c ops/ssd_recurrent.c ops/token_shift.c
    ops/wkv4.c ops/wkv4_backward.c)
  target_compile_definitions(linrec_${isa} PRIVATE ISA=${isa}
                                                   SIMD_HEADER="backend_cpu/simd/${header}.h")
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
