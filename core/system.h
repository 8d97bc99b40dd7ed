/* All that differs between Linux and Windows, for the library and for the command. */
#ifndef CORE_SYSTEM_H
#define CORE_SYSTEM_H

#include <stdbool.h>
#include <stddef.h>

#ifdef _WIN32
#define PRINTF_LIKE(position) __attribute__((format(gnu_printf, position, (position) + 1)))
#define OPENCL_LOADER "OpenCL.dll"
#define OPENCL_DRIVERS "it comes with the GPU's graphics driver"
#define CUDA_ADVICE "linrec has it only on Linux, but OpenCL serves NVIDIA's GPUs too"
#define CACHE_ROOTS {"LOCALAPPDATA", "/linrec"}
#else
#define PRINTF_LIKE(position) __attribute__((format(printf, position, (position) + 1)))
#define OPENCL_LOADER "libOpenCL.so.1"
#define OPENCL_DRIVERS "Debian: intel-opencl-icd for Intel GPUs, or pocl-opencl-icd for the CPU"
#define CUDA_ADVICE "install the CUDA toolkit, 12.4 or later, and build again"
/* The variables that may lead to the user's cache, each with the rest of the path. */
#define CACHE_ROOTS {"XDG_CACHE_HOME", "/linrec"}, {"HOME", "/.cache/linrec"}
#endif

/* Returns NULL if there is no memory. Only free_aligned may free the result. */
void *allocate_aligned(size_t alignment, size_t bytes);
void free_aligned(void *memory);

/* Loads a shared library for good. A null name means the program itself. Both functions return NULL
 * for what is missing. */
void *open_library(const char *name);
void *find_function(void *library, const char *name);

/* Has the child of every later fork call the function. */
void after_fork(void (*in_child)(void));

/* Makes the folders that lead to a file, as far as it can, for this user alone. */
void make_folders(char *path);

/* Renames a file in one step, even over another. It sets errno if it fails. */
bool replace_file(const char *from, const char *to);

/* Whether the path names something that is not a regular file, such as a device or a link. */
bool is_special_file(const char *path);

bool is_same_file(const char *a, const char *b);

#endif
