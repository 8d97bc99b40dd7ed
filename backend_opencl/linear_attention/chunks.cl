// What the chunked kernels in f32 FMAs share. A program is built for chunks of CHUNK tokens. Its
// intra-chunk kernel takes all chunks at once, and its state pass then takes them in order.
#include "backend_opencl/linear_attention/intra_tasks.cl"
#include "backend_opencl/linear_attention/state.cl"

// ---- The intra-chunk pass: a work-group for each chunk and key head, and an item for each entry
// (i, j) ----

// The pitch of a token's keys, in float4s. It is odd, to spread the rows over the banks.
#define PITCH (KEYS / 4 + 1)

INLINE void load_key_rows(local float4 *tile, const global void *data, layout l, intra_task p,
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

// Intel's GPUs keep 16-bit keys as they are. A work-group then fits in 32 KiB of local memory, and
// twice as many run on a core as at 48 KiB.
#if SUB_GROUPS && ACT != 1 // F32
typedef ushort stored_key;

INLINE vec16 broadcast_keys(const local ushort *keys) {
    return broadcast_lanes(bits_to_float((keys + SUB_GROUP_ID * LANES)[LANE], ACT));
}
#else
typedef float stored_key;

INLINE vec16 broadcast_keys(const local float *keys) {
    return broadcast_row(keys + SUB_GROUP_ID * LANES);
}
#endif

typedef struct {
    stored_key k[CHUNK][KEYS];
    stored_key q[CHUNK][KEYS];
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

#define fetch(x, c, from, with_q, q, k, v, workspace)

#define PIECE_KEYS (16 / (int)sizeof(stored_key))
#define IN_FLIGHT 2 // pieces, which take 16 of a thread's 128 registers
#define INTRA_PASSES ((INTRA_FLOATS / 4 + KEYS - 1) / KEYS)

// Copies a chunk's q or k, given this item's key of its first token. Where rows are aligned, an
// item loads pieces of 16 bytes, at 32-bit offsets, since Arc A emulates 64-bit arithmetic.
INLINE void load_keys(local stored_key (*to)[KEYS], const global void *data, layout l, long own,
                      int item, int last, int key_dim) {
    const global stored_key *first =
        (const global stored_key *)data + (own - min(item, key_dim - 1));
    if (!l.has_pieces || abs(l.strides[1]) > INT_MAX / (4 * CHUNK)) {
        ROLLED (i, CHUNK)
            to[i][item] = item < key_dim ? first[min(i, last) * l.strides[1] + item] : 0;
        return;
    }
    const int key = item * PIECE_KEYS & (KEYS - 1);
    ROLLED (pass, (CHUNK - 1) / (IN_FLIGHT * PIECE_KEYS) + 1) {
        const int token = pass * IN_FLIGHT * PIECE_KEYS + (uint)item * PIECE_KEYS / KEYS;
        uint4 pieces[IN_FLIGHT];
        UNROLLED (n, IN_FLIGHT) {
            const int row = min(token + n * PIECE_KEYS, last) * (int)l.strides[1];
            pieces[n] = *(const global uint4 *)(first + (row + min(key, key_dim - PIECE_KEYS)));
        }
        UNROLLED (n, IN_FLIGHT)
            if (token + n * PIECE_KEYS < CHUNK)
                *(local uint4 *)&to[token + n * PIECE_KEYS][key] = key < key_dim ? pieces[n] : 0;
    }
}

INLINE void load_chunk(local chunk_inputs *s, pass_layout c, chunk_source from, bool with_q,
                       const global void *q, const global void *k, const global void *v,
                       const global float *workspace) {
    const int item = ITEM + UNSEEN_ZERO(from.last);
    load_keys(s->k, k, c.k, from.k, item, from.last, c.key_dim);
    if (with_q)
        load_keys(s->q, q, c.q, from.q, item, from.last, c.key_dim);
    ROLLED (n, OWN_TOKENS)
        UNROLLED (strip, STRIPS)
            if (n * SUB_GROUP_COUNT + SUB_GROUP_ID < CHUNK)
                s->v[strip * LANES + LANE][n * SUB_GROUP_COUNT + SUB_GROUP_ID] =
                    bits_to_float(VALUE_BITS(strip, n * SUB_GROUP_COUNT + SUB_GROUP_ID), ACT);
    ROLLED (pass, INTRA_PASSES)
        if (pass * KEYS + item < INTRA_FLOATS / 4)
            ((local uint4 *)s->intra)[pass * KEYS + item] =
                ((const global uint4 *)(workspace + from.intra))[pass * KEYS + item];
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
INLINE void recall_strips(const vec16 state[STRIPS], const local stored_key (*keys)[KEYS],
                          local float (*parts)[STRIPS][KEYS]) {
    STEPPED (part, CHUNK / RECALLED_AT_ONCE) {
        const int first = part * RECALLED_AT_ONCE;
        float sums[RECALLED_AT_ONCE][STRIPS];
        UNROLLED (i, RECALLED_AT_ONCE) {
            const vec16 own = broadcast_keys(keys[first + i]);
            UNROLLED (strip, STRIPS)
                sums[i][strip] = dot16(own, state[strip]);
        }
        UNROLLED (i, RECALLED_AT_ONCE)
            UNROLLED (strip, STRIPS)
                parts[first + i][strip][ITEM] = sums[i][strip];
    }
}

// Computes state += keys^T diag(factors) rows.
INLINE void add_tokens(vec16 state[STRIPS], const local stored_key (*keys)[KEYS],
                       const local float *factors, const local float (*rows)[LANES + 4]) {
    STEPPED (i, CHUNK) {
        const vec16 own = broadcast_keys(keys[i]);
        UNROLLED (strip, STRIPS)
            state[strip] = add16(state[strip], rows[strip * LANES + LANE][i] * factors[i], own);
    }
}

INLINE float4 four_of(const local float *row, int index) {
    return ((const local float4 *)row)[index];
}
