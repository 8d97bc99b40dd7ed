/* What gated_delta_mixer's steps share with the kernels that fuse them. */
#ifndef CORE_FAMILIES_MIXER_H
#define CORE_FAMILIES_MIXER_H

/* The buffers between the steps, each [batch, time, width]. */
enum {
    MIXER_CONVOLVED, /* q, k and v after the convolution */
    MIXER_GATHERED,  /* the same before it, and later z, if their strides need a copy */
    MIXER_A,         /* such a copy of a */
    MIXER_B,
    MIXER_RECALLED, /* the delta rule's output */
    MIXER_BUFFERS
};

/* The indices of conv_state_out and ssm_state_out among the op's fields. */
enum { MIXER_CONV_POOL = 12, MIXER_SSM_POOL = 14 };

#endif
