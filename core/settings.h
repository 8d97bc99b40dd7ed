/* Settings as people type them: in any letter case, with spaces around them. */
#ifndef CORE_SETTINGS_H
#define CORE_SETTINGS_H

#include <linrec/linrec.h>
#include <stdbool.h>

typedef struct {
    char text[64];
} word;

/* The text trimmed and in lower case. NULL gives the empty word. */
word word_from(const char *text);

/* Whether the text is a whole number from 0 to `most`, which is then stored. */
bool parse_count(const char *text, int most, int *value);

/* Each reads an environment variable, leaves `value` alone if that is unset or empty, and fails
 * with the values that it takes if it is anything else. `choices` ends with NULL. */
lr_status setting_switch(const char *name, bool *value);
lr_status setting_count(const char *name, int most, int *value);
lr_status setting_choice(const char *name, const char *const *choices, int *value);

#endif
