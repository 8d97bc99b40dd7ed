/* An open CPU device, and the instruction set that it runs. */
#ifndef BACKEND_CPU_RUNTIME_DEVICE_H
#define BACKEND_CPU_RUNTIME_DEVICE_H

#include "core/backend.h"

/* What computes matrix products. The last two round both operands to bf16. */
typedef enum { UNIT_FMA, UNIT_DOTS, UNIT_AMX } product_unit;

typedef struct {
    const char *name;
    int vector_bits;
    const kernel *kernels;
    product_unit bf16_unit;
    bool (*is_usable)(void); /* or NULL if it always is */
} isa;

typedef struct {
    device base;
    const isa *isa;
} cpu_device;

static inline product_unit job_unit(const job *j) {
    return j->act == LR_BF16 ? ((const cpu_device *)j->device)->isa->bf16_unit : UNIT_FMA;
}

/* Vector code is compiled once for each instruction set, with ISA defined as the set's name. This
 * macro gives a function a different symbol in each. */
#define FOR_ISA(name) JOIN(cpu_##name, ISA)
#define JOIN(name, isa) JOIN_NOW(name, isa)
#define JOIN_NOW(name, isa) name##_##isa

#endif
