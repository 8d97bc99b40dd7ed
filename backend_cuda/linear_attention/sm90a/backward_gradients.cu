// The gradient kernel on Hopper. ../backward_tasks.cuh describes the tasks, and
// ../backward_gradients.cuh and backward_gradients_ssd.cuh the arithmetic.
//
// A persistent block has two consumer warpgroups and one producer, which loads the next task's
// first slices while the consumers finish dq and dk. The consumers fill the register file, so two
// warps share a scheduler and cannot hide each other's stalls, which is the limit.
#define RELOADED_LANES

#include "backend_cuda/linear_attention/sm90a/backward_gradients_ssd.cuh"

namespace {

constexpr int THREADS = SUMMING_THREADS + GROUP_THREADS;
constexpr int PRODUCER_REGISTERS = 40;

// The delta rule with a whole slab. Each half's sums are the accumulators of one warpgroup's wgmma.
template <class S>
struct GroupSums : HeadSums<S> {
    using Base = HeadSums<S>;
    using T = typename S::T;
    using Base::by_out, Base::by_u, Base::by_w, Base::first_block, Base::i, Base::row;
    static constexpr bool SPILLS_DQ = true;

    DEVICE void pin_sums() {
        pin(by_out[0]);
        pin(by_u[0]);
        pin(row);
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
            left[m] = Base::half ? w[m] : d_out[m];
            pin(left[m]);
        }
        pin_sums();
        wgmma_fence();
        UNROLLED (m, S::STRIPS) {
            issue_wgmma<T, PLAIN>(by_out[0], d_out[m], describe(stage.state[m][first_block]));
            issue_wgmma<T, PLAIN>(by_u[0], u[m], describe(stage.d_state[m][first_block]));
            issue_wgmma<T, PLAIN>(by_w[0], w[m], describe(stage.state[m][first_block]));
            issue_wgmma<T, PLAIN>(row, left[m], describe(stage.u[m][0]));
        }
        wgmma_commit();
        UNROLLED (m, S::STRIPS)
            Base::add_dots(stage, m, w[m], first_slab);
        wait_gemm<0>(row);
        pin_sums();
    }
};

// Chooses a shape's summing warps, and the shared memory that they need for themselves.
template <class S, bool WHOLE_SLAB = S::SLAB == 2 * PANEL, bool DELTA_RULE = S::DELTA_RULE>
struct Summing {
    DEVICE auto begin(const attention_call &c, const Task &task, typename S::Shared &shared) {
        return SummingWarp<S>(c, task, shared);
    }
};

template <class S>
struct Summing<S, true, true> {
    LaneOrderedSum spilled[SUMMING_WARPS][PANEL_BLOCKS];

    DEVICE auto begin(const attention_call &c, const Task &task, typename S::Shared &shared) {
        return SummingWarp<S, GroupSums<S>>(c, task, shared, spilled[warp_index()]);
    }
};

template <class S>
struct Summing<S, true, false> {
    TermParts parts;

    DEVICE auto begin(const attention_call &c, const Task &task, typename S::Shared &shared) {
        return SsdSummingWarp<S>(c, task, shared, parts);
    }
};

template <class S>
struct Memory {
    static constexpr int FIXED_BYTES =
        sizeof(typename S::Shared) + sizeof(Summing<S>) + 512 + alignof(Panel);
    static constexpr int STAGES = (SM90A_SHARED_BYTES - FIXED_BYTES) / sizeof(typename S::Stage);

    typename S::Stage stages[STAGES];
    typename S::Shared shared;
    Summing<S> summing;
    Task tasks[2]; // this one and the next, kept here so that they take no registers
    Mbarrier full[STAGES];
    Mbarrier empty[STAGES];
    Mbarrier finished; // the consumers have done with a task's q and k
};

template <class S>
class Pipeline {
    const attention_call &c;
    Memory<S> &memory;
    PipelineState<Memory<S>::STAGES> position;

    // Calls `work(head, slice, is_last)` for each of a task's slices, and stops at the last one's
    // stage.
    template <class Work>
    DEVICE void for_each_slice(const Task &task, Work work) {
#pragma unroll 1
        for (int head = task.first_head, slice = 0;; position.advance()) {
            const int next = next_stage(slice, S::slices(c));
            const bool is_last = next == 0 && head + 1 == task.first_head + task.heads;
            work(head, slice, is_last);
            if (is_last)
                return;
            slice = next;
            head += next == 0;
        }
    }

    // q and k are loaded with the first slice that needs them.
    DEVICE void load(const Task &task, unsigned count) {
        const int own = warp_index() - SUMMING_WARPS;
        for_each_slice(task, [&](int head, int slice, bool) {
            producer_acquire(memory.empty[position.stage], position);
#pragma unroll 1
            for (int part = own; part < SUMMING_WARPS; part += GROUP_WARPS)
                start_part<S>(c, task, head, slice, part, memory.stages[position.stage]);
            if (head == task.first_head && slice + 1 == S::slices(c)) {
                memory.finished.wait(count - 1);
                start_keys<S, GROUP_THREADS>(c, task, memory.shared,
                                             int(threadIdx.x) - SUMMING_THREADS);
            }
            producer_commit(memory.full[position.stage]);
        });
        position.advance();
    }

    DEVICE void announce(const Task &task, unsigned count) {
        if (threadIdx.x == SUMMING_THREADS)
            memory.tasks[count % 2] = task;
        named_barrier<GROUP_THREADS, 2>();
    }

  public:
    DEVICE Pipeline(const attention_call &call, Memory<S> &shared) : c(call), memory(shared) {}

    // A task without tokens ends the consumers' loop.
    DEVICE void produce() {
        unsigned count = 0;
#pragma unroll 1
        for (unsigned item = blockIdx.x; item < count_tasks(c); item += gridDim.x) {
            const Task task = find_task(c, item);
            if (task.tokens.begin == task.tokens.end) {
                clear_skips<GROUP_THREADS>(c, task);
                continue;
            }
            announce(task, count);
            load(memory.tasks[count % 2], count);
            count++;
        }
        announce({}, count);
        producer_acquire(memory.empty[position.stage], position);
        producer_commit(memory.full[position.stage]);
        wait_all_copies();
    }

    DEVICE void consume() {
#pragma unroll 1
        for (int parity = 0;; parity ^= 1) {
            consumer_wait(memory.full[position.stage], position);
            const Task &task = memory.tasks[parity];
            if (task.tokens.begin == task.tokens.end)
                return;
            auto warp = memory.summing.begin(c, task, memory.shared);
            for_each_slice(task, [&](int head, int slice, bool is_last) {
                consumer_wait(memory.full[position.stage], position);
                warp.take(head, slice, memory.stages[position.stage]);
                if (!is_last)
                    consumer_release(memory.empty[position.stage]);
            });
            warp.finish(memory.stages[position.stage]);
            consumer_release(memory.empty[position.stage]);
            memory.finished.arrive();
            position.advance();
        }
    }
};

template <class S>
__global__ void __launch_bounds__(THREADS, 1)
    sm90a_gradients_kernel(const __grid_constant__ attention_call c) {
    extern __shared__ __align__(alignof(Panel)) char bytes[];
    auto &memory = *reinterpret_cast<Memory<S> *>(bytes);
    if (!holds(c.work.condition))
        return;
    if (threadIdx.x < Memory<S>::STAGES) {
        memory.full[threadIdx.x].init(GROUP_THREADS);
        memory.empty[threadIdx.x].init(SUMMING_THREADS);
    }
    if (threadIdx.x == 0) {
        memory.finished.init(SUMMING_THREADS);
        lane_zero = int(blockIdx.y); // which the compiler cannot know to be 0
    }
    block_barrier();
    if (warp_index() < SUMMING_WARPS) {
        grow_to<spare_registers(THREADS, PRODUCER_REGISTERS) / 2>();
        Pipeline<S>(c, memory).consume();
    } else {
        shrink_to<PRODUCER_REGISTERS>();
        Pipeline<S>(c, memory).produce();
    }
}

} // namespace

cudaError_t launch_backward_gradients_sm90a(const attention_call *c, cudaStream_t stream) {
    return with_narrow_slices(*c, [&](auto shape) {
        using S = decltype(shape);
        static_assert(sizeof(Memory<S>) + alignof(Panel) <= SM90A_SHARED_BYTES);
        return launch(sm90a_gradients_kernel<S>, unsigned(c->work.costs.multiprocessors), THREADS,
                      sizeof(Memory<S>), stream, *c);
    });
}
