// Moves run tiles between tensors and a work-group's registers. A run tile is RUN tokens of
// RUN_CHANNELS channels.
//
// Each item computes one channel, but memory is fast only along a tensor's adjacent axis. The data
// therefore passes through local memory, where each item has its own line. Every item must reach
// the functions that move a tile.
#include "backend_opencl/common/segments.cl"
#include "backend_opencl/primitives/functions.cl"
#include "backend_opencl/scan/calls.h"

#define SCAN_KERNEL kernel __attribute__((reqd_work_group_size(RUN_CHANNELS, 1, 1)))
#define OWN ((int)get_local_id(0))

#define LINE_PITCH (RUN + 4) // spreads the lines over the banks
#define TILE_FLOATS (RUN_CHANNELS * LINE_PITCH)

typedef struct {
    float at[RUN];
} run;

// The channels and the segment that a work-group owns.
typedef struct {
    segment segment;
    long id;
    int channel; // the first channel
    int channels;
    int runs;
} group_task;

INLINE group_task make_group_task(segments_layout s, const global void *workspace, long id,
                                  int channel, int channels) {
    const segment own = find_segment(s, workspace, id);
    const group_task t = {own, id, channel, min(channels, RUN_CHANNELS),
                          ((int)own.tokens.length + RUN - 1) / RUN};
    return t;
}

INLINE int tokens_in(group_task t, int index) {
    return min((int)t.segment.tokens.length - index * RUN, RUN);
}

// Returns the checkpoint that holds the state before a run. A sequence's first run has none.
INLINE long checkpoint_of(group_task t, int index) {
    return (long)((ulong)t.segment.tokens.number / RUN) + index - 1;
}

// The elements of a tile that one item moves.
typedef struct {
    long at;
    long step;
    int count;
    bool by_time; // the items differ in their token
} share;

INLINE share share_of(layout l, group_task t, int index) {
    const bool by_time = l.strides[1] == 1 && l.strides[2] != 1;
    const int token = by_time ? OWN & (RUN - 1) : 0;
    const int channel = by_time ? (uint)OWN / RUN : OWN;
    const int apart =
        RUN_CHANNELS / RUN; // between an item's channels, when the items go along time
    const int tokens = tokens_in(t, index);
    const int count =
        by_time ? (token < tokens ? (int)((uint)(t.channels - channel + apart - 1) / apart) : 0)
                : (channel < t.channels ? tokens : 0);
    const share s = {position(l, t.segment.tokens.row, t.segment.tokens.begin + index * RUN + token,
                              t.channel + channel),
                     by_time ? apart * l.strides[2] : l.strides[1], l.dtype ? count : 0, by_time};
    return s;
}

// Returns the cell of a tile for element i of a share.
INLINE int cell_of(share s, int i) {
    const int first =
        s.by_time ? (int)((uint)OWN / RUN) * LINE_PITCH + (OWN & (RUN - 1)) : OWN * LINE_PITCH;
    return first + i * (s.by_time ? RUN_CHANNELS / RUN * LINE_PITCH : 1);
}

INLINE run read_line(const local float *line) {
    run r;
    read_vec4s(r.at, RUN, line);
    return r;
}

INLINE void write_line(local float *line, run r) {
    UNROLLED (i, RUN / 4) {
        const vec4 four = {{r.at[4 * i], r.at[4 * i + 1], r.at[4 * i + 2], r.at[4 * i + 3]}};
        write_vec4(line + 4 * i, four);
    }
}

INLINE run own_run(const local float *tile) {
    return read_line(tile + OWN * LINE_PITCH);
}

// A tile whose loads are in flight. It can be read after `commit_load` and a barrier. Requesting
// and committing are separate, so that the loads of several tiles are in flight together. Intel's
// GPUs lack the registers for that and have more threads instead, so there `request` does
// everything.
typedef struct {
    uint bits[RUN];
    share share;
} pending_load;

#if SUB_GROUPS
INLINE pending_load request(local float *tile, const global void *data, int dtype, share s) {
    ROLLED (quarter, RUN / 4) {
        uint bits[4];
        UNROLLED (i, 4)
            bits[i] = 4 * quarter + i < s.count
                          ? load_bits(data, dtype, s.at + (4 * quarter + i) * s.step)
                          : 0;
        UNROLLED (i, 4)
            tile[cell_of(s, 4 * quarter + i)] = bits_to_float(bits[i], dtype);
    }
    const pending_load none = {{0}};
    return none;
}

INLINE void commit_load(local float *tile, pending_load load, int dtype) {}
#else
INLINE pending_load request(local float *tile, const global void *data, int dtype, share s) {
    pending_load load;
    load.share = s;
    const int size = float_bytes(dtype);
    const global char *from = (const global char *)data + s.at * size;
    UNROLLED (i, RUN) {
        load.bits[i] = i < s.count ? load_bits(from, dtype, 0) : 0;
        from += s.step * size;
    }
    return load;
}

INLINE void commit_load(local float *tile, pending_load load, int dtype) {
    run r;
    UNROLLED (i, RUN)
        r.at[i] = bits_to_float(load.bits[i], dtype);
    if (load.share.by_time) {
        UNROLLED (i, RUN)
            tile[cell_of(load.share, i)] = r.at[i];
    } else {
        write_line(tile + OWN * LINE_PITCH, r);
    }
}
#endif

// Requests and commits a tile of a tensor of any type. An absent tensor gives zeros.
INLINE void fetch_gradient(local float *tile, const global void *data, layout l, group_task t,
                           int index) {
    const share s = share_of(l, t, index);
    const int narrow = l.dtype == F16 ? F16 : BF16;
    if (l.dtype == F32)
        commit_load(tile, request(tile, data, F32, s), F32);
    else
        commit_load(tile, request(tile, data, narrow, s), narrow);
}

INLINE void store_as(global void *data, int dtype, share s, const local float *tile) {
    if (s.count == RUN) {
        STEPPED (i, RUN)
            store_float(data, dtype, s.at + i * s.step, tile[cell_of(s, i)]);
    } else {
        ROLLED (i, s.count)
            store_float(data, dtype, s.at + i * s.step, tile[cell_of(s, i)]);
    }
}

// Stores a tile whose lines were written before a barrier.
INLINE void flush(global void *data, layout l, group_task t, int index, const local float *tile) {
    const share s = share_of(l, t, index);
    if (l.dtype == F32)
        store_as(data, F32, s, tile);
    else if (l.dtype == F16)
        store_as(data, F16, s, tile);
    else
        store_as(data, BF16, s, tile);
}

// Loads this item's element of a parameter [channels]. It is 0 if the parameter or the channel does
// not exist.
INLINE float load_parameter(const global void *data, layout l, group_task t) {
    return l.dtype && OWN < t.channels
               ? load_float(data, l.dtype, position(l, t.channel + OWN, 0, 0))
               : 0.0f;
}
