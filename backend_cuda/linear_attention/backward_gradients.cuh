// The arithmetic of the gradient kernel: dq, dk and the terms of the gates' gradients. The
// equations are in core/families/recurrence.h. M and N are summed over a task's heads first, and so
// are multiplied by q and k only once.
//
// A warp owns 16 tokens and half of the slab. The warps of the first half also compute their row of
// M. Those of the second compute their row of N, or for ssd the gradient of D. The checkpoints hold
// u and not e, so beta's gradient w . e is found as
//
//     w_i . v_i - a_i k_i . S w_i - sum_{j<i} g_ij (k_i . k_j) (w_i . u_j)
//
// ssd keeps no w. There it is c_j k_j . dS v_j + sum_{i>=j} g_ij (q_i . k_j) (d_out_i . v_j).
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_BACKWARD_GRADIENTS_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_BACKWARD_GRADIENTS_CUH

#include "backend_cuda/linear_attention/backward_tasks.cuh"
#include "backend_cuda/linear_attention/epilogue.cuh"
#include "backend_cuda/primitives/lanes.cuh"

// One warp's sums over the columns of one head.
template <class S>
struct HeadSums {
    using T = typename S::T;
    using Stage = typename S::Stage;
    static constexpr int KEY_BLOCKS = S::SLAB / BLOCK / 2;
    using ByKey = Accumulator[1][KEY_BLOCKS];

    const int half = warp_index() / CHUNK_BLOCKS;
    // This warp's block of tokens. The order gives the two warps of a scheduler rows of the
    // triangles whose lengths add up evenly.
    const int i = half ? SUMMING_WARPS - 1 - warp_index() : warp_index();
    const int first_block = half * KEY_BLOCKS;
    const int row_blocks = half < S::TRIANGLES ? i + 1 : 0;

    static constexpr bool SPILLS_DQ = false;

    ByKey by_out = {};                  // dO S^T
    ByKey by_w = {};                    // W S^T
    ByKey by_u = {};                    // U dS^T
    Accumulator row[CHUNK_BLOCKS] = {}; // of dO U^T or W U^T
    float trace = 0;                    // this lane's part of <S, dS>
    RowSums w_by_v;

    // Loads a block of u. For ssd it loads v, and beta is applied later.
    template <Side SIDE>
    static DEVICE Operand<T> load_u(const Stage &stage, int block, int m) {
        if constexpr (S::DELTA_RULE)
            return stage.u[m][block].template load_transposed<SIDE>();
        else
            return stage.v.template load<SIDE>(block, m);
    }

    DEVICE Operand<T> load_w(const Stage &stage, int m) const {
        if constexpr (S::DELTA_RULE)
            return stage.w[m][i].template load_transposed<LEFT>();
        else
            return {};
    }

    // Adds strip m to the two sums that need no GEMM.
    DEVICE void add_dots(const Stage &stage, int m, const Operand<T> &w, bool first_slab) {
        if (KEY_BLOCKS == CHUNK_BLOCKS || i < KEY_BLOCKS)
            trace += stage.state[m][first_block + i].lane_dot(stage.d_state[m][first_block + i]);
        if (S::DELTA_RULE && first_slab && half == m)
            w_by_v.add_products(from_operand<T>(w),
                                from_operand<T>(stage.v.template load<LEFT>(i, m)));
    }

    DEVICE void add_slice(const Stage &stage, bool first_slab) {
        UNROLLED (m, S::STRIPS) {
            const Operand<T> d_out = stage.d_out.template load<LEFT>(i, m);
            const Operand<T> u = load_u<LEFT>(stage, i, m);
            const Operand<T> w = load_w(stage, m);
            UNROLLED (d, KEY_BLOCKS) {
                const auto s = stage.state[m][first_block + d].template load_transposed<RIGHT>();
                multiply<T>(by_out[0][d], d_out, s);
                multiply<T>(by_u[0][d], u,
                            stage.d_state[m][first_block + d].template load_transposed<RIGHT>());
                if (S::DELTA_RULE)
                    multiply<T>(by_w[0][d], w, s);
            }
            const Operand<T> left = S::DELTA_RULE && half ? w : d_out;
            UNROLLED (j, CHUNK_BLOCKS)
                if (j < row_blocks)
                    multiply<T>(row[j], left, load_u<RIGHT>(stage, j, m));
            add_dots(stage, m, w, first_slab);
        }
    }
};

// Has a warp write strip m of a slice's part of D's gradient, which is the diagonal of dO^T V.
template <class S>
DEVICE void write_skips(const attention_call &c, const Task &task, int head, int slice, int m,
                        const typename S::Stage &stage) {
    if (!c.sums_skips || task.slab || m >= S::STRIPS)
        return;
    Accumulator sum = {};
    UNROLLED (j, CHUNK_BLOCKS)
        multiply<typename S::T>(sum, stage.d_out.template load_transposed<LEFT>(j, m),
                                stage.v.template load_transposed<RIGHT>(j, m));
    const int first = slice * S::SLICE + m * BLOCK;
    float *to = skips_of(c, task.chunk, head) + first;
    for_own_diagonal(diagonal_of(sum), [&](int row, float skip) {
        if (first + row < c.value_dim)
            to[row] = skip;
    });
}

// Returns the task's tokens from block i on, in `key_parts`.
DEVICE span key_part_tokens(const attention_call &c, const Task &task, int i) {
    return {task.share * c.batch + task.tokens.row, task.tokens.begin + i * BLOCK, task.tokens.end};
}

template <class S, class Head = HeadSums<S>>
class SummingWarp : Head {
    using Head::by_out, Head::by_u, Head::by_w, Head::row, Head::trace, Head::w_by_v;
    using Head::first_block, Head::half, Head::i, Head::KEY_BLOCKS, Head::row_blocks;
    using T = typename S::T;
    using Stage = typename S::Stage;
    using ByKey = typename Head::ByKey;

    const attention_call &c;
    const Task &task;
    typename S::Shared &shared;
    // These are summed over all heads, and do not have the norms yet.
    ByKey d_q = {};
    ByKey d_k = {};
    // Where d_q waits between heads, if the registers have no room for it.
    LaneOrderedSum *const spilled;

    template <class Keys>
    DEVICE Accumulator own_keys(const Keys &tile, int d) const {
        return from_operand<T>(tile.template load<LEFT>(i, first_block + d));
    }

    // Finishes a head's terms that involve S and dS.
    DEVICE void close_states(const Gates &gates, bool first, RowSums (&terms)[GateTerms::KINDS]) {
        float from_start[2];
        float to_end[2];
        float on_u[2];
        const RowFactors beta(gates.beta + i * BLOCK);
        UNROLLED (r, 2) {
            const int level = gates.level[i * BLOCK + row_of(2 * r)];
            from_start[r] = decay_over(level);
            to_end[r] = decay_over(gates.level[CHUNK - 1] - level);
            on_u[r] = S::DELTA_RULE ? to_end[r] : to_end[r] * beta.of[r];
        }
        RowSums out_by_q;
        RowSums w_by_k;
        RowSums u_by_k;
        UNROLLED (d, KEY_BLOCKS) {
            const Accumulator k = own_keys(shared.k, d);
            out_by_q.add_products(by_out[0][d], own_keys(shared.q, d));
            u_by_k.add_products(by_u[0][d], k);
            if (S::DELTA_RULE)
                w_by_k.add_products(by_w[0][d], k);
            if (Head::SPILLS_DQ)
                d_q[0][d] = first ? Accumulator{} : spilled[d].load();
            UNROLLED (e, 8) {
                const int r = e / 2 % 2;
                d_q[0][d].x[e] += from_start[r] * by_out[0][d].x[e];
                d_k[0][d].x[e] += on_u[r] * by_u[0][d].x[e];
                if (S::DELTA_RULE)
                    d_k[0][d].x[e] -= from_start[r] * beta.of[r] * by_w[0][d].x[e];
            }
            if (Head::SPILLS_DQ)
                spilled[d].store(d_q[0][d]);
            by_out[0][d] = by_w[0][d] = by_u[0][d] = {};
        }
        const RowFactors q_norm(gates.q_norm + i * BLOCK);
        const RowFactors k_norm(gates.k_norm + i * BLOCK);
        UNROLLED (r, 2) {
            const float recalled = from_start[r] * k_norm.of[r] * w_by_k.of[r];
            terms[GateTerms::THROUGH].of[r] =
                from_start[r] * q_norm.of[r] * out_by_q.of[r] - beta.of[r] * recalled;
            const float written = k_norm.of[r] * u_by_k.of[r];
            terms[GateTerms::AFTER].of[r] = on_u[r] * written;
            terms[GateTerms::BETA].of[r] =
                S::DELTA_RULE ? w_by_v.of[r] - recalled : to_end[r] * written;
        }
        w_by_v = {};
    }

    // Finishes block j of this warp's row of M or N, and its gate terms.
    DEVICE void close_block(const Gates &gates, int j, RowSums (&terms)[GateTerms::KINDS]) {
        const RowFactors beta(gates.beta + i * BLOCK);
        const ColumnFactors source_beta(gates.beta + j * BLOCK);
        const Accumulator gram = shared.grams[half][lower(i, j)].values();
        Accumulator sum = shared.sums[half][lower(i, j)].values();
        Accumulator term;
        UNROLLED (e, 8) {
            const int to = i * BLOCK + row_of(e);
            const int from = j * BLOCK + column_of(e);
            const float decayed =
                from + half > to ? 0
                                 : row[j].x[e] * decay_over(gates.level[to] - gates.level[from]);
            const float factor = !S::DELTA_RULE ? source_beta[e] : half ? -beta[e] : 1;
            const float product = decayed * gram.x[e];
            const float earlier = from < to ? product : 0;
            sum.x[e] += decayed * factor;
            term.x[e] = S::DELTA_RULE ? earlier * factor : earlier;
            terms[GateTerms::THROUGH].of[e / 2 % 2] += earlier * factor;
            if (S::DELTA_RULE ? half : from == to)
                terms[GateTerms::BETA].of[e / 2 % 2] += S::DELTA_RULE ? -product : product;
        }
        shared.sums[half][lower(i, j)].store(sum);
        store_column_sums(term, shared.parts.by_column[half][i] + j * BLOCK);
    }

    DEVICE void close_trace() {
        const float sum = sum_over_warp(trace);
        trace = 0;
        if (lane_index() == 0)
            shared.parts.traces[threadIdx.x / WARP] = sum;
    }

    // Computes to += weights diag(norms) keys, for block j of the keys' tokens.
    template <class Keys>
    DEVICE void add_block(ByKey &to, const Accumulator &weights, const float *norms,
                          const Keys &keys, int j) const {
        const Operand<T> left = to_operand<T>(scaled(weights, ColumnFactors(norms + j * BLOCK)));
        UNROLLED (d, KEY_BLOCKS)
            multiply<T>(to[0][d], left, keys.template load_transposed<RIGHT>(j, first_block + d));
    }

    // Takes a gradient back through its norm. With `whole_rows` this includes the norm's own
    // dependence on the row.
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
        along.store(shared.parts.by_row[half][scratch] + i * BLOCK);
        named_barrier<SUMMING_THREADS>();
        const RowFactors other(shared.parts.by_row[!half][scratch] + i * BLOCK);
        UNROLLED (r, 2)
            along.of[r] = (along.of[r] + other.of[r]) * (norm.of[r] / scale) * (norm.of[r] / scale);
        UNROLLED (d, KEY_BLOCKS) {
            const Accumulator x = own_keys(keys, d);
            UNROLLED (e, 8)
                gradient[0][d].x[e] -= along.of[e / 2 % 2] * x.x[e];
        }
    }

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
                sum.x[e] = j == i && column_of(e) + S::DELTA_RULE > row_of(e) ? 0 : sum.x[e];
            shared.grams[half][lower(i, j)].store(sum);
            shared.sums[half][lower(i, j)].store(Accumulator{});
        }
    }

    DEVICE void close_head(const Gates &gates, bool first) {
        RowSums terms[GateTerms::KINDS];
        close_states(gates, first, terms);
        UNROLLED (j, CHUNK_BLOCKS) {
            if (j < row_blocks)
                close_block(gates, j, terms);
            row[j] = {};
        }
        close_trace();
        UNROLLED (kind, GateTerms::KINDS)
            terms[kind].store(shared.parts.by_row[half][kind] + i * BLOCK);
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
            if (S::DELTA_RULE)
                add_block(d_k, both, gates.k_norm, shared.k, j);
        }
    }

    DEVICE void write_keys(const Gates &gates) {
        const bool whole_rows = S::DELTA_RULE && c.l2norm && !c.in_parts;
        const span tokens = key_part_tokens(c, task, i);
        const int key = task.slab * S::SLAB + first_block * BLOCK;
        undo_norm(d_q, shared.q, gates.q_norm, c.scale, whole_rows, 0);
        BlockWriter<T, 1, KEY_BLOCKS>(c.key_parts[0], tokens, task.key_head, key, c.key_dim)
            .store_next(d_q);
        undo_norm(d_k, shared.k, gates.k_norm, 1, whole_rows, 1);
        BlockWriter<T, 1, KEY_BLOCKS>(c.key_parts[1], tokens, task.key_head, key, c.key_dim)
            .store_next(d_k);
    }

  public:
    DEVICE SummingWarp(const attention_call &call, const Task &own, typename S::Shared &memory,
                       LaneOrderedSum *room = nullptr)
        : c(call), task(own), shared(memory), spilled(room) {}

    // Processes one slice. Only a head's last slice needs q and k.
    DEVICE void take(int head, int slice, const Stage &stage) {
        Head::add_slice(stage, task.slab == 0);
        if (!S::DELTA_RULE && half)
            write_skips<S>(c, task, head, slice, i, stage);
        if (slice + 1 < S::slices(c))
            return;
        if (head == task.first_head)
            open(stage.gates);
        named_barrier<SUMMING_THREADS>();
        close_head(stage.gates, head == task.first_head);
        named_barrier<SUMMING_THREADS>();
        write_terms<S::DELTA_RULE>(shared.parts, stage.gates, threadIdx.x,
                                   terms_of(c, task.chunk, head)[task.slab]);
    }

    // Writes dq and dk. `last` must still hold the task's last slice.
    DEVICE void finish(const Stage &last) {
        if (!c.key_parts[0].data && !c.key_parts[1].data)
            return;
        if (Head::SPILLS_DQ)
            UNROLLED (d, KEY_BLOCKS)
                d_q[0][d] = spilled[d].load();
        add_triangles(last.gates);
        named_barrier<SUMMING_THREADS>();
        write_keys(last.gates);
    }
};

// A chunk without tokens only has to zero its part of D's gradient.
template <int THREADS>
DEVICE void clear_skips(const attention_call &c, const Task &task) {
    if (c.sums_skips && task.slab == 0)
        for (int64_t at = threadIdx.x % THREADS; at < int64_t(task.heads) * c.value_dim;
             at += THREADS)
            skips_of(c, task.chunk, task.first_head)[at] = 0;
}

#endif
