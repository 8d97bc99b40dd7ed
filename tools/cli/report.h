/* Failures and text, for the command and the tests. A function that returns false
 * has complained. */
#ifndef TOOLS_CLI_REPORT_H
#define TOOLS_CLI_REPORT_H

#include "core/system.h"

#include <linrec/linrec.h>
#include <stdbool.h>
#include <stddef.h>

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

/* Sets the message, whose arguments may include complaint(). */
void set_complaint(const char *format, ...) PRINTF_LIKE(1);
const char *complaint(void);
#define COMPLAIN(...) (set_complaint(__VA_ARGS__), false)

/* Whether a call of the library succeeded; if not, its message is the complaint. */
static inline bool ok(lr_status status) {
    return status == LR_OK || COMPLAIN("%s", lr_last_error());
}

/* Zeroed memory. Ends the program if there is none. */
void *allocate(int64_t count, size_t size);

void append(char *text, size_t capacity, const char *format, ...) PRINTF_LIKE(3);

/* Whether typed text is a name, apart from letter case and the spaces around it. */
bool is_word(const char *text, const char *name);

/* The same, apart from separators too: "QK-L2-Norm" is a spelling of qk_l2norm. */
bool is_spelling_of(const char *text, const char *name);

/* Each reads the whole text, and returns false without a complaint if it is anything else. */
bool parse_integer(const char *text, int64_t *value);
bool parse_number(const char *text, double *value);

/* f32, f16 or bf16, under any of its usual names, or else 0. */
int32_t parse_float_type(const char *text);

#endif
