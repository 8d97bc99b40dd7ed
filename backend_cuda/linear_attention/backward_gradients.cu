// The gradient kernel on sm_80. A block takes one task, and its warps both load and compute.
// backward_tasks.cuh describes the tasks, and backward_gradients.cuh the arithmetic.
#include "backend_cuda/linear_attention/backward_gradients.cuh"

namespace {

template <class S>
DEVICE void run_task(const attention_call &c, const Task &task, int stages) {
    extern __shared__ __align__(128) char memory[];
    auto &shared = *reinterpret_cast<typename S::Shared *>(memory);
    auto *stage_at = reinterpret_cast<typename S::Stage *>(&shared + 1);
    if (task.tokens.begin == task.tokens.end) {
        clear_skips<SUMMING_THREADS>(c, task);
        return;
    }
    start_keys<S, SUMMING_THREADS>(c, task, shared, int(threadIdx.x));

    SummingWarp<S> warp(c, task, shared);
    const int part = warp_index();
    const int slices = S::slices(c);
    const int steps = task.heads * slices;
    run_stages(
        steps, stages,
        [&](int step, int at) {
            start_part<S>(c, task, task.first_head + step / slices, step % slices, part,
                          stage_at[at]);
        },
        [&](int step, int at) {
            warp.take(task.first_head + step / slices, step % slices, stage_at[at]);
        });
    warp.finish(stage_at[(steps - 1) % stages]);
}

template <class S>
__global__ void __launch_bounds__(SUMMING_THREADS, 1)
    gradients_kernel(const __grid_constant__ attention_call c, int stages) {
    if constexpr (!IS_F32<typename S::T>) {
        run_task<S>(c, find_task(c, blockIdx.x), stages);
    } else if (holds(c.work.condition)) {
#pragma unroll 1
        for (unsigned item = blockIdx.x; item < count_tasks(c); item += gridDim.x) {
            run_task<S>(c, find_task(c, item), stages);
            __syncthreads();
        }
    }
}

} // namespace

cudaError_t launch_backward_gradients(const attention_call *c, cudaStream_t stream) {
    const auto start = [&](auto shape) {
        using S = decltype(shape);
        constexpr int FIXED = sizeof(typename S::Shared);
        constexpr int EACH = sizeof(typename S::Stage);
        static_assert(FIXED + EACH <= 99 * 1024);
        const int stages = int(min64((c->shared_bytes - FIXED) / EACH, MOST_STAGES));
        return launch(
            gradients_kernel<S>,
            unsigned(blocks_for(count_tasks(*c), c->work.condition, c->work.costs.multiprocessors)),
            SUMMING_THREADS, FIXED + stages * EACH, stream, *c, stages);
    };
    if (!c->tf32x3)
        return with_narrow_slices(*c, start);
    return c->delta_rule ? start(SliceShape<float, BACKWARD_TF32X3_SLAB, true>())
                         : start(SliceShape<float, BACKWARD_TF32X3_SLAB, false>());
}
