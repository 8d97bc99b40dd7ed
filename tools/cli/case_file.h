/* Case files: one call of one op in a safetensors file, with or without its answers. */
#ifndef TOOLS_CLI_CASE_FILE_H
#define TOOLS_CLI_CASE_FILE_H

#include "problem.h"

typedef struct {
    problem problem;
    results expected; /* NULL for an output that has no answer */
    bool has_answers;
    bool holds;      /* its answers hold for the activation type that was asked for */
    char dtypes[64]; /* the types that they hold for, as the file has them */
} case_file;

/* Call case_file_free whether or not it succeeds. */
bool case_file_read(const char *path, int32_t act, case_file *c);
void case_file_free(case_file *c);

/* An output's error against its answer. Without one it is 0, or infinite if it is not finite. */
double case_file_error(const case_file *c, const results *got, const operand *x);

#endif
