/* Lists devices, and turns a name such as "CUDA:1" into one. */
#include "core/devices.h"
#include "core/settings.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void write_selector(const backend *b, int index, char selector[32]) {
    if (b->memory == LR_MEMORY_HOST || index < 0)
        snprintf(selector, 32, "%s", b->name);
    else
        snprintf(selector, 32, "%s:%d", b->name, index);
}

/* If this returns 0, lr_last_error() has the reason. */
static int count_devices(const backend *b) {
    int count = 0;
    return start_backend(b, &count) == LR_OK ? count : 0;
}

int32_t lr_device_count(void) {
    int32_t entries = 0;
    for (const backend *const *b = backends; *b; b++)
        entries += (int32_t)max64(count_devices(*b), 1);
    return entries;
}

lr_status lr_device_describe(int32_t index, lr_device_info *info) {
    int rest = index;
    for (const backend *const *b = backends; *b && rest >= 0; b++) {
        const int count = count_devices(*b);
        if (rest >= max64(count, 1)) {
            rest -= (int)max64(count, 1);
            continue;
        }
        device_summary summary = {0};
        if (count)
            (*b)->summarize(rest, &summary);
        lr_device_info ours = {
            .backend = (*b)->name, .available = summary.usable, .memory = (*b)->memory};
        write_selector(*b, count ? rest : -1, ours.selector);
        append_text(ours.description, sizeof ours.description, "%s",
                    count ? summary.text : lr_last_error());
        return struct_write("info", info, &ours, sizeof ours,
                            SIZE_THROUGH(lr_device_info, description));
    }
    return FAIL(LR_ERROR_INVALID, "the device index is %d, but there are %d entries", index,
                lr_device_count());
}

/* Fails with the last error, prefixed by the name that was asked for, and lists the available
 * devices. */
static lr_status refuse(lr_status status, const char *source, const char *name) {
    char text[2048] = "";
    append_text(text, sizeof text, "%s is \"%s\": %s. Available: auto", source, name,
                lr_last_error());
    lr_device_info info = {.size = sizeof info};
    for (int i = 0; lr_device_describe(i, &info) == LR_OK; i++)
        if (info.available)
            append_text(text, sizeof text, ", %s", info.selector);
    return FAIL(status, "%s", text);
}

static lr_status select_best(const backend **chosen, int *index) {
    for (const backend *const *b = backends; *b; b++) {
        const int count = count_devices(*b);
        for (int i = 0; i < count; i++) {
            device_summary summary = {0};
            (*b)->summarize(i, &summary);
            if (summary.usable && summary.preferred) {
                *chosen = *b;
                *index = i;
                return LR_OK;
            }
        }
    }
    return FAIL(LR_ERROR_UNAVAILABLE, "no device is usable");
}

/* Checks device `*index`, or finds the first usable one if that is negative. */
static lr_status select_within(const backend *b, bool adopting, int *index) {
    int count;
    TRY(start_backend(b, &count));
    if (*index >= count)
        return FAIL(LR_ERROR_UNAVAILABLE, "%s has %d device%s, numbered from 0", b->name, count,
                    count == 1 ? "" : "s");
    if (*index < 0 && adopting)
        return LR_OK;
    device_summary summary = {0};
    for (int i = 0; i < count; i++) {
        if (*index >= 0 && i != *index)
            continue;
        b->summarize(i, &summary);
        if (summary.usable) {
            *index = i;
            return LR_OK;
        }
    }
    return FAIL(LR_ERROR_UNAVAILABLE, "%s", summary.text);
}

static lr_status parse_selector(word name, const backend **chosen, int *index) {
    char *colon = strchr(name.text, ':');
    *index = -1;
    if (colon) {
        *colon = 0;
        if (!parse_count(colon + 1, INT_MAX, index))
            return FAIL(LR_ERROR_INVALID, "a device number must follow the colon");
    }
    const word stem = word_from(name.text);
    for (const backend *const *b = backends; *b; b++)
        if (!strcmp(stem.text, (*b)->name)) {
            *chosen = *b;
            return LR_OK;
        }
    return FAIL(LR_ERROR_INVALID, "there is no such backend");
}

lr_status select_device(const lr_context_options *options, const backend **chosen, int *index) {
    const bool named = word_from(options->backend).text[0] != 0;
    const char *given = named ? options->backend : getenv("LINREC_BACKEND");
    const word name = word_from(given);
    const bool automatic = !name.text[0] || !strcmp(name.text, "auto");
    const bool adopting = options->flags & LR_USE_QUEUE;
    if (adopting && (!named || automatic))
        return FAIL(LR_ERROR_INVALID, "to adopt a queue, options.backend must name its backend");
    if (automatic)
        return select_best(chosen, index);

    lr_status status = parse_selector(name, chosen, index);
    if (status == LR_OK)
        status = select_within(*chosen, adopting, index);
    return status == LR_OK ? LR_OK : refuse(status, named ? "backend" : "LINREC_BACKEND", given);
}
