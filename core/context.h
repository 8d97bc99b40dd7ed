/* A context: one open device, with its queue, its workspaces and its caches. */
#ifndef CORE_CONTEXT_H
#define CORE_CONTEXT_H

#include "core/backend.h"

/* Workspaces at least double, so this many reach MAX_BYTES. */
enum { MAX_WORKSPACES = 64 };

struct lr_context {
    const backend *backend;
    device *device;
    char selector[32];
    bool log;
    bool check_indices;
    struct lr_cache *caches; /* a list */
    /* The last is in use. Earlier ones stay where a captured graph may point at them. */
    lr_tensor workspaces[MAX_WORKSPACES];
    int workspace_count;
};

/* Reads a caller's lr_call, which may be NULL, and fills in the queue. */
lr_status accept_call(lr_context *context, const lr_call *theirs, lr_call *call);

/* These check that an accepted view is in the context's kind of memory, and that it is readable. */
lr_status accept_memory(const lr_context *context, const char *name, const lr_tensor *view);
lr_status accept_data(lr_context *context, const char *name, const lr_tensor *view);

/* Fails, once, if a kernel has met a bad index. `waited` says that the queue is empty. */
lr_status report_index_fault(const lr_context *context, void *queue, bool waited);

#endif
