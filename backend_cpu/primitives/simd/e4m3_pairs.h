/* FP8 codes as operands of bf16 dot products, a cache line at a time. bf16 holds every E4M3 value
 * exactly. Each of its two bytes is looked up in a table of the 128 magnitudes. */
#ifndef BACKEND_CPU_PRIMITIVES_SIMD_E4M3_PAIRS_H
#define BACKEND_CPU_PRIMITIVES_SIMD_E4M3_PAIRS_H

#include "backend_cpu/primitives/simd/codes.h"

enum { E4M3_MAGNITUDES = 128, LOOKED_UP_CODES = 4 * LANES };

typedef struct {
    _Alignas(vec) uint8_t low[E4M3_MAGNITUDES];
    _Alignas(vec) uint8_t high[E4M3_MAGNITUDES];
} e4m3_table;

/* The values are those of vec_load_codes. */
static inline void fill_e4m3_table(e4m3_table *table) {
    for (int code = 0; code < E4M3_MAGNITUDES; code++) {
        const uint16_t value = to_bf16(from_e4m3((uint8_t)code) / code_unit(LR_F8_E4M3));
        table->low[code] = (uint8_t)value;
        table->high[code] = (uint8_t)(value >> 8);
    }
}

#ifdef __AVX512BF16__
/* This instruction of AVX512-VBMI ignores the top bit of each index. It is written as assembly,
 * because the compiler's flag would allow VBMI in code that older processors run. */
INLINE __m512i look_up_bytes(const uint8_t table[E4M3_MAGNITUDES], __m512i indices) {
    __asm__("vpermi2b %2, %1, %0"
            : "+v"(indices)
            : "v"(_mm512_load_si512(table)), "v"(_mm512_load_si512(table + sizeof(vec))));
    return indices;
}

/* Unpacking works within each 16 bytes, so the codes are first put in the order that undoes that.
 */
INLINE vec_pair vec_look_up_e4m3(const e4m3_table *table, const int8_t *from) {
    const __m512i codes = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7),
                                                   _mm512_loadu_si512(from));
    const __m512i low = look_up_bytes(table->low, codes);
    const __m512i high = look_up_bytes(table->high, codes) | (codes & _mm512_set1_epi8(INT8_MIN));
    return (vec_pair){{(vec)_mm512_unpacklo_epi8(low, high), (vec)_mm512_unpackhi_epi8(low, high)}};
}
#else /* emulated, to test the 16-lane source on other processors */
INLINE vec_pair vec_look_up_e4m3(const e4m3_table *table, const int8_t *from) {
    union {
        uint16_t values[LOOKED_UP_CODES];
        vec_pair words;
    } all = {{0}};
    for (int i = 0; i < LOOKED_UP_CODES; i++) {
        const int magnitude = from[i] & 0x7f;
        all.values[i] =
            (uint16_t)((table->high[magnitude] | (from[i] & 0x80)) << 8 | table->low[magnitude]);
    }
    return all.words;
}
#endif

/* The same for at most `count` codes. The other lanes load as 0. */
INLINE vec_pair vec_look_up_some_e4m3(const e4m3_table *table, const int8_t *from, int64_t count) {
    if (__builtin_expect(count >= LOOKED_UP_CODES, 1))
        return vec_look_up_e4m3(table, from);
    int8_t few[LOOKED_UP_CODES] = {0};
    memcpy(few, from, (size_t)count);
    return vec_look_up_e4m3(table, few);
}

#endif
