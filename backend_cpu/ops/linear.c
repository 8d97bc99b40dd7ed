/* The matrix product on the CPU, which has one form for a few tokens and one for many. An output's
 * sum does not depend on the number of tasks, so threads change no bits. */
#include "backend_cpu/ops/linear.h"

enum { SCRATCH };

/* Up to this many tokens, packing costs more than it saves. */
enum { FEW_TOKENS = 24 };

static linear_call describe_call(const job *j) {
    return (linear_call){
        .args = &j->args.linear,
        .threads = j->device->threads,
        .unit = job_unit(j),
        .tokens = j->size.of[BATCH] * j->size.of[TIME],
        .inputs = j->size.of[INPUTS],
        .outputs = j->size.of[OUTPUTS],
    };
}

/* The workspace must not shrink as the tokens grow, so a call with many still reserves what a few
 * would need. */
lr_status FOR_ISA(linear_plan)(const job *j, plan *p) {
    const linear_call c = describe_call(j);
    linear_call few = c;
    few.tokens = min64(c.tokens, FEW_TOKENS);
    const bool packs = c.tokens > FEW_TOKENS;
    p->name = packs ? "blocks" : "dots";
    plan_dense_rows(j, j->act, p);
    p->region[SCRATCH] = plan_reserve(
        p, 1,
        max64(FOR_ISA(linear_dots_scratch)(&few), packs * FOR_ISA(linear_blocks_scratch)(&c)));
    return LR_OK;
}

lr_status FOR_ISA(linear_forward)(const job *j, const plan *p) {
    const linear_call c = describe_call(j);
    (c.tokens > FEW_TOKENS ? FOR_ISA(linear_blocks)
                           : FOR_ISA(linear_dots))(&c, job_region(j, p, SCRATCH));
    return LR_OK;
}
