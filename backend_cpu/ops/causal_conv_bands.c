/* Transposes a band, LANES tokens by LANES channels at a time. */
#include "backend_cpu/ops/causal_conv_bands.h"

/* Tokens lie too far apart for the processor to foresee. */
enum { TOKENS_AHEAD = 8 };

/* `first` is the band's channels of token t. If `dense` is not 0, it promises whole squares. */
INLINE void move_squares(int32_t dense, bool store, const band *b, row first, int64_t t,
                         int64_t begin, int64_t end) {
    const int64_t pitch = b->view->strides[1];
    for (int64_t c = begin; c < end; c += LANES) {
        float *lines = b->lines + c * BAND_PITCH + t;
        vec square[LANES];
        row token[LANES];
        UNROLLED (i, LANES) {
            token[i] = dense || t + i < b->tokens ? row_below(first, dense, i * pitch) : (row){0};
            row_prefetch(token[i], dense, TOKENS_AHEAD * pitch + c);
            square[i] =
                store ? vec_load(lines + i * BAND_PITCH) : row_load(token[i], dense, c, end);
        }
        vec_transpose(square);
        UNROLLED (i, LANES)
            if (store)
                row_store(token[i], dense, c, end, square[i]);
            else
                vec_store(lines + i * BAND_PITCH, square[i]);
    }
}

INLINE void move_band(bool store, const band *b) {
    for (int64_t t = 0; t < b->tokens && b->lines; t += LANES) {
        const row first = band_token(b, t, b->first);
        OVER_ROW(move_squares, first.dtype, t + LANES <= b->tokens, b->channels, store, b, first,
                 t);
    }
}

void FOR_ISA(load_band)(const band *b) {
    move_band(false, b);
}

void FOR_ISA(store_band)(const band *b) {
    move_band(true, b);
}
