// The task of a work-group in an intra-chunk pass: one chunk of CHUNK tokens, for one head of q and
// k. It leaves INTRA_FLOATS results for each of the heads that share those.
#include "backend_opencl/linear_attention/tasks.cl"

INLINE long intra_at(pass_layout c, long id, int head) {
    return c.intra_results + (id * c.heads + head) * INTRA_FLOATS;
}

typedef struct {
    span tokens;
    long id;
    long first; // the chunk's first token, within its sequence
    int key_head;
    int exists;
} intra_task;

INLINE intra_task find_intra_task(pass_layout c, const global void *workspace, long first_group) {
    long group = first_group + (long)get_group_id(0);
    intra_task p;
    p.key_head = (int)take_digit(&group, c.heads / c.group);
    p.id = c.first_chunk + group;
    const long sequence = sequence_of_chunk(c.sequences, workspace, p.id, CHUNK);
    p.tokens = span_in_pass(c, workspace, sequence);
    p.first = (p.id - first_chunk_id(p.tokens.number, sequence, CHUNK)) * CHUNK;
    p.exists = p.first >= 0 && p.first < p.tokens.length && p.tokens.length >= c.shortest;
    return p;
}

// The backward pass stores each token's gates and norms, for its gradient kernels.
INLINE void keep_gates(attention_call c, intra_task own, int i, int head, float log_decay,
                       float beta, global float *workspace) {
    const long at = c.gates + 2 * ((own.tokens.number + own.first + i) * c.pass.heads + head);
    workspace[at] = log_decay;
    workspace[at + 1] = beta;
}

INLINE void keep_norms(attention_call c, intra_task own, int i, float q_norm, float k_norm,
                       global float *workspace) {
    const long number = own.tokens.number + own.first + i;
    const long at = c.norms + 2 * (number * (c.pass.heads / c.pass.group) + own.key_head);
    workspace[at] = q_norm;
    workspace[at + 1] = k_norm;
}

typedef struct {
    float log_decay;
    float beta;
} token_gates;

// Returns the gates of token i of the chunk. Past the sequence's end they change nothing.
INLINE token_gates load_token_gates(attention_call c, intra_task own, int i, int head,
                                    const global void *log_decay, const global void *beta,
                                    const global void *A, const global void *dt_bias) {
    const long t = own.first + i;
    token_gates g = {0, 0};
    if (t >= own.tokens.length)
        return g;
    const uint given = gate_bits(beta, c.beta, own.tokens, t, head);
    const uint bias = parameter_bits(dt_bias, c.dt_bias, head, 0);
    const uint rate = parameter_bits(A, c.A, head, 0);
    if (c.delta_rule) {
        g.log_decay = log_decay_from_bits(c, gate_bits(log_decay, c.log_decay, own.tokens, t, head),
                                          bias, rate);
        g.beta = beta_from_bits(c, given);
    } else {
        const ssd_step step = step_from_bits(c, given, bias, rate);
        g.log_decay = step.log_decay;
        g.beta = step.delta;
    }
    return g;
}
