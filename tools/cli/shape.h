/* Problems from a line of words, with seeded random inputs:
 *
 *     gated_delta bf16 time=512 key_heads=2 heads=4 key_dim=64 value_dim=64 qk_l2norm state_out
 *
 * SHAPE_HELP lists the words. A later one overrides an earlier one. */
#ifndef TOOLS_CLI_SHAPE_H
#define TOOLS_CLI_SHAPE_H

#include "problem.h"

#define SHAPE_HELP                                                                                 \
    "  f32 | f16 | bf16    the activation type (f32)\n"                                            \
    "  SIZE=N              an axis: time=512 (batch is 1 unless given)\n"                          \
    "  packed=2048+63x1    packed sequences of these lengths\n"                                    \
    "  tenfold             ten times the tokens so far: longer rows, or more packed sequences\n"   \
    "  OPTION[=VALUE]      qk_l2norm, scale=0.5, algorithm=recurrent\n"                            \
    "  FIELD               adds an optional tensor: state_in\n"                                    \
    "  FIELD=none          leaves one out: log_decay=none\n"                                       \
    "  FIELD=TYPE          out=f32, slots_in=i64; state=bf16 sets every pool\n"                    \
    "  weight=f8_e4m3      or i8, with weight_scale and perhaps scale_rows=N, scale_columns=N\n"   \
    "  FIELD=shared        without the axis that it may leave out: D=shared\n"                     \
    "  keyed               gives log_decay, dt and dt_bias their key axis\n"                       \
    "  FIELD=LOW:HIGH      the range of its values: beta=0:2\n"                                    \
    "  k=cosine:0.99       keys that share a direction, at this cosine from one another\n"         \
    "  FIELD=A,B,...       an index tensor's values: slots_in=3,-1\n"                              \
    "  FIELD=A,B/C,D       the same by rows: snapshot_slots=2,3/4,-1\n"                            \
    "  time-fastest        memory order [batch, ..., time]; for one tensor, dt=time-fastest\n"     \
    "  grad.FIELD=...      the same for a gradient, which is otherwise like its field\n"           \
    "  in_place            updates the pools where they are\n"                                     \
    "  shuffled            the same, through slots in random order\n"                              \
    "  drafts=N            the same, with a snapshot after each of the first N tokens\n"           \
    "  spare_columns=N     a convolution's pools have this many more than width - 1\n"             \
    "  transposed          pools in their other memory order\n"

/* With `train` it has every gradient, if it has a backward pass and no slots or in-place states.
 * Call problem_free whether or not it succeeds. */
bool problem_from_words(problem *p, const char *words, bool train);

/* The same with its shapes and types alone: float tensors get no values. */
bool outline_from_words(problem *p, const char *words, bool train);

#endif
