/* Programs, which are built when one of their kernels is first needed. */
#ifndef BACKEND_OPENCL_RUNTIME_PROGRAM_H
#define BACKEND_OPENCL_RUNTIME_PROGRAM_H

#include "backend_opencl/runtime/device.h"

/* The build embeds each .cl file as a list of strings that ends with NULL: everything that the file
 * includes, and then the file. The list is named after the file's path, so that scan/wkv4.cl is
 * scan_wkv4_cl. */
typedef const char *const source_text;
#define EMBEDDED extern source_text

enum { MAX_OPTIONS = 192 };

typedef struct {
    const char *const *sources; /* an embedded file */
    char options[MAX_OPTIONS];  /* its -D options */
} recipe;

/* Builds the program on first use, from the disk cache if it is there. The device keeps the kernel.
 */
lr_status opencl_kernel(opencl_device *d, const recipe *r, const char *name, cl_kernel *result);

/* Returns a hash of the program's sources and options, and of the device and its driver. */
uint64_t opencl_program_key(const opencl_device *d, const recipe *r);

void opencl_release_kernels(opencl_device *d);

#endif
