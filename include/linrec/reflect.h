/* Reflection: the schema that the library validates against, for bindings and tools that serve
 * every op without naming one. All strings are static. */
#ifndef LINREC_REFLECT_H
#define LINREC_REFLECT_H

#include <linrec/linrec.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lr_op lr_op;

/* The op at an index from 0, or of a name; NULL if there is none. */
LR_API const lr_op *lr_op_at(int32_t index);
LR_API const lr_op *lr_op_find(const char *name);

typedef struct lr_op_info {
    uint64_t size;
    const char *name;
    uint64_t args_size; /* sizeof its descriptor */
    int32_t field_count;
    int32_t has_backward;
} lr_op_info;

/* A field is one of the first three, with any of the rest. */
enum {
    LR_FIELD_IN = 1,
    LR_FIELD_OUT = 2,
    LR_FIELD_OPTION = 4,
    LR_FIELD_OPTIONAL = 8,
    LR_FIELD_STATE = 16 /* a pool; NAME_in comes directly before its NAME_out */
};

enum {
    LR_TYPE_ACT = 1,        /* lr_tensor of the call's activation type */
    LR_TYPE_ACT_OR_F32 = 2, /* lr_tensor of that type or f32 */
    LR_TYPE_FLOAT = 3,      /* lr_tensor of any float type */
    LR_TYPE_INDEX = 4,      /* lr_tensor of int32 or int64 */
    LR_TYPE_NUMBER = 5,     /* a finite float */
    LR_TYPE_FLAG = 6,       /* int32_t, 0 or 1 */
    LR_TYPE_CHOICE = 7,     /* int32_t, an index into `choices` */
    LR_TYPE_F32 = 8,        /* lr_tensor of f32 alone */
    LR_TYPE_COUNT = 9       /* int32_t, not negative */
};

/* The values that make a well-behaved input. The library does not check them. */
enum {
    LR_VALUES_ANY = 0,
    LR_VALUES_LOG_DECAY = 1,       /* at most 0 */
    LR_VALUES_FRACTION = 2,        /* usually in [0, 1] */
    LR_VALUES_UNIT_ROWS = 3,       /* at most of length 1 along the last axis */
    LR_VALUES_SCALED_SUMS = 4,     /* (num, den, max) along axis 1, with den above 0 */
    LR_VALUES_AGAINST_PREVIOUS = 5 /* the previous field, times rates in [-1, 0] */
};

/* What a field is for, where the library or a binding has to treat it specially. */
enum {
    LR_PURPOSE_NONE = 0,
    LR_PURPOSE_RESULT = 1, /* the op's `out` */
    LR_PURPOSE_STATE_IN = 2,
    LR_PURPOSE_STATE_OUT = 3,
    LR_PURPOSE_SEQ_OFFSETS = 4,
    LR_PURPOSE_SLOTS_IN = 5,
    LR_PURPOSE_SLOTS_OUT = 6,
    LR_PURPOSE_WEIGHT = 7, /* the matrix of a projection, which may also be f8_e4m3 or i8 */
    LR_PURPOSE_SNAPSHOT_SLOTS = 8,
    LR_PURPOSE_SNAPSHOT_TOKENS = 9,
    LR_PURPOSE_HISTORY_START = 10,
    LR_PURPOSE_HISTORY_EXTRA = 11,
    LR_PURPOSE_CONV_SLOTS_IN = 12,
    LR_PURPOSE_CONV_SLOTS_OUT = 13,
    /* NAME_scale, for the weight NAME. The next two fields are the rows and columns of a block. */
    LR_PURPOSE_WEIGHT_SCALE = 14,
    LR_PURPOSE_SQUARES = 15 /* an output that only some shards have */
};

typedef struct lr_field_info {
    uint64_t size;
    const char *name;
    uint64_t offset; /* in the descriptor */
    int32_t role;    /* LR_FIELD_* */
    int32_t type;    /* LR_TYPE_* */
    int32_t values;  /* LR_VALUES_* */
    int32_t rank;
    /* A size's name, or a sum of products of sizes, counts and numbers: "time", "width - 1". */
    const char *axes[LR_MAX_RANK];
    const char *const *choices; /* LR_TYPE_CHOICE: the values' names, then NULL */
    const char *shared_by;      /* an axis that the tensor may leave out, or NULL */
    int32_t purpose;            /* LR_PURPOSE_* */
    int32_t reserved;
} lr_field_info;

LR_API lr_status lr_op_describe(const lr_op *op, lr_op_info *info);
LR_API lr_status lr_op_field(const lr_op *op, int32_t index, lr_field_info *info);

/* What lr_NAME and lr_NAME_query do, on the op's descriptor. */
LR_API lr_status lr_op_forward(lr_context *context, const lr_op *op, const void *args,
                               const lr_call *call);
LR_API lr_status lr_op_query(lr_context *context, const lr_op *op, const void *args,
                             lr_query *query);

/* The same for lr_NAME_backward. Each float tensor has a gradient, with IN and OUT swapped. */
LR_API lr_status lr_op_backward(lr_context *context, const lr_op *op, const void *args,
                                const void *grads, const lr_call *call);
LR_API lr_status lr_op_backward_query(lr_context *context, const lr_op *op, const void *args,
                                      const void *grads, lr_query *query);

/* The same for lr_NAME_summary. An op that has none is refused. */
LR_API lr_status lr_op_summary(lr_context *context, const lr_op *op, const void *args,
                               const lr_tensor *transition, const lr_call *call);
LR_API lr_status lr_op_summary_query(lr_context *context, const lr_op *op, const void *args,
                                     const lr_tensor *transition, lr_query *query);

#ifdef __cplusplus
}
#endif
#endif
