// The decode kernel for a large batch in bf16. It has the arithmetic of decode.cuh, and its bits.
//
// There a warp spends most of its instructions on finding its state and on the gates, which is the
// limit with a 16-bit pool or with several tokens. Here it takes several strips of a head in turn,
// and does that work for the first alone. cp.async brings each strip in during the one before.
#include "backend_cuda/linear_attention/decode.cuh"
#include <cstdlib> // TUNE

namespace {

using T = bf16;
constexpr int WARPS = 2;
constexpr int KEPT_TOKENS = 16; // whose factors serve the later strips

// One token's q and k, which all strips share.
template <int TILES>
struct TokenKeys {
    Vec4<T> q[TILES];
    Vec4<T> k[TILES];
};

// A step has a Rule, and takes a strip of SPAN times the columns that decode.cuh gives a warp.
struct DeltaStep {
    using Rule = DeltaRule<T>;
    static constexpr int SPAN = 1;

    DEVICE DeltaStep(const attention_call &, const Place (&)[SPAN], int) {}

    static DEVICE Rule::Factors factors(const attention_call &c, const Place &place,
                                        const TokenKeys<Rule::TILES> &keys, const span &tokens,
                                        int head) {
        const HeadRates rates(c, head);
        const PendingLoad log_decay = request_gate(c.args.log_decay, tokens, 0, head);
        const PendingLoad beta = request_gate(c.args.beta, tokens, 0, head);
        float dots[3] = {};
        Rule::add_dots(keys.q, keys.k, dots);
        place.sum_over_keys(dots);
        return Rule::factors(c, decay_factor(rates.decay(c, log_decay).log), beta, dots);
    }

    DEVICE void take(const attention_call &, const Place &place, const Rule::Factors &f,
                     const TokenKeys<Rule::TILES> &keys, const Vec4<T> (&v)[SPAN],
                     RegisterTile (&state)[SPAN][Rule::TILES], float (&out)[SPAN][4]) const {
        float sum[Rule::KK] = {};
        Rule::recall(keys.q, keys.k, state[0], sum);
        place.sum_over_keys(sum);
        Rule::update(f, keys.k, v[0], sum, state[0], out[0]);
    }
};

struct SsdStep {
    static constexpr int SPAN = 2;
    using Rule = SsdRule<T, MOST_TILES / SPAN>;

    float D[SPAN][4];

    DEVICE SsdStep(const attention_call &c, const Place (&places)[SPAN], int head) {
        const auto skip = [&](int column) {
            return request_skip(c, head, column).value(c.args.D.dtype);
        };
        const float shared = skip(0);
        UNROLLED (e, 4 * SPAN)
            D[e / 4][e % 4] = shared;
        if (c.args.D.strides[1])
            UNROLLED (e, 4 * SPAN)
                D[e / 4][e % 4] = skip(places[e / 4].column + e % 4);
    }

    static DEVICE Rule::Factors factors(const attention_call &c, const Place &,
                                        const TokenKeys<Rule::TILES> &, const span &tokens,
                                        int head) {
        return Rule::factors(
            HeadRates(c, head).step(c, request_gate(c.args.beta, tokens, 0, head)));
    }

    DEVICE void take(const attention_call &c, const Place &place, const Rule::Factors &f,
                     const TokenKeys<Rule::TILES> &keys, const Vec4<T> (&v)[SPAN],
                     RegisterTile (&state)[SPAN][Rule::TILES], float (&out)[SPAN][4]) const {
        float sum[4 * SPAN] = {};
        UNROLLED (j, SPAN)
            Rule::update(f, keys.q, keys.k, v[j], state[j], sum + 4 * j);
        place.sum_over_keys(sum);
        UNROLLED (e, 4 * SPAN)
            out[e / 4][e % 4] = Rule::output(c, sum[e], D[e / 4][e % 4], v[e / 4].x[e % 4]);
    }
};

// How the warps share out the heads. Those of one head take neighbouring strips at the same time.
struct BatchGrid {
    int log2_key_lanes;
    int strips;
    int log2_warps = 0; // of a head
    int first_wave = 0;
    int early = getenv("EA") ? atoi(getenv("EA")) : 0; // TUNE

    template <class Step>
    static BatchGrid of(const attention_call &c) {
        const int FILLING_WARPS =
            getenv("FW") ? atoi(getenv("FW")) : 24; // TUNE on a multiprocessor
        const DecodeGrid<Step::Rule::TILES> single(1, c.heads, c.key_dim, c.value_dim);
        BatchGrid grid = {single.log2_key_lanes, int(ceil_div(single.head_warps, Step::SPAN))};
        while (c.sequences.count * c.heads << grid.log2_warps <
               c.work.costs.multiprocessors * FILLING_WARPS)
            grid.log2_warps++;
        grid.first_wave = int(c.work.costs.multiprocessors * 12 / (c.heads << grid.log2_warps));
        return grid;
    }
};

// One warp's strip of a state on its way to the registers. Each lane copies its own vec4s.
template <Order ORDER, class Step>
class Incoming {
    static constexpr int TILES = Step::Rule::TILES;
    const StateView from;

    template <class Element>
    static DEVICE Vec4<Element> &room(int j, int n, int which) {
        extern __shared__ __align__(PIECE) char memory[];
        return reinterpret_cast<Vec4<Element> *>(
            memory)[((j * TILES + n) * 4 + which) * WARPS * WARP + threadIdx.x];
    }

  public:
    DEVICE explicit Incoming(const StateView &state) : from(state) {}

    DEVICE void request(const Place (&places)[Step::SPAN]) const {
        const auto copy = [&](auto type) {
            using Element = decltype(type);
            constexpr int BYTES = sizeof(Vec4<Element>);
            UNROLLED (j, Step::SPAN)
                for_each_vec4<ORDER, TILES, Element>(
                    from, places[j], [&](int n, int which, const Element *at, bool exists) {
                        copy_async_from_line<BYTES>(shared_address(&room<Element>(j, n, which)),
                                                    reinterpret_cast<const char *>(at),
                                                    exists ? BYTES : 0);
                    });
        };
        from.dtype == LR_F32 ? copy(float()) : copy(bf16());
        commit_copies();
    }

    DEVICE void take(RegisterTile (&state)[Step::SPAN][TILES]) const {
        wait_copies<0>();
        with_float_type(from.dtype, [&](auto type) {
            UNROLLED (vec4, 4 * MOST_TILES) {
                const int j = vec4 / 4 / TILES;
                const int n = vec4 / 4 % TILES;
                const auto loaded = room<decltype(type)>(j, n, vec4 % 4);
                UNROLLED (i, 4)
                    in_vec4<ORDER>(state[j][n], vec4 % 4, i) = float(loaded.x[i]);
            }
        });
        __syncwarp(); // which keeps the next request behind these loads
    }
};

template <Order ORDER, class Step, class Snapshots>
class HeadWarp {
    using Rule = typename Step::Rule;
    static constexpr int SPAN = Step::SPAN;
    using State = RegisterTile[SPAN][Rule::TILES];
    using Places = Place[SPAN];

    const attention_call &c;
    const BatchGrid &grid;
    const int head;
    const Decoded<Snapshots> own;
    // These are the first token's.
    const T *const q = row_of(c.args.q, head / c.group);
    const T *const k = row_of(c.args.k, head / c.group);
    const T *const v = row_of(c.args.v, head);

    DEVICE const T *row_of(const view &tensor, int own_head) const {
        return element_at<T>(tensor, own.tokens.row, own.tokens.begin, own_head);
    }

    DEVICE void find_places(int strip, Places &places) const {
        UNROLLED (j, SPAN)
            places[j] = Place::of<ORDER>(grid.log2_key_lanes, strip * SPAN + j);
    }

    DEVICE void request(const Incoming<ORDER, Step> &incoming, int strip) const {
        Places places;
        find_places(strip, places);
        incoming.request(places);
    }

    DEVICE void take_token(const Step &step, const Places &places, int64_t i, bool first_strip,
                           State &state) const {
        __shared__ typename Rule::Factors kept[WARPS][KEPT_TOKENS];
        const span tokens = {own.tokens.row, own.tokens.begin + i, own.tokens.end};
        TokenKeys<Rule::TILES> keys;
        Vec4<T> values[SPAN];
        UNROLLED (n, Rule::TILES) {
            const int key = places[0].first_key(n);
            keys.q[n] = load_vec4_if(key < c.key_dim, q + i * c.args.q.strides[1] + key);
            keys.k[n] = load_vec4_if(key < c.key_dim, k + i * c.args.k.strides[1] + key);
        }
        UNROLLED (j, SPAN)
            values[j] = load_vec4_if(places[j].column < c.value_dim,
                                     v + i * c.args.v.strides[1] + places[j].column);
        typename Rule::Factors factors;
        if (first_strip || i >= KEPT_TOKENS) {
            factors = Step::factors(c, places[0], keys, tokens, head);
            if (lane_index() == 0 && i < KEPT_TOKENS)
                kept[threadIdx.x / WARP][i] = factors;
        } else {
            factors = kept[threadIdx.x / WARP][i];
        }
        float out[SPAN][4];
        step.take(c, places[0], factors, keys, values, state, out);
        UNROLLED (j, SPAN)
            store_output<ORDER, T>(c.args.out, tokens, head, places[j], c.value_dim, out[j]);
    }

    // Later tokens and strips then find their inputs in L2.
    DEVICE void prefetch_tokens() const {
        constexpr int STRETCH = 64 / sizeof(T);
        const int at = lane_index() % 4 * STRETCH;
        const int64_t i = lane_index() / 4;
        if (own.tokens.begin + i >= own.tokens.end)
            return;
        if (at < c.value_dim)
            prefetch_to_l2(v + i * c.args.v.strides[1] + at);
        if (i && at < c.key_dim) {
            prefetch_to_l2(q + i * c.args.q.strides[1] + at);
            prefetch_to_l2(k + i * c.args.k.strides[1] + at);
        }
    }

  public:
    DEVICE HeadWarp(const attention_call &call, const BatchGrid &shares, const Snapshots &snapshots,
                    int own_head)
        : c(call), grid(shares), head(own_head), own(c, snapshots, block_sequence(), head) {}

    DEVICE void run(int first) const {
        if (!own.is_taken)
            return;
        const Incoming<ORDER, Step> incoming(own.start_state());
        const int warps = 1 << grid.log2_warps;
        request(incoming, first);
        prefetch_tokens();
#pragma unroll 1
        for (int strip = first; strip < grid.strips; strip += warps) {
            Places places;
            find_places(strip, places);
            const Step step(c, places, head);
            State state;
            incoming.take(state);
            if (strip + warps < grid.strips)
                request(incoming, strip + warps);
            Cursor<Snapshots> cursor = own.cursor;
            snapshot stop;
            int64_t i = 0;
#pragma unroll 1
            do {
                stop = cursor.next();
#pragma unroll 1
                for (; own.tokens.begin + i < own.end_of(stop); i++)
                    take_token(step, places, i, strip == first, state);
                UNROLLED (j, SPAN)
                    store_tiles<ORDER>(state[j], own.state_of(stop), places[j]);
            } while (stop.row >= 0);
        }
    }
};

template <Order ORDER, class Step, class Snapshots>
__global__ void __launch_bounds__(WARPS *WARP, 6)
    batch_decode_kernel(const __grid_constant__ attention_call c,
                        const __grid_constant__ BatchGrid grid,
                        const __grid_constant__ Snapshots snapshots) {
    pdl_trigger();
    const unsigned warp = blockIdx.x * WARPS + warp_index();
    const int head = int(warp >> grid.log2_warps);
    const int first = int(warp & ((1U << grid.log2_warps) - 1));
    if (head >= c.heads || block_sequence() >= c.sequences.count)
        return;
    if (block_sequence() < grid.first_wave) {
        const view &pool = c.args.state_in;
        const StateView state =
            state_view(pool, likely_pool_row(pool, c.sequences.slots_in, block_sequence()), head,
                       c.key_dim, 0, c.value_dim);
        for (int n = 0; n < grid.early; n++)
            UNROLLED (j, Step::SPAN)
                prefetch_tiles<ORDER, Step::Rule::TILES>(
                    state, Place::of<ORDER>(grid.log2_key_lanes,
                                            (first + (n << grid.log2_warps)) * Step::SPAN + j));
    }
    after_previous_kernel(c, [&]() INLINED {
        HeadWarp<ORDER, Step, Snapshots>(c, grid, snapshots, head).run(first);
    });
}

template <class Step, class Snapshots>
cudaError_t launch_step(const attention_call &c, Order order, const Snapshots &snapshots,
                        cudaStream_t stream) {
    const BatchGrid grid = BatchGrid::of<Step>(c);
    const int64_t blocks = ceil_div(int64_t(c.heads) << grid.log2_warps, WARPS);
    const int element_bytes = Cursor<Snapshots>::ENABLED || c.args.state_in.dtype == LR_F32 ? 4 : 2;
    return launch_dependent(
        order == ALONG_KEYS ? batch_decode_kernel<ALONG_KEYS, Step, Snapshots>
                            : batch_decode_kernel<ALONG_COLUMNS, Step, Snapshots>,
        grid_by_sequence(blocks, c.sequences.count), WARPS * WARP,
        WARPS * WARP * MOST_TILES * 16 * element_bytes, stream, c, grid, snapshots);
}

} // namespace

bool is_batch_decode(const attention_call *c, const snapshot_call *snapshots) {
    if (c->args.q.dtype != LR_BF16 || c->args.z.dtype || (!c->delta_rule && c->key_dim > 128) ||
        order_of(*c, snapshots ? snapshots->pool : view{}) == IRREGULAR)
        return false;
    const BatchGrid grid =
        c->delta_rule ? BatchGrid::of<DeltaStep>(*c) : BatchGrid::of<SsdStep>(*c);
    return 2 << grid.log2_warps <= grid.strips ||
           (getenv("ONE") && 1 << grid.log2_warps <= grid.strips); // TUNE
}

cudaError_t launch_batch_decode(const attention_call *c, const snapshot_call *snapshots,
                                cudaStream_t stream) {
    const auto launch_with = [&](const auto &own, const view &pool) {
        const Order order = order_of(*c, pool);
        return c->delta_rule ? launch_step<DeltaStep>(*c, order, own, stream)
                             : launch_step<SsdStep>(*c, order, own, stream);
    };
    return snapshots ? launch_with(*snapshots, snapshots->pool) : launch_with(NoSnapshots(), {});
}
