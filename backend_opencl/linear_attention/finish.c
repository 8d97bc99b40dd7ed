#include "backend_opencl/linear_attention/finish.h"

#include "backend_opencl/runtime/launch.h"

EMBEDDED linear_attention_backward_finish_cl[];

lr_status finish_keys(const job *j, const recurrence *r, const chunk_call *c) {
    const int64_t updates = (int64_t)PLAIN_ITEMS * c->shares * c->key_dim;
    for (int is_k = 0; is_k < 2; is_k++) {
        const lr_tensor *to = is_k ? &r->grads.k : &r->grads.q;
        const finish_keys_call call = {*c, make_layout(to), is_k, r->l2norm};
        void *const buffers[] = {is_k ? r->args.k.data : r->args.q.data, to->data,
                                 j->workspace.data};
        const arguments a = {&call, sizeof call, buffers, COUNT_OF(buffers),
                             max64(LAUNCH_UPDATES / updates, 1)};
        if (!to->dtype)
            continue;
        cl_kernel function;
        TRY(opencl_kernel(device_of(j), &(recipe){.sources = linear_attention_backward_finish_cl},
                          "finish_keys", &function));
        TRY(opencl_launch(j->queue, function, &a,
                          ceil_div(c->tokens * (c->heads / c->group), PLAIN_ITEMS / LANES),
                          PLAIN_ITEMS));
    }
    return LR_OK;
}
