/* The cpu backend's device, which picks the widest instruction set that the processor has. */
#include "backend_cpu/runtime/device.h"

#include "backend_cpu/runtime/threads.h"
#include "backend_cpu/runtime/x86.h"
#include "core/host.h"
#include "core/settings.h"

#include <stdlib.h>

/* table.c is compiled into one table for each instruction set. They are listed from the slowest.
 * The build defines each KERNELS_ name as its table, or as NULL if it leaves that set out. */
extern const kernel cpu_kernels_generic[], cpu_kernels_avx2[], cpu_kernels_avx512[],
    cpu_kernels_neon[];
static const isa isas[] = {
    {"generic", 128, KERNELS_generic, UNIT_FMA, NULL},
#if defined(__x86_64__)
    {"avx2", 256, KERNELS_avx2, UNIT_FMA, has_avx2},
    {"avx512", 512, KERNELS_avx512, UNIT_FMA, has_avx512},
    {"avx512-bf16", 512, KERNELS_avx512, UNIT_DOTS, has_fast_bf16_dots},
    {"amx", 512, KERNELS_avx512, UNIT_AMX, may_use_amx},
#elif defined(__aarch64__)
    {"neon", 128, KERNELS_neon, UNIT_FMA, NULL},
#endif
};

static lr_status configure(int thread_cap, cpu_device *d) {
    const char *names[COUNT_OF(isas) + 1] = {NULL};
    for (int i = 0; i < COUNT_OF(isas); i++)
        names[i] = isas[i].name;
    int cap = COUNT_OF(isas) - 1;
    TRY(setting_choice("LINREC_CPU_ISA", names, &cap));

    d->isa = &isas[cap];
    while (!d->isa->kernels || (d->isa->is_usable && !d->isa->is_usable()))
        d->isa--;
    d->base.vector_bits = d->isa->vector_bits;
    d->base.threads = (int)min64(default_threads(), thread_cap ? thread_cap : INT32_MAX);
    append_text(d->base.description, sizeof d->base.description, "%s, %d thread%s", d->isa->name,
                d->base.threads, d->base.threads == 1 ? "" : "s");
    return LR_OK;
}

/* A bad LINREC_CPU_ISA leaves the device usable, so that opening it reports the setting. */
static void summarize(int index, device_summary *summary) {
    (void)index;
    cpu_device d = {0};
    summary->usable = true;
    summary->preferred = true;
    append_text(summary->text, sizeof summary->text, "%s",
                configure(0, &d) == LR_OK ? d.base.description : lr_last_error());
}

static lr_status open_device(int index, const lr_context_options *options, device **opened) {
    (void)index;
    cpu_device configured = {0};
    TRY(configure(options->threads, &configured));
    cpu_device *d = malloc(sizeof *d);
    if (!d)
        return FAIL(LR_ERROR_MEMORY, "no memory for a device");
    *d = configured;
    *opened = &d->base;
    return LR_OK;
}

static const kernel *kernels(const device *d) {
    return ((const cpu_device *)d)->isa->kernels;
}

const backend cpu_backend = {
    .name = "cpu",
    .memory = LR_MEMORY_HOST,
    .count = host_count,
    .summarize = summarize,
    .open = open_device,
    .close = host_close,
    .kernels = kernels,
    .allocate = host_allocate,
    .release = host_release,
    .copy = host_copy,
    .cut_sequences = host_cut_sequences,
    .clear_outside = host_clear_outside,
    .add_floats = host_add_floats,
};
