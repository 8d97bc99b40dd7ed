// What the kernels of the keyed form share: loading one key's inputs, of any type, and finding
// records and strips.
#include "backend_opencl/common/sequences.cl"
#include "backend_opencl/linear_attention/gates.cl"
#include "backend_opencl/linear_attention/keyed_call.h"
#include "backend_opencl/primitives/vec4.cl"
#include "core/families/invariance.h"

#define KEY_PARAMETERS                                                                             \
    const global void *q, const global void *k, const global void *a, const global void *b,        \
        const global void *log_decay, const global void *beta, const global void *A,               \
        const global void *dt_bias, const global void *bonus

// Returns one element of a token, or 0 if it does not exist.
INLINE float token_element(const global void *data, layout l, span tokens, long t, int head,
                           int key, bool exists) {
    return l.dtype && exists && t < tokens.length
               ? load_float(data, l.dtype,
                            position(l, tokens.row, tokens.begin + t, head) + key * l.strides[3])
               : 0.0f;
}

// One key's parameters.
typedef struct {
    float A_log;
    float dt_bias;
    float bonus; // 1 if it is absent
} key_parameters;

INLINE key_parameters load_key_parameters(keyed_call c, int head, int key, KEY_PARAMETERS) {
    const int own = min(key, c.pass.key_dim - 1);
    const key_parameters p = {
        bits_to_float(parameter_bits(A, c.A, head, 0), c.A.dtype),
        bits_to_float(parameter_bits(dt_bias, c.dt_bias, head, own), c.dt_bias.dtype),
        c.bonus.dtype ? bits_to_float(parameter_bits(bonus, c.bonus, head, own), c.bonus.dtype)
                      : 1.0f};
    return p;
}

#define KEY_ARGUMENTS q, k, a, b, log_decay, beta, A, dt_bias, bonus

// The factors on one token's q and k, and its beta.
typedef struct {
    float q;
    float k;
    float beta;
} token_factors;

// One key of one token. Past the sequence's end it changes nothing.
typedef struct {
    float q;
    float k;
    float w;
    float operand[KEYED_OPERANDS]; // its readers and writers
} key_inputs;

// What the call gave for one key of one token. find_key_inputs wants the decay with its bias.
enum { GIVEN_Q, GIVEN_K, GIVEN_A, GIVEN_B, GIVEN_DECAY, GIVEN };

INLINE key_inputs find_key_inputs(keyed_call c, const float given[GIVEN], float A_log,
                                  token_factors factor, bool exists) {
    key_inputs x;
    x.q = factor.q * given[GIVEN_Q];
    x.k = factor.k * given[GIVEN_K];
    x.w = exists ? decay_factor(find_decay(given[GIVEN_DECAY], A_log, c.options).log) : 1.0f;
    x.operand[READER_A] = c.writes_v ? given[GIVEN_A] : -x.k * x.w;
    x.operand[READER_Q] = c.bonus.dtype ? x.q : x.q * x.w;
    x.operand[WRITER_B] = c.writes_v ? given[GIVEN_B] : factor.beta * x.k;
    x.operand[WRITER_K] = c.writes_v ? x.k : 0.0f;
    return x;
}

INLINE void load_one_key(float given[GIVEN], keyed_call c, span tokens, long t, int head, int key,
                         KEY_PARAMETERS) {
    const bool exists = key < c.pass.key_dim;
    given[GIVEN_Q] = token_element(q, c.pass.q, tokens, t, head / c.pass.group, key, exists);
    given[GIVEN_K] = token_element(k, c.pass.k, tokens, t, head / c.pass.group, key, exists);
    given[GIVEN_A] = token_element(a, c.a, tokens, t, head, key, exists);
    given[GIVEN_B] = token_element(b, c.b, tokens, t, head, key, exists);
    given[GIVEN_DECAY] = token_element(log_decay, c.log_decay, tokens, t, head, key, exists);
}

INLINE row token_row(const global void *data, layout l, span tokens, long t, int head, int keys) {
    const row r = {(global void *)data, position(l, tokens.row, tokens.begin + t, head),
                   l.strides[3], l.dtype, l.dtype && t < tokens.length ? keys : 0};
    return r;
}

// Eight adjacent keys of one token, by GIVEN.
typedef struct {
    vec4 of[2][GIVEN];
} eight_keys;

// The types are 0 unless the tensors consist of aligned vec4s of them.
INLINE eight_keys load_eight_as(int act, int decay, keyed_call c, span tokens, int t, int head,
                                int key, KEY_PARAMETERS) {
    const int keys = c.pass.key_dim;
    eight_keys x;
    UNROLLED (n, 2) {
        x.of[n][GIVEN_Q] = load_vec4(token_row(q, c.pass.q, tokens, t, head / c.pass.group, keys),
                                     act, key + 4 * n);
        x.of[n][GIVEN_K] = load_vec4(token_row(k, c.pass.k, tokens, t, head / c.pass.group, keys),
                                     act, key + 4 * n);
        x.of[n][GIVEN_A] = load_vec4(token_row(a, c.a, tokens, t, head, keys), act, key + 4 * n);
        x.of[n][GIVEN_B] = load_vec4(token_row(b, c.b, tokens, t, head, keys), act, key + 4 * n);
        x.of[n][GIVEN_DECAY] =
            load_vec4(token_row(log_decay, c.log_decay, tokens, t, head, keys), decay, key + 4 * n);
    }
    return x;
}

// Puts eight keys of one token in local memory, in rows by GIVEN that are `pitch` apart. The usual
// types have their loads in flight together. Any others take a loop over elements.
INLINE void stage_eight_keys(local float *to, int pitch, keyed_call c, span tokens, int t, int head,
                             int key, KEY_PARAMETERS) {
    if (c.vec4_decay) {
        const eight_keys x = c.vec4_decay == BF16
                                 ? load_eight_as(BF16, BF16, c, tokens, t, head, key, KEY_ARGUMENTS)
                                 : load_eight_as(BF16, F32, c, tokens, t, head, key, KEY_ARGUMENTS);
        UNROLLED (n, 2 * GIVEN)
            write_vec4(to + n / 2 * pitch + n % 2 * 4, x.of[n % 2][n / 2]);
        return;
    }
    UNROLLED (n, 2 * GIVEN)
        write_vec4(to + n / 2 * pitch + n % 2 * 4, (vec4){{0, 0, 0, 0}});
    for (int i = 0; i < min(c.pass.key_dim - key, 8); i++) {
        float given[GIVEN];
        load_one_key(given, c, tokens, t, head, key + i, KEY_ARGUMENTS);
        UNROLLED (n, GIVEN)
            to[n * pitch + i] = given[n];
    }
}

// ---- Records and strips ----

#define TILE_ELEMENTS 256

INLINE int count_operands(keyed_call c) {
    return 1 + 2 * c.recalls + c.writes_v;
}

// Returns an operand's place among those that the update has, or -1 if it is not one of them.
INLINE int slot_of(keyed_call c, int operand) {
    if (operand == WRITER_K)
        return c.writes_v ? count_operands(c) - 1 : -1;
    return c.recalls ? operand : operand == READER_Q ? 0 : -1;
}

// Chunks are numbered by the ids of sequences.cl, each of which may stand for several.
INLINE long first_keyed_chunk(keyed_call c, span tokens, long sequence) {
    return first_chunk_id(tokens.number, sequence, c.pass.chunk) * (c.pass.chunk / KEYED_CHUNK);
}

// Returns the tokens of those chunks, and none for an id in a gap or of too short a sequence.
INLINE span tokens_of_id(keyed_call c, const global void *workspace, long id) {
    const long sequence = sequence_of_chunk(c.pass.sequences, workspace, id, c.pass.chunk);
    span tokens = sequence_span(c.pass.sequences, workspace, sequence);
    const long first = (id - first_chunk_id(tokens.number, sequence, c.pass.chunk)) * c.pass.chunk;
    const long chunked =
        c.pass.range == BEFORE_REMAINDER ? invariant_chunked_tokens(tokens.length) : tokens.length;
    const span own = {
        tokens.row, tokens.begin + first,
        first < 0 || chunked < c.pass.shortest ? 0 : clamp(chunked - first, 0L, (long)c.pass.chunk),
        tokens.number + first};
    return own;
}

INLINE span tokens_of_part(span tokens, int part) {
    const int first = part * KEYED_CHUNK;
    const span own = {tokens.row, tokens.begin + first,
                      clamp(tokens.length - first, 0L, (long)KEYED_CHUNK), tokens.number + first};
    return own;
}

INLINE long record_at(keyed_call c, long chunk, int head) {
    return c.pass.intra_results + (chunk * c.pass.heads + head) * c.record_pitch;
}

// Returns where a record's tiles start, in floats.
INLINE long record_tiles_at(keyed_call c, long chunk, int head) {
    return record_at(c, chunk, head) + c.keys + RECORD_FLOATS;
}

INLINE long strip_at(keyed_call c, long checkpoint, int head, int strip) {
    return c.strips +
           ((checkpoint * c.pass.heads + head) * ((c.pass.value_dim + 15) / 16) + strip) *
               c.strip_floats;
}
