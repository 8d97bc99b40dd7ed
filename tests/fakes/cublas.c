/* The functions of cuBLAS that the library looks up. Each declares the arguments that it reads. */
#include "fakes.h"

enum { SUCCESS = 0, INTERNAL_ERROR = 14 };

#define ONLY_FAILS(name)                                                                           \
    int cublasLt##name(void) {                                                                     \
        return FAILS ? INTERNAL_ERROR : SUCCESS;                                                   \
    }
ONLY_FAILS(Matmul)
ONLY_FAILS(MatmulDescInit_internal)
ONLY_FAILS(MatmulDescSetAttribute)
ONLY_FAILS(MatmulPreferenceInit_internal)
ONLY_FAILS(MatmulPreferenceSetAttribute)
ONLY_FAILS(MatrixLayoutInit_internal)

int cublasLtCreate(int **handle) {
    if (FAILS)
        return INTERNAL_ERROR;
    *handle = new_object(sizeof **handle);
    **handle = fake.current_device;
    return SUCCESS;
}

int cublasLtDestroy(int *handle) {
    delete_object(handle);
    return SUCCESS;
}

const char *cublasLtGetStatusString(void) {
    return "a made-up error";
}

/* NOLINTBEGIN(misc-unused-parameters) */
int cublasLtMatmulAlgoGetHeuristic(const int *handle, void *operation, void *a, void *b, void *c,
                                   void *d, void *wishes, int most, void *results, int *found) {
    obeys(*handle == fake.current_device, "a handle's device must be current");
    *found = 1;
    return FAILS ? INTERNAL_ERROR : SUCCESS;
}
/* NOLINTEND(misc-unused-parameters) */
