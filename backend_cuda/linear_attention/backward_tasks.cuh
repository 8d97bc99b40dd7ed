// The tasks of the gradient kernel, and how their data gets to shared memory.
//
// A task is one chunk, a slab of the keys, and a share of the heads that have the same q and k.
// Every result is a sum over keys, so slabs are independent. A task goes through each head's
// columns one slice at a time. It reads S, dS, dO, v, u, w, q and k once, and writes dq and dk.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_BACKWARD_TASKS_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_BACKWARD_TASKS_CUH

#include "backend_cuda/linear_attention/backward_terms.cuh"
#include "backend_cuda/primitives/stored.cuh"

template <class T_, int SLAB_, bool DELTA_RULE_>
struct SliceShape {
    using T = T_;
    static constexpr int SLAB = SLAB_;
    static constexpr bool DELTA_RULE = DELTA_RULE_;
    static constexpr int SLICE = IS_F32<T> ? BACKWARD_TF32X3_SLICE : BACKWARD_SLICE;
    static constexpr int STRIPS = SLICE / BLOCK;
    static constexpr int TRIANGLES = DELTA_RULE ? 2 : 1;

    // A pipeline stage, which holds one slice of one head.
    struct PlainStage {
        TileOf<T, CHUNK, SLICE> d_out;
        TileOf<T, CHUNK, SLICE> v;
        Stored<T> state[STRIPS][SLAB / BLOCK];
        Stored<T> d_state[STRIPS][SLAB / BLOCK];
        Gates gates; // only with the head's last slice
    };

    struct DeltaRuleStage : PlainStage {
        Stored<T> w[STRIPS][CHUNK_BLOCKS];
        Stored<T> u[STRIPS][CHUNK_BLOCKS];
    };

    using Stage = std::conditional_t<DELTA_RULE, DeltaRuleStage, PlainStage>;

    struct alignas(128) Shared {
        TileOf<T, CHUNK, SLAB> q;
        TileOf<T, CHUNK, SLAB> k;
        Stored<T> grams[TRIANGLES][TRIANGLE];    // Q K^T and K K^T
        Stored<float> sums[TRIANGLES][TRIANGLE]; // of M and N
        TermParts parts;
    };

    static __host__ DEVICE int slices(const attention_call &c) {
        return int(c.checkpoints.strips) / STRIPS;
    }
};

// Calls `action` with the SliceShape of a call whose activations have 16 bits.
template <class Action>
cudaError_t with_narrow_slices(const attention_call &c, Action action) {
    return with_narrow_type(c.args.q.dtype, [&](auto type) {
        using T = decltype(type);
        if (c.keys == MIN_TILE_KEYS)
            return c.delta_rule ? action(SliceShape<T, MIN_TILE_KEYS, true>())
                                : action(SliceShape<T, MIN_TILE_KEYS, false>());
        return c.delta_rule ? action(SliceShape<T, BACKWARD_SLAB, true>())
                            : action(SliceShape<T, BACKWARD_SLAB, false>());
    });
}

struct Task {
    span tokens;
    int64_t chunk;
    int key_head;
    int slab;
    int share;
    int first_head;
    int heads;
};

// Each task has terms in the workspace, so no device has the memory to overflow this count.
__host__ DEVICE unsigned count_tasks(const attention_call &c) {
    return unsigned(c.work.chunk_bound * (c.heads / c.group) * c.shares * c.slabs);
}

DEVICE Task find_task(const attention_call &c, unsigned item) {
    Task task;
    unsigned rest = item;
    task.slab = int(rest % c.slabs);
    rest /= c.slabs;
    task.share = int(rest % c.shares);
    rest /= c.shares;
    task.key_head = int(rest % (c.heads / c.group));
    task.chunk = rest / (c.heads / c.group);
    task.tokens = chunk_at(c.sequences, c.work, unsigned(task.chunk));
    const int first = int(int64_t(task.share) * c.group / c.shares);
    task.first_head = task.key_head * c.group + first;
    task.heads = int(int64_t(task.share + 1) * c.group / c.shares) - first;
    return task;
}

template <class S, int THREADS>
DEVICE void start_keys(const attention_call &c, const Task &task, typename S::Shared &to,
                       int thread) {
    using T = typename S::T;
    const int key = task.slab * S::SLAB;
    fill_tile<T, THREADS>(to.q, c.args.q, task.tokens, task.key_head, key, c.key_dim, thread);
    fill_tile<T, THREADS>(to.k, c.args.k, task.tokens, task.key_head, key, c.key_dim, thread);
}

// Has one warp start copying one of a slice's SUMMING_WARPS parts. Computing an array's address
// takes longer than issuing its copies, so no two warps share an array.
template <class S>
DEVICE void start_part(const attention_call &c, const Task &task, int head, int slice, int part,
                       typename S::Stage &to) {
    enum { FIRST_STATE, SECOND_STATE, D_OUT, U, FIRST_D_STATE, SECOND_D_STATE, V, W };
    using T = typename S::T;
    const int lane = lane_index();
    const bool later = part >= FIRST_D_STATE;
    const int kind = part % FIRST_D_STATE;
    const auto strip = [&](void *array, int m, int blocks) {
        return stored_strip<T>(c, array, task.chunk, head, slice * S::STRIPS + m, blocks);
    };
    if (kind < S::STRIPS)
        copy_bytes<sizeof to.state[0], WARP>(
            later ? to.d_state[kind] : to.state[kind],
            strip(later ? c.d_states : c.checkpoints.states, kind, c.keys / BLOCK) +
                task.slab * (S::SLAB / BLOCK),
            lane);
    if (kind == D_OUT)
        fill_tile<T, WARP>(later ? to.v : to.d_out, later ? c.args.v : c.grads.out, task.tokens,
                           head, slice * S::SLICE, c.value_dim, lane);
    if constexpr (S::DELTA_RULE)
        if (kind == U)
            copy_bytes<sizeof to.u, WARP>(
                later ? to.w : to.u, strip(later ? c.w : c.checkpoints.u, 0, CHUNK_BLOCKS), lane);
    if (part == U && slice + 1 == S::slices(c))
        copy_bytes<sizeof(Gates), WARP>(&to.gates, &gates_of(c, task.chunk, head), lane);
}

#endif
