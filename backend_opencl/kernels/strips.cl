// Strips: a run of RUN tokens of STRIP_ITEMS channels, between a tensor and a work-group's
// registers.
//
// Each item computes one channel, but memory is fast only along the tensor's adjacent axis. So a
// strip passes through a tile of local memory, in which each item has a line of its own. Functions
// that move one must be reached by every item.

#define STRIP_KERNEL kernel __attribute__((reqd_work_group_size(STRIP_ITEMS, 1, 1)))
#define OWN ((int)get_local_id(0))

#define LINE_PITCH (RUN + 4) // spreads the lines over the banks
#define TILE_FLOATS (STRIP_ITEMS * LINE_PITCH)

typedef struct {
    float at[RUN];
} run;

// The channels and the segment that a work-group owns.
typedef struct {
    segment segment;
    long id;
    int channel; // the first
    int channels;
    int runs;
} track;

INLINE track make_track(segments_layout s, const global void *workspace, long id, int channel,
                        int channels) {
    const segment own = find_segment(s, workspace, id);
    const track t = {own, id, channel, min(channels, STRIP_ITEMS),
                     ((int)own.tokens.length + RUN - 1) / RUN};
    return t;
}

INLINE int tokens_in(track t, int index) {
    return min((int)t.segment.tokens.length - index * RUN, RUN);
}

// The checkpoint with the state before a run. A sequence's first run has none.
INLINE long checkpoint_of(track t, int index) {
    return (long)((ulong)t.segment.tokens.number / RUN) + index - 1;
}

// The elements of a strip that one item moves.
typedef struct {
    long at;
    long step;
    int count;
    bool by_time; // the items differ in their token
} share;

INLINE share share_of(layout l, track t, int index) {
    const bool by_time = l.strides[1] == 1 && l.strides[2] != 1;
    const int token = by_time ? OWN & (RUN - 1) : 0;
    const int channel = by_time ? (uint)OWN / RUN : OWN;
    const int apart = STRIP_ITEMS / RUN; // the channels of an item that moves along time
    const int tokens = tokens_in(t, index);
    const int count =
        by_time ? (token < tokens ? (int)((uint)(t.channels - channel + apart - 1) / apart) : 0)
                : (channel < t.channels ? tokens : 0);
    const share s = {position(l, t.segment.tokens.row, t.segment.tokens.begin + index * RUN + token,
                              t.channel + channel),
                     by_time ? apart * l.strides[2] : l.strides[1], l.dtype ? count : 0, by_time};
    return s;
}

// The cell of a tile for element i of a share.
INLINE int cell_of(share s, int i) {
    const int first =
        s.by_time ? (int)((uint)OWN / RUN) * LINE_PITCH + (OWN & (RUN - 1)) : OWN * LINE_PITCH;
    return first + i * (s.by_time ? STRIP_ITEMS / RUN * LINE_PITCH : 1);
}

INLINE run read_line(const local float *line) {
    run r;
    read_quads(r.at, RUN, line);
    return r;
}

INLINE void write_line(local float *line, run r) {
    UNROLLED (i, RUN / 4) {
        const quad four = {{r.at[4 * i], r.at[4 * i + 1], r.at[4 * i + 2], r.at[4 * i + 3]}};
        write_quad(line + 4 * i, four);
    }
}

INLINE run own_run(const local float *tile) {
    return read_line(tile + OWN * LINE_PITCH);
}

// A strip on its way to a tile, which can be read after a barrier. Requesting and parking are
// separate, so that the loads of several strips are in flight together. Intel's GPUs lack the
// registers for that, and have more threads instead: there it is parked at once.
typedef struct {
    uint bits[RUN];
    share share;
} arriving;

#if SUB_GROUPS
INLINE arriving request(local float *tile, const global void *data, int dtype, share s) {
    ROLLED (quarter, RUN / 4) {
        uint bits[4];
        UNROLLED (i, 4)
            bits[i] = 4 * quarter + i < s.count
                          ? load_bits(data, dtype, s.at + (4 * quarter + i) * s.step)
                          : 0;
        UNROLLED (i, 4)
            tile[cell_of(s, 4 * quarter + i)] = bits_to_float(bits[i], dtype);
    }
    const arriving none = {{0}};
    return none;
}

INLINE void park(local float *tile, arriving strip, int dtype) {}
#else
INLINE arriving request(local float *tile, const global void *data, int dtype, share s) {
    arriving strip;
    strip.share = s;
    const int size = dtype == F32 ? 4 : 2;
    const global char *from = (const global char *)data + s.at * size;
    UNROLLED (i, RUN) {
        strip.bits[i] = i < s.count ? load_bits(from, dtype, 0) : 0;
        from += s.step * size;
    }
    return strip;
}

INLINE void park(local float *tile, arriving strip, int dtype) {
    run r;
    UNROLLED (i, RUN)
        r.at[i] = bits_to_float(strip.bits[i], dtype);
    if (strip.share.by_time) {
        UNROLLED (i, RUN)
            tile[cell_of(strip.share, i)] = r.at[i];
    } else {
        write_line(tile + OWN * LINE_PITCH, r);
    }
}
#endif

// Both steps, for a tensor of any type. An absent one is zeros.
INLINE void fetch_gradient(local float *tile, const global void *data, layout l, track t,
                           int index) {
    const share s = share_of(l, t, index);
    const int narrow = l.dtype == F16 ? F16 : BF16;
    if (l.dtype == F32)
        park(tile, request(tile, data, F32, s), F32);
    else
        park(tile, request(tile, data, narrow, s), narrow);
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

// Stores a tile whose lines have been written before a barrier.
INLINE void flush(global void *data, layout l, track t, int index, const local float *tile) {
    const share s = share_of(l, t, index);
    if (l.dtype == F32)
        store_as(data, F32, s, tile);
    else if (l.dtype == F16)
        store_as(data, F16, s, tile);
    else
        store_as(data, BF16, s, tile);
}

// This item's element of a parameter [channels]; 0 if either is missing.
INLINE float load_parameter(const global void *data, layout l, track t) {
    return l.dtype && OWN < t.channels
               ? load_float(data, (int)l.dtype, position(l, t.channel + OWN, 0, 0))
               : 0.0f;
}
