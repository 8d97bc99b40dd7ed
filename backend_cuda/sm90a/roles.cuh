// What warpgroups need to take different roles in one block: signals, and their own registers.
#ifndef BACKEND_CUDA_SM90A_ROLES_CUH
#define BACKEND_CUDA_SM90A_ROLES_CUH

#include "backend_cuda/async.cuh"

constexpr int GROUP_WARPS = 4;
constexpr int GROUP_THREADS = GROUP_WARPS * WARP;

// A barrier in shared memory, at which some threads arrive and others wait.
struct Signal {
    uint64_t bits;

    DEVICE void expect(int threads) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(threads)
                     : "memory");
    }

    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    // The round also waits for so many bytes from the copy engine.
    DEVICE void expect_bytes(int bytes) {
        asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(this)),
                     "r"(bytes)
                     : "memory");
    }

    // The round also waits for the copies that this thread has started.
    DEVICE void arrive_with_copies() {
        asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(this))
                     : "memory");
        arrive();
    }

    // Rounds count from 0, and only their parity matters.
    DEVICE void await(unsigned round) {
        asm volatile("{ .reg .pred done;"
                     "  again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
                     "  @!done bra again; }" ::"r"(shared_address(this)),
                     "r"(round % 2)
                     : "memory");
    }
};

// A signal at which all wait who arrive. With a numbered barrier in its place, racecheck loses the
// order that the whole block's later barriers give.
struct Meeting {
    Signal &signal;
    unsigned round = 0;

    DEVICE void attend() {
        signal.arrive();
        signal.await(round++);
    }
};

// A place in a ring of stages.
template <int STAGES>
struct Turn {
    int stage = 0;
    unsigned round = 0;

    DEVICE void advance() {
        stage = next_stage(stage, STAGES);
        round += stage == 0;
    }
};

// For a thread of each of the other warpgroups together, in a block that has a multiprocessor's
// registers to itself.
constexpr __host__ DEVICE int spare_registers(int threads, int taken) {
    return 65536 / threads / 8 * 8 * (threads / GROUP_THREADS) - taken;
}

// Moves registers between the warpgroups of a block.
template <int REGISTERS>
DEVICE void shrink_to() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void grow_to() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

#endif
