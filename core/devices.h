/* Finding and starting devices: registry.c, fork.c and select.c. */
#ifndef CORE_DEVICES_H
#define CORE_DEVICES_H

#include "core/backend.h"

/* The backends in the order in which `auto` tries them, and then NULL. */
extern const backend *const backends[];

/* Counts a backend's devices, which starts its driver. The child of a later fork only inherits that
 * driver, and must not touch it. */
lr_status start_backend(const backend *b, int *devices);
bool is_inherited(const backend *b);
lr_status refuse_inherited(const backend *b);

/* Finds the backend and device that the options or LINREC_BACKEND name. */
lr_status select_device(const lr_context_options *options, const backend **chosen, int *index);
void write_selector(const backend *b, int index, char selector[32]);

#endif
