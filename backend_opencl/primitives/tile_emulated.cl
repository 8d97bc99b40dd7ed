// The matrix instructions, lane for lane, for a device that has Intel's sub-groups but no matrix
// units. With these, the bodies of tile.cl run unchanged on Intel's CPU runtime.
#include "backend_opencl/primitives/tile_lanes.cl"

#if TILE_EMULATED && TILE_BODY == TILE_DPAS
// From cl_intel_subgroup_matrix_multiply_accumulate. Component m of `a` and of `c` is row m. A lane
// holds its own column of `b` and `c`. It holds one column of `a` at 16 lanes, and two at 8.
static float8 emulated_dpas(int8 a, int8 b, float8 c) {
    TILE_UNROLLED (k, 16) {
        const float factor = half_of(b[k / 2], k % 2);
        const int8 column = intel_sub_group_shuffle(a, TILE_LANES == 8 ? k / 2 : k);
        c += factor * as_float8(TILE_LANES == 8 && k % 2 ? column & ~0xffff : column << 16);
    }
    return c;
}
#define intel_sub_group_bf16_bf16_matrix_mad_k16(a, b, c) emulated_dpas(convert_int8(a), b, c)

static ushort8 emulated_conversion(float8 x) {
    ushort8 rounded;
    TILE_UNROLLED (i, 8)
        rounded[i] = (ushort)float_to_bits(x[i], BF16);
    return rounded;
}
#define intel_convert_bfloat168_as_ushort8 emulated_conversion

// From cl_intel_subgroup_local_block_io. Component i of lane l is element i TILE_LANES + l.
#define EMULATED_BLOCK_READ(name, type)                                                            \
    static type##8 name(const local type *block) {                                                 \
        type parts[8];                                                                             \
        UNROLLED (i, 8)                                                                            \
            parts[i] = block[i * TILE_LANES + TILE_LANE];                                          \
        return vload8(0, parts);                                                                   \
    }
EMULATED_BLOCK_READ(emulated_read_words, uint)
EMULATED_BLOCK_READ(emulated_read_halves, ushort)
#define intel_sub_group_block_read8 emulated_read_words
#define intel_sub_group_block_read_us8 emulated_read_halves
#endif

#if TILE_EMULATED && TILE_BODY == TILE_PTX
// From the PTX manual. Lanes 8 m to 8 m + 7 give the rows of matrix m. Lane 4 g + t receives
// columns 2 t and 2 t + 1 of row g of each matrix, or of its transpose.
static uint4 load_matrices(const local ushort *panel, int row_start, bool transposed) {
    const int g = TILE_LANE / 4;
    uint words[4] = {0, 0, 0, 0};
    TILE_UNROLLED (n, 8) {
        const int along = TILE_LANE % 4 * 2 + n % 2;
        const int start = intel_sub_group_shuffle(row_start, n / 2 * 8 + (transposed ? along : g));
        words[n / 2] |= (uint)panel[start + (transposed ? g : along)] << n % 2 * 16;
    }
    return vload4(0, words);
}

// mma.m16n8k16 with the fragments of that manual.
static void mma_sync(float *d, uint4 a, uint b_low, uint b_high) {
    const int quad = TILE_LANE & ~3;
    TILE_UNROLLED (t, 4) {
        const uint4 left = intel_sub_group_shuffle(a, quad + t);
        TILE_UNROLLED (n, 4) {
            const int owner = (TILE_LANE % 4 * 2 + n % 2) * 4 + t;
            const uint2 right = intel_sub_group_shuffle((uint2)(b_low, b_high), owner);
            const uint2 row = n / 2 ? left.yw : left.xz;
            TILE_UNROLLED (h, 2)
                d[n] += half_of(row.x, h) * half_of(right.x, h) +
                        half_of(row.y, h) * half_of(right.y, h);
        }
    }
}
#endif
