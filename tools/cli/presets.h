/* The command's standard problems, in the words of shape.h. This is all that it knows of any op. */
#ifndef TOOLS_CLI_PRESETS_H
#define TOOLS_CLI_PRESETS_H

#include <stdbool.h>

typedef struct {
    const char *name;
    const char *words;
    bool for_cpu;  /* a plain `linrec bench` runs the cases of its kind of backend */
    bool decoding; /* a GPU takes turns on many pools; a CPU keeps one in its cache */
} bench_case;

/* Changes to a standard case, each with about as much parallel work as it has. */
typedef struct {
    const char *name;
    const char *changes[24];
} sweep;

/* Each ends with a NULL. */
extern const bench_case bench_cases[];
extern const bench_case scaling_cases[]; /* small enough to be run tenfold, on any device */
extern const sweep sweeps[];
extern const char *const selftest_cases[];

#endif
