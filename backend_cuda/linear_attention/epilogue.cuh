// The epilogue of the mma.sync kernels: writes accumulators whose rows are tokens to one head of an
// output. The output has type T or f32, and may also be f16 if T is f32.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_EPILOGUE_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_EPILOGUE_CUH

#include "backend_cuda/primitives/tile.cuh"

// Writes DOWN x ACROSS blocks at a time, down a span of tokens and from `column` on. It drops
// whatever lies past the tokens or past `columns`, and everything if the output is absent.
template <class T, int DOWN, int ACROSS>
class BlockWriter {
    using Blocks = Accumulator[DOWN][ACROSS];
    static constexpr bool NARROW = sizeof(T) == 2;
    using Narrow = std::conditional_t<NARROW, T, f16>;

    const view &out;
    // This lane's next row, at the first column of the first block.
    char *row;
    int64_t eight_rows;
    int64_t rows_left;
    int columns_left;
    bool by_vec4s;

    // Neighbouring lanes trade pairs, so that each has four adjacent elements and every sector is
    // written whole. The stores are predicated by hand, or each would wait for its own shuffle.
    DEVICE void store_vec4s(const Blocks &blocks, int rows) {
        const bool odd = lane_index() % 2;
        const int column = lane_index() % 4 / 2 * 4 + odd * 8;
        UNROLLED (eighth, 2 * DOWN) {
            UNROLLED (m, ACROSS) {
                const float *x = blocks[eighth / 2][m].x + eighth % 2 * 2;
                const uint32_t left = pack_pair<T>(x[0], x[1]);
                const uint32_t right = pack_pair<T>(x[4], x[5]);
                const uint32_t traded = __shfl_xor_sync(ALL_LANES, odd ? left : right, 1);
                const bool exists = (8 * eighth < rows) & (m * BLOCK + column < columns_left);
                store_pair_if(exists, row + (m * BLOCK + column) * sizeof(T),
                              {odd ? traded : left, odd ? right : traded});
            }
            row += eight_rows;
        }
    }

    DEVICE void store_elements(const Blocks &blocks, int rows) {
        const int bytes = float_bytes(out.dtype);
        UNROLLED (eighth, 2 * DOWN) {
            UNROLLED (m, ACROSS)
                UNROLLED (i, 4) {
                    const int e = i % 2 + i / 2 * 4;
                    const int column = m * BLOCK + column_of(e);
                    const float x = blocks[eighth / 2][m].x[e + eighth % 2 * 2];
                    store_bits_if((8 * eighth < rows) & (column < columns_left),
                                  row + column * bytes, out.dtype,
                                  bytes == 2 ? pack_pair<Narrow>(x, 0) : __float_as_uint(x));
                }
            row += eight_rows;
        }
    }

  public:
    DEVICE BlockWriter(const view &output, const span &tokens, int head, int column, int columns)
        : out(output), row(element_at(out, tokens.row, tokens.begin + row_of(0), head, column)),
          eight_rows(8 * out.strides[1] * float_bytes(out.dtype)),
          rows_left(out.data ? tokens.end - tokens.begin - row_of(0) : 0),
          columns_left(columns - column),
          by_vec4s(NARROW && out.dtype != LR_F32 && columns % 4 == 0 && out.alignment >= 8) {}

    DEVICE void store_next(const Blocks &blocks) {
        const int rows = int(min64(rows_left, DOWN * BLOCK));
        rows_left -= DOWN * BLOCK;
        if (by_vec4s)
            store_vec4s(blocks, rows);
        else
            store_elements(blocks, rows);
    }

    // Skips a multiple of eight tokens.
    DEVICE void skip(int tokens) {
        row += tokens / 8 * eight_rows;
        rows_left -= tokens;
    }
};

#endif
