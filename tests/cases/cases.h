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
    {"rounds",          TINY, "f32 " sizes STATES "packed=60x0+2+18+0+1+3+70x0+14+2", 0},          \
    {"rounds-staged",   TINY, "bf16 " sizes STATES "packed=3+70x0+20 time-fastest", 0},            \
    {"spare-rows",      TINY, "bf16 " sizes STATES "batch=2 time=3 slots=4", 0},                   \
    {"decode",          TINY, sizes "batch=3 time=1 shuffled", 0},                                 \
    {"decode-packed",   TINY, sizes "packed=3x1+0+0+3 shuffled", 0},                               \
    {"forks",           TINY, sizes "packed=18+1+0+2+20 in_place slots=7 slots_in=-1,4,0,0,0 "     \
                              "slots_out=2,4,5,-1,6", 0},                                          \
    {"bad-slots",       TINY, sizes STATES "packed=18+1+18+2 slots=4 slots_in=4,4294967297,-9,1 "  \
                              "slots_out=4294967296,3,0,4 slots_in=i64 slots_out=i64", 0},   \
    SNAPSHOT_CASES(sizes)

/* Among them are entries that are skipped, and rows that a sequence also starts from or ends in. */
#define SNAPSHOTS "packed=1+70+0+20+5 in_place slots=14 slots_in=0,1,2,-1,4 slots_out=0,5,2,3,-1 "   \
    "snapshot_slots=0,6,-1/1,7,8/9,9,9/10,11,3/12,-1,13 snapshot_tokens=1,2,1/17,17,65/1,0,-3/9,4,20/2,4,3 "
#define WIDE_SNAPSHOTS "packed=300+1+150+90 in_place slots=9 snapshot_slots=4,5/-1,-1/6,7/8,-1 "     \
    "snapshot_tokens=100,295/0,0/64,150/70,0 "
#define MIXED_DRAFTS "packed=3+40+0+5+1 in_place slots=14 slots_in=1,3,6,7,-1 slots_out=-1,13,6,10,12 " \
    "snapshot_slots=0,1,2/-1,-1,-1/5,5,5/7,8,-1/11,4,4 "
#define SNAPSHOT_CASES(sizes)                                                                      \
    {"drafts",          TINY, sizes "batch=2 time=3 drafts=3", 0},                                 \
    {"drafts-packed",   TINY, "bf16 " sizes "packed=3+1+0+2+5 drafts=3 transposed", 0},            \
    {"drafts-mixed",    TINY, "bf16 " sizes MIXED_DRAFTS, 0},                                      \
    {"snapshots",       TINY, sizes SNAPSHOTS, 0},                                               \
    {"snapshot-rows",   TINY, "bf16 " sizes STATES "batch=2 time=30 slots=5 snapshot_slots=4/2 "   \
                              "snapshot_tokens=13/29 snapshot_tokens=i64 time-fastest", 0},        \
    {"bad-snapshots",   TINY, "bf16 " sizes STATES "packed=18+2 slots=4 snapshot_slots=4,2/3,9 "   \
                              "snapshot_tokens=3,15/1,2", 0},                                      \
    {"bad-drafts",      TINY, "bf16 " sizes STATES "packed=2+2 slots=4 snapshot_slots=4,2/3,9", 0}

/* For an op that has a convolution. Some entries are clamped. */
#define HISTORY_CASES(sizes)                                                                       \
    {"history",         TINY, sizes "packed=4+1+0+20+3 shuffled spare_columns=3 "                  \
                              "history_start=2,0,1,9,-1 history_extra=3,2,1,7,-2", 0},             \
    {"history-rows",    TINY, "bf16 " sizes STATES "batch=2 time=1 spare_columns=2 transposed "    \
                              "state=bf16 history_start=1,2 history_start=i64", 0},                \
    {"history-drafts",  TINY, "bf16 " sizes "batch=2 time=3 drafts=3 spare_columns=2 "             \
                              "history_start=2,1", 0},                                             \
    {"spare-columns",   TINY, "bf16 " sizes "packed=20+1 shuffled spare_columns=1", 0}
/* clang-format on */

#endif
