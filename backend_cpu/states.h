/* A caller's state as a matrix [keys, columns], and its way to and from panels. */
#ifndef BACKEND_CPU_STATES_H
#define BACKEND_CPU_STATES_H

#include "backend_cpu/kernels.h"
#include "backend_cpu/panel.h"

enum { KEY_MULTIPLE = LANES > TILE_ROWS ? LANES : TILE_ROWS };

/* Of any float type and any strides. */
typedef struct {
    void *data; /* NULL: all zeros */
    int32_t dtype;
    int64_t rows;
    int64_t columns;
    int64_t row_step;
    int64_t column_step;
} matrix;

/* Panels are [columns / PANEL, padded_rows, PANEL], with zeros in their padding. */
void FOR_ISA(load_panels)(float *panels, int64_t padded_rows, const matrix *m);
void FOR_ISA(store_panels)(const matrix *m, float *panels, int64_t padded_rows);

#endif
