// What the two forms of the gated delta rule share, beyond heads.cl. They take one strip.

#define DELTA_PARAMETERS                                                                           \
    const delta_call c, WALK_BUFFERS, const global void *log_decay, const global void *beta,       \
        long first_group

INLINE float norm_factor(delta_call c, float squares) {
    return c.l2norm ? rsqrt(squares + 1e-6f) : 1.0f;
}
