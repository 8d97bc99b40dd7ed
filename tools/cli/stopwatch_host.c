/* Wall time, against the FMA peak and the streaming bandwidth of the threads in use. */
#include "stopwatch.h"

#include <math.h>
#include <stdlib.h>
#include <time.h>

enum {
    CHAINS = 12, /* of FMAs, to cover their latency on every port */
    STEPS = 2000000,
    STREAM_FLOATS = 2048 * 6144, /* two such arrays are 101 MB */
    TRIALS = 7,
};

static workload *work;
static void *work_shared;
static const lr_call *work_call;

double host_clock_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec * 1e-3;
}

/* The two probes, for vectors of one width. */
#define PROBES(bits, target)                                                                       \
    typedef float vector_##bits __attribute__((vector_size((bits) / 8), aligned(4)));              \
    target static float spin_##bits(float factor) {                                                \
        vector_##bits sums[CHAINS];                                                                \
        for (int i = 0; i < CHAINS; i++)                                                           \
            sums[i] = (vector_##bits){0} + (float)i;                                               \
        for (int step = 0; step < STEPS; step++)                                                   \
            _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) sums[i] =                    \
                sums[i] * factor + factor;                                                         \
        for (int i = 1; i < CHAINS; i++)                                                           \
            sums[0] += sums[i];                                                                    \
        float total = 0;                                                                           \
        for (int lane = 0; lane < (bits) / 32; lane++)                                             \
            total += sums[0][lane];                                                                \
        return total;                                                                              \
    }                                                                                              \
    target static void scale_##bits(float *y, const float *x, int count, float factor) {           \
        for (int i = 0; i < count; i += (bits) / 32)                                               \
            *(vector_##bits *)(y + i) = *(const vector_##bits *)(x + i) * factor;                  \
    }

typedef struct {
    int bits;
    float (*spin)(float factor);
    void (*scale)(float *y, const float *x, int count, float factor);
} probes;

PROBES(128, )
#ifdef __x86_64__
PROBES(256, __attribute__((target("avx2,fma"))))
PROBES(512, __attribute__((target("avx512f"))))
#endif

static probes probes_for(int bits) {
#ifdef __x86_64__
    if (bits == 512 && __builtin_cpu_supports("avx512f"))
        return (probes){512, spin_512, scale_512};
    if (bits >= 256)
        return (probes){256, spin_256, scale_256};
#endif
    (void)bits;
    return (probes){128, spin_128, scale_128};
}

static bool open_host(const lr_context_info *info, ceilings *c) {
    enum { PIECE = 6144 };
    static volatile float opaque = 0.5F;
    const probes use = probes_for(info->vector_bits);
    const float factor = opaque;
    float *x = allocate(STREAM_FLOATS, sizeof *x);
    float *y = allocate(STREAM_FLOATS, sizeof *y);
    for (int i = 0; i < STREAM_FLOATS; i++)
        x[i] = (float)i;

    *c = (ceilings){0};
    for (int trial = 0; trial < TRIALS; trial++) {
        const double start = host_clock_us();
        float total = 0;
#pragma omp parallel num_threads(info->threads) reduction(+ : total)
        total += use.spin(factor);
        const double middle = host_clock_us();
#pragma omp parallel for num_threads(info->threads)
        for (int i = 0; i < STREAM_FLOATS; i += PIECE)
            use.scale(y + i, x + i, PIECE, total);
        const double operations = 2.0 * CHAINS * STEPS * use.bits / 32 * info->threads;
        const double bytes = 2.0 * STREAM_FLOATS * sizeof(float);
        c->f32_operations_per_us = fmax(c->f32_operations_per_us, operations / (middle - start));
        c->bytes_per_us = fmax(c->bytes_per_us, bytes / (host_clock_us() - middle));
    }
    c->narrow_operations_per_us = c->f32_operations_per_us;
    free(x);
    free(y);
    return true;
}

static bool record(workload *function, void *shared, lr_call *call) {
    work = function;
    work_shared = shared;
    work_call = call;
    return true;
}

static bool replay(double *us) {
    const double start = host_clock_us();
    const bool done = work(work_shared, work_call);
    *us = host_clock_us() - start;
    return done;
}

const stopwatch host_stopwatch = {open_host, record, replay, NULL};
