// The body of tile.cl for NVIDIA's mma.sync, from sm_80 on.
//
// It computes the transposed product, C^T += B^T A^T, because the instruction's result can become
// its left operand without leaving its lanes. A lane holds rows g and g + 8 of that result. They
// are taken to be columns 2 g and 2 g + 1 of C, so that a lane loads and stores whole words.
#include "backend_opencl/primitives/tile_emulated.cl"

#if TILE_BODY == TILE_PTX
#define TALL 4
#define WIDE 2
#define LANE_ROW ((TILE_LANE & 3) * 2)
#define LANE_COLUMN ((TILE_LANE >> 2) * 2)
#define ROW_STEP(r) ((r) / 2 * 8 + (r) % 2)

typedef uint4 tile_a;
typedef uint4 tile_b;

typedef struct {
    float at[8];
} tile_c;

#define AT(c, r, w) (c).at[(r) / 2 * 4 + (w) * 2 + (r) % 2]

#if !TILE_EMULATED
#define LOCAL_ADDRESS(pointer) "r"((uint)(size_t)(pointer))
#define LDMATRIX(form)                                                                             \
    __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];"    \
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                              \
                     : LOCAL_ADDRESS(panel + row_start)                                            \
                     : "memory")

INLINE uint4 load_matrices(const local ushort *panel, int row_start, bool transposed) {
    uint x[4];
    if (transposed)
        LDMATRIX(".trans");
    else
        LDMATRIX("");
    return (uint4)(x[0], x[1], x[2], x[3]);
}

INLINE void mma_sync(float *d, uint4 a, uint b_low, uint b_high) {
    __asm__ volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                     : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high));
}
#endif

// A panel is by rows, with the pieces swizzled within each 128 bytes. So cp.async moves whole
// lines, and eight rows in turn, or every other row, do not meet in a bank.
INLINE int panel_at(int columns, int row, int column) {
    const int line = (row & 15) * min(columns, 64) / 64;
    return (row * columns + column) ^ ((line ^ line >> 3) & 7) << 3;
}

// Each lane gives the start of one piece of a 16 x 16 tile.
INLINE uint4 load_pieces(const local ushort *panel, int columns, int row, int column,
                         bool transposed, int own_row, int own_piece) {
    return load_matrices(panel, row * columns + panel_at(columns, own_row, column + 8 * own_piece),
                         transposed);
}

INLINE tile_a load_a(const local ushort *panel, int columns, int row, int column) {
    return load_pieces(panel, columns, row, column, false, (TILE_LANE >> 4) * 8 + (TILE_LANE & 7),
                       TILE_LANE >> 3 & 1);
}

INLINE tile_a load_a_transposed(const local ushort *panel, int columns, int row, int column) {
    return load_pieces(panel, columns, row, column, true, TILE_LANE & 15, TILE_LANE >> 4);
}

INLINE tile_b load_b_transposed(const local ushort *panel, int columns, int row, int column) {
    return load_pieces(panel, columns, row, column, false,
                       (TILE_LANE & 7) * 2 + (TILE_LANE >> 3 & 1), TILE_LANE >> 4);
}

INLINE tile_c load_c(const local ushort *panel, int columns, int row, int column) {
    tile_c c;
    TILE_UNROLLED (r, TALL) {
        const int at = panel_at(columns, LANE_ROW + ROW_STEP(r), column + LANE_COLUMN);
        const uint word = *(const local uint *)(panel + row * columns + at);
        TILE_UNROLLED (w, WIDE)
            AT(c, r, w) = half_of(word, w);
    }
    return c;
}

INLINE tile_b to_b(tile_c c) {
    return (uint4)(round_pair(c.at[0], c.at[1]), round_pair(c.at[2], c.at[3]),
                   round_pair(c.at[4], c.at[5]), round_pair(c.at[6], c.at[7]));
}

INLINE tile_c from_b(tile_b b) {
    const uint words[4] = {b.x, b.y, b.z, b.w};
    tile_c c;
    TILE_UNROLLED (e, 8)
        c.at[e] = half_of(words[e / 2], e % 2);
    return c;
}

INLINE tile_c multiply_add(tile_a a, tile_b b, tile_c c) {
    mma_sync(c.at, b, a.x, a.y);
    mma_sync(c.at + 4, b, a.z, a.w);
    return c;
}
#endif
