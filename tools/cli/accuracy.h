/* The contract's measure of error, and its bounds. */
#ifndef TOOLS_CLI_ACCURACY_H
#define TOOLS_CLI_ACCURACY_H

#include "problem.h"

/* rms(got - want) / rms(want). A NaN is an infinite error, unless it is wanted there. */
double relative_error(const float *got, const float *want, int64_t count);

/* The same for one output, compared as what its values stand for. */
double output_error(const problem *p, const operand *x, const float *got, const results *want);

/* The most that this may be. */
double error_bound(const problem *p, const operand *x);

/* The output, or the token or head of one, that comes closest to its bound or passes it furthest.
 */
typedef struct {
    char name[64];
    double error;
    double bound;
} verdict;

verdict judge(const problem *p, const results *got, const results *want);

#endif
