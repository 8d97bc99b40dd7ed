/* Moves strips along whichever axis is adjacent in memory, transposing squares if that is not the
 * channels'. Each function is written for a constant type, and then called for each. */
#include "backend_cpu/strips.h"

static bool has_adjacent_rows(const strip *s) {
    return s->row_step == 1 && s->channel_step != 1 && s->rows >= LANES / 2;
}

INLINE void load_as(const strip *s, int32_t dtype, strip_row *to) {
    if (!has_adjacent_rows(s)) {
        for (int64_t row = 0; row < s->rows; row++)
            for (int64_t c = 0; c < s->channels; c += LANES)
                to[row][c / LANES] =
                    vec_gather(s->data, dtype, row * s->row_step + c * s->channel_step,
                               s->channel_step, s->channels - c);
        return;
    }
    for (int64_t c = 0; c < s->channels; c += LANES)
        for (int64_t row = 0; row < s->rows; row += LANES) {
            vec square[LANES];
            UNROLLED (i, LANES)
                square[i] = vec_gather(s->data, dtype, (c + i) * s->channel_step + row, 1,
                                       c + i < s->channels ? s->rows - row : 0);
            vec_transpose(square);
            UNROLLED (i, LANES)
                if (row + i < s->rows)
                    to[row + i][c / LANES] = square[i];
        }
}

INLINE void store_as(const strip *s, int32_t dtype, const strip_row *from) {
    if (!has_adjacent_rows(s)) {
        for (int64_t row = 0; row < s->rows; row++)
            for (int64_t c = 0; c < s->channels; c += LANES)
                vec_scatter(s->data, dtype, row * s->row_step + c * s->channel_step,
                            s->channel_step, s->channels - c, from[row][c / LANES]);
        return;
    }
    for (int64_t c = 0; c < s->channels; c += LANES)
        for (int64_t row = 0; row < s->rows; row += LANES) {
            vec square[LANES];
            UNROLLED (i, LANES)
                square[i] = from[least(row + i, s->rows - 1)][c / LANES];
            vec_transpose(square);
            for (int i = 0; i < LANES && c + i < s->channels; i++)
                vec_scatter(s->data, dtype, (c + i) * s->channel_step + row, 1, s->rows - row,
                            square[i]);
        }
}

void load_strip(strip from, strip_row *to) {
    if (!from.data)
        memset(to, 0, (size_t)from.rows * sizeof *to);
    else if (from.dtype == LR_F32)
        load_as(&from, LR_F32, to);
    else if (from.dtype == LR_F16)
        load_as(&from, LR_F16, to);
    else
        load_as(&from, LR_BF16, to);
}

void store_strip(strip to, const strip_row *from) {
    if (!to.data)
        return;
    if (to.dtype == LR_F32)
        store_as(&to, LR_F32, from);
    else if (to.dtype == LR_F16)
        store_as(&to, LR_F16, from);
    else
        store_as(&to, LR_BF16, from);
}
