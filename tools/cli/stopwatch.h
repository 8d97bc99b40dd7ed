/* Timing on one kind of backend, and the ceilings that floors are made from. */
#ifndef TOOLS_CLI_STOPWATCH_H
#define TOOLS_CLI_STOPWATCH_H

#include "report.h"

typedef struct {
    double bytes_per_us;
    double f32_operations_per_us;
    double narrow_operations_per_us; /* on f16 and bf16 */
    double exponentials_per_us;      /* 0: no unit for them is known */
} ceilings;

/* Enqueues the work to be timed, on the call's queue. */
typedef bool workload(void *shared, const lr_call *call);

enum {
    MAX_REPLAYS = 30,
    FLUSH_BYTES = 256 << 20,  /* written before each replay on a GPU, to empty its cache */
    STREAM_BYTES = 512 << 20, /* copied to find a GPU's bandwidth */
};

/* One for each run of the command, so each keeps its own state. */
typedef struct {
    bool (*open)(const lr_context_info *, ceilings *);
    /* Makes the work ready to be replayed. It has run once already. */
    bool (*record)(workload *, void *shared, lr_call *);
    bool (*replay)(double *us);
    void (*close)(void);
} stopwatch;

extern const stopwatch host_stopwatch, cuda_stopwatch, opencl_stopwatch;

double host_clock_us(void);

#endif
