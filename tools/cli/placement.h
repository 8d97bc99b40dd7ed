/* A problem's tensors on a device, and its descriptor. */
#ifndef TOOLS_CLI_PLACEMENT_H
#define TOOLS_CLI_PLACEMENT_H

#include "accuracy.h"

/* How tensors lie in their buffers. Whatever a view does not cover is NaN. */
typedef struct {
    int64_t margin;  /* elements before and after each tensor */
    int64_t padding; /* elements after each run along the fastest axis */
    bool reversed;   /* the first axis is the fastest */
    bool backwards;  /* every stride is negative */
    bool widened;    /* every float is f32, so that results are not rounded */
} arrangement;

typedef struct {
    lr_context *context;
    const problem *problem;
    void *args;
    void *grads; /* in the same allocation */
    lr_tensor buffers[MAX_OPERANDS];
} placement;

/* Uploads a problem. Call `unplace` whether or not it succeeds. */
bool place(lr_context *context, const problem *p, arrangement how, placement *placed);
/* Sets the strides and offset of an operand's view, and returns the elements of its buffer. */
int64_t lay_out(const placement *placed, const operand *x, arrangement how);

void unplace(placement *placed);

/* The same with dense views and no data, for queries. */
bool place_outline(lr_context *context, const problem *p, placement *placed);

/* An operand's tensor in the descriptor. */
lr_tensor *placed_view(const placement *placed, const operand *x);

/* What a call needs for the problem's passes. */
typedef struct {
    int64_t workspace_bytes;
    int64_t saved_bytes;
    int64_t lesser_workspace_bytes; /* if the call has `saved` */
} needs;

bool query_needs(const placement *placed, needs *n);

/* Forward, then backward if the problem trains. */
lr_status run_passes(const placement *placed, const lr_call *call);

bool fetch_results(const placement *placed, results *r);

/* Places a problem densely, runs it and fetches its results. */
bool solve(lr_context *context, const problem *p, results *r);
bool solve_by_reference(const problem *p, results *r);

/* Gives each output that is wanted (dtype set) the shape that the library expects of it. */
bool shape_outputs(problem *p);

#endif
