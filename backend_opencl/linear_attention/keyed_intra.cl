// The keyed form's intra-chunk pass, in f32 FMAs. A work-group takes one chunk of one head, SLAB
// keys at a time, and writes its record. The tiles are of type TILE_TYPE.
//
// The items first put a slab's readers, writers and decays in local memory. Then each takes one key
// through the running products, for the operands, and one column of one triangle. An
// ill-conditioned chunk is taken a second time, for the low terms.
#include "backend_opencl/linear_attention/keyed_inputs.cl"
#include "core/families/conditioning.h"

#define SLAB 32
#define OWN ((int)get_local_id(0))
#define KEY (OWN & (SLAB - 1))
#define HALF (OWN >> 5)
#define COLUMN (OWN & 15) // of the triangle whose reader and writer follow
#define READER (OWN >> 4 & 1)
#define WRITER HALF

// OWN_Q is what meets the token's own writers.
enum { DECAY = KEYED_OPERANDS, OWN_Q, KINDS };

typedef struct {
    float4 rows[KINDS][KEYED_CHUNK][SLAB / 4 + 1];
    float triangle[2][2][KEYED_CHUNK][KEYED_CHUNK];
    float inverse[KEYED_CHUNK][KEYED_CHUNK];
    float factors[3][KEYED_CHUNK]; // on q and k, and beta
    float measures[3][KEYED_CHUNK];
} scratch;

#define ROW(s, kind, t) ((local float *)(s)->rows[kind][t])

INLINE void store_term(global void *tiles, int tile, int row, int column, bool low, float value) {
    if (low)
        value -= bits_to_float(float_to_bits(value, BF16), BF16);
    store_float(tiles, TILE_TYPE, tile * TILE_ELEMENTS + row * 16 + column, value);
}

// The first half of the items takes q, and the second k.
INLINE void find_factors(local scratch *s, keyed_call c, span tokens, int head, KEY_PARAMETERS) {
    for (int t = 0; t < KEYED_CHUNK && c.l2norm; t++) {
        float squares = 0;
        for (int key = KEY; key < c.pass.key_dim; key += SLAB) {
            const float x =
                HALF ? token_element(k, c.pass.k, tokens, t, head / c.pass.group, key, true)
                     : token_element(q, c.pass.q, tokens, t, head / c.pass.group, key, true);
            squares = fma(x, x, squares);
        }
        ROW(s, HALF, t)[KEY] = squares;
    }
    local_barrier();
    float squares = 0;
    for (int key = 0; key < SLAB && c.l2norm; key++)
        squares += ROW(s, READER, COLUMN)[key];
    if (!HALF)
        s->factors[READER][COLUMN] = (READER ? 1.0f : c.scale) * norm_factor(c.l2norm, squares);
    if (OWN < KEYED_CHUNK)
        s->factors[2][OWN] =
            find_beta(token_element(beta, c.beta, tokens, OWN, head, 0, true), c.options);
    ROLLED (i, KEYED_CHUNK)
        s->triangle[READER][WRITER][i][COLUMN] = 0;
}

INLINE void load_slab(local scratch *s, keyed_call c, span tokens, int head, int first_key,
                      KEY_PARAMETERS) {
    const key_parameters p = load_key_parameters(c, head, first_key + KEY, KEY_ARGUMENTS);
    ROLLED (pair, KEYED_CHUNK / 2) {
        const int t = 2 * pair + HALF;
        const token_factors factor = {s->factors[0][t], s->factors[1][t], s->factors[2][t]};
        const key_inputs x = load_key_inputs(c, p, tokens, t, factor, KEY_ARGUMENTS);
        UNROLLED (operand, KEYED_OPERANDS)
            ROW(s, operand, t)[KEY] = x.operand[operand];
        ROW(s, DECAY, t)[KEY] = x.w;
        ROW(s, OWN_Q, t)[KEY] = x.q * p.bonus;
    }
}

// The first half of the items takes the readers forwards, and the second the writers backwards.
INLINE void store_operands(const local scratch *s, keyed_call c, int first_key, bool low,
                           global float *record) {
    const int key = first_key + KEY;
    float running = 1;
    STEPPED (step, KEYED_CHUNK) {
        const int t = HALF ? KEYED_CHUNK - 1 - step : step;
        UNROLLED (with, 2) {
            const int slot = slot_of(c, 2 * HALF + with);
            if (slot >= 0)
                store_term(record + c.keys + RECORD_FLOATS, (slot * c.keys + key) >> 4, t, key & 15,
                           low, ROW(s, 2 * HALF + with, t)[KEY] * running);
        }
        running *= ROW(s, DECAY, t)[KEY];
    }
    if (!HALF)
        record[key] = running;
}

INLINE void add_to_triangle(local scratch *s) {
    float4 written[SLAB / 4];
    float own = 0;
    UNROLLED (n, SLAB / 4) {
        written[n] = s->rows[WRITER_B + WRITER][COLUMN][n];
        own = dot4(s->rows[READER ? OWN_Q : READER_A][COLUMN][n], written[n], own);
    }
    s->triangle[READER][WRITER][COLUMN][COLUMN] += own;
    ROLLED (i, KEYED_CHUNK)
        if (i > COLUMN) {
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
    find_factors(&s, c, tokens, head, KEY_ARGUMENTS);
    for (int term = 0, terms = 1; term < terms; term++) {
        for (int first_key = 0; first_key < c.keys; first_key += SLAB) {
            local_barrier();
            load_slab(&s, c, tokens, head, first_key, KEY_ARGUMENTS);
            local_barrier();
            store_operands(&s, c, first_key, term, record);
            if (!term && slot_of(c, WRITER_B + WRITER) >= 0)
                add_to_triangle(&s);
        }
        local_barrier();
        terms = 1 + invert(&s);
        store_triangles(&s, c, term, record);
        record[c.keys + OWN] = OWN < IS_ILL_CONDITIONED ? s.factors[READER][COLUMN] : terms - 1;
        record += c.record_floats;
        local_barrier();
    }
}
