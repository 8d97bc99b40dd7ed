/* Declares a function that C, CUDA and OpenCL C can all use. */
#ifndef CORE_ANYWHERE_H
#define CORE_ANYWHERE_H

#ifdef __CUDACC__
#define ANYWHERE __host__ __device__ static inline
#else
#define ANYWHERE static inline
#endif

#endif
