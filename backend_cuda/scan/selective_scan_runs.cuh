// The selective scan's input and output pipelines, which move runs between global memory and a
// warp.
#ifndef BACKEND_CUDA_SCAN_SELECTIVE_SCAN_RUNS_CUH
#define BACKEND_CUDA_SCAN_SELECTIVE_SCAN_RUNS_CUH

#include "backend_cuda/scan/selective_scan.cuh"

// Moves a run of B and C into the StateRows. Half of the lanes take each tensor, and each lane
// takes one line along its adjacent axis: one token's states, or one state's tokens. With a single
// state element, a lane takes one element.
template <class T, bool SKEWS>
struct Projections {
    static constexpr int IN_PIECE = PIECE / sizeof(T);
    static constexpr int PIECES = RUN / IN_PIECE;
    static constexpr int SKEWED = 0; // a value of `alignment`

    union {
        uint4 lines[PIECES][WARP];
        SkewedRun skewed[SKEWS ? WARP : 1];
    };
    // The start of each lane's line, in the segment's first run.
    const char *first[WARP];
    int alignment;

    DEVICE static const view &own_view(const scan_call &c) {
        return lane_index() < RUN ? c.B : c.C;
    }

    DEVICE static bool lines_are_tokens(const scan_call &c) {
        return c.B.strides[1] != 1 || c.states == 1;
    }

    DEVICE static int64_t line_step(const scan_call &c) {
        return own_view(c).strides[lines_are_tokens(c) ? 3 : 1];
    }

    DEVICE void open(const scan_call &c, const ScanTask &task) {
        const int own = lane_index() % RUN;
        const span &tokens = task.segment.tokens;
        const char *line =
            element_at(own_view(c), tokens.row, tokens.begin + (lines_are_tokens(c) ? own : 0),
                       task.group, lines_are_tokens(c) ? 0 : own);
        const unsigned bits =
            __reduce_or_sync(ALL_LANES, unsigned(reinterpret_cast<uintptr_t>(line)) |
                                            (line_step(c) == 1 ? PIECE : 1));
        first[lane_index()] = line;
        const bool skews =
            SKEWS && bits % 8 && bits % 2 == 0 &&
            __all_sync(ALL_LANES, line - SkewedRun::skew_of(line) >= own_view(c).data);
        share(alignment, skews ? SKEWED : int(bits & -bits));
    }

    DEVICE void gather(const char *from, int64_t step, int count) {
#pragma unroll 2
        for (int piece = 0; piece < PIECES; piece++) {
            uint32_t words[4] = {};
            UNROLLED (i, IN_PIECE)
                words[i * 4 / IN_PIECE] |= load_if<sizeof(T)>(i < count, from + i * step)
                                           << (i * 8 * sizeof(T) % 32);
            lines[piece][lane_index()] = {words[0], words[1], words[2], words[3]};
            from += IN_PIECE * step;
            count -= IN_PIECE;
        }
    }

    // Starts loading a run. With a single state element it returns this lane's element, which
    // `distribute` takes.
    DEVICE uint32_t request(const scan_call &c, const WarpTask &task, int run) {
        const int64_t stride = lane_index() < RUN ? c.B.strides[1] : c.C.strides[1];
        const char *from = first[lane_index()] + run * (stride * RUN * int64_t(sizeof(T)));
        const int own = lane_index() % RUN;
        const int tokens = task.tokens(run);
        if (c.states > 1) {
            const int count =
                lines_are_tokens(c) ? (own < tokens ? c.states : 0) : (own < c.states ? tokens : 0);
            const auto copy = [&](int in_units) {
                UNROLLED (piece, PIECES)
                    copy_piece(shared_address(&lines[piece][lane_index()]), from + piece * PIECE,
                               min(max(count * int(sizeof(T)) - piece * PIECE, 0), PIECE),
                               in_units);
            };
            if (alignment == PIECE)
                copy(PIECE);
            else if (alignment == 8)
                copy(8);
            else if (SKEWS && alignment == SKEWED)
                UNROLLED (piece, SkewedRun::PIECES)
                    skewed[lane_index()].request(piece, from, SkewedRun::skew_of(from), count);
            else
                gather(from, line_step(c) * int64_t(sizeof(T)), count);
        }
        return load_if<sizeof(T)>(c.states == 1 && own < tokens, from);
    }

    // Runs lie a whole number of pieces apart, so all have the first one's skew.
    DEVICE void read_line(uint4 (&pieces)[PIECES]) const {
        if constexpr (SKEWS)
            if (alignment == SKEWED)
                return skewed[lane_index()].read(SkewedRun::skew_of(first[lane_index()]), pieces);
        UNROLLED (piece, PIECES)
            pieces[piece] = lines[piece][lane_index()];
    }

    template <class Row>
    DEVICE void distribute(const scan_call &c, Row *rows, uint32_t element) const {
        const int own = lane_index() % RUN;
        const int which = lane_index() / RUN;
        if (c.states == 1) {
            T value;
            memcpy(static_cast<void *>(&value), &element, sizeof value);
            rows[0].projections[which][own] = float(value);
        } else {
            Run line;
            uint4 pieces[PIECES];
            read_line(pieces);
            UNROLLED (piece, PIECES)
                widen_piece<T>(pieces[piece], line + piece * IN_PIECE);
            if (lines_are_tokens(c)) {
                UNROLLED (n, SLAB)
                    if (n < c.states)
                        rows[n].projections[which][own] = line[n];
            } else if (own < c.states) {
                UNROLLED (i, RUN / 4)
                    reinterpret_cast<float4 *>(rows[own].projections[which])[i] = {
                        line[4 * i], line[4 * i + 1], line[4 * i + 2], line[4 * i + 3]};
            }
        }
        __syncwarp();
    }
};

// A task and the COUNT run tiles that it reads, in shared memory. The code for skewed runs slows
// aligned ones by a tenth, so it has kernel instances of its own.
template <class T, int COUNT, bool SKEWS>
struct Source {
    RunTile tiles[COUNT];
    ScanTask task;
    TileCopier<COUNT, true> copier;
    Projections<T, SKEWS> projections;

    DEVICE void open(const scan_call &c) {
        copier.open(c.inputs, task);
        projections.open(c, task);
    }

    DEVICE uint32_t request(const scan_call &c, int run) {
        copier.template fetch<SKEWS>(c.inputs, tiles, task, run);
        return projections.request(c, task, run);
    }

    DEVICE void wait(const scan_call &c, int run) {
        wait_all_copies();
        if (SKEWS)
            copier.settle(c.inputs, tiles, task, run);
    }

    DEVICE void read(const scan_call &c, int input, Run &run) const {
        read_run<T>(c.inputs[input], tiles[input], run);
    }
};

// Calls action(type, skews) for the kernels that suit a call.
template <class Action>
auto with_source(const scan_call &c, Action action) {
    return with_float_type(c.B.dtype, [&](auto type) {
        if constexpr (sizeof type == 2)
            if (c.skews)
                return action(type, std::true_type());
        return action(type, std::false_type());
    });
}

// Adds the earlier slabs' share of an output. Unless this is the last slab, it also stores the sum
// for the next.
DEVICE void add_slabs(const scan_call &c, const ScanTask &task, int index, int output, Run &run) {
    auto *slab_sums = reinterpret_cast<char *>(task.in_row(
        c, c.slab_sums, output * c.tokens + task.segment.number + int64_t(index) * RUN));
    const int64_t pitch = c.channels * int64_t(sizeof(float));
    const int tokens = task.lane_exists() && c.outputs[output].data ? task.tokens(index) : 0;
    UNROLLED (t, RUN)
        run[t] += __uint_as_float(load_if<4>(t < tokens && !c.first_slab, slab_sums + t * pitch));
    UNROLLED (t, RUN)
        store_if<4>(t < tokens && !c.last_slab, slab_sums + t * pitch, __float_as_uint(run[t]));
}

// The COUNT tensors that a task writes, which take turns in one tile.
template <int COUNT>
struct Sink {
    RunTile tile[1];
    TileCopier<1, true> copiers[COUNT];

    DEVICE void open(const scan_call &c, const ScanTask &task) {
#pragma unroll 1
        for (int i = 0; i < COUNT; i++)
            copiers[i].open(&c.outputs[i], task);
    }

    DEVICE void emit(const scan_call &c, const ScanTask &task, int index, int output, Run &run) {
        if (__builtin_expect(!(c.first_slab && c.last_slab), false))
            add_slabs(c, task, index, output, run);
        if (!c.last_slab || !c.outputs[output].data)
            return;
        __syncwarp();
        write_run(c.outputs[output], tile[0], run);
        copiers[output].flush(&c.outputs[output], tile, task, index);
    }
};

#endif
