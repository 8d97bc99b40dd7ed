// What the chunked kernels share. A program is built for chunks of CHUNK tokens. Its intra-chunk
// kernel leaves INTRA_FLOATS results for each chunk of each head, and its state pass then takes the
// state through the chunks.
#include "backend_opencl/linear_attention/state.cl"

INLINE long intra_at(pass_layout c, long id, int head) {
    return c.intra_results + (id * c.heads + head) * INTRA_FLOATS;
}

// ---- The intra-chunk pass: a work-group for each chunk and key head, and an item for each entry
// (i, j) ----

typedef struct {
    span tokens;
    long id;
    long first; // the chunk's first token, within its sequence
    int key_head;
    int exists;
} intra_task;

INLINE intra_task find_intra_task(pass_layout c, const global void *workspace, long first_group) {
    long group = first_group + (long)get_group_id(0);
    intra_task p;
    p.key_head = (int)take_digit(&group, c.heads / c.group);
    p.id = c.first_chunk + group;
    const long sequence = sequence_of_chunk(c.sequences, workspace, p.id, CHUNK);
    p.tokens = sequence_span(c.sequences, workspace, sequence);
    p.first = (p.id - first_chunk_id(p.tokens.number, sequence, CHUNK)) * CHUNK;
    p.exists = p.first >= 0 && p.first < p.tokens.length && p.tokens.length >= c.shortest;
    return p;
}

// The pitch of a token's keys, in float4s. It is odd, to spread the rows over the banks.
#define PITCH (KEYS / 4 + 1)

INLINE void load_tile(local float4 *tile, const global void *data, layout l, intra_task p,
                      int key_dim) {
    const int rows = (int)min(p.tokens.length - p.first, (long)CHUNK);
    const long corner = token_at(l, p.tokens, p.first, p.key_head);
    UNROLLED (pass, CHUNK * KEYS / PLAIN_ITEMS) {
        const int i = (int)((pass * PLAIN_ITEMS + (uint)get_local_id(0)) / KEYS);
        const int key = (int)((pass * PLAIN_ITEMS + (uint)get_local_id(0)) % KEYS);
        const float x =
            load_float(data, ACT, corner + min(i, rows - 1) * l.strides[1] + min(key, key_dim - 1));
        ((local float *)(tile + i * PITCH))[key] = (i < rows) & (key < key_dim) ? x : 0.0f;
    }
}

typedef struct {
    float kk; // k_i . k_j
    float qk; // q_i . k_j
    float qq; // q_i . q_i
} grams;

INLINE grams find_grams(const local float4 *k_tile, const local float4 *q_tile, int i, int j) {
    grams sums = {0, 0, 0};
    for (int at = 0; at < KEYS / 4; at++) {
        const float4 q_i = q_tile[i * PITCH + at];
        const float4 k_j = k_tile[j * PITCH + at];
        sums.kk = dot4(k_tile[i * PITCH + at], k_j, sums.kk);
        sums.qk = dot4(q_i, k_j, sums.qk);
        sums.qq = dot4(q_i, q_i, sums.qq);
    }
    return sums;
}

// Returns the product of the decays after token j, up to and including token i's.
INLINE float decay_between(const local float *steps, int j, int i) {
    float product = 1;
    for (int m = j + 1; m <= min(i, CHUNK - 1); m++)
        product *= steps[m];
    return product;
}

// Writes column j of (I + strict_lower(l))^-1 diag(beta), by forward substitution.
INLINE void solve_column(local float (*t)[LANES], const local float (*l)[LANES], float beta,
                         int j) {
    float column[CHUNK];
    UNROLLED (i, CHUNK) {
        column[i] = i == j ? beta : 0.0f;
        UNROLLED (m, CHUNK)
            if (m < i)
                column[i] = fma(-l[i][m], column[m], column[i]);
        t[i][j] = column[i];
    }
}

// ---- The state pass. Between the products with S, sub-group t takes tokens t, t + SUB_GROUP_COUNT
// and so on ----

#define OWN_TOKENS ((CHUNK + SUB_GROUP_COUNT - 1) / SUB_GROUP_COUNT)
#define INTRA_SHARE ((INTRA_FLOATS + KEYS - 1) / KEYS)

typedef struct {
    float k[CHUNK][KEYS];
    float q[CHUNK][KEYS];
    float intra[INTRA_FLOATS];
    float v[COLUMNS][LANES + 4]; // by column; the padding spreads the banks
} chunk_inputs;

// Declares `name`, a pointer to local memory that also serves as scratch space for loading and
// storing the state.
#define SHARED_CHUNK(type, name)                                                                   \
    enum { CHUNK_FLOATS = sizeof(type) / sizeof(float), STATE_FLOATS = STATE_PITCH * KEYS };       \
    local float scratch[CHUNK_FLOATS > STATE_FLOATS ? CHUNK_FLOATS : STATE_FLOATS] ROWS;           \
    local type *name = (local type *)scratch

// Where this item finds a chunk's inputs. The intra-chunk results give no weight to tokens past the
// `last`, so any finite value serves for those.
typedef struct {
    long k;
    long q;
    long v; // of the first strip
    long intra;
    int last;
    int columns_after;
} chunk_source;

INLINE chunk_source find_chunk(pass_layout c, task t, long chunk) {
    const long first = chunk * CHUNK;
    const int key = min(ITEM, c.key_dim - 1);
    const int column = min(t.first_column + LANE, c.value_dim - 1);
    const chunk_source from = {
        token_at(c.k, t.tokens, first, t.head / c.group) + key,
        token_at(c.q, t.tokens, first, t.head / c.group) + key,
        token_at(c.v, t.tokens, first, t.head) + column,
        intra_at(c, first_chunk_id(t.tokens.number, t.sequence, CHUNK) + chunk, t.head),
        (int)min(t.tokens.length - first, (long)CHUNK) - 1,
        c.value_dim - 1 - column};
    return from;
}

#define VALUE_BITS(strip, i)                                                                       \
    load_bits(v, ACT,                                                                              \
              from.v + min(i, from.last) * c.v.strides[1] +                                        \
                  ((strip) ? min((strip) * LANES, from.columns_after) : 0))

#if SUB_GROUPS
// Intel's GPUs hide a load behind other threads, and have too few registers to prefetch a chunk.
typedef int fetched;

#define fetch(...)
#define TOKEN_BITS(name, i) load_bits(name, ACT, from.name + min(i, from.last) * c.name.strides[1])

INLINE void load_chunk(local chunk_inputs *s, pass_layout c, chunk_source from, bool with_q,
                       const global void *q, const global void *k, const global void *v,
                       const global float *workspace) {
    ROLLED (i, CHUNK) {
        s->k[i][ITEM] = key_value(c, TOKEN_BITS(k, i));
        if (with_q)
            s->q[i][ITEM] = key_value(c, TOKEN_BITS(q, i));
    }
    ROLLED (n, OWN_TOKENS)
        UNROLLED (strip, STRIPS)
            if (n * SUB_GROUP_COUNT + SUB_GROUP_ID < CHUNK)
                s->v[strip * LANES + LANE][n * SUB_GROUP_COUNT + SUB_GROUP_ID] =
                    bits_to_float(VALUE_BITS(strip, n * SUB_GROUP_COUNT + SUB_GROUP_ID), ACT);
#pragma unroll 1
    for (int row = SUB_GROUP_ID; row < INTRA_FLOATS / LANES; row += SUB_GROUP_COUNT)
        s->intra[row * LANES + LANE] = block_read(workspace + from.intra + row * LANES);
}
#else
// Other devices prefetch each chunk into registers while they work on the previous one.
typedef struct {
    uint k[CHUNK];
    uint q[CHUNK];
    uint v[OWN_TOKENS][STRIPS];
    float intra[INTRA_SHARE];
} fetched;

// Loads one key of each token, with zeros after token `last`. NVIDIA's compiler is sensitive here:
// with a count in place of `last`, or a condition around the call, a state pass of 64 keys takes
// 1.7 times as long.
INLINE void fetch_key(uint *bits, const global void *data, long at, long stride, int last) {
    const int size = float_bytes(ACT);
    const global char *from = (const global char *)data + at * size;
    UNROLLED (i, CHUNK) {
        bits[i] = i <= last ? load_bits(from, ACT, 0) : 0;
        from += stride * size;
    }
}

INLINE void fetch(fetched *x, pass_layout c, chunk_source from, bool with_q, const global void *q,
                  const global void *k, const global void *v, const global float *workspace) {
    const int last = ITEM < c.key_dim ? from.last : -1;
    fetch_key(x->k, k, from.k, c.k.strides[1], last);
    if (with_q)
        fetch_key(x->q, q, from.q, c.q.strides[1], last);
    UNROLLED (n, OWN_TOKENS)
        UNROLLED (strip, STRIPS)
            x->v[n][strip] = VALUE_BITS(strip, n * SUB_GROUP_COUNT + SUB_GROUP_ID);
    UNROLLED (n, INTRA_SHARE)
        x->intra[n] = workspace[from.intra + min(n * KEYS + ITEM, INTRA_FLOATS - 1)];
}

INLINE void publish(const fetched *x, local chunk_inputs *s, bool with_q) {
    UNROLLED (i, CHUNK) {
        s->k[i][ITEM] = bits_to_float(x->k[i], ACT);
        if (with_q)
            s->q[i][ITEM] = bits_to_float(x->q[i], ACT);
    }
    UNROLLED (n, OWN_TOKENS)
        UNROLLED (strip, STRIPS)
            if (n * SUB_GROUP_COUNT + SUB_GROUP_ID < CHUNK)
                s->v[strip * LANES + LANE][n * SUB_GROUP_COUNT + SUB_GROUP_ID] =
                    bits_to_float(x->v[n][strip], ACT);
    UNROLLED (n, INTRA_SHARE)
        if (n * KEYS + ITEM < INTRA_FLOATS)
            s->intra[n * KEYS + ITEM] = x->intra[n];
}
#endif

// Puts a chunk's inputs into local memory, between two barriers. `x` must hold that chunk's
// prefetch, and is left with that of `next`.
INLINE void next_chunk(fetched *x, local chunk_inputs *s, pass_layout c, task t, long chunk,
                       long next, bool with_q, const global void *q, const global void *k,
                       const global void *v, const global float *workspace) {
    local_barrier();
#if SUB_GROUPS
    load_chunk(s, c, find_chunk(c, t, chunk), with_q, q, k, v, workspace);
#else
    publish(x, s, with_q);
    fetch(x, c, find_chunk(c, t, next), with_q, q, k, v, workspace);
#endif
    local_barrier();
}

// A store to local memory holds back the loads after it, so several tokens are taken between
// stores.
#define RECALLED_AT_ONCE (SUB_GROUPS ? 1 : 4)

// Writes each sub-group's part of the product of q or k with the state, for each lane.
INLINE void recall_strips(const vec16 state[STRIPS], const local float (*keys)[KEYS],
                          local float (*parts)[STRIPS][KEYS]) {
    STEPPED (part, CHUNK / RECALLED_AT_ONCE) {
        const int first = part * RECALLED_AT_ONCE;
        float sums[RECALLED_AT_ONCE][STRIPS];
        UNROLLED (i, RECALLED_AT_ONCE) {
            const vec16 own = broadcast_row(keys[first + i] + SUB_GROUP_ID * LANES);
            UNROLLED (strip, STRIPS)
                sums[i][strip] = dot16(own, state[strip]);
        }
        UNROLLED (i, RECALLED_AT_ONCE)
            UNROLLED (strip, STRIPS)
                parts[first + i][strip][ITEM] = sums[i][strip];
    }
}

// Computes state += keys^T diag(factors) rows.
INLINE void add_tokens(vec16 state[STRIPS], const local float (*keys)[KEYS],
                       const local float *factors, const local float (*rows)[LANES + 4]) {
    STEPPED (i, CHUNK) {
        const vec16 own = broadcast_row(keys[i] + SUB_GROUP_ID * LANES);
        UNROLLED (strip, STRIPS)
            state[strip] = add16(state[strip], rows[strip * LANES + LANE][i] * factors[i], own);
    }
}

INLINE float4 four_of(const local float *row, int index) {
    return ((const local float4 *)row)[index];
}
