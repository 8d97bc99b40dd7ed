/* Quantised weights in problems, whose values are floats. The library converts nothing to or from
 * their types, so this does. */
#ifndef TOOLS_CLI_QUANTISED_H
#define TOOLS_CLI_QUANTISED_H

#include "report.h"

static inline bool is_code_type(int32_t dtype) {
    return dtype == LR_F8_E4M3 || dtype == LR_I8;
}

/* Returns the quantised type that a word names, or 0. */
int32_t parse_code_type(const char *text);

/* Does what lr_tensor_copy does. If one side is quantised, the other may also be dense f32 on the
 * host, whose values are rounded to the nearest code. */
bool copy_values(lr_context *context, const lr_tensor *to, const lr_tensor *from);

#endif
