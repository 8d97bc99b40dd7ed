/* The passes of the scans, for the backend's table. */
#ifndef BACKEND_OPENCL_SCAN_PASSES_H
#define BACKEND_OPENCL_SCAN_PASSES_H

#include "core/backend.h"

lr_status opencl_selective_scan_plan(const job *j, plan *p);
lr_status opencl_selective_scan_run(const job *j, const plan *p);

lr_status opencl_wkv4_plan(const job *j, plan *p);
lr_status opencl_wkv4_forward(const job *j, const plan *p);
lr_status opencl_wkv4_backward(const job *j, const plan *p);

#endif
