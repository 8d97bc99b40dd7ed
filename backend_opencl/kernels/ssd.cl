// What the two forms of the Mamba-2 scan share, beyond heads.cl, whose q, k and v are C, B and x.

#define SSD_PARAMETERS                                                                             \
    const ssd_call c, WALK_BUFFERS, const global void *dt, const global void *A,                   \
        const global void *D, const global void *z, const global void *dt_bias, long first_group

typedef struct {
    float delta;
    float decay;
} gates;

// From bits.
INLINE gates find_gates(ssd_call c, uint dt, uint dt_bias, uint A) {
    const float raw =
        bits_to_float(dt, (int)c.dt.dtype) + bits_to_float(dt_bias, (int)c.dt_bias.dtype);
    const float delta = clamp_step(c.softplus ? softplus(raw) : raw, c.dt_min, c.dt_max);
    const gates g = {delta, decay_factor(delta * finite_decay(bits_to_float(A, (int)c.A.dtype)))};
    return g;
}

// silu(z), or 1. Past the ends it repeats the last token or column.
INLINE float gate_factor(const global void *z, ssd_call c, task t, long i, int column) {
    const long at = token_at(c.z, t.tokens, min(i, t.tokens.length - 1), t.head) +
                    min(column, c.walk.value_dim - 1);
    return c.z.dtype ? silu(load_float(z, ACT, at)) : 1.0f;
}
