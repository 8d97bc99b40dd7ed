/* Times one problem. docs/performance.md describes the method. */
#ifndef TOOLS_CLI_MEASURE_H
#define TOOLS_CLI_MEASURE_H

#include "placement.h"
#include "stopwatch.h"

typedef struct {
    lr_context *context;
    lr_context_info info;
    const stopwatch *watch;
    ceilings ceilings;
} bench;

typedef struct {
    double us;
    double floor_us;
    uint64_t workspace_bytes;
} timing;

/* Call bench_close whether or not it succeeds. */
bool bench_open(int threads, bench *b);
void bench_close(bench *b);

/* `first` gets the results of the first call, unless it is NULL. */
bool measure(const bench *b, const problem *p, bool decoding, timing *t, results *first);

#endif
