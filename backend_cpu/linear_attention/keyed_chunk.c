/* A chunk in the keyed form. The operands and the triangles take one sweep over the tokens, with
 * vectors across the keys. The products then go a panel at a time, and always in f32. E comes by
 * substitution, so T is never built. */
#include "backend_cpu/linear_attention/keyed_chunk.h"

#include "backend_cpu/linear_attention/gates.h"
#include "backend_cpu/linear_attention/key_rows.h"

/* ---- Tokens ---- */

static float load_scalar(const lr_tensor *view, int64_t a, int64_t b, int64_t c) {
    return view->dtype ? load_float(element_at(view, a, b, c), view->dtype, 0) : 0;
}

INLINE void load_decays(bool trains, const recurrence *r, int64_t row, int64_t t, int64_t head,
                        float *rows) {
    const lr_tensor *given = &r->args.log_decay;
    const int64_t keys = round_up(r->key_dim, KEY_MULTIPLE);
    const void *first = given->dtype ? element_at(given, row, t, head) : NULL;
    const vec A_log = vec_splat(load_scalar(&r->args.A, head, 0, 0));
    const recurrence options = {.raw_decay = r->raw_decay, .decay_floor = r->decay_floor};
    for (int64_t i = 0; i < keys; i += LANES) {
        const vec own = vec_gather(first, given->dtype, i * given->strides[3], given->strides[3],
                                   first ? r->key_dim - i : 0);
        const gates g =
            decay_gates(&options, own + load_by_key(&r->args.dt_bias, head, i, 0), A_log);
        vec_store(rows + DECAY_ROW * keys + i, g.decay);
        vec_store(rows + DECAY_SLOPE_ROW * keys + i, trains ? g.decay_slope : (vec){0});
        vec_store(rows + RATE_SLOPE_ROW * keys + i, trains ? g.rate_slope : (vec){0});
    }
}

token_beta FOR_ISA(load_keyed_token)(const recurrence *r, int64_t row, int64_t t, int64_t head,
                                     bool trains, float *rows) {
    const int64_t keys = round_up(r->key_dim, KEY_MULTIPLE);
    const gates g = with_beta(r, (gates){0}, vec_splat(load_scalar(&r->args.beta, row, t, head)));
    load_key(r, &r->args.q, row, t, head / r->group, r->scale, rows + Q_ROW * keys);
    load_key(r, &r->args.k, row, t, head / r->group, 1, rows + K_ROW * keys);
    if (trains)
        load_decays(true, r, row, t, head, rows);
    else
        load_decays(false, r, row, t, head, rows);
    if (!r->delta_rule) {
        load_key(r, &r->args.a, row, t, head, 1, rows + READER_A * keys);
        load_key(r, &r->args.b, row, t, head, 1, rows + WRITER_B * keys);
    }
    for (float *at = rows; at < rows + keys; at += LANES) {
        const vec w = vec_load(at + DECAY_ROW * keys);
        const vec q = vec_load(at + Q_ROW * keys);
        const vec k = vec_load(at + K_ROW * keys);
        vec_store(at + READER_Q * keys, r->args.bonus.dtype ? q : q * w);
        vec_store(at + WRITER_K * keys, r->delta_rule ? (vec){0} : k);
        if (r->delta_rule) {
            vec_store(at + READER_A * keys, -k * w);
            vec_store(at + WRITER_B * keys, k * g.beta);
        }
    }
    return (token_beta){g.beta[0], g.slope[0]};
}

/* A token past the sequence's end changes nothing. */
static void load_tokens(keyed_chunk *c) {
    for (int64_t i = 0, t = c->tokens.begin; i < c->length; i++, t++) {
        if (t < c->tokens.end) {
            c->betas[i] = FOR_ISA(load_keyed_token)(c->r, c->tokens.row, t, c->head, c->backwards,
                                                    token_row(c, i, 0));
            continue;
        }
        memset(token_row(c, i, 0), 0, (size_t)(TOKEN_ROWS * c->keys) * sizeof(float));
        for (int64_t key = 0; key < c->keys; key += LANES)
            vec_store(token_row(c, i, DECAY_ROW) + key, vec_splat(1));
    }
}

/* ---- Operands and triangles ---- */

static float *operand(const keyed_chunk *c, int which) {
    return token_row(c, c->length, 0) + which * c->length * c->keys;
}

/* Backwards, entry (i, j) of a triangle goes to its transposed place. */
static void set_entry(keyed_chunk *c, int reader, int writer, int64_t i, int64_t j, float value) {
    *(c->backwards ? &c->triangle[writer][reader][j][i] : &c->triangle[reader][writer][i][j]) =
        value;
}

/* Token i reads what each earlier token has written, and then decays it and adds its own. */
static void take_writer(keyed_chunk *c, int writer, int64_t i) {
    const float *a = token_row(c, i, READER_A);
    const float *q = token_row(c, i, READER_Q);
    const float *w = token_row(c, i, DECAY_ROW);
    const int64_t keys = c->keys;
    float *y = operand(c, WRITER_B + writer);
    for (int64_t j = 0; j < i; j++, y += keys) {
        vec by_a = {0};
        vec by_q = {0};
        for (int64_t key = 0; key < keys; key += LANES) {
            const vec written = vec_load(y + key);
            by_a = vec_fma(vec_load(a + key), written, by_a);
            by_q = vec_fma(vec_load(q + key), written, by_q);
            vec_store(y + key, written * vec_load(w + key));
        }
        set_entry(c, READER_A, writer, i, j, vec_sum(by_a));
        set_entry(c, READER_Q, writer, i, j, vec_sum(by_q));
    }
    vec own = {0};
    for (int64_t key = 0; key < keys; key += LANES) {
        const vec written = vec_load(token_row(c, i, WRITER_B + writer) + key);
        own += vec_load(token_row(c, i, Q_ROW) + key) * written *
               load_by_key(&c->r->args.bonus, c->head, key, 1);
        vec_store(y + key, written);
    }
    set_entry(c, READER_Q, writer, i, i, vec_sum(own));
}

static void find_readers(keyed_chunk *c) {
    for (int64_t key = 0; key < c->keys; key += LANES) {
        vec head = vec_splat(1);
        for (int64_t i = 0; i < c->length; i++) {
            UNROLLED (reader, 2)
                vec_store(operand(c, reader) + i * c->keys + key,
                          vec_load(token_row(c, i, reader) + key) * head);
            head *= vec_load(token_row(c, i, DECAY_ROW) + key);
        }
        vec_store(c->decay + key, head);
    }
}

void FOR_ISA(start_keyed_chunk)(keyed_chunk *c, span tokens, int64_t head, bool backwards) {
    c->tokens = tokens;
    c->head = head;
    c->backwards = backwards;
    c->decay = operand(c, KEYED_OPERANDS + 2);
    memset(c->triangle, 0, sizeof c->triangle);
    load_tokens(c);
    find_readers(c);
    for (int64_t i = 0; i < c->length; i++) {
        prefetch_share(c->next);
        for (int writer = 0; writer < 2; writer++)
            if (has_keyed_operand(c->r, WRITER_B + writer))
                take_writer(c, writer, i);
        if (c->r->delta_rule)
            set_entry(c, READER_A, WITH_V, i, i, 1);
    }
    for (int side = 0; side < 2; side++) {
        const int reader = (backwards ? WRITER_B : READER_A) + side;
        const int writer = (backwards ? READER_A : WRITER_B) + side;
        float *transposed = operand(c, KEYED_OPERANDS + side);
        c->readers[side] = has_keyed_operand(c->r, reader) ? operand(c, reader) : NULL;
        c->writers[side] = has_keyed_operand(c->r, writer) ? transposed : NULL;
        if (has_keyed_operand(c->r, writer))
            transpose_rows(transposed, operand(c, writer), c->length, c->keys);
    }
}

/* ---- Panels ---- */

static char *token_at(const keyed_chunk *c, const lr_tensor *view, int64_t i, int64_t column) {
    return (char *)element_at(view, c->tokens.row, c->tokens.begin + i, c->head) +
           column * float_bytes(view->dtype);
}

void FOR_ISA(load_token_panel)(const keyed_chunk *c, const lr_tensor *view, int64_t column,
                               float *panel) {
    const int64_t tokens = c->tokens.end - c->tokens.begin;
    for (int64_t i = 0; i < c->length; i++)
        load_row(panel + i * PANEL, token_at(c, view, min64(i, tokens - 1), column), view->dtype,
                 i < tokens ? c->r->value_dim - column : 0, PANEL);
}

void FOR_ISA(store_token_panel)(const keyed_chunk *c, const lr_tensor *view, int64_t column,
                                const float *panel) {
    for (int64_t i = 0; i < c->tokens.end - c->tokens.begin; i++)
        store_row(token_at(c, view, i, column), view->dtype, panel + i * PANEL,
                  min64(c->r->value_dim - column, PANEL));
}

/* Adds the product of some rows of a triangle with tokens [first, end) of a panel. */
INLINE void add_triangle(tile *sum, const float *rows, const float *panel, int64_t first,
                         int64_t end) {
    tile_multiply(sum, TILE_ROWS, rows + first, LONGEST_KEYED_CHUNK, panel + first * PANEL, PANEL,
                  end - first, PANEL_VECTORS);
}

/* Finds the rows from `row` on of e or of out. The rows of e that they depend on must be known,
 * except for those of the same tile. */
static void read_rows(const keyed_chunk *c, int side, int64_t row, const float *state,
                      const float *v, const float *e, float *to) {
    const int64_t first = c->backwards ? row : 0;
    const int64_t end = c->backwards ? c->length : row + TILE_ROWS;
    const int64_t unknown = side == WITH_E ? TILE_ROWS : 0;
    prefetch_share(c->next);
    tile sum = {0};
    if (c->readers[side])
        tile_multiply(&sum, TILE_ROWS, c->readers[side] + row * c->keys, c->keys, state, PANEL,
                      c->keys, PANEL_VECTORS);
    add_triangle(&sum, c->triangle[side][WITH_V][row], v, first, end);
    if (c->readers[WITH_E])
        add_triangle(&sum, c->triangle[side][WITH_E][row], e, first + (c->backwards ? unknown : 0),
                     end - (c->backwards ? 0 : unknown));
    tile_store(to + row * PANEL, PANEL, &sum, TILE_ROWS, PANEL_VECTORS);
}

INLINE void substitute_within(bool backwards, const keyed_chunk *c, int64_t row, float *e) {
    tile x;
    tile_load(&x, TILE_ROWS, e + row * PANEL, PANEL, 1);
    UNROLLED (later, TILE_ROWS)
        UNROLLED (earlier, later) {
            const int i = backwards ? TILE_ROWS - 1 - later : later;
            const int j = backwards ? TILE_ROWS - 1 - earlier : earlier;
            const vec entry = vec_splat(c->triangle[WITH_E][WITH_E][row + i][row + j]);
            UNROLLED (n, PANEL_VECTORS)
                x.at[i][n] = vec_fma(entry, x.at[j][n], x.at[i][n]);
        }
    tile_store(e + row * PANEL, PANEL, &x, TILE_ROWS, PANEL_VECTORS);
}

INLINE void write_rows(int64_t first, int rows, const keyed_chunk *c, const float *before,
                       const float *const tokens[2], float *after) {
    prefetch_share(c->next);
    tile sum;
    UNROLLED (row, rows)
        UNROLLED (n, PANEL_VECTORS)
            sum.at[row][n] =
                vec_load(before + (first + row) * PANEL + n * LANES) * c->decay[first + row];
    for (int side = 0; side < 2; side++)
        if (c->writers[side])
            tile_multiply(&sum, rows, c->writers[side] + first * c->length, c->length, tokens[side],
                          PANEL, c->length, PANEL_VECTORS);
    tile_store(after + first * PANEL, PANEL, &sum, rows, PANEL_VECTORS);
}

void FOR_ISA(take_keyed_panel)(const keyed_chunk *c, const float *before, const float *v, float *e,
                               float *out, float *after) {
    for (int64_t done = 0; done < c->length && c->readers[WITH_E]; done += TILE_ROWS) {
        const int64_t row = c->backwards ? c->length - TILE_ROWS - done : done;
        read_rows(c, WITH_E, row, before, v, e, e);
        if (c->backwards)
            substitute_within(true, c, row, e);
        else
            substitute_within(false, c, row, e);
    }
    for (int64_t row = 0; row < c->length && out; row += TILE_ROWS)
        read_rows(c, WITH_V, row, before, v, e, out);
    const float *const tokens[] = {e, v};
    if (after)
        OVER_TILES(write_rows, c->keys, c, before, tokens, after);
}
