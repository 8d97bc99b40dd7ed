// What the bodies of tile.cl share: the shape of a sub-group, and bf16 in pairs.
#include "backend_opencl/primitives/prelude.cl"

#ifndef TILE_BODY
#define TILE_BODY TILE_FMA
#define TILE_LANES 16
#define TILE_EMULATED 0
#endif

#if TILE_BODY == TILE_FMA
#define PANEL_SPACE global
typedef float panel_element;
#else
#define PANEL_SPACE local
typedef ushort panel_element;
#endif

#define TILE_N (TILE_LANES == 32 ? 16 : TILE_LANES)
#define PANEL __attribute__((aligned(128)))

#if TILE_BODY == TILE_DPAS || TILE_EMULATED
#define TILE_KERNEL(items)                                                                         \
    kernel __attribute__((reqd_work_group_size(items, 1, 1), intel_reqd_sub_group_size(TILE_LANES)))
#define TILE_LANE ((int)get_sub_group_local_id())
#define TILE_GROUP ((int)get_sub_group_id())
#elif TILE_BODY == TILE_FMA && SUB_GROUPS
// A tile may span two of the device's own sub-groups.
#define TILE_KERNEL ROOMY_KERNEL
#define TILE_LANE ((int)(get_sub_group_id() * SUB_GROUPS + get_sub_group_local_id()) & 15)
#define TILE_GROUP ((int)(get_sub_group_id() * SUB_GROUPS / 16))
#else
#define TILE_KERNEL(items) kernel __attribute__((reqd_work_group_size(items, 1, 1)))
#define TILE_LANE ((int)((uint)get_local_id(0) % TILE_LANES))
#define TILE_GROUP ((int)((uint)get_local_id(0) / TILE_LANES))
#endif
#define TILE_ITEM ((uint)(TILE_GROUP * TILE_LANES + TILE_LANE))

// Real tiles must stay in registers. A CPU's compiler would take minutes over the unrolled loops.
#if TILE_BODY == TILE_PLAIN || TILE_EMULATED
#define TILE_UNROLLED(index, count)                                                                \
    _Pragma("unroll 1") for (int index = 0; index < (count); index++)
#define EACH_TILE(index, count, body)                                                              \
    TILE_UNROLLED (index, count)                                                                   \
    body
#else
#define TILE_UNROLLED UNROLLED
// Debian 12's compiler will not unroll a loop with a long body, so this writes out up to 8 steps.
// OpenCL C has no variadic macros, so any comma of the body must be within parentheses.
#define EACH_TILE(index, count, body)                                                              \
    do {                                                                                           \
        FOUR_STEPS(0, index, count, body) FOUR_STEPS(4, index, count, body)                        \
    } while (0)
#define FOUR_STEPS(n, index, count, body)                                                          \
    ONE_STEP(n, index, count, body)                                                                \
    ONE_STEP(n + 1, index, count, body)                                                            \
    ONE_STEP(n + 2, index, count, body) ONE_STEP(n + 3, index, count, body)
#define ONE_STEP(n, index, count, body)                                                            \
    if (n < (count)) {                                                                             \
        const int index = n;                                                                       \
        body;                                                                                      \
    }
#endif

// Stores of a piece go through this type, for the same reason as aligned_vec4.
typedef struct __attribute__((aligned(16))) {
    uint at[4];
} aligned_words;

// A word holds two bf16, the first in its low half.
INLINE float half_of(uint word, int which) {
    return as_float(which ? word & 0xffff0000 : word << 16);
}

#if TILE_BODY == TILE_DPAS && !TILE_EMULATED
// Debian 12's compiler has the built-ins of Intel's extensions, but does not declare them.
ushort __attribute__((overloadable)) intel_convert_bfloat16_as_ushort(float);
#endif

INLINE uint round_pair(float first, float second) {
#if TILE_BODY == TILE_PLAIN || TILE_BODY == TILE_FMA || TILE_EMULATED
    return float_to_bits(first, BF16) | float_to_bits(second, BF16) << 16;
#elif TILE_BODY == TILE_DPAS
    return as_uint((ushort2)(intel_convert_bfloat16_as_ushort(first),
                             intel_convert_bfloat16_as_ushort(second)));
#else
    uint word;
    __asm__("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
    return word;
#endif
}

#if TILE_BODY != TILE_PTX
// A lane holds one column of a B or a C.
#define TALL 16
#define WIDE 1
#define LANE_ROW 0
#define LANE_COLUMN TILE_LANE
#define ROW_STEP(r) (r)

// A panel is tiles of 16 x 16, each by rows, which is how DPAS wants an A in its registers.
INLINE int panel_at(int columns, int row, int column) {
    return (row & ~15) * columns + (column & ~15) * 16 + (row & 15) * 16 + (column & 15);
}
#endif
