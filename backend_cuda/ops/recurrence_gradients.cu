// Gradients: dq, dk and the terms of the gates' gradients, for all chunks at once. The equations
// are core/recurrence.h's.
//
// A block takes one chunk, a slab of the keys, and a share of the heads that have the same q and k.
// Every result is a sum over keys, so slabs need nothing from each other. It goes through each
// head's columns a slice at a time. M and N are summed over the heads, and meet q and k only once.
//
// A warp owns 16 tokens and half of the slab. The first half's warps also make their row of M, and
// the second's that of N. The history has u, not e, so w . e is found as
//
//     w_i . v_i - a_i k_i . S w_i - sum_{j<i} g_ij (k_i . k_j) (w_i . u_j)
//
// It is bound by memory: it reads S, dS, dO, v, u, w, q and k once, and writes dq and dk.
#include "backend_cuda/lanes.cuh"
#include "backend_cuda/ops/recurrence_gates.cuh"
#include "backend_cuda/output.cuh"
#include "backend_cuda/stored.cuh"
#include "backend_cuda/triangles.cuh"

namespace {

constexpr int WARPS = 2 * CHUNK_BLOCKS;
constexpr int THREADS = WARPS * WARP;

template <class T_, int SLAB_, bool CORRECTS_>
struct Shape {
    using T = T_;
    static constexpr int SLAB = SLAB_;
    static constexpr bool CORRECTS = CORRECTS_;
    static constexpr int SLICE = IS_F32<T> ? RECURRENCE_PRECISE_SLICE : RECURRENCE_SLICE;
    static constexpr int STRIPS = SLICE / BLOCK;
    static constexpr int TRIANGLES = CORRECTS ? 2 : 1;

    // A slice of one head.
    struct Stage {
        TileOf<T, CHUNK, SLICE> d_out;
        TileOf<T, CHUNK, SLICE> v;
        Stored<T> state[STRIPS][SLAB / BLOCK];
        Stored<T> d_state[STRIPS][SLAB / BLOCK];
        Stored<T> w[STRIPS][CHUNK_BLOCKS];
        Stored<T> u[STRIPS][CHUNK_BLOCKS];
        Gates gates;
    };

    // The stages follow it.
    struct alignas(128) Shared {
        TileOf<T, CHUNK, SLAB> q;
        TileOf<T, CHUNK, SLAB> k;
        Stored<T> overlaps[TRIANGLES][TRIANGLE]; // Q K^T and K K^T, below the diagonal
        Stored<float> sums[TRIANGLES][TRIANGLE]; // of M and N
        // Each warp's part of the GateTerms:
        float by_row[2][GateTerms::KINDS][CHUNK];
        float by_column[2][CHUNK_BLOCKS][CHUNK];
        float traces[WARPS];
    };
};

struct Task {
    span tokens;
    int64_t chunk;
    int key_head;
    int slab;
    int share;
    int first_head;
    int heads;
};

DEVICE Task find_task(const recurrence_call &c) {
    Task task;
    unsigned rest = blockIdx.x;
    task.slab = int(rest % c.slabs);
    rest /= c.slabs;
    task.share = int(rest % c.shares);
    rest /= c.shares;
    task.key_head = int(rest % (c.heads / c.group));
    task.chunk = rest / (c.heads / c.group);
    task.tokens = chunk_at(c.sequences, c.work, unsigned(task.chunk));
    const int first = int(int64_t(task.share) * c.group / c.shares);
    task.first_head = task.key_head * c.group + first;
    task.heads = int(int64_t(task.share + 1) * c.group / c.shares) - first;
    return task;
}

template <class S>
DEVICE void start_slice(const recurrence_call &c, const Task &task, int head, int slice,
                        typename S::Stage &to) {
    using T = typename S::T;
    const int thread = int(threadIdx.x);
    const int key_blocks = c.keys / BLOCK;
    const auto strip_of = [&](void *array, int blocks) {
        return stored_strip<T>(c, array, task.chunk, head, slice * S::STRIPS, blocks);
    };
    UNROLLED (m, S::STRIPS) {
        const int block = m * key_blocks + task.slab * (S::SLAB / BLOCK);
        copy_bytes<sizeof to.state[m], THREADS>(
            to.state[m], strip_of(c.history.states, key_blocks) + block, thread);
        copy_bytes<sizeof to.state[m], THREADS>(to.d_state[m],
                                                strip_of(c.d_states, key_blocks) + block, thread);
    }
    copy_bytes<sizeof to.w, THREADS>(to.w, strip_of(c.w, CHUNK_BLOCKS), thread);
    if (S::CORRECTS)
        copy_bytes<sizeof to.u, THREADS>(to.u, strip_of(c.history.u, CHUNK_BLOCKS), thread);
    copy_bytes<sizeof(Gates), THREADS>(&to.gates, &gates_of(c, task.chunk, head), thread);
    const int column = slice * S::SLICE;
    to.d_out.template fill<THREADS>(
        token_rows<T>(c.grads.out, task.tokens, head, column, c.value_dim), thread);
    to.v.template fill<THREADS>(token_rows<T>(c.args.v, task.tokens, head, column, c.value_dim),
                                thread);
}

// A value for each of this lane's two rows of a block.
struct RowSums {
    float of[2] = {};

    DEVICE void add_products(const Accumulator &a, const Accumulator &b) {
        UNROLLED (e, 8)
            of[e / 2 % 2] = fmaf(a.x[e], b.x[e], of[e / 2 % 2]);
    }

    // Adds up the lanes of each row, and writes the block's 16.
    DEVICE void store(float *to) {
        UNROLLED (r, 2) {
            of[r] += __shfl_xor_sync(ALL_LANES, of[r], 1);
            of[r] += __shfl_xor_sync(ALL_LANES, of[r], 2);
            if (lane_index() % 4 == 0)
                to[row_of(2 * r)] = of[r];
        }
    }
};

// Each shuffle halves the columns that a lane has.
DEVICE void store_column_sums(const Accumulator &a, float *to) {
    const auto halve = [](float low, float high, int distance) {
        const bool upper = lane_index() & distance;
        return (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, distance);
    };
    float sum = halve(halve(a.x[0] + a.x[2], a.x[4] + a.x[6], 16),
                      halve(a.x[1] + a.x[3], a.x[5] + a.x[7], 16), 8);
    sum += __shfl_xor_sync(ALL_LANES, sum, 4);
    if (!(lane_index() & 4))
        to[column_of(0) + lane_index() / 16 * 8 + lane_index() / 8 % 2] = sum;
}

template <class S>
class Warp {
    using T = typename S::T;
    using Stage = typename S::Stage;
    static constexpr int KEY_BLOCKS = S::SLAB / BLOCK / 2;
    using ByKey = Accumulator[1][KEY_BLOCKS];

    typename S::Shared &shared;
    const int half = warp_index() / CHUNK_BLOCKS;
    // Its block of tokens. A scheduler's two warps have rows of the triangles that add up evenly.
    const int i = half ? WARPS - 1 - warp_index() : warp_index();
    const int first_block = half * KEY_BLOCKS;
    const int row_blocks = half < S::TRIANGLES ? i + 1 : 0;

    // Over all heads, and before the norms:
    ByKey d_q = {};
    ByKey d_k = {};
    // Over one head's columns:
    ByKey by_out = {};                  // dO S^T
    ByKey by_w = {};                    // W S^T
    ByKey by_u = {};                    // U dS^T
    Accumulator row[CHUNK_BLOCKS] = {}; // of dO U^T or W U^T
    Accumulator trace = {};             // its diagonal adds up to <S, dS>
    RowSums w_by_v;

    // For ssd this is v, and beta is applied later.
    template <Side SIDE>
    static DEVICE Operand<T> load_u(const Stage &stage, int block, int m) {
        if constexpr (S::CORRECTS)
            return stage.u[m][block].template load_transposed<SIDE>();
        else
            return stage.v.template load<SIDE>(block, m);
    }

    template <class Keys>
    DEVICE Accumulator own_keys(const Keys &tile, int d) const {
        return from_operand<T>(tile.template load<LEFT>(i, first_block + d));
    }

    // The terms with S and dS.
    DEVICE void close_states(const Gates &gates, RowSums (&terms)[GateTerms::KINDS]) {
        float from_start[2];
        float to_end[2];
        const RowFactors beta(gates.beta + i * BLOCK);
        UNROLLED (r, 2) {
            const int level = gates.level[i * BLOCK + row_of(2 * r)];
            from_start[r] = decay_over(level);
            to_end[r] = decay_over(gates.level[CHUNK - 1] - level) * (S::CORRECTS ? 1 : beta.of[r]);
        }
        RowSums out_by_q;
        RowSums w_by_k;
        RowSums u_by_k;
        UNROLLED (d, KEY_BLOCKS) {
            const Accumulator k = own_keys(shared.k, d);
            out_by_q.add_products(by_out[0][d], own_keys(shared.q, d));
            u_by_k.add_products(by_u[0][d], k);
            if (S::CORRECTS)
                w_by_k.add_products(by_w[0][d], k);
            UNROLLED (e, 8) {
                const int r = e / 2 % 2;
                d_q[0][d].x[e] += from_start[r] * by_out[0][d].x[e];
                d_k[0][d].x[e] += to_end[r] * by_u[0][d].x[e];
                if (S::CORRECTS)
                    d_k[0][d].x[e] -= from_start[r] * beta.of[r] * by_w[0][d].x[e];
            }
            by_out[0][d] = by_w[0][d] = by_u[0][d] = {};
        }
        const RowFactors q_norm(gates.q_norm + i * BLOCK);
        const RowFactors k_norm(gates.k_norm + i * BLOCK);
        UNROLLED (r, 2) {
            const float recalled = from_start[r] * k_norm.of[r] * w_by_k.of[r];
            terms[GateTerms::THROUGH].of[r] =
                from_start[r] * q_norm.of[r] * out_by_q.of[r] - beta.of[r] * recalled;
            terms[GateTerms::AFTER].of[r] = to_end[r] * k_norm.of[r] * u_by_k.of[r];
            terms[GateTerms::BETA].of[r] = w_by_v.of[r] - recalled;
        }
        w_by_v = {};
    }

    // Block j of this warp's row of M or N, and its terms.
    DEVICE void close_block(const Gates &gates, int j, RowSums (&terms)[GateTerms::KINDS]) {
        const RowFactors beta(gates.beta + i * BLOCK);
        const ColumnFactors source_beta(gates.beta + j * BLOCK);
        const Accumulator overlap = shared.overlaps[half][lower(i, j)].values();
        Accumulator sum = shared.sums[half][lower(i, j)].values();
        Accumulator term;
        UNROLLED (e, 8) {
            const int to = i * BLOCK + row_of(e);
            const int from = j * BLOCK + column_of(e);
            const float decayed =
                from + half > to ? 0
                                 : row[j].x[e] * decay_over(gates.level[to] - gates.level[from]);
            const float weight = decayed * (!S::CORRECTS ? source_beta[e] : half ? -beta[e] : 1);
            sum.x[e] += weight;
            term.x[e] = weight * overlap.x[e];
            terms[GateTerms::THROUGH].of[e / 2 % 2] += term.x[e];
            if (half)
                terms[GateTerms::BETA].of[e / 2 % 2] -= decayed * overlap.x[e];
        }
        shared.sums[half][lower(i, j)].store(sum);
        store_column_sums(term, shared.by_column[half][i] + j * BLOCK);
        row[j] = {};
    }

    DEVICE void close_trace() {
        float sum = 0;
        UNROLLED (e, 8)
            sum += row_of(e) == column_of(e) ? trace.x[e] : 0;
        trace = {};
        sum = sum_over_warp(sum);
        if (lane_index() == 0)
            shared.traces[threadIdx.x / WARP] = sum;
    }

    // to += weights diag(norms) keys, for block j of the keys' tokens
    template <class Keys>
    DEVICE void add_block(ByKey &to, const Accumulator &weights, const float *norms,
                          const Keys &keys, int j) const {
        const Operand<T> left = to_operand<T>(scaled(weights, ColumnFactors(norms + j * BLOCK)));
        UNROLLED (d, KEY_BLOCKS)
            multiply<T>(to[0][d], left, keys.template load_transposed<RIGHT>(j, first_block + d));
    }

    // Takes a gradient back through its norm, which with `whole_rows` also depends on the row.
    template <class Keys>
    DEVICE void undo_norm(ByKey &gradient, const Keys &keys, const float *norms, float scale,
                          bool whole_rows, int scratch) const {
        const RowFactors norm(norms + i * BLOCK);
        UNROLLED (d, KEY_BLOCKS)
            gradient[0][d] = scaled(gradient[0][d], norm);
        if (!whole_rows)
            return;
        RowSums along;
        UNROLLED (d, KEY_BLOCKS)
            along.add_products(gradient[0][d], own_keys(keys, d));
        along.store(shared.by_row[half][scratch] + i * BLOCK);
        __syncthreads();
        const RowFactors other(shared.by_row[!half][scratch] + i * BLOCK);
        UNROLLED (r, 2)
            along.of[r] = (along.of[r] + other.of[r]) * (norm.of[r] / scale) * (norm.of[r] / scale);
        UNROLLED (d, KEY_BLOCKS) {
            const Accumulator x = own_keys(keys, d);
            UNROLLED (e, 8)
                gradient[0][d].x[e] -= along.of[e / 2 % 2] * x.x[e];
        }
    }

  public:
    DEVICE explicit Warp(typename S::Shared &memory) : shared(memory) {}

    DEVICE void open(const Gates &gates) {
        const auto &rows = half ? shared.k : shared.q;
        const RowFactors norm((half ? gates.k_norm : gates.q_norm) + i * BLOCK);
#pragma unroll 1
        for (int j = 0; j < row_blocks; j++) {
            Accumulator sum = {};
            UNROLLED (d, S::SLAB / BLOCK)
                multiply<T>(sum, rows.template load<LEFT>(i, d),
                            shared.k.template load<RIGHT>(j, d));
            sum = scaled(scaled(sum, norm), ColumnFactors(gates.k_norm + j * BLOCK));
            UNROLLED (e, 8)
                sum.x[e] = j == i && column_of(e) >= row_of(e) ? 0 : sum.x[e];
            shared.overlaps[half][lower(i, j)].store(sum);
            shared.sums[half][lower(i, j)].store(Accumulator{});
        }
    }

    DEVICE void add_slice(const Stage &stage, bool first_slab) {
        UNROLLED (m, S::STRIPS) {
            const Operand<T> d_out = stage.d_out.template load<LEFT>(i, m);
            const Operand<T> u = load_u<LEFT>(stage, i, m);
            const Operand<T> w = stage.w[m][i].template load_transposed<LEFT>();
            UNROLLED (d, KEY_BLOCKS) {
                const auto s = stage.state[m][first_block + d].template load_transposed<RIGHT>();
                const auto d_s =
                    stage.d_state[m][first_block + d].template load_transposed<RIGHT>();
                multiply<T>(by_out[0][d], d_out, s);
                multiply<T>(by_u[0][d], u, d_s);
                if (S::CORRECTS)
                    multiply<T>(by_w[0][d], w, s);
                if (d == i)
                    multiply<T>(trace, s, d_s);
            }
            const Operand<T> left = S::CORRECTS && half ? w : d_out;
            UNROLLED (j, CHUNK_BLOCKS)
                if (j < row_blocks)
                    multiply<T>(row[j], left, load_u<RIGHT>(stage, j, m));
            if (first_slab && half == (S::CORRECTS ? m : 1))
                w_by_v.add_products(from_operand<T>(w),
                                    from_operand<T>(stage.v.template load<LEFT>(i, m)));
        }
    }

    DEVICE void close_head(const Gates &gates) {
        RowSums terms[GateTerms::KINDS];
        close_states(gates, terms);
        UNROLLED (j, CHUNK_BLOCKS)
            if (j < row_blocks)
                close_block(gates, j, terms);
        close_trace();
        UNROLLED (kind, GateTerms::KINDS)
            terms[kind].store(shared.by_row[half][kind] + i * BLOCK);
    }

    DEVICE void add_triangles(const Gates &gates) {
#pragma unroll 1
        for (int j = 0; j < CHUNK_BLOCKS; j++) {
            Accumulator both = {}; // N + N^T
            if (j <= i) {
                add_block(d_q, shared.sums[0][lower(i, j)].values(), gates.k_norm, shared.k, j);
                both = shared.sums[S::TRIANGLES - 1][lower(i, j)].values();
            }
            if (j >= i) {
                add_block(d_k, shared.sums[0][lower(j, i)].transposed_values(), gates.q_norm,
                          shared.q, j);
                add(both, shared.sums[S::TRIANGLES - 1][lower(j, i)].transposed_values());
            }
            if (S::CORRECTS)
                add_block(d_k, both, gates.k_norm, shared.k, j);
        }
    }

    DEVICE void write_keys(const recurrence_call &c, const Task &task, const Gates &gates) {
        const bool whole_rows = S::CORRECTS && c.l2norm && !c.in_parts;
        const span tokens = {task.share * c.batch + task.tokens.row, task.tokens.begin + i * BLOCK,
                             task.tokens.end};
        const int key = task.slab * S::SLAB + first_block * BLOCK;
        undo_norm(d_q, shared.q, gates.q_norm, c.scale, whole_rows, 0);
        BlockWriter<T, 1, KEY_BLOCKS>(c.key_parts[0], tokens, task.key_head, key, c.key_dim)
            .store_next(d_q);
        undo_norm(d_k, shared.k, gates.k_norm, 1, whole_rows, 1);
        BlockWriter<T, 1, KEY_BLOCKS>(c.key_parts[1], tokens, task.key_head, key, c.key_dim)
            .store_next(d_k);
    }
};

// The sum over j < t <= i is one of rows less one of columns, from t on. Every decay has the trace.
template <class S>
DEVICE void write_terms(const typename S::Shared &shared, const Gates &gates, GateTerms &to) {
    const int kind = int(threadIdx.x / CHUNK);
    const int token = int(threadIdx.x % CHUNK);
    if (kind >= GateTerms::KINDS)
        return;
    float sum = shared.by_row[0][kind][token] + shared.by_row[1][kind][token];
    if (kind == GateTerms::THROUGH)
        UNROLLED (half, S::TRIANGLES)
            UNROLLED (i, CHUNK_BLOCKS)
                sum -= i >= token / BLOCK ? shared.by_column[half][i][token] : 0;
    if (kind == GateTerms::THROUGH && token == CHUNK - 1)
        UNROLLED (warp, WARPS)
            sum = fmaf(decay_over(gates.level[token]), shared.traces[warp], sum);
    to.of[kind][token] = sum;
}

template <class S>
__global__ void __launch_bounds__(THREADS, 1)
    gradients_kernel(const __grid_constant__ recurrence_call c, int stages) {
    using T = typename S::T;
    extern __shared__ __align__(128) char memory[];
    auto &shared = *reinterpret_cast<typename S::Shared *>(memory);
    auto *stage_at = reinterpret_cast<typename S::Stage *>(&shared + 1);
    const Task task = find_task(c);
    if (task.tokens.begin == task.tokens.end)
        return;
    const int key = task.slab * S::SLAB;
    shared.q.template fill<THREADS>(
        token_rows<T>(c.args.q, task.tokens, task.key_head, key, c.key_dim), threadIdx.x);
    shared.k.template fill<THREADS>(
        token_rows<T>(c.args.k, task.tokens, task.key_head, key, c.key_dim), threadIdx.x);

    Warp<S> warp(shared);
    const int slices = int(c.history.strips) / S::STRIPS;
    const int steps = task.heads * slices;
    run_stages(
        steps, stages,
        [&](int step, int at) {
            start_slice<S>(c, task, task.first_head + step / slices, step % slices, stage_at[at]);
        },
        [&](int step, int at) {
            const Gates &gates = stage_at[at].gates;
            if (step == 0)
                warp.open(gates);
            warp.add_slice(stage_at[at], task.slab == 0);
            if ((step + 1) % slices)
                return;
            warp.close_head(gates);
            __syncthreads();
            write_terms<S>(shared, gates,
                           terms_of(c, task.chunk, task.first_head + step / slices)[task.slab]);
        });
    if (!c.key_parts[0].data && !c.key_parts[1].data)
        return;
    const Gates &gates = stage_at[(steps - 1) % stages].gates;
    warp.add_triangles(gates);
    __syncthreads();
    warp.write_keys(c, task, gates);
}

template <class T, int SLAB>
cudaError_t launch_slabs(const recurrence_call &c, cudaStream_t stream) {
    const auto start = [&](auto shape) {
        using S = decltype(shape);
        constexpr int FIXED = sizeof(typename S::Shared);
        constexpr int EACH = sizeof(typename S::Stage);
        static_assert(FIXED + EACH <= 99 * 1024);
        const int stages = int(least((c.shared_bytes - FIXED) / EACH, MOST_STAGES));
        // Each block has terms in the workspace, so no device has the memory to overflow the grid.
        const auto blocks = unsigned(c.work.chunk_bound * (c.heads / c.group) * c.shares * c.slabs);
        return launch(gradients_kernel<S>, blocks, THREADS, FIXED + stages * EACH, stream, c,
                      stages);
    };
    return c.corrects ? start(Shape<T, SLAB, true>()) : start(Shape<T, SLAB, false>());
}

} // namespace

cudaError_t launch_recurrence_gradients(const recurrence_call *c, cudaStream_t stream) {
    return with_float_type(c->args.q.dtype, [&](auto type) {
        using T = decltype(type);
        if constexpr (IS_F32<T>)
            return launch_slabs<T, RECURRENCE_PRECISE_SLAB>(*c, stream);
        else
            return c->keys == MIN_TILE_KEYS ? launch_slabs<T, MIN_TILE_KEYS>(*c, stream)
                                            : launch_slabs<T, RECURRENCE_SLAB>(*c, stream);
    });
}
