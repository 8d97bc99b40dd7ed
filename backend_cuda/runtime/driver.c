#include "backend_cuda/runtime/driver.h"

#include "core/error.h"

#include <pthread.h>

driver_functions cuda_driver;
static const char *missing;

/* The header's macros have given each name its version by the time that it is quoted. */
#define QUOTED(name) #name
#define LOAD(name)                                                                                 \
    if (!(*(void **)&cuda_driver.name = find_function(library, QUOTED(name))))                     \
        missing = QUOTED(name);

static void load(void) {
    void *library = open_library("libcuda.so.1");
    DRIVER_FUNCTIONS(LOAD)
}

lr_status load_cuda_driver(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (missing)
        return FAIL(LR_ERROR_UNAVAILABLE, "the NVIDIA driver's libcuda.so.1 has no %s", missing);
    return LR_OK;
}
