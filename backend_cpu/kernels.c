#include "backend_cpu/kernels.h"

#define ENTRY(name) {FOR_ISA(name##_plan), FOR_ISA(name##_run)},
const kernel FOR_ISA(forward)[OP_COUNT] = {OPS(ENTRY)};
