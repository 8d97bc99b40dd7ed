/* Cuts a portion in time, and carries its sequence's states across the cut. */
#include "core/families/invariance.h"
#include "core/portion.h"

#define EACH_WITH_PURPOSE(f, x, wanted)                                                            \
    EACH_TENSOR (f, (x)->whole->op)                                                                \
        if (f->purpose == (wanted))

static void drop(const portion_runner *x, any_args *args, int32_t purpose) {
    EACH_WITH_PURPOSE(f, x, purpose)
    *tensor_in(args, f) = (lr_tensor){0};
}

/* Makes a state for each pool, which `before` ends in and `after` starts from. */
static lr_status carry_states(const portion_runner *x, portion_buffers *b, any_args *before,
                              any_args *after) {
    static const int32_t ending[] = {LR_PURPOSE_SLOTS_OUT, LR_PURPOSE_CONV_SLOTS_OUT,
                                     LR_PURPOSE_HISTORY_EXTRA, LR_PURPOSE_SNAPSHOT_SLOTS,
                                     LR_PURPOSE_SNAPSHOT_TOKENS};
    static const int32_t starting[] = {LR_PURPOSE_SLOTS_IN, LR_PURPOSE_CONV_SLOTS_IN,
                                       LR_PURPOSE_HISTORY_START};
    for (int i = 0; i < COUNT_OF(ending); i++)
        drop(x, before, ending[i]);
    for (int i = 0; i < COUNT_OF(starting); i++)
        drop(x, after, starting[i]);
    EACH_WITH_PURPOSE(f, x, LR_PURPOSE_STATE_OUT) {
        lr_tensor state = output_view(x->whole, LR_MEMORY_HOST, (int)(f - x->whole->op->fields));
        state.dtype = LR_F32;
        state.shape[0] = 1;
        TRY(new_buffer(x, b, &state, tensor_in(before, f)));
        *tensor_in(after, f - 1) = *tensor_in(before, f);
    }
    return LR_OK;
}

/* The first half also runs forwards, into an `out` that is thrown away, for the states of the
 * second. */
static lr_status cut_backward(const portion_runner *x, portion_buffers *b, portion first,
                              portion second, portion_list *parts) {
    portion ahead = first;
    ahead.backward = false;
    if (x->whole->sequences.offsets) {
        TRY(carry_states(x, b, &ahead.args, &second.args));
        EACH_WITH_PURPOSE(f, x, LR_PURPOSE_RESULT) {
            lr_tensor out = output_view(x->whole, LR_MEMORY_HOST, (int)(f - x->whole->op->fields));
            out.shape[0] = 1;
            out.shape[1] = first.tokens;
            TRY(new_buffer(x, b, &out, tensor_in(&ahead.args, f)));
        }
        parts->of[parts->count++] = ahead;
    }
    TRY(carry_states(x, b, &first.grads, &second.grads));
    parts->of[parts->count++] = second;
    parts->of[parts->count++] = first;
    return LR_OK;
}

/* A call has only one state_out. So the first half runs a second time, for its snapshots alone. */
static lr_status cut_snapshots(const portion_runner *x, portion_buffers *b, portion *first,
                               portion *second) {
    const lr_tensor *slots = NULL;
    EACH_TENSOR (f, x->whole->op) {
        lr_tensor *early = tensor_in(&first->args, f);
        lr_tensor *late = tensor_in(&second->args, f);
        const int64_t shift = first->tokens - !late->dtype; /* absent counts start from 1 */
        if (f->purpose == LR_PURPOSE_SNAPSHOT_SLOTS)
            slots = late;
        if (f->purpose == LR_PURPOSE_SNAPSHOT_TOKENS)
            TRY(shift_indices(x, b, slots, (index_shift){shift, 0, second->tokens + 1}, late));
        if ((f->purpose == LR_PURPOSE_SLOTS_OUT || f->purpose == LR_PURPOSE_CONV_SLOTS_OUT) &&
            early->dtype)
            TRY(shift_indices(x, b, early, (index_shift){0, -1, -1}, early));
    }
    return LR_OK;
}

static bool has_snapshots(const portion_runner *x, portion *p) {
    EACH_WITH_PURPOSE(f, x, LR_PURPOSE_SNAPSHOT_SLOTS)
    return lr_tensor_elements(tensor_in(&p->args, f));
    return false;
}

static lr_status cut_forward(const portion_runner *x, portion_buffers *b, portion first,
                             portion second, portion_list *parts) {
    portion carrying = first;
    TRY(carry_states(x, b, &carrying.args, &second.args));
    parts->of[parts->count++] = carrying;
    if (has_snapshots(x, &first)) {
        TRY(cut_snapshots(x, b, &first, &second));
        parts->of[parts->count++] = first;
    }
    parts->of[parts->count++] = second;
    return LR_OK;
}

/* Gives the tokens before and after a packed sequence to portions that have no sequence. */
static void cut_outside(const portion_runner *x, const portion *p, token_range own,
                        portion_list *parts) {
    const job *j = x->whole;
    *parts =
        (portion_list){{take_tokens(j, take_sequences(j, *p, 0, 0), 0, own.begin),
                        take_tokens(j, *p, own.begin, own.end - own.begin),
                        take_tokens(j, take_sequences(j, *p, 1, 0), own.end, p->tokens - own.end)},
                       3};
}

int64_t fewest_tokens(const job *j) {
    return j->sequences.history_extra->dtype ? j->size.of[HISTORY] - j->size.of[TAPS] + 2 : 1;
}

/* Where it can, the cut is one that changes no bits with the algorithm `invariant`. */
static int64_t find_cut(const job *j, int64_t tokens) {
    const int64_t latest = tokens - fewest_tokens(j);
    const int64_t cut = max64(tokens / 2 / INVARIANT_CUT, 1) * INVARIANT_CUT;
    return cut <= latest ? cut : min64(tokens / 2, latest);
}

lr_status cut_in_time(const portion_runner *x, portion_buffers *b, const portion *p,
                      portion_list *parts) {
    if (x->offsets && p->sequences && !p->backward) {
        const int64_t *offsets = x->offsets + p->first_sequence;
        const token_range own = {clamped(offsets[0] - p->first_token, 0, p->tokens),
                                 clamped(offsets[1] - p->first_token, 0, p->tokens)};
        if (own.end - own.begin < p->tokens) {
            cut_outside(x, p, own, parts);
            return LR_OK;
        }
    }
    const int64_t cut = find_cut(x->whole, p->tokens);
    return (p->backward ? cut_backward
                        : cut_forward)(x, b, take_tokens(x->whole, *p, 0, cut),
                                       take_tokens(x->whole, *p, cut, p->tokens - cut), parts);
}
