/* Random values for a problem's operands, of the kind that reflection says each one holds. */
#ifndef TOOLS_CLI_DRAW_H
#define TOOLS_CLI_DRAW_H

#include "problem.h"

typedef struct {
    double low;
    double high;
} range;

typedef struct {
    range range;   /* of the elements, or of the lengths of unit rows */
    double cosine; /* between a head's unit rows */
} distribution;

/* Returns a number in [0, 1), and advances the generator. */
double next_random(uint64_t *random);

/* Allocates and fills the values of an operand whose type and shape are settled. */
bool draw_values(const problem *p, operand *x, distribution wanted, uint64_t *random);

#endif
