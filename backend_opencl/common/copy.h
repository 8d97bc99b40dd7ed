/* The backend's strided copy. */
#ifndef BACKEND_OPENCL_COMMON_COPY_H
#define BACKEND_OPENCL_COMMON_COPY_H

#include "core/backend.h"

lr_status opencl_copy(device *d, void *queue, const lr_tensor *to, const lr_tensor *from);

#endif
