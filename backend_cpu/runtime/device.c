/* The cpu backend's device, which picks the widest instruction set that the processor has. */
#include "backend_cpu/runtime/device.h"

#include "backend_cpu/runtime/threads.h"
#include "core/host.h"
#include "core/settings.h"

#include <stdlib.h>

/* table.c is compiled into one table for each instruction set. They are listed from the narrowest,
 * and a processor that runs one of them also runs those before it. The build defines each KERNELS_
 * name as its table, or as NULL if it leaves that set out. */
#if defined(__x86_64__)
extern const kernel cpu_kernels_generic[], cpu_kernels_avx2[], cpu_kernels_avx512[];
static const isa isas[] = {{"generic", 128, KERNELS_generic, false},
                           {"avx2", 256, KERNELS_avx2, false},
                           {"avx512", 512, KERNELS_avx512, false},
                           {"avx512-bf16", 512, KERNELS_avx512, true}};

static int widest_isa(void) {
    /* Every processor with AVX2 and FMA has F16C too. */
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return 0;
#ifdef LINREC_AVX512_ON_AVX2
    return 3;
#else
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq"))
        return 1;
    /* On Intel's processors, bf16 dot products are no faster than FMAs. */
    return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd") ? 3 : 2;
#endif
}
#elif defined(__aarch64__)
extern const kernel cpu_kernels_generic[], cpu_kernels_neon[];
static const isa isas[] = {{"generic", 128, KERNELS_generic, false},
                           {"neon", 128, KERNELS_neon, false}};

static int widest_isa(void) {
    return 1;
}
#else
extern const kernel cpu_kernels_generic[];
static const isa isas[] = {{"generic", 128, KERNELS_generic, false}};

static int widest_isa(void) {
    return 0;
}
#endif

static lr_status configure(int thread_cap, cpu_device *d) {
    const char *names[COUNT_OF(isas) + 1] = {NULL};
    for (int i = 0; i < COUNT_OF(isas); i++)
        names[i] = isas[i].name;
    int cap = COUNT_OF(isas);
    TRY(setting_choice("LINREC_CPU_ISA", names, &cap));

    d->isa = &isas[min64(cap, widest_isa())];
    while (!d->isa->kernels)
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
};
