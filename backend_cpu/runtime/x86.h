/* What an x86-64 processor and its operating system offer. */
#ifndef BACKEND_CPU_RUNTIME_X86_H
#define BACKEND_CPU_RUNTIME_X86_H

#include <stdbool.h>

bool has_avx2(void);
bool has_avx512(void);
bool has_fast_bf16_dots(void);

/* Asks Linux for the tile registers, on behalf of the whole process. */
bool may_use_amx(void);

#endif
