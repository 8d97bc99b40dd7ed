/* An open CPU device, and the instruction set that it runs. */
#ifndef BACKEND_CPU_RUNTIME_DEVICE_H
#define BACKEND_CPU_RUNTIME_DEVICE_H

#include "core/backend.h"

typedef struct {
    const char *name;
    int vector_bits;
    const kernel *kernels;
    bool has_bf16_dots;
} isa;

typedef struct {
    device base;
    const isa *isa;
} cpu_device;

/* Tells whether the job's matrix products may round both operands to bf16. */
static inline bool uses_bf16_dots(const job *j) {
    return j->act == LR_BF16 && ((const cpu_device *)j->device)->isa->has_bf16_dots;
}

/* Vector code is compiled once for each instruction set, with ISA defined as the set's name. This
 * macro gives a function a different symbol in each. */
#define FOR_ISA(name) JOIN(cpu_##name, ISA)
#define JOIN(name, isa) JOIN_NOW(name, isa)
#define JOIN_NOW(name, isa) name##_##isa

#endif
