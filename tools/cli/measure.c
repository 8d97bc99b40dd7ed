#include "measure.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    GPU_DECODE_CALLS = 24,  /* each on its own pools, as a model's layers are */
    CPU_DECODE_CALLS = 200, /* on one pool, which stays in the cache */
    EXP_OPERATIONS = 18,    /* a range reduction and a polynomial */
    MIN_REPLAYS = 3,
    BUDGET_US = 3000000, /* after which a slow case stops short of MAX_REPLAYS */
};

typedef struct {
    placement placed;
    int calls;
    int copies; /* of the descriptor, each with pools of its own */
    void *args[GPU_DECODE_CALLS];
    lr_tensor pools[GPU_DECODE_CALLS][LR_MAX_OUTPUTS];
} batch;

static const stopwatch *stopwatch_for(int32_t memory) {
#ifdef LINREC_WITH_CUDA
    if (memory == LR_MEMORY_CUDA)
        return &cuda_stopwatch;
#endif
#ifdef LINREC_WITH_OPENCL
    if (memory == LR_MEMORY_OPENCL)
        return &opencl_stopwatch;
#endif
    return memory == LR_MEMORY_HOST ? &host_stopwatch : NULL;
}

bool bench_open(int threads, bench *b) {
    const lr_context_options options = {.size = sizeof options, .threads = threads};
    *b = (bench){.info.size = sizeof b->info};
    if (!ok(lr_context_create(&options, &b->context)) ||
        !ok(lr_context_describe(b->context, &b->info)))
        return false;
    const stopwatch *watch = stopwatch_for(b->info.memory);
    if (!watch)
        return COMPLAIN("this command was built without %s, so it cannot time it", b->info.backend);
    if (watch->open(&b->info, &b->ceilings))
        b->watch = watch;
    return b->watch != NULL;
}

void bench_close(bench *b) {
    if (b->watch && b->watch->close)
        b->watch->close();
    lr_context_destroy(b->context);
}

/* Another descriptor, whose pools are copies of the placed ones. */
static bool add_copy(batch *w) {
    const problem *p = w->placed.problem;
    char *args = memcpy(allocate(1, p->info.args_size), w->placed.args, p->info.args_size);
    lr_tensor *pool = w->pools[w->copies];
    w->args[w->copies++] = args;
    EACH_OPERAND (x, p) {
        if (w->copies == 1 || !p->in_place || !has_role(x, LR_FIELD_STATE | LR_FIELD_IN))
            continue;
        const lr_tensor *original = &w->placed.buffers[x - p->operands];
        if (!ok(lr_tensor_alloc(w->placed.context, original->dtype, 1, original->shape, pool)) ||
            !ok(lr_tensor_copy(w->placed.context, pool, original, NULL)))
            return false;
        ((lr_tensor *)(args + x[0].info.offset))->data = pool->data;
        ((lr_tensor *)(args + x[1].info.offset))->data = pool->data;
        pool++;
    }
    return true;
}

static void free_batch(batch *w) {
    for (int i = 0; i < w->copies; i++) {
        free(w->args[i]);
        for (int pool = 0; pool < LR_MAX_OUTPUTS; pool++)
            lr_tensor_free(w->placed.context, &w->pools[i][pool]);
    }
    unplace(&w->placed);
}

static bool enqueue(void *shared, const lr_call *call) {
    const batch *w = shared;
    placement turn = w->placed;
    for (int i = 0; i < w->calls; i++) {
        turn.args = w->args[i % w->copies];
        if (!ok(run_passes(&turn, call)))
            return false;
    }
    return true;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static bool median_replay(const stopwatch *watch, double *us) {
    double times[MAX_REPLAYS];
    int count = 0;
    if (!watch->replay(us)) /* to warm up */
        return false;
    const double deadline = host_clock_us() + BUDGET_US;
    while (count < MAX_REPLAYS && (count < MIN_REPLAYS || host_clock_us() < deadline))
        if (!watch->replay(&times[count++]))
            return false;
    qsort(times, (size_t)count, sizeof *times, ascending);
    *us = times[count / 2];
    return true;
}

/* The forward pass's. Where there is no unit for them, exponentials take the arithmetic's time. */
static double floor_us(const bench *b, const problem *p, const lr_query *query, bool cached) {
    const ceilings *c = &b->ceilings;
    const double exponentials = (double)query->exponentials;
    const double peak = p->act == LR_F32 ? c->f32_operations_per_us : c->narrow_operations_per_us;
    const double bytes_us = cached ? 0 : (double)query->min_bytes / c->bytes_per_us;
    if (c->exponentials_per_us == 0)
        return fmax(bytes_us, ((double)query->operations + EXP_OPERATIONS * exponentials) / peak);
    return fmax(bytes_us,
                fmax((double)query->operations / peak, exponentials / c->exponentials_per_us));
}

/* Times the passes of `p`, which is the placed problem or its forward part. */
static bool time_passes(const bench *b, const batch *whole, const problem *p, timing *t,
                        results *first) {
    batch w = *whole;
    w.placed.problem = p;
    lr_call call = {.size = sizeof call};
    const bool done =
        query_needs(&w.placed, &t->memory) &&
        ok(lr_tensor_alloc(b->context, LR_BYTE, 1, &t->memory.workspace_bytes, &call.workspace)) &&
        (!p->trains ||
         ok(lr_tensor_alloc(b->context, LR_BYTE, 1, &t->memory.saved_bytes, &call.saved))) &&
        ok(run_passes(&w.placed, &call)) && ok(lr_synchronize(b->context, NULL)) &&
        (!first || fetch_results(&w.placed, first)) && b->watch->record(enqueue, &w, &call) &&
        median_replay(b->watch, &t->us);
    t->us /= w.calls;
    lr_tensor_free(b->context, &call.workspace);
    lr_tensor_free(b->context, &call.saved);
    return done;
}

bool measure(const bench *b, const problem *p, bool decoding, pass from, timing t[PASSES],
             results *first) {
    const bool on_host = b->info.memory == LR_MEMORY_HOST;
    const problem forward = forward_part(p);
    batch w = {.calls = !decoding ? 1 : on_host ? CPU_DECODE_CALLS : GPU_DECODE_CALLS};
    lr_query query = {.size = sizeof query};
    bool done = place(b->context, p, (arrangement){0}, &w.placed) &&
                ok(lr_op_query(b->context, p->op, w.placed.args, &query));
    while (done && w.copies < (on_host ? 1 : w.calls))
        done = add_copy(&w);
    t[FORWARD].floor_us = t[TRAIN].floor_us = floor_us(b, p, &query, decoding && on_host);
    if (from == FORWARD)
        done = done && time_passes(b, &w, &forward, &t[FORWARD], p->trains ? NULL : first);
    if (p->trains)
        done = done && time_passes(b, &w, p, &t[TRAIN], first);
    free_batch(&w);
    return done;
}
