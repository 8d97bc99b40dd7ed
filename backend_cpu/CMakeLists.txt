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

function(linrec_compile_for isa header)
  target_compile_definitions(linrec_${isa} PRIVATE ISA=${isa}
                             SIMD_HEADER="backend_cpu/primitives/simd/${header}.h")
  target_compile_options(linrec_${isa} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
endfunction()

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
    ops/causal_conv_strips.c
    ops/linear.c ops/linear_blocks.c ops/linear_dots.c ops/rms_norm.c ops/rms_norm_backward.c
    ops/shared_norm.c ops/token_shift.c
    scan/run_tiles.c scan/selective_scan.c scan/selective_scan_backward.c scan/wkv4.c
    scan/wkv4_backward.c
    table.c)
  linrec_compile_for(${isa} ${header} ${ARGN})
endfunction()

# AMX shares AVX-512's code. Only the forward pass's chunks are compiled again, at twice the length.
function(linrec_add_amx header)
  if("avx512" IN_LIST isas)
    linrec_add_part(linrec_amx linear_attention/chunked_delta.c linear_attention/chunked_ssd.c)
    linrec_compile_for(amx ${header} -DAMX_CHUNKS ${ARGN})
    if(LINREC_AVX512_ON_AVX2)
      target_sources(linrec_amx PRIVATE primitives/simd/amx_emulated.c)
    endif()
  endif()
endfunction()

linrec_add_isa(generic generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(linrec_cpu PRIVATE runtime/x86.c)
  linrec_add_isa(avx2 avx2 -mavx2 -mfma -mf16c)
  set(avx512 avx512 -mavx512bw -mavx512dq -mavx512bf16 -mfma -mf16c)
  if(LINREC_AVX512_ON_AVX2)
    set(avx512 generic -mavx2 -mfma -Wno-psabi -DLINREC_SIXTEEN_LANES)
  endif()
  linrec_add_isa(avx512 ${avx512})
  linrec_add_amx(${avx512})
  if(LINREC_AVX512_ON_AVX2)
    target_compile_definitions(linrec_cpu PRIVATE LINREC_AVX512_ON_AVX2)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  linrec_add_isa(neon neon)
endif()
