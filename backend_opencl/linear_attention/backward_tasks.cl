// What the gradient kernels share, in FMAs and on matrix units. A work-group's task is one long
// chunk, and a share of the heads that have the same q and k.
#include "backend_opencl/linear_attention/backward_chunks.cl"

#define CHUNK_PARAMETERS                                                                           \
    const chunk_call given, const global void *q, const global void *k, const global void *d_out,  \
        const global void *e, global float *workspace, long first_group

typedef struct {
    long_chunk chunk;
    long triangles;
    int key_head;
    int share;
    int first_head;
    int heads;
} chunk_task;

INLINE chunk_task chunk_task_at(chunk_call c, const global float *workspace, long index) {
    chunk_task t;
    t.triangles = c.triangles + index * (LONG_CHUNK * LONG_CHUNK);
    t.share = (int)take_digit(&index, c.shares);
    t.key_head = (int)take_digit(&index, c.heads / c.group);
    t.chunk = find_long_chunk(c.sequences, workspace, index);
    t.first_head = t.key_head * c.group + t.share * SHARE_HEADS;
    t.heads = min(c.group - t.share * SHARE_HEADS, SHARE_HEADS);
    return t;
}

// A token's level is the running sum of log_decay, to base 2. It is in fixed point, so that a
// difference is as accurate after strong steps as before them.
#define LEVEL_UNIT 0x1p19f // a chunk of the strongest steps sums to -2771
#define GUARD_BITS 20      // so that rounding does not add up along the chunk

INLINE float decay_over(int levels) {
    return power_of_two((float)levels / LEVEL_UNIT);
}

// A NaN counts as no decay here, and reaches the results through its token's beta.
INLINE long fixed_step(float step) {
    return isnan(step) ? 0 : (long)(step * (LOG2_E * LEVEL_UNIT * (1 << GUARD_BITS)));
}

// Returns the factor on a token's row of dO S^T, E dS^T or W S^T.
INLINE float state_factor(int kind, int level, int last_level, float beta, float norm) {
    const float decay = decay_over(kind == BY_U ? last_level - level : level);
    return decay * norm * (kind == BY_OUT ? 1.0f : kind == BY_U ? beta : -beta);
}
