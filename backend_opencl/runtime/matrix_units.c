#include "backend_opencl/runtime/matrix_units.h"

#include "backend_opencl/runtime/cache.h"
#include "backend_opencl/runtime/tile_check.h"
#include "core/settings.h"

#include <stdlib.h>
#include <string.h>

EMBEDDED primitives_tile_check_cl[];

enum { NVIDIA_MAJOR_VERSION = 0x4000 }; /* CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV */

typedef enum { AUTO, OFF, PLAIN, EMULATE, EMULATE_16, EMULATE_32 } tile_setting;
static const char *const SETTINGS[] = {"auto",       "off",        "plain", "emulate",
                                       "emulate-16", "emulate-32", NULL};

recipe tile_recipe(const opencl_device *d, const char *const *sources) {
    const matrix_units *m = &d->tiles;
    recipe r = {.sources = sources};
    append_text(r.options, sizeof r.options, "-DTILE_BODY=%d -DTILE_LANES=%d -DTILE_EMULATED=%d%s",
                m->body, m->lanes, m->emulated,
                m->body == TILE_DPAS && !m->emulated ? " -cl-intel-256-GRF-per-thread" : "");
    return r;
}

static lr_status choose_by_extensions(opencl_device *d, const char *extensions) {
    static const char *const needed[] = {"cl_intel_subgroup_matrix_multiply_accumulate",
                                         "cl_intel_bfloat16_conversions",
                                         "cl_intel_subgroup_local_block_io"};
    if (strstr(extensions, "cl_nv_device_attribute_query")) {
        cl_uint major = 0;
        cl.GetDeviceInfo(d->id, NVIDIA_MAJOR_VERSION, sizeof major, &major, NULL);
        d->tiles = (matrix_units){.body = TILE_PTX, .lanes = 32};
        return major >= 8 ? LR_OK
                          : FAIL(LR_ERROR_UNSUPPORTED, "its compute capability is below 8.0");
    }
    for (int i = 0; i < COUNT_OF(needed); i++)
        if (!strstr(extensions, needed[i]))
            return FAIL(LR_ERROR_UNSUPPORTED, "it lacks %s", needed[i]);
    /* DPAS has as many lanes as the device's narrowest sub-group. */
    d->tiles = (matrix_units){.body = TILE_DPAS, .lanes = d->sub_groups};
    return d->sub_groups ? LR_OK : FAIL(LR_ERROR_UNSUPPORTED, "it has no sub-groups of 16");
}

static lr_status choose_body(opencl_device *d, tile_setting setting) {
    if (setting == OFF)
        return FAIL(LR_ERROR_UNSUPPORTED, "LINREC_OPENCL_TILES is off");
    if (setting == PLAIN) {
        d->tiles = (matrix_units){.body = TILE_PLAIN, .lanes = 16};
        return LR_OK;
    }
    if (setting != AUTO) {
        const int lanes = setting == EMULATE_32 ? 32 : setting == EMULATE_16 ? 16 : d->sub_groups;
        d->tiles = (matrix_units){
            .body = lanes == 32 ? TILE_PTX : TILE_DPAS, .lanes = lanes, .emulated = true};
        return d->sub_groups
                   ? LR_OK
                   : FAIL(LR_ERROR_UNSUPPORTED, "emulating them needs Intel's sub-groups");
    }
    char *extensions;
    TRY(opencl_device_text(d->id, CL_DEVICE_EXTENSIONS, &extensions));
    const lr_status status = choose_by_extensions(d, extensions);
    free(extensions);
    return status;
}

static uint64_t key_of(const opencl_device *d, const char *entry) {
    const recipe r = tile_recipe(d, primitives_tile_check_cl);
    return hash_text(opencl_program_key(d, &r) + LR_VERSION, entry);
}

static lr_status take_self_test(opencl_device *d) {
    const recipe r = tile_recipe(d, primitives_tile_check_cl);
    const uint64_t key = key_of(d, "self-test");
    bool exact;
    if (!cache_read_verdict(key, &exact)) {
        TRY(run_tile_check(d, &r, tile_items(d, TILE_CHECK_SIDE), &exact));
        cache_write_verdict(key, exact);
    }
    return exact ? LR_OK : FAIL(LR_ERROR_DEVICE, "their self-test gave wrong results");
}

static void describe_failed_trial(opencl_device *d, const char *what, size_t length) {
    char clause[128] = "";
    append_text(clause, sizeof clause, "; %.*s failed its trial", (int)length, what);
    if (!strstr(d->base.description, clause))
        append_text(d->base.description, sizeof d->base.description, "%s", clause);
}

void note_failed_trial(opencl_device *d, const char *what, bool lasting) {
    describe_failed_trial(d, what, strlen(what));
    if (lasting)

        cache_write(key_of(d, "failed trial"), (const unsigned char *)what, strlen(what));
}

lr_status find_matrix_units(opencl_device *d) {
    char *text = d->base.description;
    int setting = AUTO;
    TRY(setting_choice("LINREC_OPENCL_TILES", SETTINGS, &setting));
    if (choose_body(d, setting) != LR_OK || take_self_test(d) != LR_OK) {
        const char *why = lr_last_error(); /* which may go on with a compiler's log */
        d->tiles = (matrix_units){0};
        append_text(text, sizeof d->base.description, ", without matrix units (%.*s)",
                    (int)strcspn(why, ":\n"), why);
        return LR_OK;
    }
    if (setting == AUTO)
        append_text(text, sizeof d->base.description, ", with matrix units");
    else
        append_text(text, sizeof d->base.description, ", with matrix units emulated %s %d lanes",
                    setting == PLAIN ? "by loops on" : "at", d->tiles.lanes);

    size_t length;
    unsigned char *failed = cache_read(key_of(d, "failed trial"), &length);
    if (failed)
        describe_failed_trial(d, (const char *)failed, length);
    free(failed);
    return LR_OK;
}
