// The keyed form's intra-chunk pass, in f32 FMAs. A work-group takes one chunk of one head, SLAB
// keys at a time, and writes its record. The tiles are of type TILE_TYPE.
//
// An item loads eight keys of one token, and turns them into readers, writers and decays in local
// memory. It then takes one key through the running products and one column of one triangle, and
// stores its eight keys of each operand. An ill-conditioned chunk is taken a second time, for the
// low terms.
#include "backend_opencl/linear_attention/keyed_inputs.cl"
#include "core/families/conditioning.h"

#define SLAB 32
#define OWN ((int)get_local_id(0))
#define KEY (OWN & (SLAB - 1))
#define HALF (OWN >> 5)
#define COLUMN (OWN & 15) // of the triangle whose reader and writer follow
#define READER (OWN >> 4 & 1)
#define WRITER HALF
#define TOKEN (OWN >> 2) // whose eight keys follow
#define EIGHT ((OWN & 3) * 8)
#define PITCH (SLAB + 4)

// OWN_Q is what meets the token's own writers.
enum { DECAY = KEYED_OPERANDS, OWN_Q, HEAD, TAIL, KINDS };

typedef struct {
    float4 rows[KINDS][KEYED_CHUNK][PITCH / 4];
    float parameters[2][2][SLAB]; // dt_bias and bonus, for this slab and for the next
    float triangle[2][2][KEYED_CHUNK][KEYED_CHUNK];
    float inverse[KEYED_CHUNK][KEYED_CHUNK];
    float factors[3][KEYED_CHUNK]; // on q and k, and beta
    float measures[3][KEYED_CHUNK];
} scratch;

#define ROW(s, kind, t) ((local float *)(s)->rows[kind][t])

INLINE float low_term(float value) {
    return value - bits_to_float(float_to_bits(value, BF16), BF16);
}

INLINE void store_term(global void *tiles, int tile, int row, int column, bool low, float value) {
    store_float(tiles, TILE_TYPE, tile * TILE_ELEMENTS + row * 16 + column,
                low ? low_term(value) : value);
}

INLINE void stage_own_keys(local scratch *s, keyed_call c, span tokens, int head, int first_key,
                           KEY_PARAMETERS) {
    stage_eight_keys(ROW(s, 0, TOKEN) + EIGHT, KEYED_CHUNK * PITCH, c, tokens, TOKEN, head,
                     first_key + EIGHT, KEY_ARGUMENTS);
}

// Loads a slab's parameters, which the items may read after the next barrier.
INLINE void stage_parameters(local scratch *s, keyed_call c, int head, int first_key,
                             KEY_PARAMETERS) {
    const key_parameters p =
        load_key_parameters(c, head, (first_key & (c.keys - 1)) + KEY, KEY_ARGUMENTS);
    s->parameters[first_key / SLAB & 1][HALF][KEY] = HALF ? p.bonus : p.dt_bias;
}

INLINE void find_factors(local scratch *s, keyed_call c, span tokens, int head, KEY_PARAMETERS) {
    float squares[2] = {0, 0};
    for (int first_key = 0; first_key < c.pass.key_dim && c.l2norm; first_key += SLAB) {
        stage_own_keys(s, c, tokens, head, first_key, KEY_ARGUMENTS);
        UNROLLED (n, 4) {
            const float4 x = s->rows[GIVEN_Q + n / 2][TOKEN][EIGHT / 4 + n % 2];
            squares[n / 2] = dot4(x, x, squares[n / 2]);
        }
    }
    UNROLLED (which, 2)
        ROW(s, HEAD + which, TOKEN)[OWN & 3] = squares[which];
    local_barrier();
    // A plain sum of these would become a shuffle, on which Oclgrind crashes.
    const float4 parts = s->rows[HEAD + READER][COLUMN][0];
    if (!HALF)
        s->factors[READER][COLUMN] =
            (READER ? 1.0f : c.scale) * norm_factor(c.l2norm, dot4(parts, 1.0f, 0));
    if (OWN < KEYED_CHUNK)
        s->factors[2][OWN] =
            find_beta(token_element(beta, c.beta, tokens, OWN, head, 0, true), c.options);
    STEPPED (i, KEYED_CHUNK)
        s->triangle[READER][WRITER][i][COLUMN] = 0;
}

// Replaces what the call gave for this item's keys.
INLINE void find_rows(local scratch *s, keyed_call c, span tokens, int first_key, float A_log) {
    const token_factors factor = {s->factors[0][TOKEN], s->factors[1][TOKEN], s->factors[2][TOKEN]};
    STEPPED (n, 2) {
        const int key = EIGHT + 4 * n;
        const vec4 bias = read_vec4(s->parameters[first_key / SLAB & 1][0] + key);
        const vec4 bonus = read_vec4(s->parameters[first_key / SLAB & 1][1] + key);
        vec4 rows[OWN_Q + 1];
        UNROLLED (kind, GIVEN)
            rows[kind] = read_vec4(ROW(s, kind, TOKEN) + key);
        UNROLLED (i, 4) {
            const float given[GIVEN] = {rows[0].at[i], rows[1].at[i], rows[2].at[i], rows[3].at[i],
                                        rows[4].at[i] + bias.at[i]};
            const key_inputs x = find_key_inputs(c, given, A_log, factor, TOKEN < tokens.length);
            UNROLLED (operand, KEYED_OPERANDS)
                rows[operand].at[i] = x.operand[operand];
            rows[DECAY].at[i] = x.w;
            rows[OWN_Q].at[i] = x.q * bonus.at[i];
        }
        UNROLLED (kind, OWN_Q + 1)
            write_vec4(ROW(s, kind, TOKEN) + key, rows[kind]);
    }
}

// The first half of the items goes forwards, and the second backwards.
INLINE void find_running_products(local scratch *s) {
    float running = 1;
    STEPPED (step, KEYED_CHUNK) {
        const int t = HALF ? KEYED_CHUNK - 1 - step : step;
        ROW(s, HEAD + HALF, t)[KEY] = running;
        running *= ROW(s, DECAY, t)[KEY];
    }
}

INLINE void store_operands(const local scratch *s, keyed_call c, int first_key, bool low,
                           global float *record) {
    STEPPED (n, 2 * KEYED_OPERANDS) {
        const int slot = slot_of(c, n / 2);
        const int key = EIGHT + n % 2 * 4;
        if (slot < 0)
            continue;
        const vec4 decay = read_vec4(ROW(s, n / 2 < WRITER_B ? HEAD : TAIL, TOKEN) + key);
        vec4 x = read_vec4(ROW(s, n / 2, TOKEN) + key);
        UNROLLED (i, 4)
            x.at[i] *= decay.at[i];
        if (low)
            UNROLLED (i, 4)
                x.at[i] = low_term(x.at[i]);
        const row to = {record + c.keys + RECORD_FLOATS,
                        ((slot * c.keys + first_key + key) >> 4) * TILE_ELEMENTS + TOKEN * 16, 1,
                        TILE_TYPE, 16};
        store_vec4(to, TILE_TYPE, key & 15, x);
    }
}

INLINE void add_to_triangle(local scratch *s) {
    float4 written[SLAB / 4];
    float own = 0;
    UNROLLED (n, SLAB / 4) {
        written[n] = s->rows[WRITER_B + WRITER][COLUMN][n];
        own = dot4(s->rows[READER ? OWN_Q : READER_A][COLUMN][n], written[n], own);
    }
    s->triangle[READER][WRITER][COLUMN][COLUMN] += own;
    for (int i = COLUMN + 1; i < KEYED_CHUNK; i++) {
        float sums[2] = {0, 0};
        UNROLLED (n, SLAB / 4) {
            sums[n % 2] = dot4(s->rows[READER][i][n], written[n], sums[n % 2]);
            written[n] *= s->rows[DECAY][i][n];
        }
        s->triangle[READER][WRITER][i][COLUMN] += sums[0] + sums[1];
    }
}

// Finds T, a column to an item, and returns whether the chunk is ill-conditioned.
INLINE bool invert(local scratch *s) {
    if (OWN < KEYED_CHUNK) {
        const float own = s->triangle[0][0][OWN][OWN];
        float below = 0;
        ROLLED (i, KEYED_CHUNK) {
            const local float *row = s->triangle[0][0][i];
            float sum = i == OWN;
            for (int m = OWN; m < i; m++)
                sum = fma(row[m], s->inverse[m][OWN], sum);
            s->inverse[i][OWN] = sum;
            below += i > OWN ? row[OWN] * row[OWN] : 0.0f;
        }
        s->measures[0][OWN] = below;
        s->measures[1][OWN] = own * own;
        s->measures[2][OWN] = reflection_of(-own);
    }
    local_barrier();
    float sums[3] = {0, 0, 0};
    STEPPED (j, KEYED_CHUNK)
        UNROLLED (n, 3)
            sums[n] += s->measures[n][j];
    return TILE_TYPE == BF16 && is_ill_conditioned(sums[0], sums[1], sums[2], KEYED_CHUNK);
}

// KDA's residual has V itself, so its <a, k> is the identity.
INLINE void store_triangles(const local scratch *s, keyed_call c, bool low, global float *record) {
    const int first = count_operands(c) * c.keys / 16;
    ROLLED (i, KEYED_CHUNK) {
        float entry = s->triangle[READER][WRITER][i][COLUMN];
        if (READER == READER_A)
            entry = WRITER == WITH_E ? s->inverse[i][COLUMN] : i == COLUMN ? !c.writes_v : entry;
        store_term(record + c.keys + RECORD_FLOATS, first + 2 * READER + WRITER, i, COLUMN, low,
                   entry);
        if (c.trains)
            store_term(record + c.keys + RECORD_FLOATS, first + 4 + 2 * WRITER + READER, COLUMN, i,
                       low, entry);
    }
}

ROOMY_KERNEL(KEYED_INTRA_ITEMS)
void keyed_intra(const keyed_call given, KEY_PARAMETERS, global float *workspace,
                 long first_group) {
    local scratch s;
    UNIFORM(keyed_call, c, given);
    long chunk = first_group + (long)get_group_id(0);
    const int head = (int)take_digit(&chunk, c.pass.heads);
    long id = chunk;
    const int part = (int)take_digit(&id, c.pass.chunk / KEYED_CHUNK);
    const span tokens = tokens_of_part(tokens_of_id(c, workspace, id), part);
    if (!tokens.length)
        return;

    global float *record = workspace + record_at(c, chunk, head);
    const float A_log = bits_to_float(parameter_bits(A, c.A, head, 0), c.A.dtype);
    stage_parameters(&s, c, head, 0, KEY_ARGUMENTS);
    find_factors(&s, c, tokens, head, KEY_ARGUMENTS);
    local_barrier();
    for (int term = 0, terms = 1; term < terms; term++) {
        for (int first_key = 0; first_key < c.keys; first_key += SLAB) {
            stage_own_keys(&s, c, tokens, head, first_key, KEY_ARGUMENTS);
            stage_parameters(&s, c, head, first_key + SLAB, KEY_ARGUMENTS);
            find_rows(&s, c, tokens, first_key, A_log);
            local_barrier();
            find_running_products(&s);
            if (!term && slot_of(c, WRITER_B + WRITER) >= 0)
                add_to_triangle(&s);
            local_barrier();
            store_operands(&s, c, first_key, term, record);
            if (!HALF)
                record[first_key + KEY] = ROW(&s, TAIL, 0)[KEY] * ROW(&s, DECAY, 0)[KEY];
            local_barrier();
        }
        terms = 1 + invert(&s);
        store_triangles(&s, c, term, record);
        record[c.keys + OWN] = OWN < IS_ILL_CONDITIONED ? s.factors[READER][COLUMN] : terms - 1;
        record += c.record_floats;
        local_barrier();
    }
}
