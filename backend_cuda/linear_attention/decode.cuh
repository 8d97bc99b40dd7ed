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

// What the decode kernel does with one head of one sequence.
template <class Snapshots>
class Decoded {
    const attention_call &c;
    const int head;
    const int64_t row_in;
    const int64_t row_out;
    snapshot start = {0, -1};

    DEVICE StateView state_at(const snapshot &own, const view &pool, int64_t row) const {
        return state_view(*cursor.pool(own, &pool), own.row >= 0 ? own.row : row, head, c.key_dim,
                          0, c.value_dim);
    }

  public:
    span tokens;
    Cursor<Snapshots> cursor;
    bool is_taken; // by this launch

    DEVICE Decoded(const attention_call &call, const Snapshots &snapshots, int64_t sequence,
                   int own_head)
        : c(call), head(own_head),
          row_in(pool_row(c.args.state_in, c.sequences.slots_in, sequence)),
          row_out(pool_row(c.args.state_out, c.sequences.slots_out, sequence)),
          tokens(sequence_span(c.sequences, sequence)),
          cursor{snapshots, sequence, tokens.end - tokens.begin} {
        if (cursor.length >= c.work.shortest)
            start = cursor.last();
        is_taken = (cursor.length - start.tokens >= c.work.shortest) == c.remainders;
        tokens.begin += c.remainders ? invariant_chunked_tokens(cursor.length) : start.tokens;
    }

    DEVICE StateView start_state() const {
        return state_at(start, c.args.state_in, row_in);
    }

    // These give the token at which the state is stored, and where.
    DEVICE int64_t end_of(const snapshot &stop) const {
        return tokens.end - (cursor.length - stop.tokens);
    }

    DEVICE StateView state_of(const snapshot &stop) const {
        return state_at(stop, c.args.state_out, row_out);
    }
};

template <Order ORDER, class Rule, class Snapshots>
DEVICE void run_sequence(const attention_call &c, const Snapshots &snapshots, const Place &place,
                         int64_t sequence, int head) {
    Decoded<Snapshots> own(c, snapshots, sequence, head);
    if (!own.is_taken)
        return;
    span tokens = own.tokens;
    Token<Rule> token = load_token<ORDER, Rule>(c, place, tokens, head);
    const Rule rule(c, place, head);
    RegisterTile state[Rule::TILES];
    load_tiles<ORDER>(state, own.start_state(), place);
    snapshot stop;
#pragma unroll 1
    do {
        stop = own.cursor.next();
#pragma unroll 1
        while (tokens.begin < own.end_of(stop)) {
            float out[4];
            rule.step(c, place, token, state, out);
            store_output<ORDER, typename Rule::T>(c.args.out, tokens, head, place, c.value_dim,
                                                  out);
            if (++tokens.begin < tokens.end)
                token = load_token<ORDER, Rule>(c, place, tokens, head);
        }
        store_tiles<ORDER>(state, own.state_of(stop), place);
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

inline Order order_of(const attention_call &c, const view &snapshot_pool) {
    const attention_views &a = c.args;
    return order_of(c.key_dim, c.value_dim, {&a.q, &a.k, &a.v, &a.z, &a.a, &a.b, &a.out},
                    {&a.state_in, &a.state_out, &snapshot_pool});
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
