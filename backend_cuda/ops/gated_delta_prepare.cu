// Prepare: T, P and the diagonals of every chunk (see gated_delta_chunked.cuh).
//
// A block takes one chunk of two heads that share a key head. One warp makes each head's T and one
// its P, wholly in registers. Row norms are the diagonals of Q Q^T and K K^T, so the l2 norm costs
// no pass. It reads q, k and the gates once, and writes one Record a chunk and head.
#include "backend_cuda/ops/gated_delta_chunked.cuh"

namespace {

constexpr int HEADS = 2;
constexpr int THREADS = 2 * HEADS * WARP;
static_assert(THREADS / WARP == CHUNK_BLOCKS, "each warp finds the norms of one block of rows");

// In a difference of running sums, a larger step would swallow the ones after it.
constexpr float LEAST_LOG_DECAY = -30;
constexpr float LOG2_E = 1.44269504F;

template <int KEYS>
struct Shared {
    Tile<CHUNK, KEYS> q;
    Tile<CHUNK, KEYS> k;
    float q_norm[CHUNK]; // with `scale`
    float k_norm[CHUNK];
    float log2_decay[HEADS][CHUNK]; // G, to base 2
    float beta[HEADS][CHUNK];
};

DEVICE float exp2_fast(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// This lane's two tokens of a gate. Past the chunk's end they are 0, which changes no state.
DEVICE float2 load_gates(const view &gate, const span &tokens, int head) {
    Arriving gates[2];
    UNROLLED (i, 2) {
        const int64_t t = tokens.begin + 2 * lane_index() + i;
        gates[i] = request_if(t < tokens.end, element_at(gate, tokens.row, t, head), gate.dtype);
    }
    return {gates[0].value(gate.dtype), gates[1].value(gate.dtype)};
}

DEVICE float2 running_log2_decay(float2 steps) {
    // Not fmaxf, which would hide a NaN.
    const float first = LOG2_E * (steps.x < LEAST_LOG_DECAY ? LEAST_LOG_DECAY : steps.x);
    const float second = LOG2_E * (steps.y < LEAST_LOG_DECAY ? LEAST_LOG_DECAY : steps.y);
    float sum = first + second;
    UNROLLED (level, 5) {
        const float below = __shfl_up_sync(ALL_LANES, sum, 1 << level);
        sum += lane_index() >= 1 << level ? below : 0;
    }
    return {sum - second, sum};
}

template <class T, int KEYS>
DEVICE void find_norms(const Tile<CHUNK, KEYS> &tile, int i, bool l2norm, float factor,
                       float *norms) {
    Accumulator squares = {};
    if (l2norm)
        UNROLLED (d, KEYS / BLOCK) {
            const Fragment rows = tile.template load<LEFT>(i, d);
            multiply<T>(squares, rows, rows);
        }
    UNROLLED (e, 8)
        if (row_of(e) == column_of(e))
            norms[i * BLOCK + row_of(e)] = l2norm ? factor * rsqrtf(squares.x[e] + 1e-6F) : factor;
}

// product = lower(rows K^T)
template <class T, int KEYS>
DEVICE void multiply_by_keys(Accumulator (&product)[TRIANGLE], const Tile<CHUNK, KEYS> &rows,
                             const Tile<CHUNK, KEYS> &k) {
#pragma unroll 2
    for (int d = 0; d < KEYS / BLOCK; d++) {
        Fragment right[CHUNK_BLOCKS];
        UNROLLED (i, CHUNK_BLOCKS) {
            right[i] = k.template load<RIGHT>(i, d);
            const Fragment left = rows.template load<LEFT>(i, d);
            UNROLLED (j, i + 1)
                multiply<T>(product[lower(i, j)], left, right[j]);
        }
    }
}

// product_ij *= row_factor_i k_norm_j Gamma_ij, and 0 above the diagonal.
template <class RowFactor>
DEVICE void weigh(Accumulator (&product)[TRIANGLE], RowFactor row_factor, const float *k_norm,
                  const float *log2_decay) {
    UNROLLED (i, CHUNK_BLOCKS) {
        const float factor[2] = {row_factor(i * BLOCK + row_of(0)),
                                 row_factor(i * BLOCK + row_of(2))};
        const RowFactors to(log2_decay + i * BLOCK);
        UNROLLED (j, i + 1) {
            const ColumnFactors from(log2_decay + j * BLOCK);
            const ColumnFactors norm(k_norm + j * BLOCK);
            UNROLLED (e, 8) {
                float &x = product[lower(i, j)].x[e];
                x *= factor[e / 2 % 2] * norm[e] * exp2_fast(to[e] - from[e]);
                if (i == j && row_of(e) < column_of(e))
                    x = 0;
            }
        }
    }
}

// (I + strict_lower(l))^-1 for one block. It starts from the inverses of the 2x2 squares on the
// diagonal, and doubles them three times by X <- X - X B X, where B joins neighbouring squares.
// This is substitution by halves; squaring L instead would explode on similar keys.
DEVICE Accumulator invert_block(const Accumulator &l) {
    Accumulator x;
    UNROLLED (e, 8) {
        const int apart = row_of(e) ^ column_of(e);
        x.x[e] = apart == 0 ? 1 : apart == 1 ? -l.x[e] : 0;
    }
    const Fragment whole = pack<f16>(l);
    UNROLLED (level, 3) {
        Fragment bridge;
        UNROLLED (i, 4)
            bridge.pair[i] =
                (row_of(2 * i) ^ column_of(2 * i)) >> level >> 1 == 1 ? whole.pair[i] : 0;
        const Fragment so_far = pack<f16>(x);
        Accumulator bridged = {}; // (B X)^T
        multiply<f16>(bridged, transpose(so_far), bridge);
        multiply<f16>(x, so_far, pack<f16>(bridged, -1));
    }
    return x;
}

// X = (I + strict_lower(L))^-1 by block substitution: X_ij = -X_ii sum_{j<=m<i} L_im X_mj. Its
// entries stay near 1 or below, so it is in f16 for either activation type, for the precision.
template <class T>
DEVICE void write_t(Coefficients &to, const Accumulator (&l)[TRIANGLE], const float *beta) {
    const auto write = [&](int i, int j, const Accumulator &x) {
        to.t[lower(i, j)].store(pack<T>(scaled(x, ColumnFactors(beta + j * BLOCK))));
    };
    Fragment below[TRIANGLE];
    UNROLLED (block, TRIANGLE)
        below[block] = pack<f16>(l[block]);

    Fragment diagonal[CHUNK_BLOCKS];
    Fragment transposed[TRIANGLE]; // of each X_ij
    UNROLLED (i, CHUNK_BLOCKS) {
        const Accumulator x = invert_block(l[lower(i, i)]);
        write(i, i, x);
        diagonal[i] = pack<f16>(x);
        transposed[lower(i, i)] = transpose(diagonal[i]);
    }
    UNROLLED (i, CHUNK_BLOCKS)
        UNROLLED (j, i) {
            Accumulator sum = {}; // transposed
            UNROLLED (m, i)
                if (m >= j)
                    multiply<f16>(sum, transposed[lower(m, j)], below[lower(i, m)]);
            const Fragment negated = pack<f16>(sum, -1);
            Accumulator x = {};
            multiply<f16>(x, diagonal[i], negated);
            write(i, j, x);
            if (i + 1 < CHUNK_BLOCKS) {
                Accumulator x_t = {};
                multiply<f16>(x_t, negated, diagonal[i]);
                transposed[lower(i, j)] = pack<f16>(x_t);
            }
        }
}

DEVICE void write_diagonals(Coefficients &to, const float *log2_decay, const float *q_norm,
                            const float *k_norm) {
    const float whole = log2_decay[CHUNK - 1];
    UNROLLED (pass, CHUNK / WARP) {
        const int i = pass * WARP + lane_index();
        const float from_start = exp2_fast(log2_decay[i]);
        to.recall[i] = -from_start * k_norm[i];
        to.query[i] = from_start * q_norm[i];
        to.carry[i] = exp2_fast(whole - log2_decay[i]) * k_norm[i];
    }
    if (lane_index() < COUNT_OF(to.decay))
        to.decay[lane_index()] = exp2_fast(whole);
}

template <class T, int KEYS>
__global__ void __launch_bounds__(THREADS, 4)
    prepare_kernel(const __grid_constant__ delta_call c, int group_blocks) {
    extern __shared__ __align__(128) char memory[];
    auto &shared = *reinterpret_cast<Shared<KEYS> *>(memory);
    const unsigned chunk_blocks = c.heads / c.group * group_blocks;
    const unsigned chunk = blockIdx.x / chunk_blocks;
    const span tokens = chunk_at(c.sequences, c.work, chunk);
    if (tokens.begin == tokens.end)
        return;
    const int key_head = int(blockIdx.x % chunk_blocks) / group_blocks;
    shared.q.template fill<THREADS>(token_rows<T>(c.q, tokens, key_head, 0, c.key_dim),
                                    threadIdx.x);
    shared.k.template fill<THREADS>(token_rows<T>(c.k, tokens, key_head, 0, c.key_dim),
                                    threadIdx.x);
    commit_copies();

    // T is more work than P, so the roles rotate to load a multiprocessor's four schedulers evenly.
    const int warp = warp_index();
    const int role = int(warp + blockIdx.x + chunk) % (2 * HEADS);
    const bool makes_t = role < HEADS;
    const int member = int(blockIdx.x % group_blocks) * HEADS + role % HEADS;
    const bool has_head = member < c.group;
    const int head = key_head * c.group + member;
    float *log2_decay = shared.log2_decay[role % HEADS];
    float *beta = shared.beta[role % HEADS];
    if (has_head && makes_t)
        reinterpret_cast<float2 *>(beta)[lane_index()] = load_gates(c.beta, tokens, head);
    else if (has_head)
        reinterpret_cast<float2 *>(log2_decay)[lane_index()] =
            running_log2_decay(load_gates(c.log_decay, tokens, head));
    await_copies<0>();
    __syncthreads();

    find_norms<T>(shared.q, warp, c.l2norm, c.scale, shared.q_norm);
    find_norms<T>(shared.k, warp, c.l2norm, 1, shared.k_norm);
    __syncthreads();
    if (!has_head)
        return;

    Accumulator product[TRIANGLE] = {};
    multiply_by_keys<T>(product, makes_t ? shared.k : shared.q, shared.k);
    const auto row_factor = [&](int i) {
        return makes_t ? beta[i] * shared.k_norm[i] : shared.q_norm[i];
    };
    weigh(product, row_factor, shared.k_norm, log2_decay);

    Record &record = record_of(c, chunk, head);
    if (makes_t) {
        write_t<T>(record.coefficients, product, beta);
        return;
    }
    UNROLLED (block, TRIANGLE)
        record.p[block].store(pack<T>(product[block]));
    write_diagonals(record.coefficients, log2_decay, shared.q_norm, shared.k_norm);
}

} // namespace

cudaError_t launch_delta_prepare(const delta_call *call, cudaStream_t stream) {
    // Each block has a record in the workspace, so no device has the memory to overflow the grid.
    const int group_blocks = int(divide_up(call->group, HEADS));
    const auto blocks =
        unsigned(call->work.chunk_bound * (call->heads / call->group) * group_blocks);
    return with_instance(*call, [&](auto type, auto keys) {
        return launch(prepare_kernel<decltype(type), keys>, blocks, THREADS, sizeof(Shared<keys>),
                      stream, *call, group_blocks);
    });
}
