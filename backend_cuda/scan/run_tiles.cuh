// Moves run tiles between tensors and a warp's registers. A run tile is RUN tokens of 32 channels.
//
// Each lane computes one channel, but memory is fast only along a tensor's adjacent axis. The data
// therefore passes through shared memory, where its lines lie as they do in the tensor. This file
// alone deals with each tensor's type, memory order and alignment.
#ifndef BACKEND_CUDA_SCAN_RUN_TILES_CUH
#define BACKEND_CUDA_SCAN_RUN_TILES_CUH

#include "backend_cuda/common/segments.cuh"
#include "backend_cuda/primitives/tile.cuh"
#include "backend_cuda/scan/skewed.cuh"

using Run = float[RUN];

struct alignas(128) RunTile {
    char bytes[RUN * WARP * sizeof(float)];
};

// Where a warp's tile lies in every tensor.
struct Place {
    int64_t row;
    int64_t token;
    int channel;
    int tokens; // up to RUN
    int channels;
};

// The channels and the segment that a warp owns.
struct WarpTask {
    Segment segment;
    int channel; // the first channel
    int channels;
    int runs;
    int last_tokens;

    DEVICE static WarpTask of(const Segment &s, int channel, int channels) {
        const int64_t tokens = s.tokens.end - s.tokens.begin;
        const int64_t runs = ceil_div(tokens, RUN);
        return {s, channel, min(channels, WARP), int(runs),
                runs ? int(tokens - (runs - 1) * RUN) : RUN};
    }

    DEVICE bool lane_exists() const {
        return lane_index() < channels;
    }

    DEVICE int tokens(int run) const {
        return run + 1 == runs ? last_tokens : RUN;
    }

    // Returns the checkpoint that holds the state before a run. A sequence's first run has none.
    DEVICE int64_t checkpoint(int64_t run) const {
        return int64_t(uint64_t(segment.number) / RUN) + run - 1;
    }

    DEVICE Place place(int run) const {
        return {segment.tokens.row, segment.tokens.begin + int64_t(run) * RUN, channel, tokens(run),
                channels};
    }
};

// Stores a value that every lane has to shared memory.
template <class T>
DEVICE void share(T &shared, const T &value) {
    if (lane_index() == 0)
        shared = value;
    __syncwarp();
}

// Swizzles the pieces of lines along time, so that lanes which each read their own line have no
// bank conflicts.
DEVICE int swizzled(int offset, int pieces_in_line) {
    return offset ^ (offset >> 3 & (pieces_in_line - 1) * PIECE);
}

DEVICE int in_tile(const run_view &s, int offset) {
    return swizzled(offset, 1 << (s.by_time ? s.size_shift : 0));
}

// Returns the offset of a piece of this lane's line, when lines lie along time.
template <class T>
DEVICE int own_piece(int piece) {
    return swizzled(lane_index() * RUN * int(sizeof(T)) + piece * PIECE, sizeof(T));
}

DEVICE char *corner_of(const run_view &s, const Place &at) {
    return s.data + at.row * s.row_bytes + at.token * s.token_bytes + at.channel * s.channel_bytes;
}

// Calls move(unit, offset in the tile, address, present) for this lane's share of a tile, in the
// widest units that the tensor is aligned to. `unit` is a value of a type of that size.
template <class Move>
DEVICE void for_each_unit(const run_view &s, const Place &at, Move move) {
    char *corner = corner_of(s, at);
    const int lines = s.by_time ? at.channels : at.tokens;
    const int line_bytes = (s.by_time ? at.tokens : at.channels) << s.size_shift;
    const int size = 1 << s.size_shift;
    const int misaligned = s.element_pitch != size ? size
                                                   : int(reinterpret_cast<uintptr_t>(corner)) |
                                                         int(s.line_pitch) | line_bytes;

    const auto in_units = [&](auto unit) {
        constexpr int BYTES = sizeof unit;
        constexpr int AT_ONCE = BYTES == 2 ? 8 : 2; // single elements wait in registers
#pragma unroll 1
        for (int first = lane_index() * BYTES; first < RUN * WARP * size;
             first += AT_ONCE * WARP * BYTES)
            UNROLLED (i, AT_ONCE) {
                const int offset = first + i * WARP * BYTES;
                const int line = offset >> s.line_shift;
                const int within = offset - (line << s.line_shift);
                const int64_t along =
                    BYTES > 4 ? within : (within >> s.size_shift) * s.element_pitch;
                move(unit, in_tile(s, offset), corner + line * s.line_pitch + along,
                     line < lines && within < line_bytes);
            }
    };
    // Rows of odd length are common enough to deserve having all their elements in flight at once.
    // This path serves lines of one run, and not the longer lines of the scan's short form.
    const auto in_odd_rows = [&] {
        const int first_line = lane_index() / RUN;
        const int lines_left = lane_index() % RUN < at.tokens ? lines - first_line : 0;
        char *address = corner + first_line * s.line_pitch + lane_index() % RUN * 2;
        UNROLLED (i, RUN) {
            move(uint16_t(), swizzled((i * WARP + lane_index()) * 2, 2), address,
                 2 * i < lines_left);
            address += 2 * s.line_pitch;
        }
    };
    // NOLINTBEGIN(bugprone-branch-clone): the types differ
    if (misaligned % 16 == 0)
        in_units(uint4());
    else if (misaligned % 8 == 0)
        in_units(uint2());
    else if (s.by_time && 1 << s.line_shift == 2 * RUN)
        in_odd_rows();
    else if (misaligned % 4 == 0)
        in_units(uint32_t());
    else
        in_units(uint16_t());
    // NOLINTEND(bugprone-branch-clone)
}

// Starts copying a tile of skewed runs. Four lanes take each line. A lane's lines are eight apart,
// so they all have the same skew.
DEVICE void fetch_skewed(const run_view &s, RunTile &tile, const Place &at) {
    constexpr int AT_ONCE = WARP / 4;
    const int first = lane_index() / 4;
    const char *start = corner_of(s, at) + first * s.line_pitch;
    const int skew = SkewedRun::skew_of(start);
    if (lane_index() % 4 < SkewedRun::PIECES)
        UNROLLED (pass, WARP / AT_ONCE) {
            const int line = first + pass * AT_ONCE;
            reinterpret_cast<SkewedRun *>(&tile)[line].request(lane_index() % 4, start, skew,
                                                               line < at.channels ? at.tokens : 0);
            start += AT_ONCE * s.line_pitch;
        }
}

// Shifts a tile of skewed runs into the usual layout, once it has arrived.
DEVICE void straighten(const run_view &s, RunTile &tile, const Place &at) {
    uint4 line[2];
    reinterpret_cast<const SkewedRun *>(&tile)[lane_index()].read(
        SkewedRun::skew_of(corner_of(s, at) + lane_index() * s.line_pitch), line);
    __syncwarp();
    UNROLLED (piece, 2)
        *reinterpret_cast<uint4 *>(tile.bytes + own_piece<f16>(piece)) = line[piece];
}

// The general copies, which serve partial tiles and odd alignments.
template <bool SKEWS = false>
DEVICE void fetch_any(const run_view *views, RunTile *tiles, int count, Place at) {
#pragma unroll 1
    for (int i = 0; i < count; i++) {
        if (SKEWS && views[i].skews)
            fetch_skewed(views[i], tiles[i], at);
        if (!views[i].data || (SKEWS && views[i].skews))
            continue;
        char *tile = tiles[i].bytes;
        for_each_unit(views[i], at, [&](auto unit, int offset, const char *from, bool present) {
            if constexpr (sizeof unit == 2)
                *reinterpret_cast<uint16_t *>(tile + offset) =
                    present ? __ldg(reinterpret_cast<const uint16_t *>(from)) : 0;
            else
                copy_async_from_line<sizeof unit>(shared_address(tile) + offset, from,
                                                  present ? sizeof unit : 0);
        });
    }
}

DEVICE void flush_any(const run_view *views, const RunTile *tiles, int count, Place at) {
#pragma unroll 1
    for (int i = 0; i < count; i++) {
        if (!views[i].data)
            continue;
        const char *tile = tiles[i].bytes;
        for_each_unit(views[i], at, [&](auto unit, int offset, char *to, bool present) {
            using Unit = decltype(unit);
            if (present)
                *reinterpret_cast<Unit *>(to) = *reinterpret_cast<const Unit *>(tile + offset);
        });
    }
}

// These versions are not inlined, for kernels that have the registers for a call. The main loop
// then fits the instruction cache, which matters most to a warp that is alone on its scheduler.
static __device__ __noinline__ void fetch_apart(const run_view *views, RunTile *tiles, int count,
                                                Place at) {
    fetch_any(views, tiles, count, at);
}

static __device__ __noinline__ void flush_apart(const run_view *views, const RunTile *tiles,
                                                int count, Place at) {
    flush_any(views, tiles, count, at);
}

// Copies the tiles of COUNT tensors along a segment. For whole, aligned tiles, each lane's first
// address is computed once. A kernel with no registers to spare keeps the copier in SHARED memory.
template <int COUNT, bool SHARED = false>
struct TileCopier {
    char *first[COUNT][SHARED ? WARP : 1];
    int whole_runs; // runs before this one take the fast path

    DEVICE void open(const run_view *views, const WarpTask &task) {
        bool aligned = task.channels == WARP;
        UNROLLED (i, COUNT) {
            const run_view &s = views[i];
            const int offset = lane_index() * s.unit;
            char *corner = corner_of(s, task.place(0));
            first[i][SHARED ? lane_index() : 0] = corner + (offset >> s.line_shift) * s.line_pitch +
                                                  (offset & ((1 << s.line_shift) - 1));
            aligned &= !s.data || (s.unit && !(reinterpret_cast<uintptr_t>(corner) & (s.unit - 1)));
        }
        const int whole = aligned ? task.runs - (task.last_tokens < RUN) : 0;
        if constexpr (SHARED)
            share(whole_runs, whole);
        else
            whole_runs = whole;
    }

    // Calls move(unit, passes, tensor, offset in its tile, address, pitch between passes).
    template <class Move>
    DEVICE void for_each_whole_unit(const run_view *views, int run, Move move) const {
        char *addresses[COUNT];
        UNROLLED (i, COUNT)
            addresses[i] = first[i][SHARED ? lane_index() : 0] + run * views[i].run_pitch;
        UNROLLED (i, COUNT) {
            const run_view &s = views[i];
            const auto in_units = [&](auto unit, auto passes) {
                const int offset = in_tile(s, lane_index() * int(sizeof unit));
                move(unit, passes, i, offset, addresses[i], s.pass_pitch);
            };
            if (s.unit == 8)
                in_units(uint2(), std::integral_constant<int, 4>());
            else if (s.size_shift == 2)
                in_units(uint4(), std::integral_constant<int, 4>());
            else if (s.data)
                in_units(uint4(), std::integral_constant<int, 2>());
        }
    }

    // Starts copying a run into the tiles, with zeros past its ends. With SKEWS, call `settle` once
    // it has arrived.
    template <bool SKEWS = false>
    DEVICE void fetch(const run_view *views, RunTile (&tiles)[COUNT], const WarpTask &task,
                      int run) const {
        if (__builtin_expect(run >= whole_runs, false))
            return (SHARED ? fetch_any<SKEWS> : fetch_apart)(views, tiles, COUNT, task.place(run));
        for_each_whole_unit(
            views, run,
            [&](auto unit, auto passes, int i, int offset, const char *from, int64_t pitch) {
                UNROLLED (pass, decltype(passes)::value)
                    copy_async_from_line<sizeof unit>(shared_address(tiles[i].bytes) + offset +
                                                          pass * WARP * sizeof unit,
                                                      from + pass * pitch);
            });
    }

    DEVICE void settle(const run_view *views, RunTile (&tiles)[COUNT], const WarpTask &task,
                       int run) const {
        if (run < whole_runs)
            return;
#pragma unroll 1
        for (int i = 0; i < COUNT; i++)
            if (views[i].skews)
                straighten(views[i], tiles[i], task.place(run));
    }

    // Writes out the tiles that the warp has filled. The stores are marked as streaming, because L2
    // has to keep the rest of the inputs' lines.
    DEVICE void flush(const run_view *views, const RunTile (&tiles)[COUNT], const WarpTask &task,
                      int run) const {
        __syncwarp();
        if (__builtin_expect(run >= whole_runs, false))
            return (SHARED ? flush_any : flush_apart)(views, tiles, COUNT, task.place(run));
        for_each_whole_unit(
            views, run, [&](auto unit, auto passes, int i, int offset, char *to, int64_t pitch) {
                using Unit = decltype(unit);
                Unit units[decltype(passes)::value];
                UNROLLED (pass, decltype(passes)::value)
                    units[pass] =
                        reinterpret_cast<const Unit *>(tiles[i].bytes + offset)[pass * WARP];
                __builtin_assume(__isGlobal(to));
                UNROLLED (pass, decltype(passes)::value)
                    __stcs(reinterpret_cast<Unit *>(to + pass * pitch), units[pass]);
            });
    }
};

// Converts one piece to consecutive floats of a run.
template <class T>
DEVICE void widen_piece(uint4 bits, float *to) {
    const Fragment words = {{bits.x, bits.y, bits.z, bits.w}};
    if constexpr (sizeof(T) == 4) {
        UNROLLED (i, 4)
            to[i] = __uint_as_float(words.pair[i]);
    } else {
        const Accumulator wide = unpack<T>(words);
        UNROLLED (i, 8)
            to[i] = wide.x[i];
    }
}

// Reads this lane's run from a tile whose lines lie along time.
template <class T>
DEVICE void read_line(const RunTile &tile, Run &run) {
    UNROLLED (piece, RUN * sizeof(T) / PIECE)
        widen_piece<T>(*reinterpret_cast<const uint4 *>(tile.bytes + own_piece<T>(piece)),
                       &run[piece * PIECE / int(sizeof(T))]);
}

// Reads this lane's channel from a tile that has arrived.
template <class T>
DEVICE void read_run(const run_view &s, const RunTile &tile, Run &run) {
    if (s.by_time) {
        read_line<T>(tile, run);
    } else {
        UNROLLED (t, RUN)
            run[t] = float(reinterpret_cast<const T *>(tile.bytes)[t * WARP + lane_index()]);
    }
}

// Does the same for a tensor of any type, and gives zeros if the tensor is absent.
DEVICE void read_gradient(const run_view &s, const RunTile &tile, Run &run) {
    if (s.data)
        return with_float_type(s.dtype, [&](auto type) { read_run<decltype(type)>(s, tile, run); });
    UNROLLED (t, RUN)
        run[t] = 0;
}

DEVICE void write_run(const run_view &s, RunTile &tile, const Run &run) {
    if (!s.data)
        return;
    with_float_type(s.dtype, [&](auto type) {
        using T = decltype(type);
        constexpr int WORDS = RUN * sizeof(T) / 4;
        uint32_t words[WORDS];
        UNROLLED (i, WORDS) {
            if constexpr (sizeof(T) == 4)
                words[i] = __float_as_uint(run[i]);
            else
                words[i] = pack_pair<T>(run[2 * i], run[2 * i + 1]);
        }
        if (s.by_time) {
            UNROLLED (piece, WORDS / 4) {
                const uint32_t *w = words + 4 * piece;
                *reinterpret_cast<uint4 *>(tile.bytes + own_piece<T>(piece)) = {w[0], w[1], w[2],
                                                                                w[3]};
            }
            return;
        }
        using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
        UNROLLED (t, RUN)
            reinterpret_cast<Bits *>(tile.bytes)[t * WARP + lane_index()] =
                Bits(sizeof(T) == 4 ? words[t % WORDS] : words[t / 2] >> t % 2 * 16);
    });
}

// Overwrites the elements that lie past the end of the sequence.
DEVICE void drop_padding(int tokens, Run &run, float with = 0) {
    if (tokens == RUN)
        return;
    UNROLLED (t, RUN)
        run[t] = t < tokens ? run[t] : with;
}

// Starts loading a lane's element of a parameter [channels]. It is 0 if the parameter or the
// channel does not exist.
DEVICE PendingLoad request_parameter(const view &v, int channel, bool exists) {
    return request_if(exists, element_at(v, channel, 0, 0), v.dtype);
}

DEVICE float load_parameter(const view &v, int channel, bool exists) {
    return request_parameter(v, channel, exists).value(v.dtype);
}

#endif
