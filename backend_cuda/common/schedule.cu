// Turns the offsets of packed sequences into work, for every op.
//
// Block 0 bounds the offsets, and lists chunks and segments by prefix scans over the sequences. The
// other blocks zero the outputs of the tokens that lie before and after all sequences.
#include "backend_cuda/common/schedule.cuh"
#include "backend_cuda/common/tables.cuh"
#include "core/families/invariance.h"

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

DEVICE void bound_offsets(const sequences &s, const index_table &ends) {
    Maximum reached;
    for (int64_t i = threadIdx.x; i - threadIdx.x <= s.count; i += THREADS) {
        const int64_t bound = reached.add(clamped_offset(s, i));
        if (i <= s.count)
            s.bounds[i] = bound;
        if (i <= s.count && bound != load_index(s.offsets, i))
            report_index(s.offsets, i);
        if (i < s.count && ends.dtype)
            s.ends[i] =
                clamped(table_entry(ends, i, 0, 0), bound, max64(bound, clamped_offset(s, i + 1)));
    }
    __syncthreads();
}

DEVICE span chunked_span(const sequences &s, const schedule &work, int64_t sequence) {
    span tokens = sequence_span(s, sequence);
    if (work.leaves_remainders)
        tokens.end = tokens.begin + invariant_chunked_tokens(tokens.end - tokens.begin);
    return tokens;
}

// The intervals of a sequence that are taken in chunks, in order. Without CHAINS it has at most
// one.
template <bool CHAINS>
class Intervals {
    const device_tables &tables;
    const int64_t sequence;
    const int64_t shortest;
    const span all;
    int64_t entry = 0;
    int64_t highest = 0;
    bool ended = all.end - all.begin < shortest;

  public:
    span tokens = {all.row, all.begin, all.begin};
    int64_t row_before = -1;
    int64_t row_after = -1;

    DEVICE Intervals(const sequences &s, const schedule &work, const device_tables &snapshots,
                     int64_t index)
        : tables(snapshots), sequence(index), shortest(work.lists_short ? 1 : work.shortest),
          all(index < s.count ? chunked_span(s, work, index) : span{}) {}

    // Moves to the next interval, and returns whether there is one.
    DEVICE bool next() {
        if (ended)
            return false;
        snapshot cut = {0, -1};
        int fault = 0;
        while (CHAINS && cut.row < 0 && entry < tables.of.size.snapshots)
            cut =
                read_snapshot(&tables.of, sequence, entry++, all.end - all.begin, &highest, &fault);
        report_fault(tables, sequence, fault);
        ended = cut.row < 0;
        tokens = {all.row, tokens.end, ended ? all.end : all.begin + cut.tokens};
        row_before = row_after;
        row_after = cut.row;
        return !ended || tokens.end - tokens.begin >= shortest;
    }

    DEVICE int64_t chunks(const schedule &work) const {
        const int shift = __ffs(int(work.chunk_tokens)) - 1;
        return (tokens.end - tokens.begin + work.chunk_tokens - 1) >> shift;
    }

    // The shortest sequences have no say in the split, which is then the same whether they are
    // listed or not.
    DEVICE bool is_costed() const {
        return all.end - all.begin >= BREAK_EVEN;
    }
};

template <bool CHAINS>
DEVICE int64_t count_chunks(Intervals<CHAINS> intervals, const schedule &work) {
    int64_t count = 0;
    while (intervals.next())
        count += intervals.chunks(work);
    return count;
}

// Returns no tokens for an index past the last chunk.
template <bool CHAINS>
DEVICE span find_chunk(Intervals<CHAINS> intervals, const schedule &work, int64_t index) {
    for (; intervals.next(); index -= intervals.chunks(work))
        if (index < intervals.chunks(work))
            return cut(intervals.tokens, index, work.chunk_tokens);
    return {};
}

DEVICE split_choice choose_split(const split_costs &costs, int64_t chunks, int64_t longest) {
    static_assert(SPLIT_CANDIDATES == WARP);
    const split_choice own = split_candidate(&costs, chunks, longest, lane_index());
    const unsigned time = __float_as_uint(own.us);
    const int best =
        __ffs(int(__ballot_sync(ALL_LANES, time == __reduce_min_sync(ALL_LANES, time)))) - 1;
    return {__shfl_sync(ALL_LANES, own.shape, best), 0,
            __shfl_sync(ALL_LANES, own.segment_chunks, best)};
}

struct Lengths {
    int64_t chunks;
    int64_t longest;
};

// Numbers the chunks, and returns how many are to be costed.
template <bool CHAINS>
DEVICE Lengths list_chunks(const sequences &s, const schedule &work,
                           const device_tables &snapshots) {
    Sum chunks;
    Maximum longest;
    int64_t uncosted = 0;
    for (int64_t i = threadIdx.x; i - threadIdx.x < s.count; i += THREADS) {
        const Intervals<CHAINS> intervals(s, work, snapshots, i);
        const int64_t own = count_chunks(intervals, work);
        const int64_t through = chunks.add(own);
        longest.add(own);
        uncosted += __syncthreads_count(!CHAINS && own && !intervals.is_costed());
        if (i < s.count)
            work.first_chunk[i] = through - own;
    }
    __syncthreads();

    for (int64_t chunk = threadIdx.x; chunk < work.chunk_bound; chunk += THREADS) {
        int64_t sequence = 0; // the last sequence that starts at or before the chunk
        for (int64_t step = double_up(s.count, 1) / 2; step; step /= 2)
            if (sequence + step < s.count && work.first_chunk[sequence + step] <= chunk)
                sequence += step;
        work.chunks[chunk] = find_chunk<CHAINS>({s, work, snapshots, sequence}, work,
                                                chunk - work.first_chunk[sequence]);
    }
    return {chunks.total - uncosted, longest.total};
}

DEVICE void list_chains(const sequences &s, const schedule &work, const device_tables &snapshots,
                        const split_choice &chosen) {
    Sum chains;
    Sum followers;
    for (int64_t i = threadIdx.x; i - threadIdx.x < s.count; i += THREADS) {
        int64_t left = 0;
        for (Intervals<true> counted(s, work, snapshots, i); counted.next();)
            left++;
        int64_t index = chains.add(left > 0) - 1;
        int64_t follower = work.first_follower + followers.add(max64(left - 1, 0)) - (left - 1);
        int64_t chunk = left ? work.first_chunk[i] : 0;
        for (Intervals<true> own(s, work, snapshots, i); own.next(); chunk += own.chunks(work)) {
            work.segments[index] = {own.tokens,
                                    i,
                                    chunk,
                                    0,
                                    0,
                                    true,
                                    true,
                                    --left ? unsigned(follower) : 0,
                                    own.row_before,
                                    own.row_after};
            index = follower++;
        }
    }
    if (threadIdx.x == 0)
        *work.counts = {chains.total, 0, 0, chosen.shape, 0, 0};
}

DEVICE void list_segments(const sequences &s, const schedule &work, const device_tables &snapshots,
                          const split_choice &chosen, bool filled) {
    Sum segments;
    Sum summaries;
    Sum split_sequences;
    for (int64_t i = threadIdx.x; i - threadIdx.x < s.count; i += THREADS) {
        const int64_t parts =
            ceil_div(count_chunks<false>({s, work, snapshots, i}, work), chosen.segment_chunks);
        const int64_t splits = max64(parts - 1, 0);
        const int64_t first_segment = segments.add(parts) - parts;
        const bool may_split = work.costs.most_summaries;
        const int64_t first_summary = may_split ? summaries.add(splits) - splits : 0;
        const int64_t split_through = may_split ? split_sequences.add(splits > 0) : 0;

        if (splits)
            work.split_sequences[split_through - 1] = {int32_t(first_summary), int32_t(splits)};
        for (int part = 0; part < parts; part++) {
            const scheduled_segment segment =
                make_segment(chunked_span(s, work, i), i, work.first_chunk[i], first_summary, part,
                             int(parts), chosen.segment_chunks, work.chunk_tokens);
            work.segments[first_segment + part] = segment;
            if (!segment.last)
                work.reduced[segment.summary] = segment;
        }
    }
    if (threadIdx.x == 0)
        *work.counts = {segments.total, summaries.total, split_sequences.total, chosen.shape, 0,
                        filled};
}

// It runs once, so its time is that of fetching its instructions. Chains therefore have an instance
// of their own.
template <bool CHAINS>
__global__ void __launch_bounds__(THREADS)
    schedule_kernel(const __grid_constant__ sequences s, const __grid_constant__ schedule work,
                    const __grid_constant__ schedule_cuts cuts,
                    const __grid_constant__ token_outputs outputs) {
    pdl_trigger();
    if (blockIdx.x > 0) {
        clear_outside(s, outputs);
        return;
    }
    bound_offsets(s, cuts.ends);
    if (!work.chunk_tokens)
        return;
    const auto [chunks, longest] = list_chunks<CHAINS>(s, work, cuts.snapshots);
    const split_choice chosen = choose_split(work.costs, chunks, longest);
    if constexpr (CHAINS)
        list_chains(s, work, cuts.snapshots, chosen);
    else
        list_segments(s, work, cuts.snapshots, chosen,
                      groups_fill_device(&work.costs, work.groups, chunks, longest));
}

} // namespace

cudaError_t launch_schedule(const sequences *s, const schedule *work, const schedule_cuts *cuts,
                            const token_outputs *outputs, cudaStream_t stream) {
    int64_t elements = 0;
    for (int i = 0; i < outputs->count; i++)
        elements += s->time * outputs->rows[i] * outputs->columns[i];
    const int64_t clearing = min64(ceil_div(elements, CLEARED_BY_A_BLOCK), MAX_CLEARING_BLOCKS);
    return launch(work->most_followers ? schedule_kernel<true> : schedule_kernel<false>,
                  unsigned(1 + clearing), THREADS, 0, stream, *s, *work, *cuts, *outputs);
}
