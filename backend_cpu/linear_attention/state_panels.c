/* Moves states to and from panels, LANES x LANES elements at a time, in the order of the caller's
 * memory. */
#include "backend_cpu/linear_attention/state_panels.h"

#include "backend_cpu/primitives/rows.h"

/* A matrix seen as lines along whichever of its axes is adjacent in memory. */
typedef struct {
    row first;
    int64_t pitch;
    int64_t count;
    int64_t length;
    bool are_columns;
} lines;

/* If `dense` is not 0, it promises that type and a whole square. */
INLINE void move_square(int32_t dense, bool store, lines m, int64_t line, int64_t at,
                        float *square) {
    vec v[LANES];
    row own[LANES];
    UNROLLED (i, LANES) {
        own[i] = dense || line + i < m.count ? row_below(m.first, dense, (line + i) * m.pitch)
                                             : (row){0};
        v[i] = store ? vec_load(square + i * PANEL) : row_load(own[i], dense, at, m.length);
    }
    if (m.are_columns)
        vec_transpose(v);
    UNROLLED (i, LANES)
        if (store)
            row_store(own[i], dense, at, m.length, v[i]);
        else
            vec_store(square + i * PANEL, v[i]);
}

INLINE void move_squares(int32_t dense, bool store, lines m, float *panels, int64_t padded_rows,
                         int64_t line, int64_t first, int64_t end) {
    for (int64_t at = first; at < end; at += LANES) {
        const int64_t key = m.are_columns ? at : line;
        const int64_t column = m.are_columns ? line : at;
        move_square(dense, store, m, line, at,
                    panels + (column / PANEL * padded_rows + key) * PANEL + column % PANEL);
    }
}

INLINE void move_panels(bool store, const matrix *state, float *panels, int64_t padded_rows) {
    const lines m = state->row_step == 1 && state->column_step != 1
                        ? (lines){{state->data, state->dtype, 1},
                                  state->column_step,
                                  state->columns,
                                  state->rows,
                                  true}
                        : (lines){{state->data, state->dtype, state->column_step},
                                  state->row_step,
                                  state->rows,
                                  state->columns,
                                  false};
    for (int64_t line = 0; line < m.count; line += LANES)
        OVER_ROW(move_squares, m.first.dtype, m.first.step == 1 && line + LANES <= m.count,
                 m.length, store, m, panels, padded_rows, line);
}

void FOR_ISA(load_panels)(float *panels, int64_t padded_rows, const matrix *m) {
    const int64_t columns = round_up(m->columns, PANEL);
    if (!m->data || round_up(m->rows, LANES) < padded_rows || round_up(m->columns, LANES) < columns)
        memset(panels, 0, (size_t)(padded_rows * columns) * sizeof *panels);
    if (m->data)
        move_panels(false, m, panels, padded_rows);
}

void FOR_ISA(store_panels)(const matrix *m, float *panels, int64_t padded_rows) {
    if (m->data)
        move_panels(true, m, panels, padded_rows);
}
