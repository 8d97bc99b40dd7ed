/* Plans a state pass: the shape of its work-groups, its split in time, and its workspace. */
#include "backend_opencl/linear_attention/state_pass.h"
#include "backend_opencl/linear_attention/tiles.h"

enum {

    MIN_KEYS = 32,
    /* Of a chunk's k. With q and two partial sums, that makes 32 KiB of local memory. */
    TILE_FLOATS = 2048,

    SHORTEST_SEGMENT = 128, /* tokens */
    /* On matrix units, carrying a state by a matrix takes as long as this many tokens do. */
    SHORTEST_TILE_SEGMENT = 512,
    CARRY_LOCAL_BYTES = 32 * 1024,
};

/* Splitting takes two passes, and the first is longer by M's columns, so it must multiply the
 * work-groups by more than this. */
static int64_t most_unsplit(const geometry *g) {
    return 4 * (g->transfer_at + g->transfer) / g->transfer_at;
}

static bool splits(const job *j, const geometry *g) {
    return g->side_by_side && g->side_by_side / max64(j->size.of[SEQUENCES], 1) > most_unsplit(g);
}

static int64_t shortest_segment(const geometry *g) {
    return g->on_tiles && g->transfer ? SHORTEST_TILE_SEGMENT : SHORTEST_SEGMENT;
}

static void choose_columns(const recurrence *r, int64_t columns, geometry *g) {
    g->columns = columns;
    g->slices = ceil_div(r->value_dim, columns);
}

/* Returns the local memory of a state pass in FMAs. */
static int64_t pass_bytes(const job *j, const geometry *g) {
    const int64_t key_bytes = device_of(j)->sub_groups ? float_bytes(j->act) : 4;
    return 2 * g->chunk * g->keys * key_bytes +
           (2 * g->chunk * g->keys + g->intra_floats + (int64_t)6 * (LANES + 4) * LANES) * 4;
}

/* Returns how many work-groups fill the device. Intel's compute unit is one vector engine, of 8
 * threads. 16 of those share 128 KiB of local memory, which a work-group takes in steps of 16 KiB,
 * and that is often the limit. Any other compute unit is a multiprocessor or a core. */
static int64_t filling_groups(const job *j, const geometry *g) {
    const opencl_device *d = device_of(j);
    if (!d->sub_groups || !d->is_gpu)
        return g->on_tiles ? 2 * d->compute_units : d->compute_units * 512 / g->items;
    const int64_t kib = g->on_tiles ? 16 : round_up(ceil_div(pass_bytes(j, g), 1024), 16);
    return min64(d->compute_units * 8 * LANES / g->items, ceil_div(d->compute_units * 8, kib));
}

/* A state pass that leaves most of the device idle is split in time if that pays. Otherwise, in
 * FMAs, each of its work-groups takes fewer columns. */
static void fill_device(const job *j, const recurrence *r, geometry *g) {
    const int64_t passes = filling_groups(j, g) / max64(j->size.of[HEADS] * g->slices, 1);
    g->transfer_at = g->slices * g->columns;
    g->transfer = g->program->transfer == BY_MATRIX ? r->key_dim : 0;
    if (g->program->transfer != UNSPLIT && !g->invariant &&
        device_of(j)->local_bytes >= CARRY_LOCAL_BYTES && passes > most_unsplit(g)) {
        g->side_by_side = passes;
        /* So windows are shorter. */
        g->state_floats += j->size.of[HEADS] * g->transfer * g->transfer;
    }
    if (!g->on_tiles && !splits(j, g) && passes > 2 * j->size.of[SEQUENCES])
        choose_columns(r, LANES, g);
    /* The work list's small launch half fills the device. With more sequences than that, none is
     * split. */
    if (g->program->transfer != UNSPLIT && j->sequences.offsets->dtype &&
        passes / 2 < j->size.of[SEQUENCES])
        g->few = passes / 2;
}

static void shape_for_fmas(const recurrence *r, int strips, geometry *g) {
    g->chunk = min64(TILE_FLOATS / g->keys, LANES);
    g->intra_floats = (g->program->intra_matrices * g->chunk + g->program->intra_vectors) * LANES;
    g->intra_items = PLAIN_ITEMS;
    g->items = g->keys;
    choose_columns(r, (int64_t)strips * LANES, g);
}

static void shape_for_tiles(const opencl_device *d, const recurrence *r, geometry *g) {
    g->chunk = TILE_CHUNK(d->tiles.body);
    g->intra_floats = TILE_RESULT_FLOATS(g->chunk, r->delta_rule);
    g->intra_items = 2 * tile_items(d, g->chunk);
    choose_columns(r, tile_columns(d, r), g);
    g->items = tile_items(d, g->columns);
}

static geometry measure(const job *j, const recurrence *r, const chunked_program *program,
                        int strips, bool on_tiles) {
    const int64_t *size = j->size.of;
    geometry g = {
        .program = program,
        .on_tiles = on_tiles,
        .keys = double_up(r->key_dim, MIN_KEYS),
        .shortest = shortest_in_chunks(r),
        .invariant = r->algorithm == LR_ALGORITHM_INVARIANT,
        .state_floats = size[HEADS] * r->key_dim * r->value_dim,
    };
    if (on_tiles)
        shape_for_tiles(device_of(j), r, &g);
    else
        shape_for_fmas(r, strips, &g);
    fill_device(j, r, &g);
    if (job_sequence_bound(j, g.shortest))
        g.chunk_ids = size[BATCH] * size[TIME] / g.chunk + size[SEQUENCES];
    return g;
}

/* Returns the most local memory that a kernel in FMAs declares. The trial has run the others. */
static int64_t local_bytes(const job *j, const geometry *g) {
    const int64_t decode = (LANES + 5) * g->keys + 3 * g->keys / LANES;
    return max64(decode * (int64_t)sizeof(float), g->on_tiles ? 0 : pass_bytes(j, g));
}

/* Cuts each sequence's range in a window into segments. Two passes over halves would take as long
 * as one pass over the whole. */
static void cut_segments(const job *j, int64_t window_tokens, geometry *g) {
    const int64_t chunks = max64(ceil_div(min64(j->size.of[TIME], window_tokens), g->chunk), 1);
    const int64_t parts = splits(j, g) ? g->side_by_side / max64(j->size.of[BATCH], 1) : 1;
    const int64_t length = max64(ceil_div(chunks, parts), shortest_segment(g) / g->chunk);
    g->part_chunks = 2 * length < chunks ? length : chunks;
    g->parts = ceil_div(chunks, g->part_chunks);
}

lr_status plan_state_pass(const job *j, const recurrence *r, const chunked_program *program,
                          int strips, bool on_tiles, plan *p, geometry *chosen) {
    const geometry g = measure(j, r, program, strips, on_tiles);
    TRY(opencl_fits(device_of(j), max64(g.keys, PLAIN_ITEMS), local_bytes(j, &g)));
    p->name = !g.chunk_ids ? "recurrent" : on_tiles ? "chunked, on matrix units" : "chunked";
    p->grows_with_sequences = true;
    plan_dense_rows(j, j->act, p);
    plan_sequences(j, g.state_floats, p);
    p->region[INTRA_RESULTS] =
        plan_reserve(p, g.chunk_ids, j->size.of[HEADS] * g.intra_floats * (int64_t)sizeof(float));
    const int64_t boundaries =
        g.chunk_ids
            ? min64(g.side_by_side, j->size.of[BATCH] * j->size.of[TIME] / shortest_segment(&g))
            : 0;
    const int64_t boundary_columns = j->size.of[HEADS] * (g.transfer_at + max64(g.transfer, 1));
    p->region[BOUNDARY_STATES] =
        plan_reserve(p, boundaries, boundary_columns * r->key_dim * (int64_t)sizeof(float));
    p->region[WORK_LIST] = plan_reserve(p, j->sequences.offsets->shape[0], 2 * sizeof(int64_t));
    *chosen = g;
    chosen->carried = plan_reserve(p, g.invariant && g.chunk_ids ? j->size.of[SEQUENCES] : 0,
                                   carried_state_bytes(r));
    cut_segments(j, make_sequences(j, g.state_floats, p).window_tokens, chosen);
    return LR_OK;
}
