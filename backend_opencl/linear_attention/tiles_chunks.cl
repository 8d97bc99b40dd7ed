// The sizes of the intra-chunk pass and the state pass on matrix units. A program is built for KEYS
// padded keys, and for the DELTA_RULE or ssd.
#include "backend_opencl/linear_attention/calls.h"

#define CHUNK TILE_CHUNK
#define INTRA_FLOATS ((int)TILE_RESULT_BYTES(DELTA_RULE) / 4)
#ifndef COLUMNS
#define COLUMNS 0 // the intra-chunk pass takes none
#endif
