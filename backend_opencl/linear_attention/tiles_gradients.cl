// The gradient kernels on matrix units. They take the same tasks and leave the same results as
// those of backward_gradients.cl, with all keys as one slab, and M and N as two bf16 matrices.
//
// The columns of every tile are tokens, so dq and dk are computed transposed. A token's factors are
// then one number for a lane, and its terms of the gates' gradients are sums within that lane. A
// sub-group takes TILE_N tokens, and one half of the rows.
#include "backend_opencl/linear_attention/backward_tasks.cl"
#include "backend_opencl/primitives/tile_memory.cl"

#define SIDE LONG_CHUNK // also the summed elements in local memory at once
#define ACROSS (SIDE / TILE_N)
#define ITEMS (2 * ACROSS * TILE_LANES)
#define OWN_HALF (TILE_GROUP / ACROSS)
#define OWN_TOKEN ((TILE_GROUP & (ACROSS - 1)) * TILE_N)

// The lanes that have rows of the same column, and this lane's number among them.
#define PARTS (2 * 16 / TALL)
#define OWN_PART (OWN_HALF * (PARTS / 2) + LANE_ROW / 2)

typedef struct {
    int level[SHARE_HEADS][SIDE];
    float beta[SHARE_HEADS][SIDE];
    float norms[2][SIDE]; // of q and k
    float column_sums[PARTS][SIDE];
} shared_gates;

// Loads the gates of all the task's heads. The next barrier makes them visible.
INLINE void load_gates(chunk_call c, chunk_task t, const global float *workspace,
                       local shared_gates *g) {
    const int tokens = (int)t.chunk.tokens.length;
    for (int n = TILE_ITEM; n < t.heads * SIDE; n += ITEMS) {
        const int i = n & (SIDE - 1);
        const long at = gates_at(c, t.chunk, i, t.first_head + n / SIDE);
        const float step = i < tokens ? bounded_decay(workspace[at]) : 0.0f;
        g->level[n / SIDE][i] = as_int(step);
        g->beta[n / SIDE][i] = isnan(step) ? step : i < tokens ? workspace[at + 1] : 0.0f;
    }
    if (TILE_ITEM < 2 * SIDE) {
        const int i = TILE_ITEM / 2;
        const long row = (t.chunk.tokens.number + i) * (c.heads / c.group) + t.key_head;
        g->norms[TILE_ITEM & 1][i] =
            i < tokens ? workspace[c.norms + 2 * row + (TILE_ITEM & 1)] : 0.0f;
    }
    local_barrier();
    long sum = 0;
    if (TILE_ITEM < t.heads)
        STEPPED (i, SIDE) {
            sum += fixed_step(as_float(g->level[TILE_ITEM][i]));
            g->level[TILE_ITEM][i] = (int)(sum >> GUARD_BITS);
        }
}

INLINE matrix token_rows(const global void *data, layout l, long_chunk own, int head, int size) {
    return matrix_in(data, l, chunk_at(l, own, head), l.strides[1], own.tokens.length, size);
}

INLINE matrix from_column(matrix m, int column) {
    m.at += column;
    m.columns -= column;
    return m;
}

INLINE matrix triangle_of(chunk_task t, bool is_n, global float *workspace) {
    const matrix m = {workspace, 2 * t.triangles + is_n * SIDE * SIDE, SIDE, 1, BF16, SIDE, SIDE,
                      true};
    return m;
}

INLINE float add_parts(const local shared_gates *g) {
    float sum = 0;
    TILE_UNROLLED (part, PARTS)
        sum += g->column_sums[part][TILE_ITEM];
    return sum;
}

// ---- M and N ----

typedef union {
    struct {
        ushort a[SIDE * SIDE];
        ushort b[SIDE * SIDE];
    } panels;
    float row_sums[SIDE][SIDE / WIDE + 1];
} shared_triangle;

// Computes this sub-group's tiles of a b^T.
INLINE void multiply_rows(tile_c product[2], matrix a, matrix b, local shared_triangle *s) {
    product[0] = product[1] = zero_tile();
    int first = 0;
    do {
        local_barrier();
        fill_panel(s->panels.a, SIDE, SIDE, from_column(a, first), ITEMS);
        fill_panel(s->panels.b, SIDE, SIDE, from_column(b, first), ITEMS);
        finish_copies();
        TILE_UNROLLED (d, SIDE / 16) {
            const tile_b right = load_b_transposed(s->panels.b, SIDE, OWN_TOKEN, 16 * d);
            TILE_UNROLLED (n, 2)
                product[n] = multiply_add(load_a(s->panels.a, SIDE, 32 * OWN_HALF + 16 * n, 16 * d),
                                          right, product[n]);
        }
    } while ((first += SIDE) < a.columns);
    local_barrier();
}

// Weights one head's product and adds it to `sum`. Leaves the row and column sums of its terms.
INLINE void add_head(tile_c sum[2], const tile_c product[2], const tile_c gram[2], int member,
                     bool is_n, local shared_gates *g, local shared_triangle *s) {
    const int first = OWN_TOKEN + LANE_COLUMN;
    float by_column[WIDE] = {0};
    EACH_TILE(n, 2, {
        TILE_UNROLLED (r, TALL) {
            const int i = 32 * OWN_HALF + 16 * n + LANE_ROW + ROW_STEP(r);
            const float row_factor = (is_n ? -g->beta[member][i] : 1.0f) * g->norms[is_n][i];
            float by_row = 0;
            TILE_UNROLLED (w, WIDE) {
        const int j = first + w;
        const float factor = row_factor * (g->beta[member][j] * g->norms[1][j]) *
                             decay_over(g->level[member][i] - g->level[member][j]);
        const float weight = j + is_n <= i ? AT(product[n], r, w) * factor : 0.0f;
        const float term = j < i ? weight * AT(gram[n], r, w) : 0.0f;
        AT(sum[n], r, w) += weight;
        by_row += term;
        by_column[w] += term;
            }
            s->row_sums[i][first / WIDE] = by_row;
}
});
TILE_UNROLLED (w, WIDE)
    g->column_sums[OWN_PART][first + w] = by_column[w];
}

TILE_KERNEL(ITEMS) void tiles_triangles(CHUNK_PARAMETERS) {
    local shared_triangle s PANEL;
    local shared_gates g;
    UNIFORM(chunk_call, c, given);
    long index = first_group + (long)get_group_id(0);
    const bool is_n = take_digit(&index, 1 + c.delta_rule);
    const chunk_task t = chunk_task_at(c, workspace, index);
    if (!t.chunk.tokens.length)
        return;
    load_gates(c, t, workspace, &g);

    tile_c gram[2];
    tile_c sum[2] = {zero_tile(), zero_tile()};
    const matrix keys = token_rows(k, c.k, t.chunk, t.key_head, c.key_dim);
    multiply_rows(gram, is_n ? keys : token_rows(q, c.q, t.chunk, t.key_head, c.key_dim), keys, &s);
    int member = 0;
    do {
        const int head = t.first_head + member;
        tile_c product[2];
        multiply_rows(product,
                      is_n ? token_rows(workspace, c.backwards.tokens, t.chunk, head, c.value_dim)
                           : token_rows(d_out, c.d_out, t.chunk, head, c.value_dim),
                      token_rows(e, c.forwards.tokens, t.chunk, head, c.value_dim), &s);
        add_head(sum, product, gram, member, is_n, &g, &s);
        local_barrier();
        // The sum over j < t <= i equals the row sums minus the column sums, both from t on.
        if (TILE_ITEM < SIDE) {
            float by_row = 0;
            STEPPED (j, SIDE / WIDE)
                by_row += s.row_sums[TILE_ITEM][j];
            workspace[terms_at(c, t.chunk, head, is_n) + TILE_ITEM] = by_row - add_parts(&g);
        }
    } while (++member < t.heads);
    TILE_UNROLLED (n, 2)
        store_whole_tile(triangle_of(t, is_n, workspace), 32 * OWN_HALF + 16 * n, OWN_TOKEN,
                         to_b(sum[n]));
    local_barrier();
}

// ---- dq and dk ----

#define OWN_TILES (KEYS / 32)
#define OWN_KEY(n) (16 * (OWN_HALF * OWN_TILES + (n)))

typedef struct {
    ushort keys[SIDE * KEYS];  // q for dq, and k for dk
    ushort left[KEYS * SIDE];  // some columns of a checkpoint, or later q or k
    ushort right[SIDE * SIDE]; // the same columns of dO, E or W, or later a triangle
} shared_keys;

// Adds one head's S dO^T, dS E^T or S W^T to the gradient, and leaves the sums of its terms.
INLINE void add_state(tile_c gradient[OWN_TILES], matrix state, matrix tokens, int member, int kind,
                      local shared_gates *g, local shared_keys *s) {
    float term[WIDE] = {0};
    int first = 0;
    do {
        local_barrier();
        fill_panel(s->left, KEYS, SIDE, from_column(state, first), ITEMS);
        fill_panel(s->right, SIDE, SIDE, from_column(tokens, first), ITEMS);
        finish_copies();

        float factor[WIDE];
        TILE_UNROLLED (w, WIDE) {
            const int i = OWN_TOKEN + LANE_COLUMN + w;
            factor[w] = state_factor(kind, g->level[member][i], g->level[member][SIDE - 1],
                                     g->beta[member][i], g->norms[kind != BY_OUT][i]);
        }
        tile_b right[SIDE / 16];
        TILE_UNROLLED (d, SIDE / 16)
            right[d] = load_b_transposed(s->right, SIDE, OWN_TOKEN, 16 * d);
        EACH_TILE(n, OWN_TILES, {
            tile_c product = zero_tile();
            TILE_UNROLLED (d, SIDE / 16)
                product =
                    multiply_add(load_a(s->left, SIDE, OWN_KEY(n), 16 * d), right[d], product);
            const tile_c keys = load_c_transposed(s->keys, KEYS, OWN_TOKEN, OWN_KEY(n));
            EACH_ELEMENT (r, w) {
                const float scaled = factor[w] * AT(product, r, w);
                AT(gradient[n], r, w) += scaled;
                term[w] = fma(scaled, AT(keys, r, w), term[w]);
            }
        });
    } while ((first += SIDE) < tokens.columns);
    TILE_UNROLLED (w, WIDE)
        g->column_sums[OWN_PART][OWN_TOKEN + LANE_COLUMN + w] = term[w];
    local_barrier();
}

// Adds keys^T times a triangle, its transpose, or both. They share no element, so that is exact.
INLINE void add_triangle(tile_c gradient[OWN_TILES], matrix keys, matrix triangle, bool as_it_is,
                         bool transposed, local shared_keys *s) {
    local_barrier();
    fill_panel(s->left, SIDE, KEYS, keys, ITEMS);
    fill_panel(s->right, SIDE, SIDE, triangle, ITEMS);
    finish_copies();
    STEPPED (d, SIDE / 16) {
        tile_c weights = as_it_is ? load_c(s->right, SIDE, 16 * d, OWN_TOKEN) : zero_tile();
        if (transposed)
            weights = add_tiles(weights, 1, load_c_transposed(s->right, SIDE, OWN_TOKEN, 16 * d));
        const tile_b right = to_b(weights);
        TILE_UNROLLED (n, OWN_TILES)
            gradient[n] = multiply_add(load_a_transposed(s->left, KEYS, 16 * d, OWN_KEY(n)), right,
                                       gradient[n]);
    }
}

INLINE matrix key_rows(chunk_call c, chunk_task t, bool is_k, const global void *q,
                       const global void *k) {
    return is_k ? token_rows(k, c.k, t.chunk, t.key_head, c.key_dim)
                : token_rows(q, c.q, t.chunk, t.key_head, c.key_dim);
}

TILE_KERNEL(ITEMS) void tiles_keys(CHUNK_PARAMETERS) {
    local shared_keys s PANEL;
    local shared_gates g;
    UNIFORM(chunk_call, c, given);
    long index = first_group + (long)get_group_id(0);
    const int is_k = c.first_side + (int)take_digit(&index, c.sides);
    const chunk_task t = chunk_task_at(c, workspace, index);
    if (!t.chunk.tokens.length)
        return;
    fill_panel(s.keys, SIDE, KEYS, key_rows(c, t, is_k, q, k), ITEMS);
    load_gates(c, t, workspace, &g);

    tile_c gradient[OWN_TILES];
    TILE_UNROLLED (n, OWN_TILES)
        gradient[n] = zero_tile();
    const int products = is_k ? 1 + c.delta_rule : 1; // for each head, and then for the triangles
    int step = 0;
    do {
        const int member = step >> (products - 1);
        const int head = t.first_head + member;
        const int kind = is_k + (step & (products - 1));
        const layout l = kind == BY_U ? c.backwards.states : c.forwards.states;
        const matrix state = matrix_in(workspace, l, position(l, t.chunk.id, head, 0), l.strides[2],
                                       c.key_dim, (int)l.strides[2]);
        const matrix tokens = token_rows(kind == BY_OUT ? d_out
                                         : kind == BY_U ? e
                                                        : (const global void *)workspace,
                                         kind == BY_OUT ? c.d_out
                                         : kind == BY_U ? c.forwards.tokens
                                                        : c.backwards.tokens,
                                         t.chunk, head, c.value_dim);
        add_state(gradient, state, tokens, member, kind, &g, &s);
        if (TILE_ITEM < SIDE)
            workspace[terms_at(c, t.chunk, head, TRIANGLE_ROWS + kind) + TILE_ITEM] = add_parts(&g);
    } while (++step < t.heads * products);

    // dq gains K^T M^T, and dk gains Q^T M and then K^T (N + N^T).
    int is_n = 0;
    do {
        add_triangle(gradient, key_rows(c, t, is_n || !is_k, q, k), triangle_of(t, is_n, workspace),
                     is_k, is_n || !is_k, &s);
    } while (++is_n < products);

    const long part = key_part_at(c, is_k, t.chunk.tokens.number, t.key_head, t.share);
    const long token_step = (long)(c.heads / c.group) * c.shares * c.key_dim;
    const matrix to = {workspace, part, 1, token_step, F32, c.key_dim, (int)t.chunk.tokens.length,
                       false};
    EACH_TILE(n, OWN_TILES, { store_elements(to, OWN_KEY(n), OWN_TOKEN, gradient[n]); });
    local_barrier();
}
