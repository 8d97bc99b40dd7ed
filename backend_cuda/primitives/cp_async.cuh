// Asynchronous copies from global to shared memory (cp.async), and the multistage loop that is
// built on them.
#ifndef BACKEND_CUDA_PRIMITIVES_CP_ASYNC_CUH
#define BACKEND_CUDA_PRIMITIVES_CP_ASYNC_CUH

#include "backend_cuda/primitives/element.cuh"

// A piece is 16 bytes: the widest cp.async, and one row of an 8x8 matrix of 16-bit elements.
constexpr int PIECE = 16;
constexpr int HALF_PIECE = PIECE / 2;

DEVICE uint32_t shared_address(const void *pointer) {
    return uint32_t(__cvta_generic_to_shared(pointer));
}

// Copies `present` bytes and fills the rest of BYTES with zeros.
template <int BYTES>
DEVICE void copy_async(uint32_t to, const char *from, int present = BYTES) {
    if constexpr (BYTES == PIECE)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                     "r"(present));
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from),
                     "n"(BYTES), "r"(present));
}

// Copies all BYTES if they are wanted, and otherwise writes zeros. The address needs no clamping.
template <int BYTES = PIECE>
DEVICE void copy_async_if(bool wanted, uint32_t to, const char *from) {
    if constexpr (BYTES == PIECE)
        asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0;"
                     "  cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(to),
                     "l"(from), "r"(int(wanted)));
    else
        asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0;"
                     "  cp.async.ca.shared.global [%0], [%1], %3, p; }" ::"r"(to),
                     "l"(from), "r"(int(wanted)), "n"(BYTES));
}

// Works like copy_async, and also has L2 fetch the rest of the 128-byte line, which the caller will
// want soon.
template <int BYTES>
DEVICE void copy_async_from_line(uint32_t to, const char *from, int present = BYTES) {
    if constexpr (BYTES == PIECE)
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                     "r"(present));
    else
        asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(to), "l"(from),
                     "n"(BYTES), "r"(present));
}

// A multiprocessor issues only about one of these in 12 cycles, which is 2.5 TB/s on an H200.
DEVICE void prefetch_to_l2(const void *at) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
}

// Closes a group of this thread's copies.
DEVICE void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but this thread's last PENDING groups.
template <int PENDING>
DEVICE void wait_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Waits for every copy that this warp has started.
DEVICE void wait_all_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
}

DEVICE int next_stage(int stage, int stages) {
    return stage + 1 == stages ? 0 : stage + 1;
}

// A barrier of the whole block. Unlike __syncthreads, warps may reach it from different code.
DEVICE void block_barrier() {
    asm volatile("barrier.sync 0;" ::: "memory");
}

// A named barrier of the THREADS threads that share a role. Each role has its own number.
template <int THREADS, int ROLE = 1>
DEVICE void named_barrier() {
    asm volatile("barrier.sync %0, %1;" ::"n"(ROLE), "n"(THREADS) : "memory");
}

// The multistage loop of a block, with up to MOST_STAGES buffers in shared memory. It calls
// `start(step, stage)` to issue a step's copies, and `work(step, stage)` once they have arrived.
constexpr int MOST_STAGES = 4;

template <class Start, class Work>
DEVICE void run_stages(int steps, int stages, Start start, Work work) {
    int stage = 0;
#pragma unroll 1
    for (int step = 1 - stages; step < steps; step++) {
        if (step >= 0) {
            stages == MOST_STAGES ? wait_copies<2>()
            : stages == 3         ? wait_copies<1>()
                                  : wait_copies<0>();
            block_barrier();
        }
        if (step + stages - 1 < steps)
            start(step + stages - 1, stage);
        commit_copies();
        stage = next_stage(stage, stages);
        if (stages == 1) {
            wait_copies<0>();
            block_barrier();
        }
        if (step >= 0)
            work(step, stage);
    }
}

// The same loop for warps that copy nothing, in a block whose other warps call run_stages.
template <class Work>
DEVICE void follow_stages(int steps, int stages, Work work) {
#pragma unroll 1
    for (int step = 0, stage = 0; step < steps; step++, stage = next_stage(stage, stages)) {
        block_barrier();
        if (stages == 1)
            block_barrier();
        work(step, stage);
    }
}

// Rows of adjacent elements in global memory.
struct Rows {
    const char *first;
    int64_t pitch; // in bytes
    int count;
    int bytes; // in each row
    int alignment;

    DEVICE bool has_whole_pieces() const {
        return alignment == PIECE && bytes % PIECE == 0;
    }

    DEVICE bool has_whole_halves() const {
        return alignment >= HALF_PIECE && bytes % HALF_PIECE == 0;
    }
};

// Returns the rows of one head of an activation [batch, time, heads, columns], from `column` on.
template <class T>
DEVICE Rows token_rows(const view &v, const span &tokens, int head, int column, int columns) {
    constexpr int SIZE = sizeof(T);
    const T *first = element_at<T>(v, tokens.row, tokens.begin, head) + column;
    return {reinterpret_cast<const char *>(first), v.strides[1] * SIZE,
            int(tokens.end - tokens.begin), (columns - column) * SIZE, v.alignment};
}

// One thread's share of copying consecutive full tiles whose rows are whole pieces. It does the
// work of copy_rows with the address arithmetic hoisted out of the loop over tiles.
template <int ROWS, int PIECES, int THREADS>
struct RowStream {
    static constexpr int ROWS_AT_ONCE = THREADS / PIECES;
    const char *from;
    int64_t step;
    bool present;

    DEVICE RowStream(const Rows &rows, int thread)
        : from(rows.first + thread / PIECES * rows.pitch + thread % PIECES * PIECE),
          step(ROWS_AT_ONCE * rows.pitch), present(thread % PIECES * PIECE < rows.bytes) {}

    template <class Tile>
    DEVICE void copy_next(Tile &to, int thread) {
        UNROLLED (pass, ROWS / ROWS_AT_ONCE) {
            copy_async_if(present, to.place(thread / PIECES + pass * ROWS_AT_ONCE, thread % PIECES),
                          from);
            from += step;
        }
    }
};

// Copies one piece of a row, with the widest instructions that its alignment allows.
DEVICE void copy_piece(uint32_t to, const char *from, int present, int alignment) {
    if (alignment == PIECE) {
        copy_async<PIECE>(to, from, present);
    } else if (alignment == 8) {
        UNROLLED (i, 2)
            copy_async<8>(to + 8 * i, from + 8 * i, min(max(present - 8 * i, 0), 8));
    } else if (alignment == 4) {
        UNROLLED (i, 4)
            copy_async<4>(to + 4 * i, from + 4 * i, min(max(present - 4 * i, 0), 4));
    } else {
        uint16_t halves[PIECE / 2];
        UNROLLED (i, PIECE / 2)
            halves[i] = 2 * i < present ? reinterpret_cast<const uint16_t *>(from)[i] : 0;
        UNROLLED (i, PIECE / 2)
            asm volatile("st.shared.u16 [%0], %1;" ::"r"(to + 2 * i), "h"(halves[i]) : "memory");
    }
}

// Copies a full tile whose rows are aligned to 8 bytes only, as with heads of 60 or 100 elements.
template <int ROWS, int HALVES, int THREADS, class Place>
DEVICE void copy_halves(const Rows &rows, int thread, Place place) {
    constexpr int ROWS_AT_ONCE = THREADS / HALVES;
    const int half = thread % HALVES;
    const char *from = rows.first + thread / HALVES * rows.pitch + half * HALF_PIECE;
#pragma unroll 8
    for (int pass = 0; pass < ROWS / ROWS_AT_ONCE; pass++) {
        const uint32_t to = place(thread / HALVES + pass * ROWS_AT_ONCE, half / 2);
        copy_async_if<HALF_PIECE>(half * HALF_PIECE < rows.bytes, to + half % 2 * HALF_PIECE, from);
        from += ROWS_AT_ONCE * rows.pitch;
    }
}

// THREADS threads fill ROWS rows of PIECES pieces, with zeros where `rows` has nothing.
// `place(row, piece)` gives the shared address of each.
template <int ROWS, int PIECES, int THREADS, class Place>
DEVICE void copy_pieces(const Rows &rows, int thread, Place place) {
    constexpr int ROWS_AT_ONCE = THREADS / PIECES;
    static_assert(THREADS % PIECES == 0 && ROWS % ROWS_AT_ONCE == 0);
    const int first_row = thread / PIECES;
    const int piece = thread % PIECES;
    const int present = min(max(rows.bytes - piece * PIECE, 0), PIECE);
    const char *from = rows.first + first_row * rows.pitch + piece * PIECE;
#pragma unroll 1
    for (int row = first_row; row < ROWS; row += ROWS_AT_ONCE) {
        copy_piece(place(row, piece), from, row < rows.count ? present : 0, rows.alignment);
        from += ROWS_AT_ONCE * rows.pitch;
    }
}

// Works like copy_pieces, but takes the faster copy_halves if the rows allow it.
template <int ROWS, int PIECES, int THREADS, class Place>
DEVICE void copy_rows(const Rows &rows, int thread, Place place) {
    if constexpr (THREADS % (2 * PIECES) == 0)
        if (rows.count == ROWS && rows.has_whole_halves())
            return copy_halves<ROWS, 2 * PIECES, THREADS>(rows, thread, place);
    copy_pieces<ROWS, PIECES, THREADS>(rows, thread, place);
}

// THREADS threads copy BYTES bytes that are aligned to PIECE.
template <int BYTES, int THREADS>
DEVICE void copy_bytes(void *to, const void *from, int thread) {
    UNROLLED (pass, (BYTES - 1) / (THREADS * PIECE) + 1) {
        const int at = (pass * THREADS + thread) * PIECE;
        if (at < BYTES)
            copy_async<PIECE>(shared_address(to) + at, static_cast<const char *>(from) + at);
    }
}

// Does the same for a count that is known only at run time.
template <int THREADS>
DEVICE void copy_bytes(void *to, const void *from, int bytes, int thread) {
#pragma unroll 2
    for (int at = thread * PIECE; at < bytes; at += THREADS * PIECE)
        copy_async<PIECE>(shared_address(to) + at, static_cast<const char *>(from) + at);
}

#endif
