// Turns the offsets of packed sequences into work, for every op.
//
// Block 0 bounds the offsets, and lists chunks and segments by prefix scans over the sequences. The
// other blocks zero the outputs of the tokens that lie before and after all sequences.
#include "backend_cuda/common/schedule.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int MAX_CLEARING_BLOCKS = 128;
// The fewest elements that a block clears, if all have to be cleared.
constexpr int CLEARED_BY_A_BLOCK = 16384;

// A prefix scan of non-negative values, which the block feeds THREADS at a time.
template <bool MAXIMUM>
struct Scan {
    int64_t total = 0;

    static DEVICE int64_t combine(int64_t a, int64_t b) {
        return MAXIMUM ? max64(a, b) : a + b;
    }

    // Returns the scan of everything up to and including this thread's value.
    DEVICE int64_t add(int64_t value) {
        __shared__ int64_t of_warp[THREADS / WARP];
        for (int step = 1; step < WARP; step *= 2) {
            const int64_t below = __shfl_up_sync(ALL_LANES, value, step);
            value = combine(value, lane_index() >= step ? below : 0);
        }
        const int warp = warp_index();
        __syncthreads();
        if (lane_index() == WARP - 1)
            of_warp[warp] = value;
        __syncthreads();
        UNROLLED (other, THREADS / WARP) {
            if (other == warp)
                value = combine(value, total);
            total = combine(total, of_warp[other]);
        }
        return value;
    }
};
using Sum = Scan<false>;
using Maximum = Scan<true>;

DEVICE int64_t clamped_offset(const sequences &s, int64_t i) {
    return i > s.count ? 0 : min64(max64(load_index(s.offsets, i), 0), s.time);
}

DEVICE void clear_outside(const sequences &s, const token_outputs &outputs) {
    int64_t reached = 0;
    for (int64_t i = threadIdx.x; i <= s.count; i += THREADS)
        reached = max64(reached, clamped_offset(s, i));
    Maximum end;
    end.add(reached);
    const int64_t begin = clamped_offset(s, 0);
    const int64_t inside = end.total - begin;

    const int64_t stride = int64_t(gridDim.x - 1) * THREADS;
    for (int which = 0; which < outputs.count; which++) {
        const view &out = outputs.tensor[which];
        const int64_t rows = outputs.rows[which];
        const int64_t columns = outputs.columns[which];
        const int64_t elements = (s.time - inside) * rows * columns;
        for (int64_t i = int64_t(blockIdx.x - 1) * THREADS + threadIdx.x; i < elements;
             i += stride) {
            const int64_t outsider = i / columns / rows;
            const int64_t token = outsider < begin ? outsider : outsider + inside;
            store_float(element_at(out, 0, token, i / columns % rows, i % columns), out.dtype, 0);
        }
    }
}

DEVICE void bound_offsets(const sequences &s) {
    Maximum reached;
    for (int64_t i = threadIdx.x; i - threadIdx.x <= s.count; i += THREADS) {
        const int64_t bound = reached.add(clamped_offset(s, i));
        if (i <= s.count)
            s.bounds[i] = bound;
        if (i <= s.count && bound != load_index(s.offsets, i))
            report_index(s.offsets, i);
    }
    __syncthreads();
}

DEVICE int64_t chunks_of(const sequences &s, const schedule &work, int64_t sequence) {
    if (sequence >= s.count)
        return 0;
    const span tokens = sequence_span(s, sequence);
    const int64_t length = tokens.end - tokens.begin;
    return length < work.shortest ? 0 : ceil_div(length, work.chunk_tokens);
}

// Numbers the chunks, and returns the split that suits them.
DEVICE split_choice list_chunks(const sequences &s, const schedule &work) {
    Sum chunks;
    Maximum longest;
    for (int64_t i = threadIdx.x; i - threadIdx.x < s.count; i += THREADS) {
        const int64_t own = chunks_of(s, work, i);
        const int64_t through = chunks.add(own);
        longest.add(own);
        if (i < s.count)
            work.first_chunk[i] = through - own;
    }
    __syncthreads();

    for (int64_t chunk = threadIdx.x; chunk < work.chunk_bound; chunk += THREADS) {
        int64_t sequence = 0; // the last sequence that starts at or before the chunk
        for (int64_t step = double_up(s.count, 1) / 2; step; step /= 2)
            if (sequence + step < s.count && work.first_chunk[sequence + step] <= chunk)
                sequence += step;
        const span tokens =
            cut(sequence_span(s, sequence), chunk - work.first_chunk[sequence], work.chunk_tokens);
        work.chunks[chunk] = chunk < chunks.total ? tokens : span{};
    }
    return choose_split(&work.costs, chunks.total, longest.total);
}

DEVICE void list_segments(const sequences &s, const schedule &work, const split_choice &chosen) {
    Sum segments;
    Sum summaries;
    Sum split_sequences;
    for (int64_t i = threadIdx.x; i - threadIdx.x < s.count; i += THREADS) {
        const int64_t parts = ceil_div(chunks_of(s, work, i), chosen.segment_chunks);
        const int64_t splits = max64(parts - 1, 0);
        const int64_t first_segment = segments.add(parts) - parts;
        const bool may_split = work.costs.most_summaries;
        const int64_t first_summary = may_split ? summaries.add(splits) - splits : 0;
        const int64_t split_through = may_split ? split_sequences.add(splits > 0) : 0;

        if (splits)
            work.split_sequences[split_through - 1] = {int32_t(first_summary), int32_t(splits)};
        for (int part = 0; part < parts; part++) {
            const scheduled_segment segment =
                make_segment(sequence_span(s, i), i, work.first_chunk[i], first_summary, part,
                             int(parts), chosen.segment_chunks, work.chunk_tokens);
            work.segments[first_segment + part] = segment;
            if (!segment.last)
                work.reduced[segment.summary] = segment;
        }
    }
    if (threadIdx.x == 0)
        *work.counts = {segments.total, summaries.total, split_sequences.total, chosen.shape, 0};
}

__global__ void __launch_bounds__(THREADS)
    schedule_kernel(const __grid_constant__ sequences s, const __grid_constant__ schedule work,
                    const __grid_constant__ token_outputs outputs) {
    if (blockIdx.x > 0) {
        clear_outside(s, outputs);
        return;
    }
    bound_offsets(s);
    if (work.chunk_tokens)
        list_segments(s, work, list_chunks(s, work));
}

} // namespace

cudaError_t launch_schedule(const sequences *s, const schedule *work, const token_outputs *outputs,
                            cudaStream_t stream) {
    int64_t elements = 0;
    for (int i = 0; i < outputs->count; i++)
        elements += s->time * outputs->rows[i] * outputs->columns[i];
    const int64_t clearing = min64(ceil_div(elements, CLEARED_BY_A_BLOCK), MAX_CLEARING_BLOCKS);
    return launch(schedule_kernel, unsigned(1 + clearing), THREADS, 0, stream, *s, *work, *outputs);
}
