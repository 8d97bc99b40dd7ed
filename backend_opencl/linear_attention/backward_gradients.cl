// The gradient kernels: dq, dk and the terms of the gates' gradients, for all long chunks at once.
// The equations are in core/families/recurrence.h.
//
// A work-group takes one chunk, and a share of the heads that have the same q and k. Each result is
// a GEMM of LONG_CHUNK x LONG_CHUNK, of which an item holds a register tile of 4 x 4.
// `backward_triangles` computes M or N, summed over the heads. `backward_keys` then computes dq or
// dk for one slab of the keys.
#include "backend_opencl/linear_attention/backward_tasks.cl"

#define DEPTH 16                    // of the operands in local memory
#define SIDE_PITCH (LONG_CHUNK + 4) // the padding spreads the banks
#define ACROSS (LONG_CHUNK / 4)     // the items along one side of a result

// Intel's compiler would hoist everything that depends only on the item out of the loops, and spill
// it. It cannot do so if the item's index includes a zero from local memory.
#define OWN ((int)get_local_id(0) + (SUB_GROUPS ? s->zero : 0))
#define OWN_ROW (OWN / ACROSS * 4)
#define OWN_COLUMN (OWN % ACROSS * 4)

// M and N share one matrix: M is on and below its diagonal, and N^T above.
enum { WHOLE, LOWER, UPPER, MIRRORED };

// An operand of a GEMM. It has `rows` rows and then zeros, and a row's elements lie along the
// summed axis.
typedef struct {
    const global void *data;
    long at;
    long row_step;
    long step;
    int dtype;
    int rows;
    int part;
    int unused;
} side;

INLINE side token_side(const global void *data, layout l, long_chunk own, int head) {
    const side s = {data,    chunk_at(l, own, head), l.strides[1], 1,
                    l.dtype, (int)own.tokens.length, WHOLE,        0};
    return s;
}

typedef struct {
    float left[DEPTH][SIDE_PITCH];
    float right[DEPTH][SIDE_PITCH];
    float row_sums[ACROSS][LONG_CHUNK + 1];
    float column_sums[ACROSS][LONG_CHUNK + 1];
    int level[LONG_CHUNK];
    long steps[LONG_CHUNK];
    float beta[LONG_CHUNK];
    float norms[2][LONG_CHUNK]; // of q and k
    int zero;
} shared_chunk;

#define SHARED_CHUNK(name)                                                                         \
    local shared_chunk memory ROWS;                                                                \
    local shared_chunk *name = &memory;                                                            \
    if (get_local_id(0) == 0)                                                                      \
    name->zero = 0

// Each item loads four elements along whichever axis is adjacent.
INLINE void load_side(local float (*to)[SIDE_PITCH], side from, int first, int depth,
                      const local shared_chunk *s) {
    const int by_rows = from.step != 1;
    const int row = by_rows ? OWN_COLUMN : OWN / (DEPTH / 4);
    const int d = by_rows ? OWN / ACROSS : OWN % (DEPTH / 4) * 4;
    uint bits[4];
    if (from.part == WHOLE) {
        const long at = from.at + row * from.row_step + (first + d) * from.step;
        const int count = by_rows ? (first + d < depth ? from.rows - row : 0)
                                  : (row < from.rows ? depth - first - d : 0);
        UNROLLED (n, 4)
            bits[n] = from.dtype == F32 && n < count ? load_bits(from.data, F32, at + n) : 0;
        UNROLLED (n, 4)
            bits[n] |= from.dtype != F32 && n < count ? load_bits(from.data, F16, at + n) : 0;
    } else {
        UNROLLED (n, 4) {
            const int i = row + n * by_rows;
            const int j = first + d + n * !by_rows;
            const bool wanted = from.part == LOWER ? j <= i : from.part == UPPER ? j >= i : j != i;
            const int at = from.part == MIRRORED ? min(i, j) * LONG_CHUNK + max(i, j)
                                                 : max(i, j) * LONG_CHUNK + min(i, j);
            bits[n] = wanted ? load_bits(from.data, F32, from.at + at) : 0;
        }
    }
    UNROLLED (n, 4)
        to[d + n * !by_rows][row + n * by_rows] = bits_to_float(bits[n], from.dtype);
}

// Returns this item's register tile of a b^T.
INLINE vec16 multiply(side a, side b, int depth, local shared_chunk *s) {
    vec16 sum = {{0}};
    int first = 0;
    do {
        local_barrier();
        load_side(s->left, a, first, depth, s);
        load_side(s->right, b, first, depth, s);
        local_barrier();
        STEPPED (d, DEPTH) {
            const vec4 left = read_vec4(&s->left[d][OWN_ROW]);
            const vec4 right = read_vec4(&s->right[d][OWN_COLUMN]);
            UNROLLED (n, 16)
                sum.at[n] = fma(left.at[n / 4], right.at[n % 4], sum.at[n]);
        }
    } while ((first += DEPTH) < depth);
    return sum;
}

// Loads one head's gates into local memory. The next GEMM's barriers make them visible.
INLINE void load_gates(chunk_call c, long_chunk own, int head, const global float *workspace,
                       local shared_chunk *s) {
    local_barrier();
    if (OWN < LONG_CHUNK) {
        const long at = gates_at(c, own, OWN, head);
        const float step = OWN < own.tokens.length ? bounded_decay(workspace[at]) : 0.0f;
        s->steps[OWN] = fixed_step(step);
        s->beta[OWN] = isnan(step) ? step : OWN < own.tokens.length ? workspace[at + 1] : 0.0f;
    }
    local_barrier();
    long sum = 0;
    for (int i = 0; i <= OWN && OWN < LONG_CHUNK; i++)
        sum += s->steps[i];
    if (OWN < LONG_CHUNK)
        s->level[OWN] = (int)(sum >> GUARD_BITS);
}

// Finds a work-group's task, and also loads its norms.
INLINE chunk_task find_chunk_task(chunk_call c, const global float *workspace, long index,
                                  local shared_chunk *s) {
    const chunk_task t = chunk_task_at(c, workspace, index);
    const long token = (t.chunk.tokens.number + OWN / 2) * (c.heads / c.group) + t.key_head;
    if (OWN < 2 * LONG_CHUNK)
        s->norms[OWN % 2][OWN / 2] =
            OWN / 2 < t.chunk.tokens.length ? workspace[c.norms + 2 * token + OWN % 2] : 0.0f;
    return t;
}

INLINE float add_across(const local float (*sums)[LONG_CHUNK + 1], const local shared_chunk *s) {
    float sum = 0;
    STEPPED (i, ACROSS)
        sum += sums[i][OWN];
    return sum;
}

// The norms are multiplied into the triangle that this kernel writes.
ROOMY_KERNEL(PLAIN_ITEMS) void backward_triangles(CHUNK_PARAMETERS) {
    SHARED_CHUNK(s);
    UNIFORM(chunk_call, c, given);
    long index = first_group + (long)get_group_id(0);
    const int is_n = (int)take_digit(&index, 1 + c.delta_rule);
    const chunk_task t = find_chunk_task(c, workspace, index, s);
    if (!t.chunk.tokens.length)
        return;
    const side keys = token_side(k, c.k, t.chunk, t.key_head);
    const vec16 gram = multiply(token_side(is_n ? k : q, is_n ? c.k : c.q, t.chunk, t.key_head),
                                keys, c.key_dim, s);
    vec16 sum = {{0}};
    int head = t.first_head;
    do {
        load_gates(c, t.chunk, head, workspace, s);
        const vec16 product =
            multiply(token_side(is_n ? (const global void *)workspace : d_out,
                                is_n ? c.backwards.tokens : c.d_out, t.chunk, head),
                     token_side(e, c.forwards.tokens, t.chunk, head), c.value_dim, s);
        vec4 by_row = {{0}};
        vec4 by_column = {{0}};
        UNROLLED (n, 16) {
            const int i = OWN_ROW + n / 4;
            const int j = OWN_COLUMN + n % 4;
            const float factor =
                (is_n ? -s->beta[i] : 1.0f) * s->norms[is_n][i] * (s->beta[j] * s->norms[1][j]);
            const float weight =
                j + is_n > i ? 0.0f
                             : product.at[n] * factor * decay_over(s->level[i] - s->level[j]);
            const float term = j < i ? weight * gram.at[n] : 0.0f;
            sum.at[n] += weight;
            by_row.at[n / 4] += term;
            by_column.at[n % 4] += term;
        }
        UNROLLED (n, 4) {
            s->row_sums[OWN % ACROSS][OWN_ROW + n] = by_row.at[n];
            s->column_sums[OWN / ACROSS][OWN_COLUMN + n] = by_column.at[n];
        }
        local_barrier();
        // The sum over j < t <= i equals the row sums minus the column sums, both from t on.
        if (OWN < LONG_CHUNK)
            workspace[terms_at(c, t.chunk, head, is_n) + OWN] =
                add_across(s->row_sums, s) - add_across(s->column_sums, s);
    } while (++head < t.first_head + t.heads);
    UNROLLED (n, 16) {
        const int i = OWN_ROW + n / 4;
        const int j = OWN_COLUMN + n % 4;
        if (j + is_n <= i)
            workspace[t.triangles + (is_n ? j * LONG_CHUNK + i : i * LONG_CHUNK + j)] = sum.at[n];
    }
    local_barrier();
}

// Adds one head's dO S^T, E dS^T or W S^T to the gradient, and writes its terms.
INLINE void add_state(vec16 *gradient, chunk_call c, chunk_task t, int head, int slab, int kind,
                      side tokens, side keys, global float *workspace, local shared_chunk *s) {
    const layout l = kind == BY_U ? c.backwards.states : c.forwards.states;
    const side state = {workspace,    position(l, t.chunk.id, head, slab * LONG_CHUNK),
                        l.strides[2], 1,
                        l.dtype,      c.key_dim - slab * LONG_CHUNK,
                        WHOLE,        0};
    const vec16 product = multiply(tokens, state, c.value_dim, s);
    UNROLLED (r, 4) {
        const int i = OWN_ROW + r;
        const float factor = state_factor(kind, s->level[i], s->level[LONG_CHUNK - 1], s->beta[i],
                                          s->norms[kind != BY_OUT][i]);
        float term = 0;
        UNROLLED (n, 4) {
            gradient->at[4 * r + n] = fma(factor, product.at[4 * r + n], gradient->at[4 * r + n]);
            if (i < t.chunk.tokens.length && OWN_COLUMN + n < keys.rows)
                term =
                    fma(product.at[4 * r + n],
                        load_float(keys.data, keys.dtype, keys.at + i * keys.step + OWN_COLUMN + n),
                        term);
        }
        s->row_sums[OWN % ACROSS][i] = term * factor;
    }
    local_barrier();
    if (OWN < LONG_CHUNK)
        workspace[terms_at(c, t.chunk, head, TRIANGLE_ROWS + slab * SLAB_ROWS + kind) + OWN] =
            add_across(s->row_sums, s);
}

// Returns a slab of q or k as an operand, with keys as its rows.
INLINE side key_side(chunk_call c, chunk_task t, int slab, const global void *data, layout l) {
    const side s = {data,    chunk_at(l, t.chunk, t.key_head) + slab * LONG_CHUNK,
                    1,       l.strides[1],
                    l.dtype, c.key_dim - slab * LONG_CHUNK,
                    WHOLE,   0};
    return s;
}

ROOMY_KERNEL(PLAIN_ITEMS) void backward_keys(CHUNK_PARAMETERS) {
    SHARED_CHUNK(s);
    UNIFORM(chunk_call, c, given);
    long index = first_group + (long)get_group_id(0);
    const int slab = (int)take_digit(&index, c.slabs);
    const int is_k = c.first_side + (int)take_digit(&index, c.sides);
    const chunk_task t = find_chunk_task(c, workspace, index, s);
    if (!t.chunk.tokens.length)
        return;
    const int products = is_k ? 1 + c.delta_rule : 1; // for each head, and then for the triangles
    vec16 gradient = {{0}};
    int step = 0;
    do {
        const int head = t.first_head + (step >> (products - 1));
        const int kind = is_k + (step & (products - 1));
        load_gates(c, t.chunk, head, workspace, s);
        const side tokens = token_side(kind == BY_OUT ? d_out
                                       : kind == BY_U ? e
                                                      : (const global void *)workspace,
                                       kind == BY_OUT ? c.d_out
                                       : kind == BY_U ? c.forwards.tokens
                                                      : c.backwards.tokens,
                                       t.chunk, head);
        add_state(&gradient, c, t, head, slab, kind, tokens,
                  key_side(c, t, slab, is_k ? k : q, is_k ? c.k : c.q), workspace, s);
    } while (++step < t.heads * products);

    int part = is_k ? UPPER : LOWER;
    do {
        const side triangles = {workspace, t.triangles, 0, part != UPPER, F32, LONG_CHUNK, part, 0};
        const side keys = key_side(c, t, slab, part == UPPER ? q : k, part == UPPER ? c.q : c.k);
        gradient = add16(gradient, 1, multiply(triangles, keys, (int)t.chunk.tokens.length, s));
    } while (++part < UPPER + is_k * products);

    UNROLLED (n, 16) {
        const int i = OWN_ROW + n / 4;
        const int key = slab * LONG_CHUNK + OWN_COLUMN + n % 4;
        if (i < t.chunk.tokens.length && key < c.key_dim)
            workspace[key_part_at(c, is_k, t.chunk.tokens.number + i, t.key_head, t.share) + key] =
                gradient.at[n];
    }
    local_barrier();
}
