/* The named sizes that axes share: their limits, and how they must relate. */
#include "core/error.h"
#include "core/schema.h"

#include <inttypes.h>

typedef struct {
    const char *name;
    int64_t fewest;
    int64_t most; /* 0: no limit */
    const char *formula;
} size_rule;

static const size_rule size_table[SIZE_COUNT] = {
    [BATCH] = {"batch", 0, 0, NULL},
    [TIME] = {"time", 0, 0, NULL},
    [SEQUENCES] = {"sequences", 0, 0, NULL},
    [BOUNDARIES] = {"sequences + 1", 1, 0, NULL},
    [SLOTS] = {"slots", 0, 0, NULL},
    [SNAPSHOTS] = {"snapshots", 0, MAX_SNAPSHOTS, NULL},
    [HEADS] = {"heads", 1, 1 << 20, NULL}, /* heads times tiles stays an int */
    [KEY_HEADS] = {"key_heads", 1, 1 << 20, NULL},
    [KEY_DIM] = {"key_dim", 1, MAX_KEY_DIM, NULL},
    [VALUE_DIM] = {"value_dim", 1, MAX_VALUE_DIM, NULL},
    [HEAD_DIM] = {"head_dim", 1, 1 << 24, NULL},
    [CHANNELS] = {"channels", 1, 1 << 24, NULL},
    [GROUPS] = {"groups", 1, 1 << 24, NULL},
    [STATE_DIM] = {"state_dim", 1, 1024, NULL},
    [THREE] = {"3", 3, 3, NULL},
    [TAPS] = {"width", 1, MAX_TAPS, NULL},
    [HISTORY] = {"history", 0, 1 << 16, "width - 1"},
    [WIDTH] = {"width", 1, 1 << 24, NULL},
    [INPUTS] = {"inputs", 1, 1 << 24, NULL},
    [OUTPUTS] = {"outputs", 1, 1 << 24, NULL},
    [MODEL_DIM] = {"model_dim", 1, 1 << 24, NULL},
    [INNER] = {"inner", 1, 1 << 24, "heads * head_dim"},
    [CONV_DIM] = {"conv_dim", 1, 1 << 24, "heads * head_dim + 2 * groups * state_dim"},
    [PROJECTED] = {"inner + conv_dim + heads", 1, 1 << 24,
                   "2 * heads * head_dim + 2 * groups * state_dim + heads"},
    [NORM_GROUPS] = {"norm_groups", 1, 0, NULL},
    [SHARE] = {"share", 1, 1 << 20, NULL},
    [SHARED_VALUES] = {"share * value_dim", 1, 1 << 24, NULL},
    [MIXED_DIM] = {"conv_dim", 1, 1 << 24,
                   "2 * key_heads * key_dim + key_heads * share * value_dim"},
    [ROW_BLOCKS] = {"row blocks", 0, 0, NULL},
    [COLUMN_BLOCKS] = {"column blocks", 0, 0, NULL},
};

const char *size_name(size_id size) {
    return size_table[size].name;
}

const char *size_formula(size_id size) {
    return size_table[size].formula ? size_table[size].formula : size_table[size].name;
}

lr_status bind_size(sizes *s, const field *f, int axis, int64_t extent) {
    const size_id size = f->axes[axis];
    if (size == SLOTS || size == ROW_BLOCKS || size == COLUMN_BLOCKS)
        return LR_OK;
    if (size == THREE && extent != 3)
        return FAIL(LR_ERROR_INVALID, "%s.shape[%d] is %" PRId64 ", but must be 3", f->name, axis,
                    extent);
    if (size == HISTORY && extent < s->of[TAPS] - 1)
        return FAIL(LR_ERROR_INVALID,
                    "%s.shape[%d] is %" PRId64 ", but width - 1 is %" PRId64 " (from %s)", f->name,
                    axis, extent, s->of[TAPS] - 1, s->source[TAPS]);
    if (s->source[size] && s->of[size] != extent)
        return FAIL(LR_ERROR_INVALID,
                    "%s.shape[%d] is %" PRId64 ", but %s is %" PRId64 " (from %s)", f->name, axis,
                    extent, size_name(size), s->of[size], s->source[size]);
    if (extent < size_table[size].fewest)
        return FAIL(LR_ERROR_INVALID, "%s.shape[%d] is %" PRId64 ", but %s must be positive",
                    f->name, axis, extent, size_name(size));
    if (size_table[size].most && extent > size_table[size].most)
        return FAIL(LR_ERROR_UNSUPPORTED,
                    "%s.shape[%d] is %" PRId64 ", but the limit of %s is %" PRId64, f->name, axis,
                    extent, size_name(size), size_table[size].most);
    if (!s->source[size])
        s->source[size] = f->name;
    s->of[size] = extent;
    if (size == TAPS) /* until a pool says otherwise */
        s->of[HISTORY] = extent - 1;
    return LR_OK;
}

lr_status derive_size(sizes *s, size_id size, int64_t value, const char *source) {
    if (s->source[size] && s->of[size] != value)
        return FAIL(LR_ERROR_INVALID, "%s is %" PRId64 " (from %s), but %" PRId64 " (from %s)",
                    size_name(size), s->of[size], s->source[size], value, source);
    s->of[size] = value;
    s->source[size] = source;
    return LR_OK;
}

lr_status divides(const sizes *s, size_id part, size_id whole) {
    if (s->of[whole] % s->of[part] == 0)
        return LR_OK;
    return FAIL(LR_ERROR_INVALID,
                "%s is %" PRId64 " (from %s), which is not a multiple of %s, %" PRId64 " (from %s)",
                size_name(whole), s->of[whole], s->source[whole], size_name(part), s->of[part],
                s->source[part]);
}

lr_status not_negative(const char *name, float option) {
    return option < 0 ? FAIL(LR_ERROR_INVALID, "%s is %g, but must not be negative", name, option)
                      : LR_OK;
}

lr_status at_most(const sizes *s, size_id size, int64_t limit) {
    if (s->of[size] <= limit)
        return LR_OK;
    return FAIL(LR_ERROR_UNSUPPORTED, "%s is %" PRId64 " (from %s), but its limit is %" PRId64,
                size_name(size), s->of[size], s->source[size], limit);
}
