// Loads and stores a state's register tiles.
#include "backend_opencl/common/sequences.cl"

// A sub-group holds a 16x16 register tile of a state. Each lane has one column, with the keys from
// 16 SUB_GROUP_ID on. In global memory the lanes go along whichever axis is adjacent, so the tile
// passes through local memory, with STATE_PITCH floats for each item. The odd pitch spreads both
// directions over the banks.
#define STATE_PITCH (LANES + 1)

INLINE int tile_cell(int key, int column) {
    return (SUB_GROUP_ID * LANES + column) * STATE_PITCH + key;
}

// The elements that one lane moves.
typedef struct {
    long at;
    long step;
    int count;
    bool by_keys; // the lanes differ in their key
} tile_line;

INLINE tile_line lane_line(state_view s, int keys, int first_column, int columns) {
    const bool by_keys = s.key_stride == 1;
    const int key = SUB_GROUP_ID * LANES + (by_keys ? LANE : 0);
    const int column = first_column + (by_keys ? 0 : LANE);
    const int count = min(by_keys ? columns - column : keys - key, LANES);
    const tile_line line = {s.at + key * s.key_stride + column * s.column_stride,
                            by_keys ? s.column_stride : s.key_stride,
                            (s.dtype != 0) & (key < keys) & (column < columns) ? count : 0,
                            by_keys};
    return line;
}

INLINE int line_cell(tile_line line, int i) {
    return (line.by_keys ? tile_cell(LANE, 0) : tile_cell(0, LANE)) +
           i * (line.by_keys ? STATE_PITCH : 1);
}

INLINE void load_floats(local float *scratch, state_view s, tile_line line, int count) {
    STEPPED (i, LANES)
        scratch[line_cell(line, i)] =
            i < count ? load_float(s.data, F32, line.at + i * line.step) : 0.0f;
}

INLINE void store_floats(state_view s, tile_line line, int count, const local float *scratch) {
    STEPPED (i, LANES) {
        const float value = scratch[line_cell(line, i)];
        if (i < count)
            store_float(s.data, F32, line.at + i * line.step, value);
    }
}

// Whole lines, which are the usual case, move without a test for each element.
INLINE vec16 load_state_tile(state_view s, int keys, int first_column, int columns,
                             local float *scratch) {
    const tile_line line = lane_line(s, keys, first_column, columns);
    if ((s.dtype == F32) & (line.count == LANES)) {
        load_floats(scratch, s, line, LANES);
    } else if (s.dtype == F32) {
        load_floats(scratch, s, line, line.count);
    } else {
        ROLLED (i, LANES)
            scratch[line_cell(line, i)] =
                i < line.count ? load_float(s.data, s.dtype, line.at + i * line.step) : 0.0f;
    }
    local_barrier();
    return *(const local vec16 *)(scratch + tile_cell(0, LANE));
}

INLINE void store_state_tile(vec16 x, state_view s, int keys, int first_column, int columns,
                             local float *scratch) {
    local_barrier();
    *(local vec16 *)(scratch + tile_cell(0, LANE)) = x;
    local_barrier();
    const tile_line line = lane_line(s, keys, first_column, columns);
    if ((s.dtype == F32) & (line.count == LANES)) {
        store_floats(s, line, LANES, scratch);
    } else if (s.dtype == F32) {
        store_floats(s, line, line.count, scratch);
    } else {
        ROLLED (i, line.count)
            store_float(s.data, s.dtype, line.at + i * line.step, scratch[line_cell(line, i)]);
    }
    // Without a barrier to join them again, PoCL 3.1 sends every item down the first one's branch.
    local_barrier();
}
