// The decode kernel, which takes a token at a time by a rule of decode_rules.cuh or of
// decode_keyed.cuh.
//
// The state is read once, and written at each snapshot and at the end. Nothing else of any size
// moves. A large batch is bound by that traffic, and a single sequence by the latency of one warp's
// instructions.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_DECODE_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_DECODE_CUH

#include "backend_cuda/common/tables.cuh"
#include "backend_cuda/linear_attention/decode_rules.cuh"
#include "core/families/invariance.h"

// A plain step has no instructions to spare for snapshots, and so has instances without them.
struct NoSnapshots {};

// Goes through the snapshots of one sequence.
template <class Snapshots>
struct Cursor {
    static constexpr bool ENABLED = std::is_same_v<Snapshots, snapshot_call>;
    const Snapshots &call;
    const int64_t sequence;
    const int64_t length;
    int entry = 0;
    int64_t highest = 0;

    // After the last snapshot, this returns the end of the sequence and no row.
    DEVICE snapshot next() {
        if constexpr (ENABLED)
            while (entry < call.tables.of.size.snapshots) {
                int fault = 0;
                const snapshot own =
                    read_snapshot(&call.tables.of, sequence, entry++, length, &highest, &fault);
                report_fault(call.tables, sequence, fault);
                if (own.row >= 0)
                    return own;
            }
        return {length, -1};
    }

    DEVICE snapshot last() {
        snapshot found = {0, -1};
        for (snapshot own = next(); own.row >= 0; own = next())
            found = own;
        return found;
    }

    // Returns the pool of a snapshot, or `otherwise` if that has no row.
    DEVICE const view *pool(const snapshot &own, const view *otherwise) const {
        if constexpr (ENABLED)
            return own.row >= 0 ? &call.pool : otherwise;
        else
            return otherwise;
    }
};

template <Order ORDER, class Rule, class Snapshots>
DEVICE void run_sequence(const attention_call &c, const Snapshots &snapshots, const Place &place,
                         int64_t sequence, int head) {
    const attention_views &a = c.args;
    const int64_t row_in = pool_row(a.state_in, c.sequences.slots_in, sequence);
    const int64_t row_out = pool_row(a.state_out, c.sequences.slots_out, sequence);
    span tokens = sequence_span(c.sequences, sequence);
    const int64_t length = tokens.end - tokens.begin;
    Cursor<Snapshots> cursor = {snapshots, sequence, length};
    const auto state_at = [&](const snapshot &own, const view &pool, int64_t row) {
        return state_view(*cursor.pool(own, &pool), own.row >= 0 ? own.row : row, head, c.key_dim,
                          0, c.value_dim);
    };

    const snapshot start = length >= c.work.shortest ? cursor.last() : snapshot{0, -1};
    if ((length - start.tokens >= c.work.shortest) != c.remainders)
        return;
    tokens.begin += c.remainders ? invariant_chunked_tokens(length) : start.tokens;

    Token<Rule> token = load_token<ORDER, Rule>(c, place, tokens, head);
    const Rule rule(c, place, head);
    RegisterTile state[Rule::TILES];
    load_tiles<ORDER>(state, state_at(start, a.state_in, row_in), place);
    snapshot stop;
#pragma unroll 1
    do {
        stop = cursor.next();
#pragma unroll 1
        while (tokens.begin < tokens.end - (length - stop.tokens)) {
            float out[4];
            rule.step(c, place, token, state, out);
            store_output<ORDER, typename Rule::T>(a.out, tokens, head, place, c.value_dim, out);
            if (++tokens.begin < tokens.end)
                token = load_token<ORDER, Rule>(c, place, tokens, head);
        }
        store_tiles<ORDER>(state, state_at(stop, a.state_out, row_out), place);
    } while (stop.row >= 0);
}

// The blocks that a multiprocessor holds without spilling.
template <Order ORDER, class Rule, class Snapshots>
constexpr int RESIDENT = ORDER == IRREGULAR || sizeof(typename Rule::T) == 4 ? 1
                         : Cursor<Snapshots>::ENABLED ? Rule::RESIDENT_WITH_SNAPSHOTS
                                                      : Rule::RESIDENT;

template <Order ORDER, class Rule, class Snapshots>
__global__ void __launch_bounds__(DecodeGrid<Rule::TILES>::THREADS,
                                  (RESIDENT<ORDER, Rule, Snapshots>))
    decode_kernel(const __grid_constant__ attention_call c, const DecodeGrid<Rule::TILES> grid,
                  const __grid_constant__ Snapshots snapshots) {
    grid.template take<ORDER>(c, [&](const Place &place, int64_t sequence, int head) {
        run_sequence<ORDER, Rule>(c, snapshots, place, sequence, head);
    });
}

template <class Rule>
cudaError_t launch_rule(const attention_call &c, const snapshot_call *given, cudaStream_t stream) {
    const snapshot_call snapshots = given ? *given : snapshot_call{};
    const Order order = order_of(c, snapshots.pool);
    DecodeGrid<Rule::TILES> grid(c.sequences.count, c.heads, c.key_dim, c.value_dim);
    grid.prefetches = Rule::ALWAYS_PREFETCHES;
    const auto launch_regular = [&](const auto &own) {
        using Snapshots = std::decay_t<decltype(own)>;
        return grid.run(order == ALONG_KEYS ? decode_kernel<ALONG_KEYS, Rule, Snapshots>
                                            : decode_kernel<ALONG_COLUMNS, Rule, Snapshots>,
                        c, own, stream);
    };
    if (order == IRREGULAR)
        return grid.run(decode_kernel<IRREGULAR, Rule, snapshot_call>, c, snapshots, stream);
    return snapshots.pool.dtype ? launch_regular(snapshots) : launch_regular(NoSnapshots());
}

#endif
