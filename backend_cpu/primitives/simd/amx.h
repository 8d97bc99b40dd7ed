/* Intel's Advanced Matrix Extensions (AMX), as one block product. Four tile registers hold
 * 32 x 32 sums in f32, two hold 32 rows of A, and two hold 32 columns of B. The operands are pairs
 * of bf16, in the layout of bf16_dots.h.
 *
 * The instructions are written as assembly, because GCC's intrinsics do not tell the compiler that
 * they read memory. Without AVX-512 they are emulated, for the tests. */
#ifndef BACKEND_CPU_PRIMITIVES_SIMD_AMX_H
#define BACKEND_CPU_PRIMITIVES_SIMD_AMX_H

#include <stdint.h>

enum {
    /* A tile register has this many rows, each of as many 32-bit words. */
    AMX_SIDE = 16,
    AMX_BLOCK = 2 * AMX_SIDE,
    AMX_REGISTERS = 8,
};

/* The operand of LDTILECFG and STTILECFG. Palette 0 means that the thread has no tiles. */
typedef struct {
    _Alignas(64) uint8_t palette;
    uint8_t start_row;
    uint8_t reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} amx_configuration;

#ifdef __AVX512BF16__
static inline void amx_load_configuration(const amx_configuration *from) {
    __asm__ volatile("ldtilecfg %0" : : "m"(*from));
}

static inline void amx_store_configuration(amx_configuration *to) {
    __asm__ volatile("sttilecfg %0" : "=m"(*to));
}

#define TILEZERO(tmm) __asm__ volatile("tilezero %%tmm" #tmm : :)
#define TILELOADD(tmm, from, pitch)                                                                \
    __asm__ volatile("tileloadd (%0,%1,4), %%tmm" #tmm : : "r"(from), "r"(pitch) : "memory")
#define TILESTORED(tmm, to, pitch)                                                                 \
    __asm__ volatile("tilestored %%tmm" #tmm ", (%0,%1,4)" : : "r"(to), "r"(pitch) : "memory")
#define TDPBF16PS(sum, a, b) __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #sum : :)
#else
void emulated_amx_load_configuration(const amx_configuration *from);
void emulated_amx_store_configuration(amx_configuration *to);
void emulated_amx_zero(int tmm);
void emulated_amx_load(int tmm, const float *from, int64_t pitch);
void emulated_amx_store(int tmm, float *to, int64_t pitch);
void emulated_amx_dot(int sum, int a, int b);

#define amx_load_configuration emulated_amx_load_configuration
#define amx_store_configuration emulated_amx_store_configuration
#define TILEZERO emulated_amx_zero
#define TILELOADD emulated_amx_load
#define TILESTORED emulated_amx_store
#define TDPBF16PS emulated_amx_dot
#endif

/* Configures this thread's tile registers, and keeps the application's configuration in `own`.
 * amx_load_configuration(own) restores that, or releases the registers if there was none. */
static inline void amx_configure(amx_configuration *own) {
    amx_configuration whole = {.palette = 1};
    for (int tmm = 0; tmm < AMX_REGISTERS; tmm++) {
        whole.row_bytes[tmm] = AMX_SIDE * sizeof(float);
        whole.rows[tmm] = AMX_SIDE;
    }
    amx_store_configuration(own);
    amx_load_configuration(&whole);
}

static inline void amx_zero_sums(void) {
    TILEZERO(0);
    TILEZERO(1);
    TILEZERO(2);
    TILEZERO(3);
}

static inline void amx_load_sums(const float *from, int64_t pitch) {
    TILELOADD(0, from, pitch);
    TILELOADD(1, from + AMX_SIDE, pitch);
    TILELOADD(2, from + AMX_SIDE * pitch, pitch);
    TILELOADD(3, from + AMX_SIDE * pitch + AMX_SIDE, pitch);
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the assembly writes */
static inline void amx_store_sums(float *to, int64_t pitch) {
    TILESTORED(0, to, pitch);
    TILESTORED(1, to + AMX_SIDE, pitch);
    TILESTORED(2, to + AMX_SIDE * pitch, pitch);
    TILESTORED(3, to + AMX_SIDE * pitch + AMX_SIDE, pitch);
}

/* Adds a b to the sums, where a is [AMX_BLOCK, AMX_SIDE] and b is [AMX_SIDE, AMX_BLOCK] words. */
static inline void amx_multiply(const float *a, int64_t a_pitch, const float *b, int64_t b_pitch) {
    TILELOADD(4, a, a_pitch);
    TILELOADD(6, b, b_pitch);
    TDPBF16PS(0, 4, 6);
    TILELOADD(7, b + AMX_SIDE, b_pitch);
    TDPBF16PS(1, 4, 7);
    TILELOADD(5, a + AMX_SIDE * a_pitch, a_pitch);
    TDPBF16PS(2, 5, 6);
    TDPBF16PS(3, 5, 7);
}

#endif
