/* The passes of the scans, for the backend's table. They run with the job's device current. */
#ifndef BACKEND_CUDA_SCAN_PASSES_H
#define BACKEND_CUDA_SCAN_PASSES_H

#include "backend_cuda/runtime/device.h"

lr_status plan_selective_scan(const job *j, plan *p);
cudaError_t enqueue_selective_scan_forward(const job *j, const plan *p);
cudaError_t enqueue_selective_scan_backward(const job *j, const plan *p);

lr_status plan_wkv4(const job *j, plan *p);
cudaError_t enqueue_wkv4_forward(const job *j, const plan *p);
cudaError_t enqueue_wkv4_backward(const job *j, const plan *p);

#endif
