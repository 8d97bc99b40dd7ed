/* OpenCL's functions and devices, found at run time so that the library loads without them. */
#ifndef BACKEND_OPENCL_RUNTIME_LOADER_H
#define BACKEND_OPENCL_RUNTIME_LOADER_H

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <linrec/linrec.h>

/* clang-format off */
#define OPENCL_FUNCTIONS(X)                                                                        \
    X(GetPlatformIDs) X(GetDeviceIDs) X(GetDeviceInfo)                                             \
    X(CreateContext) X(RetainContext) X(ReleaseContext)                                            \
    X(CreateCommandQueue) X(RetainCommandQueue) X(ReleaseCommandQueue) X(GetCommandQueueInfo)      \
    X(CreateBuffer) X(ReleaseMemObject) X(GetMemObjectInfo)                                        \
    X(SetMemObjectDestructorCallback) X(SetEventCallback) X(ReleaseEvent)                          \
    X(EnqueueReadBuffer) X(EnqueueWriteBuffer) X(EnqueueNDRangeKernel) X(Flush) X(Finish)          \
    X(CreateProgramWithSource) X(CreateProgramWithBinary) X(BuildProgram)                          \
    X(RetainProgram) X(ReleaseProgram)                                                             \
    X(GetProgramInfo) X(GetProgramBuildInfo) X(CreateKernel) X(ReleaseKernel) X(SetKernelArg)
/* clang-format on */

#define OPENCL_POINTER(name) __typeof__(cl##name) *(name);
typedef struct {
    OPENCL_FUNCTIONS(OPENCL_POINTER)
} opencl_functions;

/* Valid once opencl_devices has succeeded. */
extern opencl_functions cl;

/* Lists every device of every platform, discrete GPUs first and then integrated ones. If there is
 * none, it fails and says what to install. */
lr_status opencl_devices(const cl_device_id **devices, int *count);

/* Returns LR_OK, or a failure that says what was being done. */
lr_status opencl_checked(cl_int error, const char *doing);

/* Reads a text property of a device. The caller frees the text. */
lr_status opencl_device_text(cl_device_id id, cl_device_info name, char **text);

#endif
