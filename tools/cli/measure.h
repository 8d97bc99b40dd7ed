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
    needs memory;
} timing;

typedef enum { FORWARD, TRAIN, PASSES } pass;

/* Call bench_close whether or not it succeeds. */
bool bench_open(int threads, bench *b);
void bench_close(bench *b);

/* Times forward, and training too if the problem trains, but neither before `from`. `first` gets
 * the results of the first call, unless it is NULL. */
bool measure(const bench *b, const problem *p, bool decoding, pass from, timing t[PASSES],
             results *first);

#endif
