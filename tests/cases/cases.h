/* Words and rows that the case tables share. */
#ifndef TESTS_CASES_CASES_H
#define TESTS_CASES_CASES_H

#include "../harness.h"

#define STATES "state_in state_out "
#define RAGGED "packed=1+150+0+3+64+17 "
/* Among more sequences than a GPU takes at once. */
#define FEW_PROMPTS(a, b, c) "packed=300x1+" #a "+300x1+" #b "+2x0+" #c " shuffled "
#define MOST_PROMPTS "packed=66000x13"

/* Offsets and slots, for every op that has state. */
/* clang-format off */
#define SEQUENCE_CASES(sizes)                                                                      \
    {"no-tokens",       TINY, "f32 " sizes STATES "batch=2 time=0", 0},                            \
    {"no-batch",        TINY, "f32 " sizes STATES "batch=0 time=20 slots=2", 0},                   \
    {"no-sequences",    TINY, "f16 " sizes STATES "time=20 seq_offsets=7 slots=1", 0},             \
    {"outside",         TINY, sizes STATES "time=30 seq_offsets=3,5,22", 0},                       \
    {"bad-offsets",     TINY, sizes STATES "time=30 seq_offsets=-4,17,2,19,2147483647,8", 0},      \
    {"spare-rows",      TINY, "bf16 " sizes STATES "batch=2 time=3 slots=4", 0},                   \
    {"decode",          TINY, sizes "batch=3 time=1 shuffled", 0},                                 \
    {"decode-packed",   TINY, sizes "packed=3x1+0+0+3 shuffled", 0},                               \
    {"forks",           TINY, sizes "packed=18+1+0+2+20 in_place slots=7 slots_in=-1,4,0,0,0 "     \
                              "slots_out=2,4,5,-1,6", 0},                                          \
    {"bad-slots",       TINY, sizes STATES "packed=18+1+18+2 slots=4 slots_in=4,4294967297,-9,1 "  \
                              "slots_out=4294967296,3,0,4 slots_in=i64 slots_out=i64", 0}
/* clang-format on */

#endif
