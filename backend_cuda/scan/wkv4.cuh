// What both passes of wkv4 share. A block is one warp, which owns 32 channels over one segment,
// with a channel to each lane, and keeps STAGES runs in flight from memory.
//
// The running maximum is never accumulated. It is held as the key that set it and that key's age,
// so max = key + age log_decay does not drift, and no key is so large that the decay vanishes
// beside it.
#ifndef BACKEND_CUDA_SCAN_WKV4_CUH
#define BACKEND_CUDA_SCAN_WKV4_CUH

#include "backend_cuda/primitives/functions.cuh"
#include "backend_cuda/scan/run_tiles.cuh"
#include "backend_cuda/scan/wkv4.h"

struct alignas(WKV_STATE_FLOATS * sizeof(float)) Sums {
    float num = 0;
    float den = 0;
    float key = -INFINITY;
    float age = 0;
};

// Two weights in the ratio exp(lead), of which the larger is 1.
struct Weights {
    float past;
    float now;

    Weights() = default;

    DEVICE explicit Weights(float lead) {
        const float smaller = exponential(-fabsf(lead));
        past = lead < 0 ? smaller : 1;
        now = lead < 0 ? 1 : smaller;
    }
};

// Advances the sums over the `tokens` that follow, whose own sums are `later`.
DEVICE Weights merge(Sums &s, const Sums &later, float tokens, float log_decay) {
    const float age = s.age + tokens;
    const float lead = fmaf(age - later.age, log_decay, s.key - later.key);
    const Weights w(lead);
    s = {fmaf(w.past, s.num, w.now * later.num), fmaf(w.past, s.den, w.now * later.den),
         lead < 0 ? later.key : s.key, lead < 0 ? later.age : age};
    return w;
}

struct WkvTask : WarpTask {
    int64_t id;
    int own; // this lane's channel
    float log_decay;
    float bonus;

    DEVICE explicit WkvTask(const wkv_call &c) : id(block_index() / c.slices) {
        const int first = int(block_index() - id * c.slices) * WARP;
        WarpTask::operator=(of(find_segment(c.sequences, c.split, id), first, c.channels - first));
        own = channel + lane_index();
        log_decay = finite_decay(load_parameter(c.log_decay, own, lane_exists()));
        bonus = load_parameter(c.bonus, own, lane_exists());
    }

    DEVICE Sums *in_row(const wkv_call &c, float *array, int64_t row) const {
        return reinterpret_cast<Sums *>(array) + row * c.channels + own;
    }

    DEVICE Weights step(Sums &s, float k, float v) const {
        return merge(s, {v, 1, k, 0}, 1, log_decay);
    }

    // Returns the weights that the sums and the token itself have in its output.
    DEVICE Weights read(const Sums &s, float k) const {
        return Weights(fmaf(s.age, log_decay, s.key - k) - bonus);
    }

    // Returns this lane's num in its sequence's row of a pool, or null if there is none.
    DEVICE char *in_pool(const view &pool, const index_view &slots) const {
        const int64_t row = pool_row(pool, slots, segment.sequence);
        return row >= 0 && lane_exists() ? element_at(pool, row, 0, own) : nullptr;
    }

    DEVICE float3 load_rows(const view &pool, const index_view &slots) const {
        const char *from = in_pool(pool, slots);
        const int64_t pitch = pool.strides[1] * float_bytes(pool.dtype);
        PendingLoad rows[3];
        UNROLLED (row, 3)
            rows[row] = request_if(from != nullptr, from + row * pitch, pool.dtype);
        return {rows[0].value(pool.dtype), rows[1].value(pool.dtype), rows[2].value(pool.dtype)};
    }

    DEVICE void store_rows(const view &pool, const index_view &slots,
                           const float (&rows)[3]) const {
        char *to = in_pool(pool, slots);
        UNROLLED (row, 3)
            if (to)
                store_float(to + row * pool.strides[1] * float_bytes(pool.dtype), pool.dtype,
                            rows[row]);
    }

    DEVICE Sums load_state(const wkv_call &c) const {
        const float3 rows = load_rows(c.state_in, c.sequences.slots_in);
        return rows.y == 0 ? Sums() : Sums{rows.x, rows.y, rows.z, 0};
    }

    // Rounds the maximum to a float, and returns the factor on num and den that makes up for it.
    // docs/ops.md says how den is kept in range.
    DEVICE float round_max(const Sums &s, float &max) const {
        max = s.den == 0 ? 0 : s.key;
        if (s.age == 0)
            return 1;
        const float log_den = logf(fabsf(s.den));
        max = s.key + fmaf(s.age, log_decay, fabsf(log_den) > 20 ? log_den : 0);
        return expf(fminf(fmaxf(fmaf(s.age, log_decay, s.key - max), -40 - log_den), 40 - log_den));
    }
};

// A ring of STAGES pipeline stages, each with one run of the first COUNT inputs.
template <class T, int STAGES, int COUNT>
struct RunQueue {
    const wkv_call &c;
    const WarpTask &task;
    RunTile (&tiles)[STAGES][COUNT];
    TileCopier<COUNT> copier;
    int stage = 0;

    // Starts loading the runs from `first` on, upwards or downwards.
    DEVICE RunQueue(const wkv_call &call, const WarpTask &own, RunTile (&shared)[STAGES][COUNT],
                    int first, int direction)
        : c(call), task(own), tiles(shared) {
        copier.open(c.inputs, task);
#pragma unroll 1
        for (int i = 0; i < STAGES; i++)
            fetch(first + i * direction);
    }

    DEVICE void fetch(int run) {
        if (run >= 0 && run < task.runs)
            copier.fetch(c.inputs, tiles[stage], task, run);
        commit_copies();
        stage = stage + 1 == STAGES ? 0 : stage + 1;
    }

    // Waits for the oldest run, and starts loading run `next` in its place. Past the end of the
    // sequence k is -inf, which changes nothing but the age.
    DEVICE void take(int tokens, Run (&runs)[COUNT], int next) {
        wait_copies<STAGES - 1>();
        __syncwarp();
        read_run<T>(c.inputs[WKV_K], tiles[stage][WKV_K], runs[WKV_K]);
        read_run<T>(c.inputs[WKV_V], tiles[stage][WKV_V], runs[WKV_V]);
        if constexpr (COUNT > WKV_D_OUT)
            read_gradient(c.inputs[WKV_D_OUT], tiles[stage][WKV_D_OUT], runs[WKV_D_OUT]);
        drop_padding(tokens, runs[WKV_K], -INFINITY);
        __syncwarp();
        fetch(next);
    }
};

#endif
