/* The variants of the chunked forward pass, and how a plan chooses among them. */
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_VARIANTS_H
#define BACKEND_CUDA_LINEAR_ATTENTION_VARIANTS_H

#include "backend_cuda/common/schedule_plan.h"
#include "backend_cuda/linear_attention/call.h"
#include "core/families/recurrence.h"

typedef struct blocking blocking;

typedef struct {
    const char *name;
    bool (*applies)(const job *, const recurrence *);
    /* Chooses block sizes and gives the schedule their costs. It may be null. */
    void (*fit)(const job *, const recurrence *, blocking *);
    attention_launcher *intra;  /* null if the state pass is fused with it */
    attention_launcher *reduce; /* null if the variant splits no sequence */
    attention_launcher *state_pass;
    int32_t chunk_tokens;
    int32_t intra_bytes; /* for each chunk of each head, unless `fit` sets them */
    int32_t gram_bytes;  /* for each chunk of each group */
    bool sm90a;
} variant;

/* The delta rule in one launch, which has no schedule and leaves nothing to the decode kernel. */
extern const variant small_variant;

/* A variant with its sizes for one job. The fields are those of attention_call. */
struct blocking {
    const variant *variant; /* null if no sequence is long enough for chunks */
    schedule work;
    int64_t intra_bytes;
    int32_t summary_columns;
    int32_t shape_stages[SHAPES];
    int32_t stages;
    int32_t columns;
    int32_t shared_bytes;
};

static inline int32_t padded_keys(const recurrence *r) {
    return (int32_t)double_up(r->key_dim, MIN_TILE_KEYS);
}

/* Returns the tensors, sizes and options of a call, without anything that a plan chooses. */
attention_call describe_call(const job *j, const recurrence *r);

/* The backward pass shares the keyed variants, and their `fit`. */
const variant *choose_keyed(const job *j, const recurrence *r);
void fit_keyed(const job *j, const recurrence *r, blocking *b);

/* Returns the first variant that applies at any length. This one sizes the workspace, which has to
 * serve smaller calls too. */
blocking choose_general(const job *j, const recurrence *r);

/* Returns one of the delta rule's fused variants if it applies and is expected to be faster, and
 * otherwise `general`. */
blocking fuse_if_faster(const job *j, const recurrence *r, const blocking *general);

#endif
