// `linear` with a quantised weight, for a few tokens. It is bound by reading the codes once.
//
// A block owns ROWS rows of the weight and 16 tokens, and its warps take turns at steps of
// STREAM_STEP inputs. A lane loads 16 adjacent codes of a row straight into registers. A sum may
// take its terms in any order, so those serve as they lie for four mma.sync, provided that the
// lane has the same inputs of x. A step's sums are multiplied by their scales in f32. An f32 x is
// the sum of three bf16 terms.
//
// Registers hold too few codes to keep the memory busy, so each warp also has L2 fetch those of a
// later step. Near the end of its rows, that step belongs to the block that will take its place.
#include "backend_cuda/ops/linear_codes.cuh"

namespace {

constexpr int WARPS = 8;
constexpr int BLOCKS_DOWN = 2; // which halves the reads of x, from the cache
constexpr int ROWS = BLOCKS_DOWN * BLOCK;
constexpr int LANE_ROWS = 2 * BLOCKS_DOWN;
constexpr int LOAD_COLUMNS = 4 * PIECE; // of the four lanes that share a row
constexpr int RESIDENT = 2;             // blocks on a multiprocessor
constexpr int STEPS_AHEAD = 2;          // of the prefetches, which then fill about a third of L2
constexpr int LOADS = STREAM_STEP / LOAD_COLUMNS;

// The codes bypass L1, which is left to x.
template <bool CACHED>
DEVICE void load_piece_if(uint32_t *to, bool wanted, const void *from) {
    UNROLLED (i, 4)
        to[i] = 0;
#define LOAD_PIECE(hints)                                                                          \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global" hints                        \
                 ".v4.u32 {%0, %1, %2, %3}, [%4]; }"                                               \
                 : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])                              \
                 : "l"(from), "r"(int(wanted)))
    if constexpr (CACHED)
        LOAD_PIECE("");
    else
        LOAD_PIECE(".L1::no_allocate.L2::128B");
}

// Where a lane's rows and tokens lie. Rows past the last repeat it, and are not stored.
template <class X>
struct Sources {
    const char *codes[LANE_ROWS];
    const char *scales[LANE_ROWS];
    const X *x[2]; // null past the last token

    DEVICE Sources(const stream_call &c, int first_row, int first_token) {
        const quantised_weight &w = c.weight;
        const int column = lane_index() % 4 * PIECE;
        UNROLLED (r, LANE_ROWS) {
            const int row = min(first_row + 8 * r + row_of(0), w.rows - 1);
            codes[r] = w.codes.data + row * w.codes.strides[0] + column;
            scales[r] = element_at(w.scale, row / w.block_rows, 0, 0);
        }
        UNROLLED (t, 2) {
            const int token = first_token + 8 * t + row_of(0);
            x[t] = token < c.tokens ? element_at<X>(c.x, token / c.time, token % c.time, 0) + column
                                    : nullptr;
        }
    }
};

DEVICE bool lane_has(const quantised_weight &w, int column) {
    return column + lane_index() % 4 * PIECE < w.columns;
}

// A lane's codes and scales for one step.
struct Step {
    uint32_t words[LOADS][LANE_ROWS][4];
    PendingLoad scales[LANE_ROWS];

    template <class X>
    DEVICE void request(const quantised_weight &w, const Sources<X> &from, int column) {
        UNROLLED (r, LANE_ROWS)
            UNROLLED (n, LOADS)
                load_piece_if<false>(words[n][r], lane_has(w, column + n * LOAD_COLUMNS),
                                     from.codes[r] + column + n * LOAD_COLUMNS);
        const int64_t offset =
            column / w.block_columns * w.scale.strides[1] * float_bytes(w.scale.dtype);
        UNROLLED (r, LANE_ROWS)
            scales[r] = request_if(column < w.columns, from.scales[r] + offset, w.scale.dtype);
    }
};

// Adds the products of one load of codes with the same inputs of x.
template <class X, int32_t CODE>
DEVICE void multiply_load(Accumulator (&sums)[BLOCKS_DOWN], const uint32_t (&words)[LANE_ROWS][4],
                          const Sources<X> &from, int column, bool exists) {
    using T = std::conditional_t<std::is_same_v<X, f16>, f16, bf16>;
    constexpr int PIECES = sizeof(X);
    uint32_t x[2][4 * PIECES];
    UNROLLED (t, 2)
        UNROLLED (p, PIECES)
            load_piece_if<true>(x[t] + 4 * p, exists && from.x[t],
                                from.x[t] + column + p * PIECE / int(sizeof(X)));
    UNROLLED (k, 4) {
        Fragment codes[BLOCKS_DOWN];
        UNROLLED (b, BLOCKS_DOWN)
            UNROLLED (i, 4)
                codes[b].pair[i] = convert_pair<T, CODE>(words[2 * b + i % 2][k], i / 2);
        Accumulator rest;
        if constexpr (sizeof(X) == 4)
            UNROLLED (e, 8)
                rest.x[e] = __uint_as_float(x[e / 2 % 2][4 * k + e / 4 * 2 + e % 2]);
        UNROLLED (term, sizeof(X) == 4 ? 3 : 1) {
            Fragment tokens = {{x[0][2 * k], x[1][2 * k], x[0][2 * k + 1], x[1][2 * k + 1]}};
            if constexpr (sizeof(X) == 4) {
                tokens = pack<T>(rest);
                const Accumulator taken = unpack<T>(tokens);
                UNROLLED (e, 8)
                    rest.x[e] -= taken.x[e];
            }
            UNROLLED (b, BLOCKS_DOWN)
                multiply<T>(sums[b], codes[b], tokens);
        }
    }
}

template <class X, int32_t CODE>
DEVICE void take_step(Accumulator (&totals)[BLOCKS_DOWN], const quantised_weight &w,
                      const Step &step, const Sources<X> &from, int column) {
    Accumulator sums[BLOCKS_DOWN] = {};
    UNROLLED (n, LOADS)
        multiply_load<X, CODE>(sums, step.words[n], from, column + n * LOAD_COLUMNS,
                               lane_has(w, column + n * LOAD_COLUMNS));
    UNROLLED (r, LANE_ROWS) {
        uint32_t marks = 0;
        UNROLLED (i, 4 * LOADS)
            marks |= nan_marks<CODE>(step.words[i / 4][r][i % 4]);
        if constexpr (CODE == LR_F8_E4M3) // any of the row's four lanes may have met one
            marks = __ballot_sync(ALL_LANES, marks & NAN_MARKS) >> (lane_index() & ~3) & 15;
        const float scale = marks ? NAN : w.scale.data ? step.scales[r].value(w.scale.dtype) : 1;
        UNROLLED (n, 4) {
            const int e = r % 2 * 2 + n / 2 * 4 + n % 2;
            totals[r / 2].x[e] = fmaf(sums[r / 2].x[e], scale, totals[r / 2].x[e]);
        }
    }
}

// Adds the warps' sums in a fixed order.
DEVICE void epilogue(const stream_call &c, const Accumulator (&totals)[BLOCKS_DOWN], int first_row,
                     int first_token) {
    __shared__ float parts[WARPS][BLOCK][ROWS + 4];
    UNROLLED (b, BLOCKS_DOWN)
        UNROLLED (e, 8)
            parts[threadIdx.x / WARP][column_of(e)][b * BLOCK + row_of(e)] = totals[b].x[e];
    __syncthreads();
    const int row = first_row + int(threadIdx.x % ROWS);
    for (int t = int(threadIdx.x / ROWS); t < BLOCK; t += WARPS * WARP / ROWS) {
        const int token = first_token + t;
        if (row >= c.weight.rows || token >= c.tokens)
            return;
        float sum = load_float(element_at(c.bias, row, 0, 0), c.bias.dtype);
        UNROLLED (warp, WARPS)
            sum += parts[warp][t][threadIdx.x % ROWS];
        store_float(element_at(c.out, token / c.time, token % c.time, row), c.out.dtype, sum);
    }
}

// A lane prefetches one row's part of a step. Columns past the end continue `later_rows` below.
DEVICE void prefetch_step(const quantised_weight &w, int first_row, int later_rows, int column) {
    static_assert(ROWS == WARP);
    const int rounded = (w.columns + WARPS * STREAM_STEP - 1) & -(WARPS * STREAM_STEP);
    const int row = first_row + lane_index() + (column < rounded ? 0 : later_rows);
    column -= column < rounded ? 0 : rounded;
    if (row < w.rows && column < w.columns)
        prefetch_to_l2(w.codes.data + row * w.codes.strides[0] + column);
}

template <class X, int32_t CODE>
__global__ void __launch_bounds__(WARPS *WARP, sizeof(X) == 4 ? 1 : RESIDENT)
    stream_kernel(const __grid_constant__ stream_call c) {
    const int token_blocks = (c.tokens + BLOCK - 1) / BLOCK;
    const int first_row = int(blockIdx.x) / token_blocks * ROWS;
    const int first_token = int(blockIdx.x) % token_blocks * BLOCK;
    const int later_rows = c.multiprocessors * RESIDENT / token_blocks * ROWS;
    const int first_column = warp_index() * STREAM_STEP;
    constexpr int STRIDE = WARPS * STREAM_STEP;
    pdl_trigger();
    UNROLLED (ahead, STEPS_AHEAD)
        prefetch_step(c.weight, first_row, later_rows, first_column + ahead * STRIDE);
    const Sources<X> from(c, first_row, first_token);
    pdl_wait();

    Accumulator totals[BLOCKS_DOWN] = {};
    Step step;
#pragma unroll 1
    for (int column = first_column; column < c.weight.columns; column += STRIDE) {
        step.request(c.weight, from, column);
        prefetch_step(c.weight, first_row, later_rows, column + STEPS_AHEAD * STRIDE);
        take_step<X, CODE>(totals, c.weight, step, from, column);
    }
    epilogue(c, totals, first_row, first_token);
}

} // namespace

cudaError_t launch_linear_stream(const stream_call *c, cudaStream_t stream) {
    const auto blocks = unsigned(ceil_div(c->weight.rows, ROWS) * ceil_div(c->tokens, BLOCK));
    return with_float_type(c->x.dtype, [&](auto type) {
        return with_code_type(c->weight.codes.dtype, [&](auto code) {
            return launch_dependent(stream_kernel<decltype(type), decltype(code)::value>, blocks,
                                    WARPS * WARP, 0, stream, *c);
        });
    });
}
