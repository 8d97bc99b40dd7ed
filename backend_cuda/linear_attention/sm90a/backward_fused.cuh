// The gradients of one chunk of one head, in the fused backward kernel. The equations are those of
// ../backward_gradients.cuh, but every product is a wgmma on operands in shared memory.
//
// A warpgroup has half of the keys, and each of its warps 16 tokens. The first warpgroup also
// computes M, and the second N. Both triangles take the norms of their rows and of their columns,
// so that they and their transposes multiply q and k as those are.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_SM90A_BACKWARD_FUSED_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_SM90A_BACKWARD_FUSED_CUH

#include "backend_cuda/linear_attention/backward_terms.cuh"
#include "backend_cuda/linear_attention/epilogue.cuh"
#include "backend_cuda/linear_attention/sm90a/stage.cuh"
#include "backend_cuda/primitives/lanes.cuh"

constexpr int HALVES = 2; // of the keys, and of the columns
constexpr int STRIPS = HALVES * PANEL_BLOCKS;
static_assert(HALVES * PANEL == SM90A_BACKWARD_KEYS && HALVES * PANEL == FUSED_BACKWARD_COLUMNS);

// A matrix as the checkpoints store it, with a head's columns as its rows: u, or half of a state.
struct Strips {
    Stored<bf16> block[STRIPS][PANEL_BLOCKS];
};

template <Form FORM>
DEVICE uint64_t describe(const Strips &strips, int k) {
    static_assert(FORM == PLAIN);
    return describe(strips.block[0][0]) + k * sizeof strips.block[0] / PIECE;
}

// dq and dk of a chunk, summed over the heads of a group so far. Only the thread that stored an
// element loads it.
struct KeySums {
    float4 of[2][SUMMING_WARPS][2 * PANEL_BLOCKS][WARP];
};

// Where a chunk's threads load and store without TMA. One of them works this out for all.
struct ChunkPlaces {
    span tokens;
    Rows v;
    Rows d_v;               // none if it is not wanted
    const KeySums *earlier; // null for a group's first head
    KeySums *later;         // null for its last
    GateTerms *terms;
    int key_head;
    view key_parts[2]; // read from the call, their fields would be kept in registers throughout
};

// The part of a chunk that is needed until its end, and so has two pipeline stages.
struct GradientStage {
    static constexpr int DEPTH = HALVES;
    Panels<HALVES> q;
    Panels<HALVES> k;
    Panels<HALVES> values; // dO
    Gates gates;
    ChunkPlaces places;
    Mbarrier full;
    Mbarrier empty;
};

struct Checkpoint {
    Strips state[HALVES];
    Strips u;
    Mbarrier full;
    Mbarrier empty;
};

// What the warps pass to each other.
struct Exchange {
    union {
        Strips d_state;
        Panel triangle; // transposed
    } half[HALVES];
    Panels<HALVES> w;
    TermParts parts;
    float along[2][HALVES][CHUNK]; // q . dq and k . dk
    float w_by_v[HALVES][CHUNK];
    Mbarrier values_done; // the producer has found w_by_v, and no longer reads w
};

// Adds up a warp's rows of a panel, given each lane's sums over its own two. Each round of shuffles
// halves the columns that a lane holds.
template <int COUNT>
DEVICE void store_column_sums(const float (&columns)[COUNT], float *to) {
    if constexpr (COUNT == 2) {
        reinterpret_cast<float2 *>(to)[lane_index()] = {columns[0], columns[1]};
    } else {
        float halved[COUNT / 2];
        UNROLLED (n, COUNT / 2)
            halved[n] = trade_and_add(columns[n], columns[n + COUNT / 2], COUNT);
        store_column_sums(halved, to);
    }
}

class ChunkGradients {
    using T = bf16;
    enum { OF_Q, OF_K };

    const attention_call &c;
    GradientStage &stage;
    Checkpoint &checkpoint;
    Exchange &exchange;
    const int warp;
    const int half = warp / GROUP_WARPS;
    const int i = warp % GROUP_WARPS;
    const Gates &gates = stage.gates;
    const ChunkPlaces &places = stage.places;
    RowSums terms[GateTerms::KINDS];
    RowSums recalled; // of w_i . e_i, the part that the state and earlier tokens give

    DEVICE RowFactors own_rows(const float *factors) const {
        return RowFactors(factors + i * BLOCK);
    }

    DEVICE int own_level(int r) const {
        return gates.level[i * BLOCK + row_of(2 * r)];
    }

    DEVICE Accumulator own_keys(const Panels<HALVES> &keys, int d) const {
        return unpack<T>(keys.panel[half].load<LEFT>(i, d));
    }

    // Starts loading the sum over the group's earlier heads. The stages leave little of L1, so
    // these sums go round it.
    DEVICE void request_earlier(int which, Sums &to) const {
        const KeySums *earlier = places.earlier;
        const float4 *own = earlier ? earlier->of[which][warp][0] + lane_index() : nullptr;
        UNROLLED (n, 2 * PANEL_BLOCKS) {
            const float4 four = earlier ? __ldcg(own + n * WARP) : float4{};
            memcpy(to[n / 2].x + n % 2 * 4, &four, sizeof four);
        }
    }

    DEVICE void store_for_later(int which, const Sums &sums) const {
        float4 *own = places.later->of[which][warp][0] + lane_index();
        UNROLLED (n, 2 * PANEL_BLOCKS) {
            const float *x = sums[n / 2].x + n % 2 * 4;
            __stcg(own + n * WARP, {x[0], x[1], x[2], x[3]});
        }
    }

    // <S, dS> is the trace of S^T dS, whichever way the blocks' elements are paired into rows.
    DEVICE void find_trace() const {
        Accumulator product = {};
        UNROLLED (n, STRIPS) {
            const auto own = [&](const Strips &strips) {
                const Stored<T> *block = strips.block[HALVES * i] + n;
                return from_words<LEFT>(reinterpret_cast<const uint4 *>(block)[lane_index()]);
            };
            multiply<T>(product, own(checkpoint.state[half]), own(exchange.half[half].d_state));
        }
        float trace = 0;
        for_own_diagonal(diagonal_of(product), [&](int, float entry) { trace += entry; });
        trace = sum_over_warp(trace);
        if (lane_index() == 0)
            exchange.parts.traces[warp] = trace;
    }

    // Turns U dS^T into the part of dk that comes through the states.
    DEVICE void close_keys(Sums &d_k, const Sums &by_w) {
        RowSums u_by_k;
        RowSums w_by_k;
        const RowFactors norm = own_rows(gates.k_norm);
        const RowFactors beta = own_rows(gates.beta);
        float on_u[2];
        float on_w[2];
        UNROLLED (r, 2) {
            on_u[r] = decay_over(gates.level[CHUNK - 1] - own_level(r)) * norm.of[r];
            on_w[r] = decay_over(own_level(r)) * norm.of[r];
        }
        UNROLLED (d, PANEL_BLOCKS) {
            const Accumulator k = own_keys(stage.k, d);
            u_by_k.add_products(d_k[d], k);
            w_by_k.add_products(by_w[d], k);
            UNROLLED (e, 8)
                d_k[d].x[e] =
                    on_u[e / 2 % 2] * d_k[d].x[e] - on_w[e / 2 % 2] * beta[e] * by_w[d].x[e];
        }
        UNROLLED (r, 2) {
            terms[GateTerms::AFTER].of[r] = on_u[r] * u_by_k.of[r];
            recalled.of[r] += on_w[r] * w_by_k.of[r];
        }
    }

    // Turns dO S^T into the part of dq that comes through the state.
    DEVICE void close_queries(Sums &d_q) {
        const RowFactors norm = own_rows(gates.q_norm);
        const RowFactors factor(decay_over(own_level(0)) * norm.of[0],
                                decay_over(own_level(1)) * norm.of[1]);
        RowSums out_by_q;
        UNROLLED (d, PANEL_BLOCKS) {
            out_by_q.add_products(d_q[d], own_keys(stage.q, d));
            d_q[d] = scaled(d_q[d], factor);
        }
        UNROLLED (r, 2)
            terms[GateTerms::THROUGH].of[r] += factor.of[r] * out_by_q.of[r];
    }

    // Returns how many tokens the column of element e of block j lies before its row.
    DEVICE int distance(int j, int e) const {
        return (i - j) * BLOCK + row_of(e) - column_of(e);
    }

    // Gives dO U^T or W U^T its decays, its columns' norms and its zeros.
    DEVICE void decay_triangle(Sums &row) const {
        const int levels[] = {own_level(0), own_level(1)};
        UNROLLED (j, PANEL_BLOCKS) {
            const ColumnFactors norm(gates.k_norm + j * BLOCK);
            UNROLLED (e, 8) {
                const float decay =
                    decay_over(levels[e / 2 % 2] - gates.level[j * BLOCK + column_of(e)]);
                row[j].x[e] = distance(j, e) < half ? 0 : row[j].x[e] * decay * norm[e];
            }
        }
    }

    DEVICE RowFactors triangle_factors() const {
        const RowFactors norm = own_rows(half ? gates.k_norm : gates.q_norm);
        const RowFactors beta = own_rows(gates.beta);
        return half ? RowFactors(-beta.of[0] * norm.of[0], -beta.of[1] * norm.of[1]) : norm;
    }

    // The triangle replaces the half of dS that only this warpgroup has read.
    DEVICE void store_triangle(const Sums &row) const {
        const RowFactors factors = triangle_factors();
        Packed packed;
        UNROLLED (j, PANEL_BLOCKS)
            packed.block[j] = pack<T>(scaled(row[j], factors));
        half ? named_barrier<GROUP_THREADS, 3>() : named_barrier<GROUP_THREADS, 2>();
        exchange.half[half].triangle.store_strip(i, packed);
        fence_async_proxy();
    }

    DEVICE void add_triangle_terms(const Sums &row, const Sums &gram) {
        const RowFactors factors = triangle_factors();
        RowSums sums;
        float columns[4 * PANEL_BLOCKS] = {};
        UNROLLED (j, PANEL_BLOCKS)
            UNROLLED (e, 8) {
                const float earlier = distance(j, e) > 0 ? row[j].x[e] * gram[j].x[e] : 0;
                sums.of[e / 2 % 2] += earlier;
                columns[4 * j + e / 4 * 2 + e % 2] += earlier * factors[e];
            }
        store_column_sums(columns, exchange.parts.by_column[half][i]);
        const RowFactors norm = own_rows(half ? gates.k_norm : gates.q_norm);
        UNROLLED (r, 2) {
            recalled.of[r] = half ? norm.of[r] * sums.of[r] : 0;
            terms[GateTerms::THROUGH].of[r] = half ? 0 : norm.of[r] * sums.of[r];
        }
    }

    DEVICE void store_row_terms() {
        const RowFactors beta = own_rows(gates.beta);
        UNROLLED (r, 2) {
            terms[GateTerms::BETA].of[r] = -recalled.of[r];
            terms[GateTerms::THROUGH].of[r] -= beta.of[r] * recalled.of[r];
        }
        UNROLLED (kind, GateTerms::KINDS)
            terms[kind].store(exchange.parts.by_row[half][kind] + i * BLOCK);
    }

    DEVICE void store_along(int which, const Sums &gradient) const {
        RowSums along;
        UNROLLED (d, PANEL_BLOCKS)
            along.add_products(gradient[d], own_keys(which == OF_Q ? stage.q : stage.k, d));
        along.store(exchange.along[which][half] + i * BLOCK);
    }

    // The gradient already has the l2 norm as a factor, so all that remains of that is to project
    // out the row itself.
    DEVICE void write_gradient(int which, const Sums &gradient) const {
        Accumulator blocks[1][PANEL_BLOCKS];
        UNROLLED (d, PANEL_BLOCKS)
            blocks[0][d] = gradient[d];
        if (c.l2norm) {
            const RowFactors norm = own_rows(which == OF_Q ? gates.q_norm : gates.k_norm);
            const float unit = which == OF_Q ? 1 / c.scale : 1;
            RowFactors along = own_rows(exchange.along[which][0]);
            const RowFactors other = own_rows(exchange.along[which][1]);
            UNROLLED (r, 2)
                along.of[r] =
                    (along.of[r] + other.of[r]) * (norm.of[r] * unit) * (norm.of[r] * unit);
            UNROLLED (d, PANEL_BLOCKS) {
                const Accumulator x = own_keys(which == OF_Q ? stage.q : stage.k, d);
                UNROLLED (e, 8)
                    blocks[0][d].x[e] -= along[e] * x.x[e];
            }
        }
        const span tokens = {places.tokens.row, places.tokens.begin + i * BLOCK, places.tokens.end};
        BlockWriter<T, 1, PANEL_BLOCKS>(places.key_parts[which], tokens, places.key_head,
                                        half * PANEL, c.key_dim)
            .store_next(blocks);
    }

    DEVICE void finish(const Sums &d_q, const Sums &d_k) const {
        if (places.later) {
            store_for_later(OF_Q, d_q);
            store_for_later(OF_K, d_k);
        } else if (c.l2norm) {
            store_along(OF_Q, d_q);
            store_along(OF_K, d_k);
        }
        named_barrier<SUMMING_THREADS>();
        if (!places.later) {
            write_gradient(OF_Q, d_q);
            write_gradient(OF_K, d_k);
        }
    }

    // The thread that writes a token's BETA term first adds w . v to it.
    DEVICE void finish_terms(unsigned phase) const {
        const int thread = warp * WARP + lane_index();
        const int t = thread % CHUNK;
        exchange.values_done.wait(phase);
        if (thread / CHUNK == GateTerms::BETA)
            exchange.parts.by_row[0][GateTerms::BETA][t] +=
                exchange.w_by_v[0][t] + exchange.w_by_v[1][t];
        write_terms<true>(exchange.parts, gates, thread, *places.terms);
    }

  public:
    DEVICE ChunkGradients(const attention_call &call, GradientStage &own, Checkpoint &before,
                          Exchange &shared, int strip)
        : c(call), stage(own), checkpoint(before), exchange(shared), warp(strip) {}

    // Needs every warp's dS and w in the exchange. Beside dS, the registers have room for only
    // three products at a time.
    DEVICE void run(unsigned phase) {
        Sums row, d_k, gram;
        issue_shared_gemm<T, PLAIN, PLAIN, HALVES>(row, half ? exchange.w : stage.values,
                                                   checkpoint.u, FROM_ZERO);
        issue_shared_gemm<T, TRANSPOSED, PLAIN, HALVES>(d_k, checkpoint.u,
                                                        exchange.half[half].d_state, FROM_ZERO);
        issue_shared_gemm<T, PLAIN, TRANSPOSED, HALVES>(gram, half ? stage.k : stage.q, stage.k,
                                                        FROM_ZERO);
        find_trace();
        wait_gemm<2>(row);
        decay_triangle(row);
        wait_gemm<0>(gram);
        pin(d_k);
        store_triangle(row);
        add_triangle_terms(row, gram);

        Sums by_w, d_q;
        issue_shared_gemm<T, PLAIN, PLAIN, HALVES>(by_w, exchange.w, checkpoint.state[half],
                                                   FROM_ZERO);
        issue_shared_gemm<T, PLAIN, PLAIN, HALVES>(d_q, stage.values, checkpoint.state[half],
                                                   FROM_ZERO);
        wait_gemm<1>(by_w);
        close_keys(d_k, by_w);
        wait_gemm<0>(d_q);
        consumer_release(checkpoint.empty);
        close_queries(d_q);
        store_row_terms();
        Sums earlier[2];
        request_earlier(OF_Q, earlier[OF_Q]);
        named_barrier<SUMMING_THREADS>();

        const Panel &m = exchange.half[0].triangle;
        const Panel &n = exchange.half[1].triangle;
        issue_shared_gemm<T, TRANSPOSED, PLAIN>(d_q, m, stage.k.panel[half]);
        issue_shared_gemm<T, PLAIN, PLAIN>(d_k, m, stage.q.panel[half]);
        issue_shared_gemm<T, TRANSPOSED, PLAIN>(d_k, n, stage.k.panel[half]);
        issue_shared_gemm<T, PLAIN, PLAIN>(d_k, n, stage.k.panel[half]);
        request_earlier(OF_K, earlier[OF_K]);
        wait_gemm<3>(d_q);
        UNROLLED (d, PANEL_BLOCKS)
            add(d_q[d], earlier[OF_Q][d]);
        wait_gemm<0>(d_k);
        UNROLLED (d, PANEL_BLOCKS)
            add(d_k[d], earlier[OF_K][d]);
        finish(d_q, d_k);
        finish_terms(phase);
    }
};

#endif
