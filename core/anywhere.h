/* For code that C, CUDA and OpenCL C can all use. */
#ifndef CORE_ANYWHERE_H
#define CORE_ANYWHERE_H

/* ANYWHERE declares a function, and IN_MEMORY qualifies a pointer into a tensor. */
#if defined(__CUDACC__)
#define ANYWHERE __host__ __device__ static inline
#define IN_MEMORY
#elif defined(__OPENCL_VERSION__)
#define ANYWHERE static inline __attribute__((always_inline))
#define IN_MEMORY global
#else
#define ANYWHERE static inline
#define IN_MEMORY
#endif

#ifdef __OPENCL_VERSION__
#define int64_t long
#define int32_t int
#else
#include <stdbool.h>
#include <stdint.h>
#endif

#endif
