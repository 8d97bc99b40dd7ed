// What both passes of the selective scan share.
//
// A block is one warp, which owns 32 channels of one group over one segment, a channel to a lane.
// It holds a run of tokens in registers, and takes the state's elements through the run one after
// another. Between runs they wait in shared memory, so that one kernel serves every state size.
#ifndef BACKEND_CUDA_SCAN_SELECTIVE_SCAN_CUH
#define BACKEND_CUDA_SCAN_SELECTIVE_SCAN_CUH

#include "backend_cuda/primitives/functions.cuh"
#include "backend_cuda/scan/run_tiles.cuh"
#include "backend_cuda/scan/selective_scan.h"

// A warp's work. Kernels keep it in shared memory, because the loops over the state need every
// register.
struct ScanTask : WarpTask {
    int64_t id;
    int slice;
    int group;

    DEVICE static ScanTask find(const scan_call &c) {
        const int64_t id = block_index() / c.slices;
        const int slice = int(block_index() - id * c.slices);
        const int group = slice / c.group_slices;
        const int within = (slice - group * c.group_slices) * WARP;
        return {of(find_segment(c.sequences, c.split, id), group * c.group_channels + within,
                   c.group_channels - within),
                id, slice, group};
    }

    // Returns this lane's element in one row of an array [rows][channels].
    DEVICE float *in_row(const scan_call &c, float *array, int64_t row) const {
        return array + row * c.channels + channel + lane_index();
    }
};

// What the warp keeps for one element of the state: a run of B and C, and COLUMNS values a lane.
template <int COLUMNS>
struct alignas(PIECE) StateRow {
    float projections[2][RUN];
    float of[COLUMNS][WARP];
    float padding[4]; // spreads the rows over the banks
};

// The columns that both passes have. RATE is A times log2(e).
enum { RATE, STATE };

// The task's part of a matrix [channels, states], which is A or a row of a pool.
struct Matrix {
    char *corner; // if null, it loads as zeros and is not stored
    int64_t channel_stride;
    int64_t state_stride;
    int32_t dtype;
    int channels;
    int states;

    DEVICE Matrix(const scan_call &c, const ScanTask &task, char *origin, const int64_t *strides,
                  int32_t type)
        : corner(origin ? origin + task.channel * strides[0] * float_bytes(type) : nullptr),
          channel_stride(strides[0]), state_stride(strides[1]), dtype(type),
          channels(task.channels), states(c.states) {}

    // Returns whether the matrix is absent, or each channel consists of aligned vec4s of f32.
    DEVICE bool has_vec4s() const {
        const auto bits = reinterpret_cast<uintptr_t>(corner) | 4 * (channel_stride | states);
        return !corner ? states % 4 == 0
                       : dtype == LR_F32 && state_stride == 1 && bits % PIECE == 0;
    }
};

// Each lane reads its own channel, and L1 makes up for the gaps between lanes.
template <class Row, class Convert>
DEVICE void load_column(const Matrix &m, Row *rows, int column, Convert convert) {
    constexpr int AT_ONCE = 4;
    const int bytes = float_bytes(m.dtype);
    const char *from = m.corner + lane_index() * m.channel_stride * bytes;
    const int states = m.corner && lane_index() < m.channels ? m.states : 0;
    if (m.has_vec4s()) {
        Vec4<float> vec4s[SLAB / 4] = {};
        UNROLLED (i, SLAB / 4)
            if (4 * i < states)
                vec4s[i] = reinterpret_cast<const Vec4<float> *>(from)[i];
        UNROLLED (i, SLAB / 4)
            if (4 * i < m.states)
                UNROLLED (k, 4)
                    rows[4 * i + k].of[column][lane_index()] = convert(vec4s[i].x[k]);
        return;
    }
#pragma unroll 1
    for (int first = 0; first < m.states; first += AT_ONCE) {
        PendingLoad cells[AT_ONCE];
        UNROLLED (i, AT_ONCE) {
            cells[i] = request_if(first + i < states, from, m.dtype);
            from += m.state_stride * bytes;
        }
        UNROLLED (i, AT_ONCE)
            if (first + i < m.states)
                rows[first + i].of[column][lane_index()] = convert(cells[i].value(m.dtype));
    }
}

template <class Row>
DEVICE void load_rates(const scan_call &c, const ScanTask &task, Row *rows) {
    load_column(Matrix(c, task, c.A.data, c.A.strides, c.A.dtype), rows, RATE,
                [](float A) { return finite_decay(A * LOG2_E); });
}

DEVICE Matrix state_matrix(const scan_call &c, const ScanTask &task, const view &pool,
                           const index_view &slots) {
    const int64_t row = pool_row(pool, slots, task.segment.sequence);
    return {c, task, row < 0 ? nullptr : element_at(pool, row, 0, 0), pool.strides + 1, pool.dtype};
}

template <class Row>
DEVICE void load_state(const scan_call &c, const ScanTask &task, Row *rows, int column,
                       const view &pool) {
    load_column(state_matrix(c, task, pool, c.sequences.slots_in), rows, column,
                [](float h) { return h; });
}

template <class Row>
DEVICE void store_state(const scan_call &c, const ScanTask &task, Row *rows, int column,
                        const view &pool) {
    const Matrix m = state_matrix(c, task, pool, c.sequences.slots_out);
    __syncwarp();
    const int shift = 32 - __clz(m.states - 1); // log2 of the steps that cover it
    const bool by_state = m.state_stride == 1;  // the lanes go along the adjacent axis
    for (int i = 0; m.corner && i < 1 << shift; i++) {
        const int index = i * WARP + lane_index();
        const int channel = by_state ? index >> shift : lane_index();
        const int n = by_state ? index - (channel << shift) : i;
        const int64_t at = channel * m.channel_stride + n * m.state_stride;
        if (n < m.states && channel < m.channels)
            store_float(m.corner + at * float_bytes(m.dtype), m.dtype, rows[n].of[column][channel]);
    }
}

// Calls step(n) for each element of the slab, unrolled by four.
template <class Step>
DEVICE void for_each_state(const scan_call &c, Step step) {
    int n = 0;
#pragma unroll 1
    for (; n + 4 <= c.states; n += 4)
        UNROLLED (i, 4)
            step(n + i);
#pragma unroll 1
    for (; n < c.states; n++)
        step(n);
}

// Starts copying rows of the workspace into a column, or zeros if they are not `wanted`.
template <class Row>
DEVICE void fetch_column(const scan_call &c, const ScanTask &task, Row *rows, int column,
                         float *array, int64_t first_row, bool wanted = true) {
    const float *from = task.in_row(c, array, first_row);
    for_each_state(c, [&](int n) {
        copy_async<4>(shared_address(&rows[n].of[column][lane_index()]),
                      reinterpret_cast<const char *>(from), wanted && task.lane_exists() ? 4 : 0);
        from += c.channels;
    });
}

// Stores a column as a segment's summary, with the factors by which the segment's steps decay it.
template <class Row>
DEVICE void store_summary(const scan_call &c, const ScanTask &task, const Row *rows, int column,
                          int64_t boundary, float total_step) {
    for (int n = 0; n < c.states && task.lane_exists(); n++) {
        *task.in_row(c, c.boundaries, 2 * boundary * c.states + n) =
            rows[n].of[column][lane_index()];
        *task.in_row(c, c.boundaries, (2 * boundary + 1) * c.states + n) =
            power_of_two(total_step * rows[n].of[RATE][lane_index()]);
    }
}

// Reads a run of B or C, which is the same for every lane.
DEVICE void read_projection(const float *row, Run &run) {
    UNROLLED (i, RUN / 4) {
        const float4 reference = reinterpret_cast<const float4 *>(row)[i];
        memcpy(run + 4 * i, &reference, sizeof reference);
    }
}

// Turns dt into step sizes. Past the end of the sequence they are 0, which leaves the state
// unchanged.
DEVICE void make_steps(const scan_call &c, float bias, int tokens, Run &step) {
    UNROLLED (t, RUN)
        step[t] += bias;
    if (c.softplus) {
        UNROLLED (t, RUN)
            step[t] = softplus(step[t]);
    }
    drop_padding(tokens, step);
}

// Turns the gradients of the step sizes into those of dt.
DEVICE void through_steps(const scan_call &c, const Run &step, int tokens, Run &d_step) {
    if (c.softplus) {
        UNROLLED (t, RUN)
            d_step[t] *= softplus_slope(step[t]);
    }
    drop_padding(tokens, d_step);
}

DEVICE float sum_of(const Run &run) {
    float sum = 0;
    UNROLLED (t, RUN)
        sum += run[t];
    return sum;
}

#endif
