#include "backend_opencl/linear_attention/tiles.h"

#include "backend_opencl/linear_attention/state_pass.h"

#include <math.h>

bool attention_takes_tiles(const job *j, const trial *t) {
    if (!device_of(j)->tiles.body)
        return false;
    const recurrence r = describe_recurrence(j);
    const int variant = 4 * (r.keyed + (r.args.a.dtype != 0)) +
                        2 * (tile_keys(r.key_dim) == WIDE_TILES) +
                        (tile_columns(device_of(j), &r) == WIDE_TILES);
    return r.key_dim <= WIDE_TILES &&
           job_sequence_bound(j, j->backward ? 1 : shortest_in_chunks(&r)) &&
           passes_trial(j, t, variant);
}

/* The raw gates would exclude log_decay, and bonus would exclude a. The gradient of z comes from
 * the forward pass, which has its own trial. */
bool attention_trial_gives(const job *j, const char *name) {
    if (j->op->id == OP_ssd)
        return !j->backward || strcmp(name, "z") != 0;
    if (!strcmp(name, "a") || !strcmp(name, "b"))
        return j->args.gated_linear.a.dtype;
    return strcmp(name, "dt") != 0 && strcmp(name, "A_log") != 0 && strcmp(name, "dt_bias") != 0 &&
           strcmp(name, "bonus") != 0;
}

/* The tokens make a whole long chunk and a partial one, whose last tile is partial too. */
void shrink_attention(const job *real, job *small) {
    const recurrence r = describe_recurrence(real);
    int64_t *size = small->size.of;
    size[TIME] = 100;
    size[HEADS] = 2;
    size[KEY_HEADS] = size[GROUPS] = 1;
    size[KEY_DIM] = size[STATE_DIM] = tile_keys(r.key_dim);
    size[VALUE_DIM] = size[HEAD_DIM] = tile_columns(device_of(real), &r);
    small->size.shared = r.keyed ? 0 : UINT64_MAX;
    if (real->op->id == OP_gated_linear)
        small->args.gated_linear = (lr_gated_linear_args){.scale = 1};
    else if (r.delta_rule)
        small->args.gated_delta = (lr_gated_delta_args){.scale = 1, .qk_l2norm = true};
    else
        small->args.ssd = (lr_ssd_args){.dt_softplus = true, .dt_max = INFINITY};
}
