#include "backend_cpu/kernels.h"

#define KERNEL_NAME(op, step) FOR_ISA(op##_##step)
const kernel FOR_ISA(kernels)[OP_COUNT] = KERNEL_TABLE;
