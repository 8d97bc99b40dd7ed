#define _DEFAULT_SOURCE /* NOLINT(bugprone-reserved-identifier): for syscall */
#include "backend_cpu/runtime/x86.h"

#include <cpuid.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

/* A build for the tests runs the 16-lane source on AVX2, with the newer instructions emulated. */
#ifdef LINREC_AVX512_ON_AVX2
static const bool EMULATES = true;
#else
static const bool EMULATES = false;
#endif

/* Every processor with AVX2 and FMA has F16C too. */
bool has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool has_avx512(void) {
    return has_avx2() &&
           (EMULATES || (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")));
}

static bool has_avx512_bf16(void) {
    return has_avx512() && (EMULATES || __builtin_cpu_supports("avx512bf16"));
}

/* On Intel's processors, bf16 dot products are no faster than FMAs. FP8 needs VBMI beside them. */
bool has_fast_bf16_dots(void) {
    return has_avx512_bf16() &&
           (EMULATES || (__builtin_cpu_is("amd") && __builtin_cpu_supports("avx512vbmi")));
}

static bool has_amx(void) {
    const unsigned wanted = 1U << 22 | 1U << 24; /* AMX-BF16 and AMX-TILE */
    unsigned eax;
    unsigned ebx;
    unsigned ecx;
    unsigned edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & wanted) == wanted;
}

/* Linux refuses before version 5.16, and if a thread's alternate signal stack could not hold the
 * registers. */
static bool request_tile_registers(void) {
#ifdef __linux__
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
    return false;
#endif
}

bool may_use_amx(void) {
    return has_avx512_bf16() && (EMULATES || (has_amx() && request_tile_registers()));
}
