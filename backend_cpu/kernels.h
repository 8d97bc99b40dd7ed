/* kernels.c and ops/ are compiled once for each instruction set, with ISA defined as its name. */
#ifndef BACKEND_CPU_KERNELS_H
#define BACKEND_CPU_KERNELS_H

#include "backend_cpu/cpu.h"

#define JOIN_NOW(name, isa) name##_##isa
#define JOIN(name, isa) JOIN_NOW(name, isa)
#define FOR_ISA(name) JOIN(cpu_##name, ISA)

#define CPU_KERNEL(name)                                                                           \
    lr_status FOR_ISA(name##_plan)(const job *, plan *);                                           \
    lr_status FOR_ISA(name##_forward)(const job *, const plan *);
#define CPU_BACKWARD(name) lr_status FOR_ISA(name##_backward)(const job *, const plan *);
KERNEL_OPS(CPU_KERNEL)
BACKWARD_OPS(CPU_BACKWARD)

#endif
