/* Moves tiles along whichever axis is adjacent in memory. If that is not the channel axis, it
 * transposes them LANES x LANES elements at a time. Each function is written for a constant type,
 * and instantiated for each. */
#include "backend_cpu/scan/run_tiles.h"

static bool has_adjacent_rows(const tile_view *s) {
    return s->row_step == 1 && s->channel_step != 1;
}

/* Tells whether the LANES x LANES elements from `row` and `channel` lie within the tile. */
INLINE bool is_inside(const tile_view *s, int64_t row, int64_t channel) {
    return row + LANES <= s->rows && channel + LANES <= s->channels;
}

/* These two work with any strides. */
INLINE void load_rows(const tile_view *s, int32_t dtype, tile_row *to, int64_t first, int64_t end,
                      int64_t c) {
    for (int64_t row = first; row < end; row++)
        to[row][c / LANES] = vec_gather(s->data, dtype, row * s->row_step + c * s->channel_step,
                                        s->channel_step, s->channels - c);
}

INLINE void store_rows(const tile_view *s, int32_t dtype, const tile_row *from, int64_t first,
                       int64_t end, int64_t c) {
    for (int64_t row = first; row < end; row++)
        vec_scatter(s->data, dtype, row * s->row_step + c * s->channel_step, s->channel_step,
                    s->channels - c, from[row][c / LANES]);
}

INLINE void load_as(const tile_view *s, int32_t dtype, tile_row *to) {
    if (!has_adjacent_rows(s)) {
        for (int64_t row = 0; row < s->rows; row++)
            for (int64_t c = 0; c < s->channels; c += LANES)
                load_rows(s, dtype, to, row, row + 1, c);
        return;
    }
    for (int64_t c = 0; c < s->channels; c += LANES) {
        int64_t row = 0;
        for (; is_inside(s, row, c); row += LANES) {
            vec square[LANES];
            UNROLLED (i, LANES)
                square[i] = vec_load_as(s->data, dtype, (c + i) * s->channel_step + row);
            vec_transpose(square);
            UNROLLED (i, LANES)
                to[row + i][c / LANES] = square[i];
        }
        load_rows(s, dtype, to, row, s->rows, c);
    }
}

INLINE void store_as(const tile_view *s, int32_t dtype, const tile_row *from) {
    if (!has_adjacent_rows(s)) {
        for (int64_t row = 0; row < s->rows; row++)
            for (int64_t c = 0; c < s->channels; c += LANES)
                store_rows(s, dtype, from, row, row + 1, c);
        return;
    }
    for (int64_t c = 0; c < s->channels; c += LANES) {
        int64_t row = 0;
        for (; is_inside(s, row, c); row += LANES) {
            vec square[LANES];
            UNROLLED (i, LANES)
                square[i] = from[row + i][c / LANES];
            vec_transpose(square);
            UNROLLED (i, LANES)
                vec_store_as(s->data, dtype, (c + i) * s->channel_step + row, square[i]);
        }
        store_rows(s, dtype, from, row, s->rows, c);
    }
}

void load_tile(tile_view from, tile_row *to) {
    if (!from.data)
        memset(to, 0, (size_t)from.rows * sizeof *to);
    else if (from.dtype == LR_F32)
        load_as(&from, LR_F32, to);
    else if (from.dtype == LR_F16)
        load_as(&from, LR_F16, to);
    else
        load_as(&from, LR_BF16, to);
}

void store_tile(tile_view to, const tile_row *from) {
    if (!to.data)
        return;
    if (to.dtype == LR_F32)
        store_as(&to, LR_F32, from);
    else if (to.dtype == LR_F16)
        store_as(&to, LR_F16, from);
    else
        store_as(&to, LR_BF16, from);
}
