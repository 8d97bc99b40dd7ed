/* Which GPUs this build has code for. Asking the driver would start a context on each GPU that is
 * listed, so the answer comes from the rules of compatibility in CUDA's programming guide. */
#ifndef BACKEND_CUDA_RUNTIME_ARCHITECTURES_H
#define BACKEND_CUDA_RUNTIME_ARCHITECTURES_H

typedef enum { NO_CODE, ONLY_PTX, MACHINE_CODE } code_kind;

/* Returns the build's list in CMake's notation, such as "80-real 90". */
const char *built_architectures(void);

/* Returns the best code in such a list that runs on a compute capability, such as 86. */
code_kind code_for(const char *architectures, int capability);

#endif
