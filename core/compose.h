/* Ops that are made of others. Their steps are taken twice: first every step is planned, and only
 * then is any run, so that a refused call has written nothing. */
#ifndef CORE_COMPOSE_H
#define CORE_COMPOSE_H

#include "core/request.h"

typedef struct stepper stepper;

/* The last region of a plan is the steps' own workspace. */
enum { MAX_BUFFERS_BETWEEN_STEPS = MAX_REGIONS - 1 };

/* A tensor [batch, time, width] in the workspace, which passes from one step to another. */
typedef struct {
    int64_t width;
    int32_t dtype;
} buffer_size;

typedef struct composition {
    int buffers;
    void (*size_buffers)(const job *, buffer_size *of_buffer);
    lr_status (*take_steps)(const job *, const lr_tensor *buffers, stepper *);
} composition;

/* A composition's `take_steps` calls these. The op of a step must have a kernel. */
lr_status take_step(stepper *s, const lr_op *op, const void *args);
lr_status take_copy(stepper *s, const lr_tensor *to, const lr_tensor *from);

/* Zeroes the whole op's outputs for the tokens outside every sequence. */
lr_status take_clearing(stepper *s);

/* Runs the whole op's `rescale` kernel. */
lr_status take_rescaling(stepper *s, const lr_tensor *norm_input);

lr_status plan_composed(lr_context *context, request *r);
lr_status run_composed(lr_context *context, request *r);

#endif
