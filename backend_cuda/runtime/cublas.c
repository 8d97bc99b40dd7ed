#include "backend_cuda/runtime/cublas.h"

#include "core/error.h"

#include <dlfcn.h>
#include <stdlib.h>

#define TEXT_NOW(number) #number
#define TEXT(number) TEXT_NOW(number)
#define SONAME "libcublasLt.so." TEXT(CUBLAS_VER_MAJOR)

static lr_status refuse(void) {
    return FAIL(LR_ERROR_UNAVAILABLE,
                "on CUDA this op needs cuBLAS, which did not load (%s); install cuBLAS " TEXT(
                    CUBLAS_VER_MAJOR) ", or set LINREC_CUBLAS to the path of " SONAME,
                dlerror());
}

/* The shared library is never unloaded, because captured graphs may hold its kernels. */
lr_status cublas_open(cublas **library) {
    if (*library)
        return LR_OK;
    const char *path = getenv("LINREC_CUBLAS");
    void *file = dlopen(path && *path ? path : SONAME, RTLD_NOW | RTLD_LOCAL);
    if (!file)
        return refuse();
    cublas found = {0};
#define FIND(name)                                                                                 \
    if (!(found.name = (__typeof__(found.name))dlsym(file, "cublasLt" #name)))                     \
        return refuse();
    CUBLAS_FUNCTIONS(FIND)
    *library = malloc(sizeof found);
    if (!*library)
        return FAIL(LR_ERROR_MEMORY, "no memory for cuBLAS");
    **library = found;
    return LR_OK;
}

void cublas_close(cublas *library) {
    if (library && library->handle)
        library->Destroy(library->handle);
    free(library);
}
