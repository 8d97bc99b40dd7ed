#include "draw.h"

#include "report.h"

#include <math.h>

/* This is splitmix64. */
double next_random(uint64_t *random) {
    uint64_t z = *random += UINT64_C(0x9e3779b97f4a7c15);
    z = (z ^ z >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    z = (z ^ z >> 27) * UINT64_C(0x94d049bb133111eb);
    return (double)(int64_t)((z ^ z >> 31) >> 11) * 0x1p-53;
}

static double draw(uint64_t *random, range r) {
    return r.low == r.high ? r.low : r.low + (r.high - r.low) * next_random(random);
}

static void set_length(float *row, int64_t width, double length) {
    double squares = 1e-30;
    for (int64_t i = 0; i < width; i++)
        squares += (double)row[i] * row[i];
    for (int64_t i = 0; i < width; i++)
        row[i] = (float)(row[i] * (length / sqrt(squares)));
}

/* Turns a row towards the first of its head. */
static void make_alike(float *row, const float *first, int64_t width, double cosine) {
    double squares = 1e-30;
    for (int64_t i = 0; i < width; i++)
        squares += (double)first[i] * first[i];
    set_length(row, width, sqrt(1 - cosine));
    for (int64_t i = 0; i < width; i++)
        row[i] += (float)(first[i] * sqrt(cosine / squares));
}

/* A row of codes is this many times as long as a unit row, and its scales undo that. */
static double code_length(const operand *weight) {
    return 70 * sqrt((double)weight->shape[1]);
}

bool draw_values(const problem *p, operand *x, distribution wanted, uint64_t *random) {
    const double unit = is_code_type(x->dtype) ? code_length(x)
                        : x->info.purpose == LR_PURPOSE_WEIGHT_SCALE
                            ? 1 / code_length(weight_of(p, x))
                            : 1;
    const range r = {unit * wanted.range.low, unit * wanted.range.high};
    const bool unit_rows = x->info.values == LR_VALUES_UNIT_ROWS;
    const int64_t count = operand_elements(x);
    const int64_t width = x->shape[x->info.rank - 1];
    float *values = allocate(count, sizeof *values);
    x->values = values;
    for (float *row = values; row < values + count; row += width) {
        const int64_t index = (row - values) / width;
        for (int64_t i = 0; i < width; i++)
            row[i] = (float)draw(random, unit_rows ? (range){-1, 1} : r);
        if (wanted.cosine > 0 && index >= x->shape[2])
            make_alike(row, values + index % x->shape[2] * width, width, wanted.cosine);
        if (unit_rows)
            set_length(row, width, draw(random, r));
        const bool den = x->info.values == LR_VALUES_SCALED_SUMS && index % 3 == 1;
        for (int64_t i = 0; den && i < width; i++)
            row[i] = (float)draw(random, (range){1, 2});
    }
    const float *previous = x->info.values == LR_VALUES_AGAINST_PREVIOUS ? x[-1].values : NULL;
    for (int64_t i = 0; previous && i < count; i++)
        values[i] *= -previous[i];
    return round_values(x);
}
