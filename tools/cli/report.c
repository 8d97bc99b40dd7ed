#include "report.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static _Thread_local char message[8192];
static const char SPACES[] = " \t\r\n";
static const char SEPARATORS[] = " \t\r\n_-.";

void set_complaint(const char *format, ...) {
    char text[sizeof message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    memcpy(message, text, strlen(text) + 1);
}

const char *complaint(void) {
    return message;
}

void *allocate(int64_t count, size_t size) {
    void *memory = calloc(count ? (size_t)count : 1, size);
    if (!memory) {
        fprintf(stderr, "linrec: no host memory for %" PRId64 " elements\n", count);
        exit(1);
    }
    return memory;
}

void append(char *text, size_t capacity, const char *format, ...) {
    const size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, capacity - used, format, arguments);
    va_end(arguments);
}

static bool is_blank(const char *text) {
    return !text[strspn(text, SPACES)];
}

bool is_word(const char *text, const char *name) {
    text += strspn(text, SPACES);
    return !strncasecmp(text, name, strlen(name)) && is_blank(text + strlen(name));
}

bool is_spelling_of(const char *text, const char *name) {
    for (;; text++, name++) {
        text += strspn(text, SEPARATORS);
        name += strspn(name, SEPARATORS);
        if (!*name || tolower((unsigned char)*text) != *name)
            return !*name && !*text;
    }
}

bool parse_integer(const char *text, int64_t *value) {
    char *end;
    errno = 0;
    *value = strtoll(text, &end, 10);
    return end != text && is_blank(end) && !errno;
}

bool parse_number(const char *text, double *value) {
    char *end;
    *value = strtod(text, &end);
    return end != text && is_blank(end);
}

int32_t parse_float_type(const char *text) {
    static const char *const names[][6] = {
        [LR_F32] = {"f32", "fp32", "float32", "float", "torch.float32"},
        [LR_F16] = {"f16", "fp16", "float16", "half", "torch.float16"},
        [LR_BF16] = {"bf16", "bfloat16", "bfloat", "torch.bfloat16"},
    };
    for (int32_t dtype = LR_F32; dtype <= LR_BF16; dtype++)
        for (const char *const *name = names[dtype]; *name; name++)
            if (is_spelling_of(text, *name))
                return dtype;
    return 0;
}
