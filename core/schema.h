/* How an op is described: one table of fields, which validation and reflection both read. */
#ifndef CORE_SCHEMA_H
#define CORE_SCHEMA_H

#include <linrec/ops.h>
#include <linrec/reflect.h>
#include <stdbool.h>
#include <stddef.h>

/* The ops that every backend has a kernel for. */
#define KERNEL_OPS(X)                                                                              \
    X(gated_delta)                                                                                 \
    X(selective_scan) X(wkv4) X(token_shift) X(ssd) X(causal_conv) X(rms_norm) X(linear)

/* Every op. Each has a descriptor lr_NAME_args and a schema NAME_op in core/ops/NAME.c. */
#define OPS(X) KERNEL_OPS(X) X(mamba2)

/* Those that have a backward pass. */
#define BACKWARD_OPS(X)                                                                            \
    X(gated_delta) X(selective_scan) X(wkv4) X(token_shift) X(ssd) X(causal_conv) X(rms_norm)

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
    HEADS,
    KEY_HEADS,
    KEY_DIM,
    VALUE_DIM,
    HEAD_DIM,
    CHANNELS,
    GROUPS,
    STATE_DIM,
    THREE,
    TAPS,       /* a filter's width */
    OLDER_TAPS, /* taps - 1 */
    WIDTH,      /* a norm's */
    INPUTS,
    OUTPUTS,
    MODEL_DIM,
    INNER,
    CONV_DIM,
    PROJECTED,
    NORM_GROUPS,
    SIZE_COUNT
} size_id;

typedef struct {
    int64_t of[SIZE_COUNT];
    const char *source[SIZE_COUNT]; /* the field that gave each; NULL until one has */
} sizes;

enum {
    MAX_FIELDS = 32,
    MAX_KEY_DIM = 512, /* a state's column stays in registers */
    MAX_VALUE_DIM = 4096,
    MAX_TAPS = 16,
};

typedef struct {
    const char *name;
    size_t offset;
    int32_t role;
    int32_t type;
    size_id axes[LR_MAX_RANK];
    size_id shared_by; /* an axis that may be left out; kernels then see it with a stride of 0 */
    int32_t values;
    const char *const *choices;
} field;

/* What the plain recurrence does for one token. */
typedef struct {
    int64_t operations;
    int64_t exponentials;
} token_work;

struct lr_op {
    op_id id;
    const char *name;
    size_t args_size;
    size_t first_args_size; /* when it was first released */
    const field *fields;
    int field_count;
    /* What a table cannot say, or NULL. It may also replace options of 0 by what they stand for. */
    lr_status (*relate)(sizes *, void *args);
    token_work (*count_work)(const sizes *);
    const struct composition *composition; /* if it is made of other ops, and has no kernel */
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
#define STATE_FIELDS(args, stem, ...)                                                              \
    FIELD(args, stem##_in, IN | OPTIONAL | POOL, FLOAT, {SLOTS, __VA_ARGS__}),                     \
        FIELD(args, stem##_out, OUT | OPTIONAL | POOL, FLOAT, {SLOTS, __VA_ARGS__})
#define SEQUENCE_FIELDS(args)                                                                      \
    FIELD(args, seq_offsets, IN | OPTIONAL, INDEX, {BOUNDARIES}),                                  \
        FIELD(args, slots_in, IN | OPTIONAL, INDEX, {SEQUENCES}),                                  \
        FIELD(args, slots_out, IN | OPTIONAL, INDEX, {SEQUENCES})

/* Define an op's public functions. */
#define FORWARD_FUNCTIONS(name)                                                                    \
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

bool has_backward(const lr_op *op);

field without_shared_axis(const field *f);

extern const char *const algorithm_names[];

const char *size_name(size_id size);

/* How a size follows from others, for reflection; or else its name. */
const char *size_formula(size_id size);

/* Takes an axis of a field's tensor as its size, or fails if that has another value or is out of
 * range. */
lr_status bind_size(sizes *s, const field *f, int axis, int64_t extent);

/* For `relate`: gives a size that follows from `source`, and fails if a tensor has said otherwise.
 */
lr_status derive_size(sizes *s, size_id size, int64_t value, const char *source);

/* For `relate`: fails unless one size divides another. */
lr_status divides(const sizes *s, size_id part, size_id whole);

/* For `relate`: fails if an option is negative, or a size is above the op's own limit. */
lr_status not_negative(const char *name, float option);
lr_status at_most(const sizes *s, size_id size, int64_t limit);

static inline int field_rank(const field *f) {
    int rank = 0;
    while (rank < LR_MAX_RANK && f->axes[rank] != NO_AXIS)
        rank++;
    return rank;
}

#endif
