/* One call of one op, held on the host and described by reflection alone. */
#ifndef TOOLS_CLI_PROBLEM_H
#define TOOLS_CLI_PROBLEM_H

#include "quantised.h"

#include <linrec/reflect.h>
#include <string.h>

enum { MAX_OPERANDS = 64 };

/* A field, or its gradient: "grad.x", with IN and OUT swapped and without LR_FIELD_STATE. */
typedef struct {
    lr_field_info info;
    char name[32];
    bool is_gradient;
    bool time_fastest; /* in memory */
    int32_t dtype;     /* on the device; 0: absent */
    int64_t shape[LR_MAX_RANK];
    /* Dense, in logical order: int64_t for indices, or floats that are exact in `dtype`. For an
     * output they are what it holds beforehand, and NULL stands for NaN. */
    void *values;
    union {
        float number;
        int32_t choice;
    } option;
} operand;

typedef struct {
    const lr_op *op;
    lr_op_info info;
    int32_t act;
    bool in_place;   /* each state_out is its state_in */
    bool transposed; /* pools have their last two axes swapped in memory */
    double slack;    /* on the bounds of accuracy */
    bool trains;     /* backward runs after forward */
    int count;
    operand operands[MAX_OPERANDS]; /* the fields, then with a backward pass their gradients */
} problem;

/* What a run gave: each output as dense f32, under its operand's index. */
typedef struct {
    float *of[MAX_OPERANDS];
} results;

#define EACH_OPERAND(x, p)                                                                         \
    for (__typeof__(&(p)->operands[0]) x = (p)->operands; x < (p)->operands + (p)->count; x++)

static inline bool has_role(const operand *x, int32_t role) {
    return (x->info.role & role) == role;
}

static inline bool is_output(const operand *x) {
    return x->dtype && has_role(x, LR_FIELD_OUT);
}

static inline bool has_time(const operand *x) {
    return x->dtype && x->info.rank > 1 && !strcmp(x->info.axes[1], "time");
}

/* The field that an operand is, or is the gradient of. */
static inline const operand *field_of(const problem *p, const operand *x) {
    return x->is_gradient ? x - p->info.field_count : x;
}

static inline int32_t usual_float_type(const problem *p, const operand *x) {
    return x->info.type == LR_TYPE_ACT || x->info.type == LR_TYPE_ACT_OR_F32 ? p->act : LR_F32;
}

/* Starts a problem with every field absent. Complains with the ops that there are. */
bool problem_start(problem *p, const char *op_name);
void problem_free(problem *p);
void results_free(results *r);

/* A copy that shares the problem's values, and has no gradients. */
problem forward_part(const problem *p);

/* Takes away the axis that a field may leave out, from its gradient too. False if it has none. */
bool drop_shared_axis(problem *p, operand *x);

/* NULL if the op has no such field. */
operand *find_operand(const problem *p, const char *name);

/* Returns the weight that a field such as weight_scale belongs to. */
const operand *weight_of(const problem *p, const operand *scale);

int64_t operand_elements(const operand *x);

/* A view of dense host values with the operand's shape. */
lr_tensor operand_view(const operand *x, void *values);

/* Rounds a float operand's values to its type. */
bool round_values(operand *x);

/* Sets an option from text: a number, 0 or 1, or a choice's name. */
bool set_option(operand *x, const char *text);

/* The reference backend, which also serves for copies on the host. NULL if it cannot be made. */
lr_context *reference_context(void);

#endif
