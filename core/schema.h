/* How an op is described: by one table of fields, which validation and reflection both read. */
#ifndef CORE_SCHEMA_H
#define CORE_SCHEMA_H

#include <linrec/ops.h>
#include <linrec/reflect.h>
#include <stdbool.h>
#include <stddef.h>

/* Every op. Each has a descriptor lr_NAME_args, and a schema NAME_op in core/ops/NAME.c. */
/* clang-format off */
#define OPS(X)                                                                                     \
    X(gated_delta) X(selective_scan) X(wkv4) X(token_shift) X(ssd) X(causal_conv) X(rms_norm)      \
    X(linear) X(mamba2) X(gated_delta_mixer) X(gated_linear)
/* clang-format on */

#define OP_ID(name) OP_##name,
typedef enum { OPS(OP_ID) OP_COUNT } op_id;

#define OP_ARGS(name) lr_##name##_args name;
typedef union {
    OPS(OP_ARGS)
} any_args;

/* The named sizes that axes share. core/sizes.c has their names and limits. */
typedef enum {
    NO_AXIS,
    BATCH,
    TIME,
    SEQUENCES,
    BOUNDARIES, /* sequences + 1 */
    SLOTS,      /* each pool has its own number */
    SNAPSHOTS,  /* for each sequence */
    HEADS,
    KEY_HEADS,
    KEY_DIM,
    VALUE_DIM,
    HEAD_DIM,
    CHANNELS,
    GROUPS,
    STATE_DIM,
    THREE,
    TAPS,    /* a filter's width */
    HISTORY, /* the columns of a convolution's pools: taps - 1, or more */
    WIDTH,   /* a norm's */
    INPUTS,
    OUTPUTS,
    MODEL_DIM,
    INNER,
    CONV_DIM,
    PROJECTED,
    NORM_GROUPS,
    SHARE, /* the heads of one key head */
    SHARED_VALUES,
    MIXED_DIM,  /* the conv_dim of gated_delta_mixer */
    ROW_BLOCKS, /* each weight's scale has its own numbers of these two */
    COLUMN_BLOCKS,
    SIZE_COUNT
} size_id;

typedef struct {
    int64_t of[SIZE_COUNT];
    /* The field that gave each size, or NULL if none has yet. */
    const char *source[SIZE_COUNT];
    uint64_t shared; /* a bit for each field that came without its shared axis */
} sizes;

enum {
    MAX_FIELDS = 64,   /* a job has one bit for each */
    MAX_KEY_DIM = 512, /* a state's column stays in registers */
    MAX_VALUE_DIM = 4096,
    MAX_TAPS = 16,
    MAX_SNAPSHOTS = 4096,
};

#define USUAL_EPS 1e-5F /* of a norm */

typedef struct {
    const char *name;
    size_t offset;
    int32_t role;
    int32_t type;
    size_id axes[LR_MAX_RANK];
    /* An axis that may be left out. Kernels then see it with a stride of 0. */
    size_id shared_by;
    int32_t values;
    int32_t purpose;
    const char *const *choices;
} field;

/* The work of the plain recurrence for one token. */
typedef struct {
    int64_t operations;
    int64_t exponentials;
} token_work;

/* Which snapshots an op's kernels store. Core takes the others in rounds (core/rounds.h). */
typedef enum {
    STORES_NO_SNAPSHOTS,
    STORES_DRAFTS, /* those without snapshot_tokens, for which it takes the recurrent form */
    STORES_ALL_SNAPSHOTS
} snapshot_support;

struct lr_op {
    op_id id;
    const char *name;
    size_t args_size;
    size_t first_args_size; /* the descriptor's size in its first release */
    const field *fields;
    int field_count;
    bool has_backward;
    snapshot_support snapshots;
    /* Checks what the table cannot express, and may replace options of 0 by their defaults. It may
     * be NULL. */
    lr_status (*relate)(sizes *, void *args);
    token_work (*count_work)(const sizes *);
    /* For an op that has summaries: turns a valid descriptor into one whose only effect on a state
     * is to multiply it by M, and returns how many key axes M has. `zeros` is a row of the
     * activation type, as long as a key. */
    int (*isolate_transition)(void *args, const lr_tensor *zeros);
    const struct composition *composition; /* set if the op is made of others, and has no kernel */
};

#define OP_SCHEMA(name) extern const lr_op name##_op;
OPS(OP_SCHEMA)

enum { IN = LR_FIELD_IN, OUT = LR_FIELD_OUT, OPTIONAL = LR_FIELD_OPTIONAL, POOL = LR_FIELD_STATE };

#define FIELD(args, member, role_, type_, ...)                                                     \
    {.name = #member,                                                                              \
     .offset = offsetof(args, member),                                                             \
     .role = (role_),                                                                              \
     .type = LR_TYPE_##type_,                                                                      \
     .axes = __VA_ARGS__}
#define OPTION(args, member, type_, choices_)                                                      \
    FIELD(args, member, LR_FIELD_OPTION, type_, {NO_AXIS}, .choices = (choices_))
#define RESULT_FIELD(args, ...)                                                                    \
    FIELD(args, out, OUT, ACT_OR_F32, {__VA_ARGS__}, .purpose = LR_PURPOSE_RESULT)

#define WEIGHT_FIELD(args, member, ...)                                                            \
    FIELD(args, member, IN, ACT, {__VA_ARGS__}, .values = LR_VALUES_UNIT_ROWS,                     \
          .purpose = LR_PURPOSE_WEIGHT)

/* The scale of the weight PREFIXweight, and the size of its blocks. */
#define SCALE_FIELDS(args, prefix)                                                                 \
    FIELD(args, prefix##weight_scale, IN | OPTIONAL, FLOAT, {ROW_BLOCKS, COLUMN_BLOCKS},           \
          .purpose = LR_PURPOSE_WEIGHT_SCALE),                                                     \
        OPTION(args, prefix##scale_rows, COUNT, NULL),                                             \
        OPTION(args, prefix##scale_columns, COUNT, NULL)

#define DECAY_FIELD(args, member, values_)                                                         \
    FIELD(args, member, IN | OPTIONAL, FLOAT, {BATCH, TIME, HEADS, KEY_DIM}, .shared_by = KEY_DIM, \
          .values = (values_))

#define RAW_DECAY_FIELDS(args)                                                                     \
    DECAY_FIELD(args, dt, LR_VALUES_ANY), FIELD(args, A_log, IN | OPTIONAL, FLOAT, {HEADS}),       \
        FIELD(args, dt_bias, IN | OPTIONAL, FLOAT, {HEADS, KEY_DIM}, .shared_by = KEY_DIM)

#define POOL_FIELDS(args, stem, type_, values_, ...)                                               \
    FIELD(args, stem##_in, IN | OPTIONAL | POOL, type_, {SLOTS, __VA_ARGS__}, .values = (values_), \
          .purpose = LR_PURPOSE_STATE_IN),                                                         \
        FIELD(args, stem##_out, OUT | OPTIONAL | POOL, type_, {SLOTS, __VA_ARGS__},                \
              .values = (values_), .purpose = LR_PURPOSE_STATE_OUT)

#define STATE_FIELDS(args, stem, ...) POOL_FIELDS(args, stem, FLOAT, LR_VALUES_ANY, __VA_ARGS__)

#define INDEX_FIELD(args, member, purpose_, ...)                                                   \
    FIELD(args, member, IN | OPTIONAL, INDEX, {__VA_ARGS__}, .purpose = LR_PURPOSE_##purpose_)

#define SEQUENCE_FIELDS(args)                                                                      \
    INDEX_FIELD(args, seq_offsets, SEQ_OFFSETS, BOUNDARIES),                                       \
        INDEX_FIELD(args, slots_in, SLOTS_IN, SEQUENCES),                                          \
        INDEX_FIELD(args, slots_out, SLOTS_OUT, SEQUENCES)

#define SNAPSHOT_FIELDS(args)                                                                      \
    INDEX_FIELD(args, snapshot_slots, SNAPSHOT_SLOTS, SEQUENCES, SNAPSHOTS),                       \
        INDEX_FIELD(args, snapshot_tokens, SNAPSHOT_TOKENS, SEQUENCES, SNAPSHOTS)

#define HISTORY_FIELDS(args)                                                                       \
    INDEX_FIELD(args, history_start, HISTORY_START, SEQUENCES),                                    \
        INDEX_FIELD(args, history_extra, HISTORY_EXTRA, SEQUENCES)

/* These define an op's public functions, after its table of `fields`. */
#define FORWARD_FUNCTIONS(name)                                                                    \
    _Static_assert(COUNT_OF(fields) <= MAX_FIELDS, "a job and a plan have room for every field");  \
    lr_status lr_##name(lr_context *context, const lr_##name##_args *a, const lr_call *call) {     \
        return lr_op_forward(context, &name##_op, a, call);                                        \
    }                                                                                              \
    lr_status lr_##name##_query(lr_context *context, const lr_##name##_args *a, lr_query *query) { \
        return lr_op_query(context, &name##_op, a, query);                                         \
    }
#define BACKWARD_FUNCTIONS(name)                                                                   \
    lr_status lr_##name##_backward(lr_context *context, const lr_##name##_args *a,                 \
                                   const lr_##name##_args *grads, const lr_call *call) {           \
        return lr_op_backward(context, &name##_op, a, grads, call);                                \
    }                                                                                              \
    lr_status lr_##name##_backward_query(lr_context *context, const lr_##name##_args *a,           \
                                         const lr_##name##_args *grads, lr_query *query) {         \
        return lr_op_backward_query(context, &name##_op, a, grads, query);                         \
    }
#define SUMMARY_FUNCTIONS(name)                                                                    \
    lr_status lr_##name##_summary(lr_context *context, const lr_##name##_args *a,                  \
                                  const lr_tensor *transition, const lr_call *call) {              \
        return lr_op_summary(context, &name##_op, a, transition, call);                            \
    }                                                                                              \
    lr_status lr_##name##_summary_query(lr_context *context, const lr_##name##_args *a,            \
                                        const lr_tensor *transition, lr_query *query) {            \
        return lr_op_summary_query(context, &name##_op, a, transition, query);                     \
    }

field without_shared_axis(const field *f);

/* Returns whether a valid tensor of this descriptor is present, and came with all its axes. */
bool has_every_axis(const lr_op *op, const sizes *s, const void *args, const lr_tensor *tensor);

extern const char *const algorithm_names[];

const char *size_name(size_id size);

/* Returns how a size follows from others, for reflection, or else its name. */
const char *size_formula(size_id size);

/* Takes the extent of one axis of a field as the value of its size. Fails if that size already has
 * another value, or is out of range. */
lr_status bind_size(sizes *s, const field *f, int axis, int64_t extent);

/* For `relate`: sets a size that follows from `source`, and fails if a tensor has given it another
 * value. */
lr_status derive_size(sizes *s, size_id size, int64_t value, const char *source);

/* For `relate`: fails unless one size divides another. */
lr_status divides(const sizes *s, size_id part, size_id whole);

/* For `relate`: fails if an option is negative, or a size is above the op's own limit. */
lr_status not_negative(const char *name, float option);
lr_status at_most(const sizes *s, size_id size, int64_t limit);

static inline bool is_history(const field *f) {
    return f->axes[2] == HISTORY;
}

static inline lr_tensor *tensor_in(any_args *descriptor, const field *f) {
    return (lr_tensor *)((char *)descriptor + f->offset);
}

#define EACH_TENSOR(f, op)                                                                         \
    for (const field *f = (op)->fields; f < (op)->fields + (op)->field_count; f++)                 \
        if (f->role & (IN | OUT))

static inline int field_rank(const field *f) {
    int rank = 0;
    while (rank < LR_MAX_RANK && f->axes[rank] != NO_AXIS)
        rank++;
    return rank;
}

#endif
