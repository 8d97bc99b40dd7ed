#include "backend_cuda/linear_attention/checkpoints.h"

enum { STRIP_COLUMNS = 16 };

bool is_tf32x3_backward(const job *j, const recurrence *r) {
    return j->act == LR_F32 || r->key_dim > MAX_TILE_KEYS || r->algorithm == LR_ALGORITHM_RECURRENT;
}

checkpoint_sizes measure_checkpoints(const job *j, const recurrence *r) {
    const bool tf32x3 = is_tf32x3_backward(j, r);
    const int64_t columns = round_up(r->value_dim, tf32x3 ? BACKWARD_TF32X3_SLICE : BACKWARD_SLICE);
    const int64_t row_bytes =
        capped_product(job_chunk_bound(j, TILE_CHUNK, 1),
                       r->heads * columns * float_bytes(tf32x3 ? LR_F32 : j->act));
    return (checkpoint_sizes){columns / STRIP_COLUMNS, capped_product(row_bytes, padded_keys(r)),
                              r->delta_rule ? capped_product(row_bytes, TILE_CHUNK) : 0};
}

checkpoint_arrays checkpoints_in(const job *j, const recurrence *r, void *bytes) {
    const checkpoint_sizes size = measure_checkpoints(j, r);
    return (checkpoint_arrays){
        bytes, bytes && r->delta_rule ? (char *)bytes + size.state_bytes : NULL, size.strips};
}

int64_t saved_checkpoint_bytes(const job *j, const recurrence *r, const schedule *work) {
    if (work->chunk_tokens != TILE_CHUNK || work->leaves_remainders || r->snapshot_pool.dtype)
        return 0;
    const checkpoint_sizes size = measure_checkpoints(j, r);
    return size.state_bytes + size.token_bytes;
}
