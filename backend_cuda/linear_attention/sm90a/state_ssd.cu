// ssd's state pass on Hopper, fused with its intra-chunk pass. ../intra_ssd.cuh has the equations.
//
// A block takes 64 columns of one head, with one consumer. Two more warpgroups take turns to
// compute each chunk's triangle P = (C B^T o Gamma) diag(delta) in shared memory. Every head of a
// group repeats C B^T, which spares a launch and a fifth of the bytes. The limit is the time that a
// chunk spends in its pipeline stage, of which only four fit.
#include "backend_cuda/linear_attention/gates.cuh"
#include "backend_cuda/linear_attention/sm90a/forward_tiles.cuh"

namespace {

template <int KEYS>
struct SsdStage {
    static constexpr int DEPTH = KEYS / PANEL;
    static constexpr int MOST_STAGES = 4;
    Panels<DEPTH> q;
    Panels<DEPTH> k;
    Panels<1> values;
    Triangle<TRANSPOSED> p;
    alignas(float2) float log2_decay[CHUNK]; // G, to base 2
    float delta[CHUNK];
    float query[CHUNK];     // scale exp(G), on C S
    float key_write[CHUNK]; // exp(G_last - G) delta, on X
    float skip;             // D, if the head has only one
    Mbarrier arrived;       // B, C and the gates have arrived
    Mbarrier full;
    Mbarrier empty;

    DEVICE void clear() {
        p.clear();
    }

    DEVICE void open(int producer_threads, int helping_threads, int consumer_threads) {
        arrived.init(GROUP_THREADS + helping_threads);
        full.init(producer_threads);
        empty.init(consumer_threads);
    }
};

// A D for each column cannot go on P's diagonal.
DEVICE bool skips_by_column(const attention_call &c) {
    return c.args.D.strides[1];
}

// An IntraProducer, as state_pass.cuh describes it.
template <class T, class Stage>
class SsdIntra {
    const int i = warp_index() % GROUP_WARPS;

  public:
    static constexpr int PRODUCER_REGISTERS = 48;
    static constexpr int OWN_REGISTERS = 64;
    static constexpr bool TAKES_TURNS = true;

    static DEVICE Mbarrier &arrival(Stage &stage) {
        return stage.arrived;
    }

    // The producer's first warp is busy issuing TMA. The others take the chunks' gates in turn,
    // since that lasts longer than a step, and find them while the stage is still in use.
    template <class Acquire>
    static DEVICE void begin(const attention_call &c, const WorkTile &work_tile, int chunk,
                             Stage &stage, Acquire acquire) {
        constexpr int TURNS = GROUP_WARPS - 1;
        if (warp_index() != 1 + chunk % TURNS)
            return acquire();
        const span &all = work_tile.tokens;
        const int first = 2 * lane_index();
        const int64_t t = all.begin + int64_t(chunk) * CHUNK + first;
        const HeadRates rates(c, work_tile.head);
        const PendingLoad skip = request_skip(c, work_tile.head, 0);
        PendingLoad dt[2];
        UNROLLED (n, 2) {
            const view &given = c.args.beta;
            const char *at = element_at(given, all.row, t + n, work_tile.head);
            dt[n] = request_if(t + n < all.end, at, given.dtype);
            if (given.data && t + n + TURNS * CHUNK < all.end)
                prefetch_to_l2(at + TURNS * CHUNK * given.strides[1] * float_bytes(given.dtype));
        }
        const TokenGates even = rates.step(c, dt[0], t < all.end);
        const TokenGates odd = rates.step(c, dt[1], t + 1 < all.end);
        const float2 G = running_log2_decay({even.log_decay, odd.log_decay});
        const float last = __shfl_sync(ALL_LANES, G.y, WARP - 1);
        const auto store = [&](float *to, float2 pair) {
            *reinterpret_cast<float2 *>(to + first) = pair;
        };
        acquire();
        if (first == 0)
            stage.skip = skips_by_column(c) ? 0 : skip.value(c.args.D.dtype);
        store(stage.log2_decay, G);
        store(stage.delta, {even.beta, odd.beta});
        store(stage.query, {c.scale * power_of_two(G.x), c.scale * power_of_two(G.y)});
        store(stage.key_write,
              {even.beta * power_of_two(last - G.x), odd.beta * power_of_two(last - G.y)});
    }

    static DEVICE void follow(const attention_call &, Stage &stage, unsigned, bool helped) {
        helped ? stage.arrived.arrive() : stage.arrived.arrive_with_copies();
    }

    DEVICE void complete(const attention_call &c, Stage &stage, unsigned phase) const {
        stage.arrived.wait(phase);
        fence_async_proxy();
        Sums row = {};
        UNROLLED (h, Stage::DEPTH)
            issue_shared_gemm<T, PLAIN, TRANSPOSED>(row, stage.q.panel[h], stage.k.panel[h],
                                                    h ? FROM_SUMS : FROM_ZERO);
        wait_gemm<0>(row);
        UNROLLED (j, CHUNK_BLOCKS)
            if (j <= i) {
                weigh_block(row[j], i, j, {c.scale, c.scale}, stage.delta, stage.log2_decay);
                if (j == i)
                    UNROLLED (e, 8)
                        row[j].x[e] += row_of(e) == column_of(e) ? stage.skip : 0;
                stage.p.store(i, j, pack<T>(row[j]));
            }
        stage.full.arrive();
    }
};

// A Consumer, as state_pass.cuh describes it.
template <class T_, int KEYS>
struct SsdForward {
    using T = T_;
    using Stage = SsdStage<KEYS>;
    using IntraProducer = SsdIntra<T, Stage>;
    static constexpr int DEPTH = Stage::DEPTH;
    static constexpr bool BACKWARD = false;
    static constexpr bool REDUCES = false;
    static constexpr bool CHAINS = true;
    static constexpr EpiloguePath USUAL_PATH = DRAINED;

    Sums out = {};
    const bool skips;
    RowFactors D = {0, 0};

    DEVICE SsdForward(const attention_call &c, int head, int first_column)
        : skips(skips_by_column(c)) {
        UNROLLED (r, 2)
            D.of[r] = request_skip(c, head, first_column + row_of(2 * r)).value(c.args.D.dtype);
    }

    static DEVICE bool find(const attention_call &c, int shape, unsigned item,
                            TileWithStates &current) {
        return find_forward_tile<CHAINS>(c, shape, item, current);
    }

    static __host__ DEVICE PassTensors tensors(const attention_call &c) {
        return {&c.args.q, &c.args.k, &c.args.v, &c.args.out, c.checkpoints.states, nullptr};
    }

    // Takes the state through one chunk. Every matrix is transposed, with value columns as rows.
    template <class Epilogue>
    DEVICE void step(Stage &stage, Sums (&state)[DEPTH], const Epilogue &epilogue) {
        Packed x = epilogue.load_values(stage);
        const float decay = power_of_two(stage.log2_decay[CHUNK - 1]);
        const Factors key_write(stage.key_write);
        Packed s[DEPTH];
        UNROLLED (h, DEPTH) {
            s[h] = pack<T>(state[h]);
            issue_gemm<T, TRANSPOSED>(out, s[h], stage.q.panel[h], h ? FROM_SUMS : FROM_ZERO);
        }
        Packed written;
        UNROLLED (i, PANEL_BLOCKS)
            written.block[i] = pack<T>(scaled(unpack<T>(x.block[i]), key_write.block[i]));
        UNROLLED (h, DEPTH) {
            scale(state[h], decay);
            issue_gemm<T, PLAIN>(state[h], written, stage.k.panel[h]);
            epilogue.keep_state(h, s[h]);
        }
        wait_gemm<DEPTH>(out);
        scale(out, Factors(stage.query));
        if (RARELY(skips))
            UNROLLED (i, PANEL_BLOCKS)
                add(out[i], scaled(unpack<T>(x.block[i]), D));
        issue_gemm<T, TRANSPOSED>(out, x, stage.p);
        wait_gemm<0>(out);
        UNROLLED (h, DEPTH)
            pin(state[h]);
        epilogue.write(stage, out);
    }
};

} // namespace

cudaError_t launch_ssd_fused_sm90a(const attention_call *c, cudaStream_t stream) {
    return with_keys(c->keys, [&](auto keys) {
        if constexpr (keys < MAX_TILE_KEYS)
            return launch_state_pass<SsdForward<bf16, keys>>(*c, stream);
        else
            return cudaErrorInvalidValue;
    });
}
