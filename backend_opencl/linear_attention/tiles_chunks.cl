// What the intra-chunk pass and the state pass share on matrix units. A program is built for KEYS
// padded keys, and for the DELTA_RULE or ssd.
#include "backend_opencl/linear_attention/calls.h"

#define CHUNK TILE_CHUNK(TILE_BODY)
#define TOKEN_TILES (CHUNK / 16)
#define TRIANGLE TRIANGLE_ELEMENTS(CHUNK)
#define INTRA_FLOATS TILE_RESULT_FLOATS(CHUNK, DELTA_RULE)
#ifndef COLUMNS
#define COLUMNS 1 // for tasks.cl, though the intra-chunk pass takes none
#endif

// The intra-chunk results for one head. The vectors have the norms and the scale multiplied in.
// Where there are two, the first is for the forward direction. For the delta rule, the high and the
// low term of -Z follow, each a triangle.
typedef struct {
    ushort p[TRIANGLE];
    float recall[2][CHUNK]; // the factors on K S
    float write[2][CHUNK];  // the factors on what K^T adds to the state
    float query[CHUNK];
    float beta[CHUNK];
    float decay; // over the whole chunk
    int is_ill_conditioned;
    int padding[30];
} tile_results;
