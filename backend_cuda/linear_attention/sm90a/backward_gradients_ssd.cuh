// ssd's arithmetic in the gradient kernel on Hopper, for a whole slab of keys. It finds what
// ../backward_gradients.cuh does, but ssd has only one triangle and many heads in a group, so the
// work of each head is divided differently.
//
// The first warpgroup sums dq and the second dk, each over all the keys. Each also has half the
// columns of M, which it sums over the heads in registers. A head then takes one barrier.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_SM90A_BACKWARD_GRADIENTS_SSD_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_SM90A_BACKWARD_GRADIENTS_SSD_CUH

#include "backend_cuda/linear_attention/backward_gradients.cuh"
#include "backend_cuda/primitives/wgmma.cuh"

template <class S>
class SsdSummingWarp {
    using T = typename S::T;
    using Stage = typename S::Stage;
    static constexpr int KEY_BLOCKS = S::SLAB / BLOCK;
    static constexpr int OWN_BLOCKS = CHUNK_BLOCKS / 2; // of a row of M

    const attention_call &c;
    const Task &task;
    typename S::Shared &shared;
    // Double-buffered, so that a head can write its parts while the last head's are being read.
    TermParts *parts = &shared.parts;
    TermParts *other_parts;

    const bool sums_dk = warp_index() >= GROUP_WARPS;
    // This warp's block of tokens, in the order of HeadSums.
    const int i = sums_dk ? SUMMING_WARPS - 1 - warp_index() : warp_index();
    const int first_block = sums_dk * OWN_BLOCKS;

    // Of one head:
    Sums by_state[S::SLAB / PANEL] = {}; // dO S^T, or V dS^T
    Accumulator row[OWN_BLOCKS] = {};    // of dO V^T
    Accumulator trace = {};              // its diagonal adds up to this warp's part of <S, dS>
    // Of all heads, without the norms:
    Accumulator gradient[1][KEY_BLOCKS] = {};
    Accumulator m[OWN_BLOCKS] = {};
    Fragment gram[OWN_BLOCKS] = {}; // Q K^T

    DEVICE const auto &own_keys() const {
        return sums_dk ? shared.k : shared.q;
    }

    DEVICE void pin_sums() {
        for (Sums &panel : by_state)
            pin(panel);
        pin(row);
    }

    DEVICE void add_slice(const Stage &stage, Start start) {
        constexpr int EIGHT_ROWS = 8 * S::SLICE * sizeof(T);
        const auto &state = sums_dk ? stage.d_state : stage.state;
        const char *v = stage.v.bytes + first_block * 2 * EIGHT_ROWS;
        Fragment d_out[S::STRIPS];
        Fragment left[S::STRIPS];
        UNROLLED (n, S::STRIPS) {
            d_out[n] = stage.d_out.template load<LEFT>(i, n);
            left[n] = (sums_dk ? stage.v : stage.d_out).template load<LEFT>(i, n);
            pin(d_out[n]);
            pin(left[n]);
        }
        pin_sums();
        wgmma_fence();
        UNROLLED (n, S::STRIPS) {
            UNROLLED (h, S::SLAB / PANEL)
                issue_wgmma<T, PLAIN>(by_state[h], left[n], describe(state[n][h * PANEL_BLOCKS]),
                                      n ? FROM_SUMS : start);
            issue_narrow_wgmma<T, OWN_BLOCKS, TRANSPOSED>(
                row, d_out[n],
                describe(v + n * BLOCK * sizeof(T), IN_64_BYTES, EIGHT_ROWS, EIGHT_ROWS),
                n ? FROM_SUMS : start);
        }
        wgmma_commit();
    }

    // Returns the block of keys that is this warp's part of <S, dS>.
    DEVICE int trace_block() const {
        static_assert(KEY_BLOCKS == SUMMING_WARPS);
        return sums_dk * CHUNK_BLOCKS + i;
    }

    DEVICE void add_trace(const Stage &stage) {
        UNROLLED (n, S::STRIPS)
            multiply<T>(trace, stage.state[n][trace_block()].load_permuted(),
                        stage.d_state[n][trace_block()].load_permuted());
    }

    DEVICE void open(const Gates &gates) {
        UNROLLED (n, OWN_BLOCKS) {
            const int j = first_block + n;
            Accumulator sum = {};
#pragma unroll 2
            for (int d = 0; d < KEY_BLOCKS; d++)
                multiply<T>(sum, shared.q.template load<LEFT>(i, d),
                            shared.k.template load<RIGHT>(j, d));
            gram[n] = pack<T>(scaled(scaled(sum, RowFactors(gates.q_norm + i * BLOCK)),
                                     ColumnFactors(gates.k_norm + j * BLOCK)));
        }
    }

    // Finishes a head's terms that involve S or dS.
    DEVICE void close_state(const Gates &gates, RowSums (&terms)[GateTerms::KINDS]) {
        const RowFactors beta(gates.beta + i * BLOCK);
        const RowFactors norm((sums_dk ? gates.k_norm : gates.q_norm) + i * BLOCK);
        float decay[2]; // from the chunk's start, or to its end
        UNROLLED (r, 2) {
            const int level = gates.level[i * BLOCK + row_of(2 * r)];
            decay[r] = decay_over(sums_dk ? gates.level[CHUNK - 1] - level : level);
        }
        const RowFactors factor(decay[0] * (sums_dk ? beta.of[0] : 1),
                                decay[1] * (sums_dk ? beta.of[1] : 1));
        RowSums dots[2];
        UNROLLED (d, KEY_BLOCKS) {
            const Accumulator &own = by_state[d / PANEL_BLOCKS][d % PANEL_BLOCKS];
            dots[d % 2].add_products(own, unpack<T>(own_keys().template load<LEFT>(i, d)));
            UNROLLED (e, 8)
                gradient[0][d].x[e] = fmaf(factor[e], own.x[e], gradient[0][d].x[e]);
        }
        UNROLLED (r, 2) {
            const float term = decay[r] * norm.of[r] * (dots[0].of[r] + dots[1].of[r]);
            terms[GateTerms::THROUGH].of[r] = sums_dk ? 0 : term;
            terms[GateTerms::AFTER].of[r] = sums_dk ? beta.of[r] * term : 0;
            terms[GateTerms::BETA].of[r] = sums_dk ? term : 0;
        }
    }

    // Finishes this warp's block n of M, and its gate terms.
    DEVICE void close_block(const Gates &gates, int n, RowSums (&terms)[GateTerms::KINDS]) {
        const int j = first_block + n;
        const ColumnFactors beta(gates.beta + j * BLOCK);
        const Accumulator products = unpack<T>(gram[n]);
        const int lead = (i - j) * BLOCK + row_of(0) - column_of(0);
        Accumulator earlier;
        UNROLLED (e, 8) {
            const int apart = lead + row_step(e) - column_step(e);
            const int levels =
                gates.level[i * BLOCK + row_of(e)] - gates.level[j * BLOCK + column_of(e)];
            const float decayed = apart < 0 ? 0 : row[n].x[e] * decay_over(levels);
            const float product = decayed * products.x[e];
            m[n].x[e] = fmaf(decayed, beta[e], m[n].x[e]);
            earlier.x[e] = apart > 0 ? product : 0;
            terms[GateTerms::THROUGH].of[e / 2 % 2] += earlier.x[e] * beta[e];
            if (e / 2 % 2 == e / 4 && apart == 0)
                terms[GateTerms::BETA].of[e / 2 % 2] += product;
        }
        store_column_sums(earlier, parts->by_column[0][i] + j * BLOCK);
    }

    DEVICE void close_head(const Gates &gates) {
        RowSums terms[GateTerms::KINDS];
        close_state(gates, terms);
        UNROLLED (n, OWN_BLOCKS)
            if (first_block + n <= i)
                close_block(gates, n, terms);
        float own_trace = 0;
        for_own_diagonal(diagonal_of(trace), [&](int, float entry) { own_trace += entry; });
        own_trace = sum_over_warp(own_trace);
        trace = {};
        if (lane_index() == 0)
            parts->traces[trace_block()] = own_trace;
        UNROLLED (kind, GateTerms::KINDS)
            terms[kind].store(parts->by_row[sums_dk][kind] + i * BLOCK);
    }

  public:
    DEVICE SsdSummingWarp(const attention_call &call, const Task &own, typename S::Shared &memory,
                          TermParts &room)
        : c(call), task(own), shared(memory), other_parts(&room) {}

    // Processes one slice. Only a head's last slice needs q and k.
    DEVICE void take(int head, int slice, const Stage &stage) {
        add_slice(stage, slice ? FROM_SUMS : FROM_ZERO);
        add_trace(stage);
        if (sums_dk)
            write_skips<S>(c, task, head, slice, i, stage);
        wait_gemm<0>(row);
        pin_sums();
        if (slice + 1 < S::slices(c))
            return;
        if (head == task.first_head)
            open(stage.gates);
        close_head(stage.gates);
        named_barrier<SUMMING_THREADS>();
        write_terms<false>(*parts, stage.gates, threadIdx.x,
                           terms_of(c, task.chunk, head)[task.slab]);
        TermParts *const used = parts;
        parts = other_parts;
        other_parts = used;
    }

    // Writes dq and dk. `last` must still hold the task's last slice.
    DEVICE void finish(const Stage &last) {
        const Gates &gates = last.gates;
        UNROLLED (n, OWN_BLOCKS)
            if (first_block + n <= i)
                shared.sums[0][lower(i, first_block + n)].store(m[n]);
        named_barrier<SUMMING_THREADS>();
        const auto &keys = sums_dk ? shared.q : shared.k;
#pragma unroll 1
        for (int j = sums_dk ? i : 0; j < (sums_dk ? CHUNK_BLOCKS : i + 1); j++) {
            const Fragment weights =
                pack<T>(scaled(sums_dk ? shared.sums[0][lower(j, i)].transposed_values()
                                       : shared.sums[0][lower(i, j)].values(),
                               ColumnFactors((sums_dk ? gates.q_norm : gates.k_norm) + j * BLOCK)));
            UNROLLED (d, KEY_BLOCKS)
                multiply<T>(gradient[0][d], weights, keys.template load_transposed<RIGHT>(j, d));
        }
        const RowFactors norm((sums_dk ? gates.k_norm : gates.q_norm) + i * BLOCK);
        UNROLLED (d, KEY_BLOCKS)
            gradient[0][d] = scaled(gradient[0][d], norm);
        BlockWriter<T, 1, KEY_BLOCKS>(c.key_parts[sums_dk], key_part_tokens(c, task, i),
                                      task.key_head, task.slab * S::SLAB, c.key_dim)
            .store_next(gradient);
    }
};

#endif
