/* A caller's state as a matrix [keys, columns], and the functions that move it to and from
 * panels. */
#ifndef BACKEND_CPU_LINEAR_ATTENTION_STATE_PANELS_H
#define BACKEND_CPU_LINEAR_ATTENTION_STATE_PANELS_H

#include "backend_cpu/primitives/product.h"
#include "core/families/recurrence.h"

enum { KEY_MULTIPLE = LANES > TILE_ROWS ? LANES : TILE_ROWS, MOST_CHUNK_TOKENS = 32 };

/* Returns the unit for a call's chunks. The keyed form multiplies in f32, and AMX takes the keys in
 * whole blocks. */
static inline product_unit chunk_unit(const job *j, const recurrence *r) {
    if (is_amx(job_unit(j)) && round_up(r->key_dim, KEY_MULTIPLE) % AMX_BLOCK)
        return UNIT_FMA;
    return r->keyed ? UNIT_FMA : job_unit(j);
}

/* A matrix may have any float type and any strides. */
typedef struct {
    /* A null matrix is all zeros. */
    void *data;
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
