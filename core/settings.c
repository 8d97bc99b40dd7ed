#include "core/settings.h"

#include "core/error.h"

#include <stdlib.h>
#include <string.h>

/* Not <ctype.h>: the host's locale must not change what a setting means. */
static const char SPACES[] = " \t\r\n";

word word_from(const char *text) {
    word result = {{0}};
    if (!text)
        return result;
    text += strspn(text, SPACES);
    size_t length = strlen(text);
    while (length && strchr(SPACES, text[length - 1]))
        length--;
    for (size_t i = 0; i < length && i + 1 < sizeof result.text; i++)
        result.text[i] = (char)(text[i] >= 'A' && text[i] <= 'Z' ? text[i] - 'A' + 'a' : text[i]);
    return result;
}

bool parse_count(const char *text, int most, int *value) {
    char *end;
    const long long number = strtoll(text, &end, 10);
    if (end == text || *end || number < 0 || number > most)
        return false;
    *value = (int)number;
    return true;
}

lr_status setting_count(const char *name, int most, int *value) {
    const word given = word_from(getenv(name));
    if (given.text[0] && !parse_count(given.text, most, value))
        return FAIL(LR_ERROR_INVALID, "%s is \"%s\", but must be a whole number from 0 to %d", name,
                    getenv(name), most);
    return LR_OK;
}

lr_status setting_choice(const char *name, const char *const *choices, int *value) {
    const word given = word_from(getenv(name));
    if (!given.text[0])
        return LR_OK;
    char list[128] = "";
    for (int i = 0; choices[i]; i++) {
        if (!strcmp(given.text, choices[i])) {
            *value = i;
            return LR_OK;
        }
        append_text(list, sizeof list, "%s%s", i ? ", " : "", choices[i]);
    }
    return FAIL(LR_ERROR_INVALID, "%s is \"%s\", but must be one of %s", name, getenv(name), list);
}

lr_status setting_switch(const char *name, bool *value) {
    static const char *const off_on[] = {"0", "1", "off", "on", "false", "true", "no", "yes", NULL};
    int choice = *value;
    TRY(setting_choice(name, off_on, &choice));
    *value = choice % 2;
    return LR_OK;
}
