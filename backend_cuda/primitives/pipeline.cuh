// Warp specialisation on Hopper: mbarriers, the producer-consumer pipeline, and moving registers
// between warpgroups. The pipeline follows FlashAttention-3 (Shah et al., arXiv:2407.08608).
#ifndef BACKEND_CUDA_PRIMITIVES_PIPELINE_CUH
#define BACKEND_CUDA_PRIMITIVES_PIPELINE_CUH

#include "backend_cuda/primitives/cp_async.cuh"

constexpr int GROUP_WARPS = 4;
constexpr int GROUP_THREADS = GROUP_WARPS * WARP;

// wgmma and TMA reach shared memory through the async proxy. This fence shows them the writes that
// this thread can see.
DEVICE void fence_async_proxy() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A barrier in shared memory, at which some threads arrive and others wait.
struct Mbarrier {
    uint64_t bits;

    DEVICE void init(int threads) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(threads)
                     : "memory");
    }

    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    // Makes the current phase also wait for this many bytes from TMA.
    DEVICE void expect_bytes(int bytes) {
        asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(this)),
                     "r"(bytes)
                     : "memory");
    }

    // Arrives, and makes the current phase also wait for this thread's outstanding cp.async.
    DEVICE void arrive_with_copies() {
        asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(this))
                     : "memory");
        arrive();
    }

    // Waits for a phase to complete. Phases count from 0, and only their parity matters.
    DEVICE void wait(unsigned phase) {
        asm volatile("{ .reg .pred done;"
                     "  again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
                     "  @!done bra again; }" ::"r"(shared_address(this)),
                     "r"(phase % 2)
                     : "memory");
    }
};

// An mbarrier at which every thread that arrives also waits. A named barrier would do the same, but
// racecheck then loses the order that the block's later barriers give.
struct SyncPoint {
    Mbarrier &barrier;
    unsigned phase = 0;

    DEVICE void arrive_and_wait() {
        barrier.arrive();
        barrier.wait(phase++);
    }
};

// A position in a ring of pipeline stages.
template <int STAGES>
struct PipelineState {
    int stage = 0;
    unsigned phase = 0;

    DEVICE void advance() {
        stage = next_stage(stage, STAGES);
        phase += stage == 0;
    }
};

// The four steps of a pipeline. A producer acquires a stage once the consumers have released its
// previous contents, and commits it when all copies into it are issued.
template <int STAGES>
DEVICE void producer_acquire(Mbarrier &empty, const PipelineState<STAGES> &write) {
    empty.wait(write.phase - 1);
}

DEVICE void producer_commit(Mbarrier &full) {
    full.arrive_with_copies();
}

template <int STAGES>
DEVICE void consumer_wait(Mbarrier &full, const PipelineState<STAGES> &read) {
    full.wait(read.phase);
    fence_async_proxy();
}

DEVICE void consumer_release(Mbarrier &empty) {
    empty.arrive();
}

// Returns the registers that are left for one thread of each other warpgroup, taken together, in a
// block that has the register file to itself.
constexpr __host__ DEVICE int spare_registers(int threads, int taken) {
    return 65536 / threads / 8 * 8 * (threads / GROUP_THREADS) - taken;
}

// These move registers between the warpgroups of a block.
template <int REGISTERS>
DEVICE void shrink_to() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void grow_to() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

#endif
