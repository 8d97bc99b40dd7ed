/* A request is one op's call from its validation to its kernel. dispatch.c makes one for each
 * public call, and compose.c one for each step of a composed op. */
#ifndef CORE_REQUEST_H
#define CORE_REQUEST_H

#include "core/stage.h"

typedef struct {
    job job;
    plan plan;
    staged_offsets staged;
    int64_t spare_saved; /* room in the workspace for a `saved` that a backward call is not given */
    bool in_rounds;      /* see training_rounds.h */
    bool in_portions;    /* see portions.h */
    bool ignores_saved;  /* which would be too large for the device */
} request;

/* Starts a request for part of a job. That job's views already have the axes that its caller left
 * out, so the request has to be told which those were. */
static inline request request_within(const job *whole) {
    return (request){
        .job = {.op = whole->op, .size.shared = whole->size.shared, .queue = whole->queue}};
}

/* Reads and checks the caller's descriptors. The request's job must have its op and its pass. */
lr_status validate_request(lr_context *context, const void *args, const void *grads, bool query,
                           request *r);

/* Has the backend plan a valid request, and reserves room for its staged copies. */
lr_status plan_request(lr_context *context, request *r);

/* Returns whether the job writes anything. */
bool has_work(const job *j);

/* Reports the request on stderr, if LINREC_LOG is set. */
void log_request(const lr_context *context, const request *r);

/* Gives a backward job the spare `saved` in its workspace, if it needs one and has none. */
void find_saved(request *r);

/* Stages and runs a planned request. Its job must have its queue and its workspace. */
lr_status run_request(lr_context *context, request *r);

#endif
