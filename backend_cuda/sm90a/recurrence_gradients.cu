// Gradients, on Hopper. See ops/recurrence_slices.cuh and ops/recurrence_sums.cuh.
//
// A block takes one task. Two warpgroups sum, and a third keeps the stages filled. A loop over
// tasks would keep memory busier, but the compiler then spills.
#include "backend_cuda/ops/recurrence_sums.cuh"
#include "backend_cuda/sm90a/warpgroup.cuh"

namespace {

constexpr int THREADS = SUMMING_THREADS + GROUP_THREADS;
constexpr int LOADING_REGISTERS = 40;

// With a whole slab, a half's sums are those of a warpgroup's products.
template <class S>
struct GroupSums : HeadSums<S> {
    using Base = HeadSums<S>;
    using T = typename S::T;
    using Base::by_out, Base::by_u, Base::by_w, Base::first_block, Base::i, Base::row;
    static constexpr bool PARKS = S::CORRECTS;

    DEVICE void pin_sums() {
        pin(by_out[0]);
        pin(by_u[0]);
        pin(row);
        if (S::CORRECTS)
            pin(by_w[0]);
    }

    DEVICE void add_slice(const typename S::Stage &stage, bool first_slab) {
        Fragment d_out[S::STRIPS];
        Fragment u[S::STRIPS];
        Fragment w[S::STRIPS];
        Fragment left[S::STRIPS];
        UNROLLED (m, S::STRIPS) {
            d_out[m] = stage.d_out.template load<LEFT>(i, m);
            u[m] = Base::template load_u<LEFT>(stage, i, m);
            w[m] = Base::load_w(stage, m);
        }
        UNROLLED (m, S::STRIPS) {
            left[m] = S::CORRECTS && Base::half ? w[m] : d_out[m];
            pin(left[m]);
        }
        pin_sums();
        open_product();
        UNROLLED (m, S::STRIPS) {
            start_step<T, PLAIN>(by_out[0], d_out[m], describe(stage.state[m][first_block]));
            start_step<T, PLAIN>(by_u[0], u[m], describe(stage.d_state[m][first_block]));
            if constexpr (S::CORRECTS) {
                start_step<T, PLAIN>(by_w[0], w[m], describe(stage.state[m][first_block]));
                start_step<T, PLAIN>(row, left[m], describe(stage.u[m][0]));
            } else {
                constexpr int EIGHT_ROWS = 8 * S::SLICE * sizeof(T);
                start_step<T, TRANSPOSED>(row, left[m],
                                          describe(stage.v.bytes + m * BLOCK * sizeof(T),
                                                   IN_64_BYTES, EIGHT_ROWS, EIGHT_ROWS));
            }
        }
        close_product();
        UNROLLED (m, S::STRIPS)
            Base::add_dots(stage, m, w[m], first_slab);
        await_product<0>(row);
        pin_sums();
    }
};

template <class S>
struct Memory {
    using Head = std::conditional_t<S::SLAB == 2 * PANEL, GroupSums<S>, HeadSums<S>>;
    using Parking = ParkedSum[Head::PARKS ? SUMMING_WARPS * PANEL_BLOCKS : 1];
    static constexpr int FIXED_BYTES = sizeof(typename S::Shared) + sizeof(Parking) + 512;
    static constexpr int STAGES = (SM90A_SHARED_BYTES - FIXED_BYTES) / sizeof(typename S::Stage);

    typename S::Stage stages[STAGES];
    typename S::Shared shared;
    Parking parked;
    Task task; // here, it takes no registers
    Signal filled[STAGES];
    Signal spent[STAGES];
};

// Calls `work(head, slice, turn)` for each of a task's slices, and returns the last one's stage.
template <class S, class Work>
DEVICE int for_each_slice(const recurrence_call &c, const Task &task, Work work) {
    Turn<Memory<S>::STAGES> turn;
#pragma unroll 1
    for (int head = task.first_head, slice = 0;; turn.advance()) {
        work(head, slice, turn);
        slice = next_stage(slice, S::slices(c));
        if (slice == 0 && ++head == task.first_head + task.heads)
            return turn.stage;
    }
}

// q and k go with the first slice that needs them.
template <class S>
DEVICE void load(const recurrence_call &c, const Task &task, Memory<S> &memory) {
    const int own = warp_index() - SUMMING_WARPS;
    for_each_slice<S>(c, task, [&](int head, int slice, auto turn) {
        if (turn.round)
            memory.spent[turn.stage].await(turn.round - 1);
#pragma unroll 1
        for (int part = own; part < SUMMING_WARPS; part += GROUP_WARPS)
            start_part<S>(c, task, head, slice, part, memory.stages[turn.stage]);
        if (head == task.first_head && slice + 1 == S::slices(c))
            start_keys<S, GROUP_THREADS>(c, task, memory.shared,
                                         int(threadIdx.x) - SUMMING_THREADS);
        memory.filled[turn.stage].arrive_with_copies();
    });
    await_all_copies();
}

template <class S>
DEVICE void sum(const recurrence_call &c, const Task &task, Memory<S> &memory) {
    using Head = typename Memory<S>::Head;
    SummingWarp<S, Head> warp(c, task, memory.shared,
                              memory.parked + Head::PARKS * warp_index() * PANEL_BLOCKS);
    const int last = for_each_slice<S>(c, task, [&](int head, int slice, auto turn) {
        memory.filled[turn.stage].await(turn.round);
        expose_to_products();
        warp.take(head, slice, memory.stages[turn.stage]);
        memory.spent[turn.stage].arrive();
    });
    warp.finish(memory.stages[last]);
}

template <class S>
__global__ void __launch_bounds__(THREADS, 1)
    sm90a_gradients_kernel(const __grid_constant__ recurrence_call c) {
    extern __shared__ __align__(alignof(Panel)) char bytes[];
    auto &memory = *reinterpret_cast<Memory<S> *>(bytes);
    const Task &task = memory.task;
    if (threadIdx.x == WARP)
        memory.task = find_task(c, blockIdx.x);
    if (threadIdx.x < Memory<S>::STAGES) {
        memory.filled[threadIdx.x].expect(GROUP_THREADS);
        memory.spent[threadIdx.x].expect(SUMMING_THREADS);
    }
    meet();
    if (task.tokens.begin == task.tokens.end) {
        clear_skips(c, task);
        return;
    }
    if (warp_index() < SUMMING_WARPS) {
        grow_to<spare_registers(THREADS, LOADING_REGISTERS) / 2>();
        sum(c, task, memory);
    } else {
        shrink_to<LOADING_REGISTERS>();
        load(c, task, memory);
    }
}

} // namespace

cudaError_t launch_recurrence_gradients_sm90a(const recurrence_call *c, cudaStream_t stream) {
    return with_narrow_slices(*c, [&](auto shape) {
        using S = decltype(shape);
        static_assert(sizeof(Memory<S>) <= SM90A_SHARED_BYTES);
        return launch(sm90a_gradients_kernel<S>, count_tasks(*c), THREADS, sizeof(Memory<S>),
                      stream, *c);
    });
}
