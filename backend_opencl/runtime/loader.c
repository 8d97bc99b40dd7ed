#include "backend_opencl/runtime/loader.h"

#include "core/arithmetic.h"
#include "core/error.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>

enum { MAX_PLATFORMS = 16, MAX_DEVICES = 64 };

opencl_functions cl;

static cl_device_id found[MAX_DEVICES];
static int found_count;
static const char *why_none;

/* A host that already has OpenCL may lend its queues to the library, so the host's own functions
 * come first. */
static bool load_functions(void) {
    void *library = open_library(NULL);
    if (!find_function(library, "clGetPlatformIDs"))
        library = open_library(OPENCL_LOADER);
    bool complete = library != NULL;
#define LOAD(name) complete = complete && (*(void **)&cl.name = find_function(library, "cl" #name));
    OPENCL_FUNCTIONS(LOAD)
    return complete;
}

typedef enum { DISCRETE_GPU, INTEGRATED_GPU, OTHER_DEVICE, RANKS } rank;

static rank rank_of(cl_device_id id) {
    cl_device_type type = 0;
    cl_bool shares_memory = CL_FALSE;
    cl.GetDeviceInfo(id, CL_DEVICE_TYPE, sizeof type, &type, NULL);
    cl.GetDeviceInfo(id, CL_DEVICE_HOST_UNIFIED_MEMORY, sizeof shares_memory, &shares_memory, NULL);
    return !(type & CL_DEVICE_TYPE_GPU) ? OTHER_DEVICE
           : shares_memory              ? INTEGRATED_GPU
                                        : DISCRETE_GPU;
}

static void add_devices(cl_platform_id platform, rank wanted) {
    cl_device_id ids[MAX_DEVICES];
    cl_uint count = 0;
    if (cl.GetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, MAX_DEVICES, ids, &count) != CL_SUCCESS)
        return;
    for (int i = 0; i < min64(count, MAX_DEVICES) && found_count < MAX_DEVICES; i++)
        if (rank_of(ids[i]) == wanted)
            found[found_count++] = ids[i];
}

static void discover(void) {
    why_none = "the OpenCL loader, " OPENCL_LOADER
               ", is missing; install it with a driver (" OPENCL_DRIVERS ")";
    if (!load_functions())
        return;
    why_none = "no OpenCL driver offers a device; install one (" OPENCL_DRIVERS ")";
    cl_platform_id platforms[MAX_PLATFORMS];
    cl_uint count = 0;
    if (cl.GetPlatformIDs(MAX_PLATFORMS, platforms, &count) != CL_SUCCESS)
        return;
    for (rank wanted = DISCRETE_GPU; wanted < RANKS; wanted++)
        for (int i = 0; i < min64(count, MAX_PLATFORMS); i++)
            add_devices(platforms[i], wanted);
}

lr_status opencl_devices(const cl_device_id **devices, int *count) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, discover);
    *devices = found;
    *count = found_count;
    return found_count ? LR_OK : FAIL(LR_ERROR_UNAVAILABLE, "%s", why_none);
}

lr_status opencl_checked(cl_int error, const char *doing) {
    if (error == CL_SUCCESS)
        return LR_OK;
    if (error == CL_MEM_OBJECT_ALLOCATION_FAILURE || error == CL_OUT_OF_HOST_MEMORY)
        return FAIL(LR_ERROR_MEMORY, "OpenCL has no memory to %s (error %d)", doing, error);
    return FAIL(LR_ERROR_DEVICE, "OpenCL failed to %s (error %d)", doing, error);
}

lr_status opencl_device_text(cl_device_id id, cl_device_info name, char **text) {
    size_t size;
    TRY(opencl_checked(cl.GetDeviceInfo(id, name, 0, NULL, &size), "describe the device"));
    *text = calloc(size + 1, 1);
    const cl_int error =
        *text ? cl.GetDeviceInfo(id, name, size, *text, NULL) : CL_OUT_OF_HOST_MEMORY;
    if (error == CL_SUCCESS)
        return LR_OK;
    free(*text);
    return opencl_checked(error, "describe the device");
}
