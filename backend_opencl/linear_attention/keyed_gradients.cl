// The keyed form's gradient kernel, on matrix units or in FMAs. A work-group takes one slab of one
// chunk of one head.
//
// It goes through the strips of columns. For each, a sub-group brings the transposes of S and dS,
// for its own keys, from the checkpoints to this chunk. It adds to the gradients of the operands in
// local memory, and to some columns of one triangle's gradient. keyed_sweep.cl does the rest.
#include "backend_opencl/linear_attention/keyed_sweep.cl"
#include "backend_opencl/primitives/tile_memory.cl"

#define ITEMS (KEYED_SLAB / TILE_N * TILE_LANES)
#define SLAB_TILES (KEYED_SLAB / 16)
#define OWN_TILE (TILE_GROUP * TILE_N / 16) // of the slab's, and also which of the four triangles
#define OWN_OFFSET (TILE_GROUP * TILE_N & 15)
#define OWN_KEY (TILE_GROUP * TILE_N + LANE_COLUMN)

typedef const PANEL_SPACE panel_element *tiles;
typedef const global panel_element *stored_tiles;

// Returns where the products find some tiles, after the next finish_copies().
#if TILE_BODY == TILE_FMA
#define STAGED(count) 1
INLINE tiles stage_tiles(local ushort *room, stored_tiles from, int count) {
    return from;
}
#else
#define STAGED(count) ((count) * TILE_ELEMENTS)
INLINE tiles stage_tiles(local ushort *room, stored_tiles from, int count) {
    copy_tiles(room, from, count, ITEMS);
    return room;
}
#endif

typedef struct {
    ushort tokens[STAGED(CHECKPOINT_CHUNKS * KEYED_OPERANDS)];
    ushort states[2][STAGED(SLAB_TILES)];
    // The writers of the earlier chunks, and the readers of the later ones.
    ushort operands[CHECKPOINT_CHUNKS - 1][2][STAGED(SLAB_TILES)];
} staged;

// The chunks between two checkpoints, and this work-group's place among them.
typedef struct {
    long first;
    int count;
    int own;
} neighbours;

// Returns the slab's tiles of an operand that takes S or dS through another chunk. It `copies`
// them once, before the first strip.
INLINE tiles operand_tiles(keyed_call c, slab_task task, neighbours n, int other, int with,
                           bool copies, local staged *room, const global float *workspace) {
    const int slot = slot_of(c, (other < n.own ? WRITER_B : READER_A) + with);
    const stored_tiles from =
        (stored_tiles)(workspace + record_tiles_at(c, n.first + other, task.head));
    return stage_tiles(room->operands[other - (other > n.own)][with],
                       from + (slot * c.keys / 16 + task.slab * SLAB_TILES) * TILE_ELEMENTS,
                       copies && slot >= 0 ? SLAB_TILES : 0);
}

// Takes the transpose of S or of dS from its checkpoint to this chunk.
INLINE tile_c bring_state(keyed_call c, slab_task task, neighbours n, bool backwards,
                          tiles checkpoint, tiles tokens, local staged *room,
                          const global float *workspace) {
    tile_c state = load_c_transposed(checkpoint + OWN_TILE * TILE_ELEMENTS, 16, OWN_OFFSET, 0);
    for (int other = backwards ? n.count - 1 : 0; other != n.own; other += backwards ? -1 : 1) {
        const global float *decay =
            workspace + record_at(c, n.first + other, task.head) + task.slab * KEYED_SLAB + OWN_KEY;
        EACH_ELEMENT (r, w)
            AT(state, r, w) *= decay[w];
        STEPPED (with, 2) {
            const int slot = slot_of(c, (backwards ? READER_A : WRITER_B) + with);
            const tiles operand = operand_tiles(c, task, n, other, with, false, room, workspace);
            if (slot >= 0)
                state = multiply_add(
                    load_a_transposed(tokens + (other * count_operands(c) + slot) * TILE_ELEMENTS,
                                      16, 0, 0),
                    to_b(load_c(operand + OWN_TILE * TILE_ELEMENTS, 16, 0, OWN_OFFSET)), state);
        }
    }
    return state;
}

// Adds to the gradients of the two readers or of the two writers, from `first` on.
INLINE void add_operands(local chunk_gradients *sums, keyed_call c, int first, tiles own_tokens,
                         tile_c state) {
    STEPPED (with, 2) {
        const int slot = slot_of(c, first + with);
        if (slot < 0)
            continue;
        const tile_c product = multiply_add(load_a(own_tokens + slot * TILE_ELEMENTS, 16, 0, 0),
                                            to_b(state), zero_tile());
        local float *own = &sums->operand[first + with][LANE_ROW][OWN_KEY];
        EACH_ELEMENT (r, w)
            own[ROW_STEP(r) * (KEYED_SLAB + 2) + w] += AT(product, r, w);
    }
}

INLINE void clear_sums(local chunk_gradients *sums) {
    for (int key = TILE_ITEM; key < KEYED_SLAB; key += ITEMS) {
        ROLLED (row, KEYED_OPERANDS * KEYED_CHUNK)
            sums->operand[row / KEYED_CHUNK][row % KEYED_CHUNK][key] = 0;
        UNROLLED (part, 4)
            sums->decay[part][key] = 0;
    }
}

INLINE void find_products(local chunk_gradients *sums, local staged *room, keyed_call c,
                          slab_task task, neighbours n, const global float *workspace) {
    const int reader = slot_of(c, OWN_TILE / 2);
    const int writer = slot_of(c, WRITER_B + OWN_TILE % 2);
    for (int other = 0; other < n.count; other++)
        for (int with = 0; with < 2 && other != n.own; with++)
            operand_tiles(c, task, n, other, with, true, room, workspace);
    tile_c triangle = zero_tile();
    for (int strip = 0; 16 * strip < c.pass.value_dim; strip++) {
        const stored_tiles from =
            (stored_tiles)(workspace + strip_at(c, n.first / CHECKPOINT_CHUNKS, task.head, strip));
        const stored_tiles states =
            from + (CHECKPOINT_CHUNKS * count_operands(c) + task.slab * SLAB_TILES) * TILE_ELEMENTS;
        local_barrier();
        const tiles tokens = stage_tiles(room->tokens, from, n.count * count_operands(c));
        const tiles before = stage_tiles(room->states[0], states, SLAB_TILES);
        const tiles after = stage_tiles(room->states[1], states + c.keys * 16, SLAB_TILES);
        finish_copies();

        const tiles own_tokens = tokens + n.own * count_operands(c) * TILE_ELEMENTS;
        if (reader >= 0 && writer >= 0)
            triangle = multiply_add(
                load_a(own_tokens + reader * TILE_ELEMENTS, 16, 0, 0),
                load_b_transposed(own_tokens + writer * TILE_ELEMENTS, 16, OWN_OFFSET, 0),
                triangle);
        const tile_c state = bring_state(c, task, n, false, before, tokens, room, workspace);
        add_operands(sums, c, READER_A, own_tokens, state);
        const tile_c d_state = bring_state(c, task, n, true, after, tokens, room, workspace);
        float d_decay[WIDE] = {0};
        EACH_ELEMENT (r, w)
            d_decay[w] = fma(AT(state, r, w), AT(d_state, r, w), d_decay[w]);
        TILE_UNROLLED (w, WIDE)
            sums->decay[LANE_ROW / 2][OWN_KEY + w] += d_decay[w];
        add_operands(sums, c, WRITER_B, own_tokens, d_state);
    }
    EACH_ELEMENT (r, w)
        sums->triangle[OWN_OFFSET + LANE_COLUMN + w][LANE_ROW + ROW_STEP(r)][OWN_TILE] =
            AT(triangle, r, w);
}

INLINE void store_token_sums(keyed_gradients_call g, slab_task task,
                             const local chunk_gradients *sums, global float *workspace) {
    const int t = TILE_ITEM;
    const int slabs = (g.keyed.pass.key_dim + KEYED_SLAB - 1) / KEYED_SLAB;
    if (g.by_token < 0 || t >= task.tokens.length)
        return;
    float sum = 0;
    ROLLED (key, KEYED_SLAB)
        sum += sums->operand[READER_Q][t][key];
    workspace[g.by_token + ((long)task.head * slabs + task.slab) * g.tokens + task.tokens.number +
              t] = sum;
}

TILE_KERNEL(ITEMS)
void keyed_gradients(const keyed_gradients_call given, KEY_PARAMETERS, global void *d_a,
                     global void *d_b, global void *d_log_decay, global float *workspace,
                     long first_group) {
    local chunk_gradients sums;
    local chunk_factors factors;
    local union {
        staged products;
        sweep_inputs sweep;
    } room PANEL;
    UNIFORM(keyed_gradients_call, g, given);
    slab_task task;
    task.chunk = first_group + (long)get_group_id(0);
    task.slab = (int)take_digit(&task.chunk, (g.keyed.pass.key_dim + KEYED_SLAB - 1) / KEYED_SLAB);
    const int part = (int)take_digit(&task.chunk, CHECKPOINT_CHUNKS);
    task.head = (int)take_digit(&task.chunk, g.keyed.pass.heads);
    const span all = tokens_of_id(g.keyed, workspace, task.chunk);
    const neighbours n = {task.chunk * CHECKPOINT_CHUNKS,
                          (int)(all.length + KEYED_CHUNK - 1) / KEYED_CHUNK, part};
    task.chunk = n.first + part;
    task.tokens = tokens_of_part(all, part);

    const int key = task.slab * KEYED_SLAB + TILE_ITEM;
    parameter_sums total = {{0, 0, 0}};
    if (task.tokens.length) {
        clear_sums(&sums);
        if (TILE_ITEM < KEYED_CHUNK)
            load_factors(&factors, g.keyed, task, TILE_ITEM, beta, workspace);
        find_products(&sums, &room.products, g.keyed, task, n, workspace);
        local_barrier();
        const key_parameters p = load_key_parameters(g.keyed, task.head, key, KEY_ARGUMENTS);
        for (int i = TILE_ITEM; i < KEYED_CHUNK * KEYED_SLAB / 8; i += ITEMS)
            stage_eight_keys(&room.sweep.of[0][i / 8][i % 8 * 8], KEYED_CHUNK * KEYED_SLAB, g.keyed,
                             task.tokens, i / 8, task.head, task.slab * KEYED_SLAB + i % 8 * 8,
                             KEY_ARGUMENTS);
        local_barrier();
        if (TILE_ITEM < KEYED_SLAB)
            total = sweep_key(g, task, p, TILE_ITEM, &sums, &room.sweep, &factors, d_a, d_b,
                              d_log_decay, workspace);
    }
    local_barrier();
    store_token_sums(g, task, &sums, workspace);
    UNROLLED (which, 3)
        if (g.by_key[which] >= 0 && TILE_ITEM < KEYED_SLAB && key < g.keyed.pass.key_dim)
            workspace[g.by_key[which] +
                      (task.chunk * g.keyed.pass.key_dim + key) * g.keyed.pass.heads + task.head] =
                total.of[which];
    local_barrier();
}
