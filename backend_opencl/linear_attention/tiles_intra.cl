// The intra-chunk pass on matrix units, for both ops and both directions. With g_ij the decay from
// after token j through token i, it computes
//
//     P = lower(Q K^T o g)      L = strict_lower(K K^T o g)      Z = L (I + diag(beta) L)^-1
//
// Z serves both directions, since (I + L diag(beta))^-1 is I - Z diag(beta), and the same holds
// with L and Z transposed. This form also keeps the identity out of the rounding to bf16.
//
// The Gram matrices come from tiles. Then each set of CHUNK items takes P or Z of one head, with an
// item for each row, in f32. Decays are products of steps and stay inside the substitution, so any
// strength is exact and keys may have any length.
#include "backend_opencl/linear_attention/tiles_chunks.cl"

#include "backend_opencl/linear_attention/intra_tasks.cl"
#include "backend_opencl/primitives/tile_memory.cl"
#include "core/families/conditioning.h"

#define ACROSS (CHUNK / TILE_N) // sub-groups, for each Gram matrix
#define ITEMS (2 * ACROSS * TILE_LANES)
#define SETS (ITEMS / CHUNK)

typedef struct {
    union {
        struct {
            ushort k[CHUNK * KEYS];
            ushort q[CHUNK * KEYS];
        } panels;
        struct {
            // Row j holds k_j . k_m from m = j + 1 on, wrapping around, so its last is |k_j|^2.
            float kk[CHUNK][CHUNK + 4];
            float qk[CHUNK][CHUNK + 1];
        } grams;
    };
    float k_norm[CHUNK];
    float q_norm[CHUNK];
    float
        below[CHUNK]; // each row's sum of the squares of the normalised K K^T, left of the diagonal
    float diagonal[CHUNK]; // of that matrix
    float decay[SETS][CHUNK];
    float beta[SETS][CHUNK];
} shared_chunk;

// The first ACROSS sub-groups compute K K^T. The others compute Q K^T, and the lengths of q.
INLINE void find_grams(attention_call c, local shared_chunk *s) {
    const bool of_q = TILE_GROUP >= ACROSS;
    const int column = (TILE_GROUP & (ACROSS - 1)) * TILE_N;
    const local ushort *rows = of_q ? s->panels.q : s->panels.k;
    tile_c gram[TOKEN_TILES];
    TILE_UNROLLED (i, TOKEN_TILES)
        gram[i] = zero_tile();
    tile_c squares = zero_tile();
    TILE_UNROLLED (d, KEYS / 16) {
        const tile_b keys = load_b_transposed(s->panels.k, KEYS, column, 16 * d);
        TILE_UNROLLED (i, TOKEN_TILES)
            gram[i] = multiply_add(load_a(rows, KEYS, 16 * i, 16 * d), keys, gram[i]);
        if (DELTA_RULE)
            squares = multiply_add(load_a(rows, KEYS, column & 16, 16 * d),
                                   load_b_transposed(rows, KEYS, column, 16 * d), squares);
    }
    local_barrier();

    float own_squares[WIDE] = {0};
    EACH_ELEMENT (r, w) {
        const int i = LANE_ROW + ROW_STEP(r);
        const int j = column + LANE_COLUMN + w;
        own_squares[w] = i == (j & 15) ? AT(squares, r, w) : own_squares[w];
        TILE_UNROLLED (n, TOKEN_TILES) {
            const int row = 16 * n + i;
            *(of_q ? &s->grams.qk[row][j] : &s->grams.kk[row][(j - row - 1) & (CHUNK - 1)]) =
                AT(gram[n], r, w);
        }
    }
    TILE_UNROLLED (w, WIDE) {
        const int j = column + LANE_COLUMN + w;
        if (TALL == 16 || (j & 6) == LANE_ROW) // this lane holds the diagonal
            (of_q ? s->q_norm : s->k_norm)[j] =
                (of_q ? c.scale : 1.0f) * norm_factor(c.l2norm, own_squares[w]);
    }
    local_barrier();
}

INLINE void measure_row(local shared_chunk *s, int i) {
    float sum = 0;
    for (int j = 0; j < i; j++) {
        const float entry = s->grams.kk[j][i - j - 1] * s->k_norm[j] * s->k_norm[i];
        sum = fma(entry, entry, sum);
    }
    s->below[i] = sum;
    s->diagonal[i] = s->grams.kk[i][CHUNK - 1] * s->k_norm[i] * s->k_norm[i];
}

// The test ignores the decays, which can only make a chunk better conditioned.
INLINE bool needs_two_terms(const local shared_chunk *s, const local float *beta) {
    float below = 0;
    float diagonal = 0;
    float reflection = 0;
    STEPPED (i, CHUNK) {
        const float entry = beta[i] * s->diagonal[i];
        below = fma(beta[i] * beta[i], s->below[i], below);
        diagonal = fma(entry, entry, diagonal);
        reflection += reflection_of(entry);
    }
    return is_ill_conditioned(below, diagonal, reflection, CHUNK);
}

// Stores one piece of row i of a triangle. The tile above the diagonal does not exist.
INLINE void store_piece(global ushort *triangle, int i, int first, const float entries[8]) {
    if (first >= 16 && i < 16)
        return;
    global aligned_words *to =
        (global aligned_words *)(triangle + panel_at(16, i + (first & 16), first & 8));
    UNROLLED (n, 4)
        to->at[n] = round_pair(entries[2 * n], entries[2 * n + 1]);
}

// Writes row i of P, and entry i of each vector.
INLINE void write_p(global tile_results *results, const local shared_chunk *s, int set, int i) {
    float from_start = 1; // the decay from after token j through token i, as j falls
    float to_end = 1;
    ROLLED (piece, CHUNK / 8) {
        const int first = CHUNK - 8 * (piece + 1);
        float entries[8];
        UNROLLED (n, 8) {
            const int j = first + 7 - n;
            const float decay = s->decay[set][j];
            entries[7 - n] =
                j <= i ? s->grams.qk[i][j] * s->q_norm[i] * s->k_norm[j] * from_start : 0.0f;
            from_start *= j <= i ? decay : 1.0f;
            to_end *= j > i ? decay : 1.0f;
        }
        store_piece(results->p, i, first, entries);
    }
    const float beta = s->beta[set][i];
    results->recall[0][i] = -from_start * s->k_norm[i];
    results->recall[1][i] = to_end * s->k_norm[i];
    results->write[0][i] = to_end * beta * s->k_norm[i];
    results->write[1][i] = -from_start * beta * s->k_norm[i];
    results->query[i] = from_start * s->q_norm[i];
    results->beta[i] = beta;
    if (i < 15) // the state pass copies it
        results->padding[2 * i] = results->padding[2 * i + 1] = 0;
    if (i == CHUNK - 1) {
        results->decay = from_start;
        results->is_ill_conditioned = DELTA_RULE && needs_two_terms(s, s->beta[set]);
    }
}

// Writes row i of -Z in two terms, by substitution from the diagonal leftwards:
//
//     -Z_ij = sum over m > j of y_m g_mj k_m . k_j,    where y_i = -1 and otherwise y_m = Z_im
//     beta_m
//
// `window[n]` holds y_m g_mj for m = j + 1 + n. Each step shifts it as it applies the next decay,
// so the loop needs no index into registers.
INLINE void write_z(global ushort *high, const local shared_chunk *s, int set, int i) {
    float window[CHUNK];
    UNROLLED (n, CHUNK)
        window[n] = 0;
    ROLLED (piece, CHUNK / 8) {
        const int first = CHUNK - 8 * (piece + 1);
        float entries[8] = {0};
        ROLLED (step, 8) {
            const int j = first + 7 - step;
            float sums[2] = {0, 0};
            UNROLLED (four, CHUNK / 4) {
                const vec4 gram = read_vec4(&s->grams.kk[j][4 * four]);
                UNROLLED (n, 4)
                    sums[n % 2] = fma(window[4 * four + n], gram.at[n], sums[n % 2]);
            }
            const float entry = j < i ? (sums[0] + sums[1]) * s->k_norm[j] : 0.0f;
            const float decay = s->decay[set][j];
            UNROLLED (n, CHUNK - 1)
                window[CHUNK - 1 - n] = window[CHUNK - 2 - n] * decay;
            window[0] = (j == i ? -1.0f : -entry * s->beta[set][j]) * s->k_norm[j] * decay;
            UNROLLED (n, 7)
                entries[7 - n] = entries[6 - n];
            entries[0] = entry;
        }
        store_piece(high, i, first, entries);
        UNROLLED (n, 8)
            entries[n] -= half_of(round_pair(entries[n], 0), 0);
        store_piece(high + TRIANGLE, i, first, entries);
    }
}

INLINE matrix chunk_rows(const global void *data, layout l, intra_task own, int key_dim) {
    return matrix_in(data, l, token_at(l, own.tokens, own.first, own.key_head), l.strides[1],
                     own.tokens.length - own.first, key_dim);
}

TILE_KERNEL(ITEMS) void tiles_intra(ATTENTION_PARAMETERS) {
    local shared_chunk s PANEL;
    const intra_task own = find_intra_task(c.pass, workspace, first_group);
    if (!own.exists)
        return;
    fill_panel(s.panels.k, CHUNK, KEYS, chunk_rows(k, c.pass.k, own, c.pass.key_dim), ITEMS);
    fill_panel(s.panels.q, CHUNK, KEYS, chunk_rows(q, c.pass.q, own, c.pass.key_dim), ITEMS);
    finish_copies();
    find_grams(c, &s);

    const int set = TILE_ITEM / CHUNK;
    const int i = TILE_ITEM % CHUNK;
    const bool keeps = c.keeps_gates && own.first + i < own.tokens.length;
    if (set == 0 && DELTA_RULE)
        measure_row(&s, i);
    if (set == 1 && keeps)
        keep_norms(c, own, i, s.q_norm[i], s.k_norm[i], workspace);

    const bool solves = DELTA_RULE && (set & 1);
    int done = 0;
    do {
        const int member = done + (set >> DELTA_RULE);
        const int head = own.key_head * c.pass.group + min(member, c.pass.group - 1);
        const token_gates g = load_token_gates(c, own, i, head, log_decay, beta, A, dt_bias);
        s.decay[set][i] = decay_factor(g.log_decay);
        s.beta[set][i] = g.beta;
        local_barrier();

        global tile_results *results =
            (global tile_results *)(workspace + intra_at(c.pass, own.id, head));
        if (member < c.pass.group && solves)
            write_z((global ushort *)(results + 1), &s, set, i);
        if (member < c.pass.group && !solves) {
            write_p(results, &s, set, i);
            if (keeps)
                keep_gates(c, own, i, head, g.log_decay, g.beta, workspace);
        }
        local_barrier();
    } while ((done += SETS >> DELTA_RULE) < c.pass.group);
}
