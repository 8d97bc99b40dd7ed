/* The passes of the scans, for the backend's table. */
#ifndef BACKEND_CPU_SCAN_PASSES_H
#define BACKEND_CPU_SCAN_PASSES_H

#include "backend_cpu/runtime/device.h"

lr_status FOR_ISA(selective_scan_plan)(const job *j, plan *p);
lr_status FOR_ISA(selective_scan_forward)(const job *j, const plan *p);
lr_status FOR_ISA(selective_scan_backward)(const job *j, const plan *p);

lr_status FOR_ISA(wkv4_plan)(const job *j, plan *p);
lr_status FOR_ISA(wkv4_forward)(const job *j, const plan *p);
lr_status FOR_ISA(wkv4_backward)(const job *j, const plan *p);

#endif
