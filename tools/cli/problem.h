/* One call of one op, held on the host and described by reflection alone. */
#ifndef TOOLS_CLI_PROBLEM_H
#define TOOLS_CLI_PROBLEM_H

#include "report.h"

#include <linrec/reflect.h>

enum { MAX_OPERANDS = 32 };

typedef struct {
    lr_field_info info;
    int32_t dtype; /* on the device; 0: absent */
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
    operand operands[MAX_OPERANDS];
} problem;

/* What a run gave: each output as dense f32, under its field's index. */
typedef struct {
    float *of[MAX_OPERANDS];
} results;

#define EACH_OPERAND(x, p)                                                                         \
    for (__typeof__(&(p)->operands[0]) x = (p)->operands;                                          \
         x < (p)->operands + (p)->info.field_count; x++)

static inline bool has_role(const operand *x, int32_t role) {
    return (x->info.role & role) == role;
}

static inline bool is_output(const operand *x) {
    return x->dtype && has_role(x, LR_FIELD_OUT);
}

/* Starts a problem with every field absent. Complains with the ops that there are. */
bool problem_start(problem *p, const char *op_name);
void problem_free(problem *p);
void results_free(results *r);

/* NULL if the op has no such field. */
operand *find_operand(const problem *p, const char *name);

int64_t operand_elements(const operand *x);

/* A view of dense host values with the operand's shape. */
lr_tensor operand_view(const operand *x, void *values);

/* Rounds a float operand's values to its type. */
bool round_values(operand *x);

/* Sets an option from text: a number, 0 or 1, or a choice's name. */
bool set_option(operand *x, const char *text);

/* The reference backend, which also serves for copies on the host. NULL if it cannot be made. */
lr_context *reference_context(void);

/* rms(got - want) / rms(want). A NaN is an infinite error, unless it is wanted there. */
double relative_error(const float *got, const float *want, int64_t count);

/* The most that this may be for one output. */
double error_bound(const problem *p, const operand *x);

#endif
