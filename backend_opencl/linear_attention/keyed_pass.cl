// The keyed form's state pass, in either direction, on matrix units or in FMAs. A work-group takes
// COLUMNS columns of one head through one sequence. Backwards, v is dO and out is dv.
//
// KEY_GROUPS sub-groups share the keys of some columns, and add up their products in local memory.
// On matrix units each chunk's record passes through local memory, and in FMAs it is read where it
// lies.
//
// Matrix units need straight code to overlap their products. So there, RECALLS says whether this
// direction has a reader and a writer for E, and READS_V and WRITES_V say the same for V.
#include "backend_opencl/linear_attention/keyed_inputs.cl"
#include "backend_opencl/linear_attention/tasks.cl"
#include "backend_opencl/primitives/tile_memory.cl"

#define IN_FMAS (TILE_BODY == TILE_FMA)
#define KEY_GROUPS KEYED_KEY_GROUPS(TILE_BODY, KEYS)
#define DEPTH (KEYS / 16 / KEY_GROUPS) // a sub-group's tiles of the state
#define COLUMN_GROUPS (COLUMNS / TILE_N)
#define ITEMS (KEY_GROUPS * COLUMN_GROUPS * TILE_LANES)
#define FIRST_TILE (KEY_GROUPS > 1 ? TILE_GROUP / COLUMN_GROUPS * DEPTH : 0)
#define OWN_COLUMN ((TILE_GROUP & (COLUMN_GROUPS - 1)) * TILE_N)

#if IN_FMAS
#define READS(own, with) ((own).reader[with] >= 0)
#define WRITES(own, with) ((own).writer[with] >= 0)
#else
#define READS(own, with) ((with) == WITH_E ? RECALLS : READS_V)
#define WRITES(own, with) ((with) == WITH_E ? RECALLS : WRITES_V)
#endif

// One chunk's results, where the products read them.
typedef struct {
    const PANEL_SPACE float *decay;
    const PANEL_SPACE panel_element *tiles;
    int triangles; // the first of this direction, among the tiles
    int low;       // the elements from a tile to its low term
} chunk_results;

// The slots of this direction's operands, by what they go with. They are -1 if there is none.
typedef struct {
    int reader[2];
    int writer[2];
} roles;

INLINE roles roles_of(keyed_call c) {
    const int read = c.backwards ? WRITER_B : READER_A;
    const int write = c.backwards ? READER_A : WRITER_B;
    const roles own = {{slot_of(c, read), slot_of(c, read + 1)},
                       {slot_of(c, write), slot_of(c, write + 1)}};
    return own;
}

INLINE matrix values_of(const global void *data, layout l, pass_layout c, task t, long chunk) {
    return matrix_in(data, l, token_at(l, t.tokens, chunk * KEYED_CHUNK, t.head) + t.first_column,
                     l.strides[1], t.tokens.length - chunk * KEYED_CHUNK,
                     c.value_dim - t.first_column);
}

// ---- Products ----

typedef struct {
    tile_b high;
    tile_b low;
} terms;

INLINE terms terms_of(bool two_terms, tile_c x) {
    terms both;
    both.high = to_b(x);
    both.low = two_terms ? to_b(remainder_of(x)) : both.high;
    return both;
}

INLINE tile_a load_tile_of(const PANEL_SPACE panel_element *tile, bool transposed) {
    return transposed ? load_a_transposed(tile, 16, 0, 0) : load_a(tile, 16, 0, 0);
}

// Returns sum + tile x, or the same with the tile's transpose.
INLINE tile_c add_product(bool two_terms, chunk_results r, int tile, bool transposed, terms x,
                          tile_c sum) {
    const PANEL_SPACE panel_element *own = r.tiles + tile * TILE_ELEMENTS;
    const tile_a high = load_tile_of(own, transposed);
    if (two_terms)
        sum = multiply_add(load_tile_of(own + r.low, transposed), x.high,
                           multiply_add(high, x.low, sum));
    return multiply_add(high, x.high, sum);
}

INLINE tile_c add_triangle(bool two_terms, chunk_results r, int side, int with, terms x,
                           tile_c sum) {
    return add_product(two_terms, r, r.triangles + 2 * side + with, false, x, sum);
}

// Stores a sub-group's part of a tile in a strip. The state is rounded only in read_state, because
// Intel's compiler would keep a second copy of it for a second place.
INLINE void keep_tile(global panel_element *strip, int tile, tile_b b) {
    const matrix to = {strip, tile * TILE_ELEMENTS, 16, 1, IN_FMAS ? F32 : BF16, 16, 16, true};
    if (IN_FMAS)
        store_elements(to, 0, 0, from_b(b));
    else
        store_whole_tile(to, 0, OWN_COLUMN & 15, b);
}

// Returns the tile of an operand that meets the state's tile d.
INLINE int tile_of(int slot, int d) {
    return slot * (KEYS / 16) + FIRST_TILE + d;
}

// `checkpoint` is null if none is due.
INLINE void read_state(bool two_terms, tile_c sums[2], const tile_c state[DEPTH], chunk_results r,
                       roles own, global panel_element *checkpoint) {
    sums[WITH_E] = sums[WITH_V] = zero_tile();
    EACH_TILE(d, DEPTH, {
        const terms x = terms_of(two_terms, state[d]);
        if (checkpoint)
            keep_tile(checkpoint, FIRST_TILE + d, x.high);
        if (READS(own, WITH_E))
            sums[WITH_E] =
                add_product(two_terms, r, tile_of(own.reader[WITH_E], d), false, x, sums[WITH_E]);
        if (READS(own, WITH_V))
            sums[WITH_V] =
                add_product(two_terms, r, tile_of(own.reader[WITH_V], d), false, x, sums[WITH_V]);
    });
}

// Turns the state's two readings into E and O.
INLINE void solve(bool two_terms, tile_c sums[2], tile_c v, chunk_results r, bool recalls) {
    const terms values = terms_of(two_terms, v);
    sums[WITH_V] = add_triangle(two_terms, r, WITH_V, WITH_V, values, sums[WITH_V]);
    if (recalls) {
        const tile_c residual = add_triangle(two_terms, r, WITH_E, WITH_V, values, sums[WITH_E]);
        sums[WITH_E] =
            add_triangle(two_terms, r, WITH_E, WITH_E, terms_of(two_terms, residual), zero_tile());
        sums[WITH_V] = add_triangle(two_terms, r, WITH_V, WITH_E, terms_of(two_terms, sums[WITH_E]),
                                    sums[WITH_V]);
    }
}

INLINE void write_tokens(bool two_terms, tile_c state[DEPTH], tile_c tokens, chunk_results r,
                         int slot) {
    const terms x = terms_of(two_terms, tokens);
    EACH_TILE(d, DEPTH, state[d] = add_product(two_terms, r, tile_of(slot, d), true, x, state[d]));
}

// Without a branch between the tiles, Intel's compiler would load all their factors first.
INLINE void decay_state(tile_c state[DEPTH], chunk_results r) {
    EACH_TILE(d, DEPTH,
              if (!UNSEEN_ZERO(r.triangles - d)) state[d] =
                  scale_rows(state[d], r.decay + 16 * (FIRST_TILE + d)));
}

// ---- Local memory ----

INLINE tile_c sum_over_keys(tile_c x, local float *parts) {
    const local float *first = parts + TILE_ITEM % (ITEMS / KEY_GROUPS);
    if (KEY_GROUPS == 1)
        return x;
    local_barrier();
    EACH_ELEMENT (r, w)
        parts[r * ITEMS + TILE_ITEM] = AT(x, r, w);
    local_barrier();
    x = zero_tile();
    ROLLED (group, KEY_GROUPS)
        EACH_ELEMENT (r, w)
            AT(x, r, w) += first[r * ITEMS + group * (ITEMS / KEY_GROUPS)];
    return x;
}

#if !IN_FMAS
typedef struct {
    float floats[KEYS + RECORD_FLOATS];
    ushort tiles[(KEYED_OPERANDS * KEYS / 16 + 4) * TILE_ELEMENTS];
    ushort v[KEYED_CHUNK * COLUMNS];
} stage;

INLINE void fill_tiles(local stage *s, keyed_call c, const global float *record) {
    const global ushort *tiles = (const global ushort *)(record + KEYS + RECORD_FLOATS);
    const int count =
        (SUB_GROUPS ? count_operands(c) : 2 * RECALLS + READS_V + WRITES_V) * (KEYS / 16);
    copy_tiles(s->tiles, tiles, count, ITEMS);
    copy_tiles(s->tiles + count * TILE_ELEMENTS, tiles + (count + 4 * c.backwards) * TILE_ELEMENTS,
               4, ITEMS);
}

INLINE void fill_stage(local stage *s, keyed_call c, const global float *record, matrix v) {
    copy_bytes(s->floats, record, sizeof s->floats, ITEMS);
    fill_tiles(s, c, record);
    fill_panel(s->v, KEYED_CHUNK, COLUMNS, v, ITEMS);
}
#endif

// ---- The pass ----

INLINE matrix as_matrix(state_view view, pass_layout c) {
    const matrix m = {view.data,  view.at,   view.key_stride, view.column_stride,
                      view.dtype, c.key_dim, c.value_dim,     false};
    return m;
}

// Returns this sub-group's strip, or null if nothing is kept.
INLINE global panel_element *strip_of(keyed_call c, task t, long chunk, global float *workspace) {
    const int column = t.first_column + OWN_COLUMN;
    if (c.strips < 0 || column >= (c.pass.value_dim + 15) / 16 * 16)
        return 0;
    return (global panel_element *)(workspace +
                                    strip_at(c, chunk / CHECKPOINT_CHUNKS, t.head, column / 16));
}

TILE_KERNEL(ITEMS)
void keyed_pass(const keyed_call given, const global void *v, global void *out,
                global void *state_in, global void *state_out, SLOT_PARAMETERS,
                global float *workspace, long first_group) {
    local float parts[KEY_GROUPS > 1 ? 16 * ITEMS : 1];
#if !IN_FMAS
    local stage stages[2] PANEL;
#endif
    UNIFORM(keyed_call, c, given);
    const task t = find_task(given.pass, workspace, first_group);
    window_range range = range_in_window(given.pass.sequences, t.tokens, KEYED_CHUNK);
    if (range.first >= range.end || t.tokens.length < given.pass.shortest)
        return;
    const bool backwards = given.backwards;
    const bool opens = range.opens;
    range.opens = backwards ? range.closes : opens;
    range.closes = backwards ? opens : range.closes;
    const long first_chunk = first_keyed_chunk(given, t.tokens, t.sequence);
    const int step = backwards ? -1 : 1;
    long chunk = backwards ? range.end - 1 : range.first;
    int left = (int)(range.end - range.first);

    tile_c state[DEPTH];
    const matrix start =
        as_matrix(range_start(c.pass, t, range, state_in, SLOTS_IN, workspace), c.pass);
    EACH_TILE(d, DEPTH,
              state[d] = load_tile(start, 16 * (FIRST_TILE + d), t.first_column + OWN_COLUMN));
#if !IN_FMAS
    fill_stage(stages + (left & 1), c, workspace + record_at(c, first_chunk + chunk, t.head),
               values_of(v, c.pass.v, c.pass, t, chunk));
#endif

    // The loop ends at its top. From its bottom, Intel's compiler would hold the state twice.
    for (;; left--, chunk += step) {
        finish_copies();
        if (!left)
            break;
        const roles own = roles_of(c);
        const int operand_tiles = count_operands(c) * (KEYS / 16);
        const global float *record = workspace + record_at(c, first_chunk + chunk, t.head);
#if IN_FMAS
        const bool ill = false;
        const chunk_results r = {record, record + KEYS + RECORD_FLOATS,
                                 operand_tiles + 4 * backwards, 0};
#else
        // The other stage takes the next chunk, but first the low terms of an ill-conditioned one.
        local stage *s = stages + (left & 1);
        local stage *other = stages + (~left & 1);
        const bool ill = RECALLS && s->floats[KEYS + IS_ILL_CONDITIONED] != 0;
        const chunk_results r = {s->floats, s->tiles, operand_tiles,
                                 (int)(other->tiles - s->tiles)};
        const global float *next = record + step * c.pass.heads * c.record_pitch;
        if (ill) {
            fill_tiles(other, c, record + c.record_floats);
            finish_copies();
        } else if (left > 1) {
            fill_stage(other, c, next, values_of(v, c.pass.v, c.pass, t, chunk + step));
        }
#endif
        global panel_element *strip = strip_of(c, t, first_chunk + chunk, workspace);
        const int part = (int)chunk & (CHECKPOINT_CHUNKS - 1);
        const bool is_due = backwards ? part == CHECKPOINT_CHUNKS - 1 ||
                                            (chunk + 1) * KEYED_CHUNK >= t.tokens.length
                                      : part == 0;
        const int state_tiles = CHECKPOINT_CHUNKS * count_operands(c) + backwards * (KEYS / 16);
        tile_c sums[2];
        WITH_TERMS(ill, read_state(two_terms, sums, state, r, own,
                                   strip && is_due ? strip + state_tiles * TILE_ELEMENTS : 0));
        if (READS(own, WITH_E) || IN_FMAS)
            sums[WITH_E] = sum_over_keys(sums[WITH_E], parts + UNSEEN_ZERO(c.keys));
        if (READS(own, WITH_V) || IN_FMAS)
            sums[WITH_V] = sum_over_keys(sums[WITH_V], parts + UNSEEN_ZERO(c.keys));
#if IN_FMAS
        const tile_c values = load_tile(values_of(v, c.pass.v, c.pass, t, chunk), 0, 0);
#else
        const tile_c values = load_c(s->v, COLUMNS, 0, OWN_COLUMN);
#endif
        const int first_kept = part * count_operands(c);
        decay_state(state, r);
        if (WRITES(own, WITH_V)) {
            WITH_TERMS(ill, write_tokens(two_terms, state, values, r, own.writer[WITH_V]));
            if (strip && FIRST_TILE == 0)
                keep_tile(strip, first_kept + own.writer[WITH_V], to_b(values));
        }
        WITH_TERMS(ill, solve(two_terms, sums, values, r, READS(own, WITH_E)));
        if (WRITES(own, WITH_E)) {
            WITH_TERMS(ill, write_tokens(two_terms, state, sums[WITH_E], r, own.writer[WITH_E]));
            if (strip && FIRST_TILE == 0)
                keep_tile(strip, first_kept + own.writer[WITH_E], to_b(sums[WITH_E]));
        }
        if (c.pass.out.dtype && FIRST_TILE == 0)
            store_tile(values_of(out, c.pass.out, c.pass, t, chunk), 0, OWN_COLUMN, sums[WITH_V]);
#if !IN_FMAS
        if (ill) {
            local_barrier();
            if (left > 1)
                fill_stage(other, c, next, values_of(v, c.pass.v, c.pass, t, chunk + step));
        }
#endif
    }
    const matrix end =
        as_matrix(range_end(c.pass, t, range, state_out, SLOTS_OUT, workspace), c.pass);
    EACH_TILE(d, DEPTH,
              store_elements(end, 16 * (FIRST_TILE + d), t.first_column + OWN_COLUMN, state[d]));
    local_barrier();
}
