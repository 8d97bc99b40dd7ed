// What the two passes of the gated norm share. A program is built for rows of aligned vec4s, with
// type ACT in x and gate, WEIGHT in the weight and OUT in out. With all three 0 it takes any types
// and strides. GATE_SIGMOID is the option of that name.
//
// A row is one group of one token, and belongs to a power of two of adjacent items.
#include "backend_opencl/ops/calls.h"
#include "backend_opencl/primitives/functions.cl"
#include "backend_opencl/primitives/vec4.cl"

typedef struct {
    long index; // of the row's items, in the launch
    long row;   // in the batch
    long token;
    int group;
    int width; // 0 past the last row
    int first; // this item's column
    int apart; // the distance between its vec4s
} task;

// A row's items take `run` tokens in turn. This returns the task for the first.
INLINE task find_task(norm_call c, long first_group, int run) {
    const int own = (int)get_local_id(0);
    task t;
    t.index = ((first_group + (long)get_group_id(0)) * PLAIN_ITEMS + own) >> c.log2_row_items;
    t.row = t.index;
    t.group = (int)take_digit(&t.row, c.groups);
    t.row *= run;
    t.width = t.row < c.tokens ? c.width : 0;
    t.token = take_digit(&t.row, c.time);
    t.apart = 4 << c.log2_row_items;
    t.first = 4 * own & (t.apart - 1);
    return t;
}

INLINE row token_row(global void *data, layout l, task t) {
    const row r = {data, position(l, t.row, t.token, t.group), l.strides[3], l.dtype,
                   l.dtype ? t.width : 0};
    return r;
}

INLINE row weight_row(global void *weight, layout l, task t) {
    const row r = {weight, position(l, t.group, 0, 0), l.strides[1], l.dtype,
                   l.dtype ? t.width : 0};
    return r;
}

// Sums over a row's items, in two levels of at most LANES terms.
INLINE float sum_over_row(float own, int row_items, local float *parts, local float *sums) {
    const int item = (int)get_local_id(0);
    const int span = min(row_items, LANES);
    parts[item] = own;
    local_barrier();
    float sum = 0;
    for (int i = 0; i < (item & (span - 1) ? 0 : span); i++)
        sum += parts[item + i];
    sums[item] = sum;
    local_barrier();
    float total = 0;
    for (int i = 0; i < row_items; i += LANES)
        total += sums[(item & -row_items) + i];
    return total;
}

// Returns the gate's factor.
INLINE float activate(bool is_sigmoid, float gate) {
    return (is_sigmoid ? 1.0f : gate) * sigmoid(gate);
}
