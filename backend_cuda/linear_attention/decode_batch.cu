// The decode kernel for a large batch in bf16. It has the arithmetic of decode.cuh, and its bits.
//
// There a warp spends most of its instructions on finding its state and on the gates, which is the
// limit with a 16-bit pool or with several tokens. Here it takes several strips of a head in turn.
// It does that work once, while the first strip arrives, and keeps the tokens in shared memory.
// cp.async brings each later strip in during the one before, and v is loaded a token ahead.
#include "backend_cuda/linear_attention/decode_rules.cuh"
#include "backend_cuda/primitives/vec4.cuh"

namespace {

using T = bf16;
constexpr int WARPS = 2;
constexpr int RESIDENT = 8; // blocks on a multiprocessor
constexpr int MOST_KEYS = 128;
constexpr int KEPT_TOKENS = 8;

// What all strips share of one token.
template <class Rule>
struct SharedInputs {
    typename Rule::Keys q;
    typename Rule::Keys k;
    typename Rule::Factors factors;
};

// A step has a Rule, and takes a strip of SPAN times the columns that decode.cuh gives a warp.
struct DeltaStep {
    using Rule = DeltaRule<T>;
    using Inputs = SharedInputs<Rule>;
    static constexpr int SPAN = 1;

    DEVICE DeltaStep(const attention_call &, const Place (&)[SPAN], int) {}

    static DEVICE Rule::Factors factors(const attention_call &c, const Place &place,
                                        const Inputs &in, const span &tokens, int head) {
        const HeadRates rates(c, head);
        const PendingLoad log_decay = request_gate(c.args.log_decay, tokens, 0, head);
        const PendingLoad beta = request_gate(c.args.beta, tokens, 0, head);
        float dots[3] = {};
        Rule::add_dots(in.q, in.k, dots);
        place.sum_over_keys(dots);
        return Rule::factors(c, decay_factor(rates.decay(c, log_decay).log), beta, dots);
    }

    DEVICE void take(const attention_call &, const Place &place, const Inputs &in,
                     const Vec4<T> (&v)[SPAN], RegisterTile (&state)[SPAN][Rule::TILES],
                     float (&out)[SPAN][4]) const {
        float sum[Rule::KK] = {};
        Rule::recall(in.q, in.k, state[0], sum);
        place.sum_over_keys(sum);
        Rule::update(in.factors, in.k, v[0], sum, state[0], out[0]);
    }
};

struct SsdStep {
    static constexpr int SPAN = 2;
    using Rule = SsdRule<T, MOST_TILES / SPAN>;
    using Inputs = SharedInputs<Rule>;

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

    static DEVICE Rule::Factors factors(const attention_call &c, const Place &, const Inputs &,
                                        const span &tokens, int head) {
        const HeadRates rates(c, head);
        return Rule::factors(rates.step(c, request_gate(c.args.beta, tokens, 0, head)));
    }

    DEVICE void take(const attention_call &c, const Place &place, const Inputs &in,
                     const Vec4<T> (&v)[SPAN], RegisterTile (&state)[SPAN][Rule::TILES],
                     float (&out)[SPAN][4]) const {
        float sum[4 * SPAN] = {};
        UNROLLED (j, SPAN)
            Rule::update(in.factors, in.q, in.k, v[j], state[j], sum + 4 * j);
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

    // A head gets as many warps as it takes to fill the device one and a half times.
    template <class Step>
    static BatchGrid of(const attention_call &c) {
        const DecodeGrid<Step::Rule::TILES> single(1, c.heads, c.key_dim, c.value_dim);
        BatchGrid grid = {single.log2_key_lanes, int(ceil_div(single.head_warps, Step::SPAN))};
        const int64_t wave = c.work.costs.multiprocessors * RESIDENT * WARPS;
        while (c.sequences.count * c.heads << grid.log2_warps < wave * 3 / 2)
            grid.log2_warps++;
        return grid;
    }
};

// The SharedInputs of some consecutive tokens, as one warp keeps them.
template <class Rule>
struct KeptTokens {
    struct alignas(PIECE) Pair {
        Vec4<T> q;
        Vec4<T> k;
    } pairs[KEPT_TOKENS][MOST_KEYS / 4];
    typename Rule::Factors factors[KEPT_TOKENS];

    static DEVICE KeptTokens &own() {
        __shared__ KeptTokens of_warp[WARPS];
        return of_warp[threadIdx.x / WARP];
    }

    DEVICE void store(int token, const Place &place, const SharedInputs<Rule> &in) {
        UNROLLED (n, Rule::TILES)
            pairs[token][place.first_key(n) / 4] = {in.q[n], in.k[n]};
        if (place.key_lane == 0)
            factors[token] = in.factors;
    }

    DEVICE void load(int token, const Place &place, SharedInputs<Rule> &in) const {
        UNROLLED (n, Rule::TILES) {
            const Pair pair = pairs[token][place.first_key(n) / 4];
            in.q[n] = pair.q;
            in.k[n] = pair.k;
        }
        in.factors = factors[token];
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

template <Order ORDER, class Step>
class HeadWarp {
    using Rule = typename Step::Rule;
    static constexpr int SPAN = Step::SPAN;
    using State = RegisterTile[SPAN][Rule::TILES];
    using Places = Place[SPAN];
    using Values = Words<T>[SPAN];

    const attention_call &c;
    const BatchGrid &grid;
    const int head;
    const span tokens = sequence_span(c.sequences, block_sequence());
    const int count = int(tokens.end - tokens.begin);
    const int warps = 1 << grid.log2_warps;
    Values upcoming; // of the next token to be taken, which may be the next strip's first

    DEVICE StateView in_pool(const view &pool, const index_view &slots) const {
        return state_view(pool, pool_row(pool, slots, block_sequence()), head, c.key_dim, 0,
                          c.value_dim);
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

    DEVICE void request_values(int strip, int token) {
        Places places;
        find_places(strip, places);
        const T *v = element_at<T>(c.args.v, tokens.row, tokens.begin + token, head);
        UNROLLED (j, SPAN)
            upcoming[j] = Words<T>::load_if(token < count && places[j].column < c.value_dim,
                                            v + places[j].column);
    }

    // Keeps the tokens from `first` on. The lanes that have the same keys take different tokens.
    DEVICE void keep_tokens(int first) const {
        const Place place = Place::of<ORDER>(grid.log2_key_lanes, 0);
        const int kept = min(count - first, KEPT_TOKENS);
        __syncwarp();
#pragma unroll 1
        for (int done = 0; done < kept; done += WARP >> grid.log2_key_lanes) {
            const int token = done + place.column / 4;
            const span rest = {tokens.row, tokens.begin + first + token, tokens.end};
            const T *q = element_at<T>(c.args.q, rest.row, rest.begin, head / c.group);
            const T *k = element_at<T>(c.args.k, rest.row, rest.begin, head / c.group);
            SharedInputs<Rule> in;
            UNROLLED (n, Rule::TILES) {
                const int key = place.first_key(n);
                in.q[n] = load_vec4_if(token < kept && key < c.key_dim, q + key);
                in.k[n] = load_vec4_if(token < kept && key < c.key_dim, k + key);
            }
            in.factors = Step::factors(c, place, in, rest, head);
            if (token < kept)
                KeptTokens<Rule>::own().store(token, place, in);
        }
        __syncwarp();
    }

    // Brings the first KEPT_TOKENS into L2, since their loads come one after another.
    DEVICE void prefetch_tokens() const {
        constexpr int ROW_LANES = WARP / KEPT_TOKENS;
        const int token = lane_index() / ROW_LANES;
        const int at = lane_index() % ROW_LANES * (MOST_KEYS / ROW_LANES);
        const auto prefetch = [&](const view &v, int own_head, int width) {
            if (token < count && at < width)
                prefetch_to_l2(element_at<T>(v, tokens.row, tokens.begin + token, own_head) + at);
        };
        prefetch(c.args.q, head / c.group, c.key_dim);
        prefetch(c.args.k, head / c.group, c.key_dim);
        prefetch(c.args.v, head, c.value_dim);
    }

    // Takes one strip through the kept tokens, which are those from `first` on.
    DEVICE void take_tokens(int strip, const Places &places, const Step &step, int first,
                            State &state) {
        T *out = element_at<T>(c.args.out, tokens.row, tokens.begin + first, head);
#pragma unroll 1
        for (int token = first; token < min(first + KEPT_TOKENS, count); token++) {
            Vec4<T> values[SPAN];
            memcpy(static_cast<void *>(values), upcoming, sizeof values);
            const bool is_last = token + 1 == count;
            request_values(is_last ? strip + warps : strip, is_last ? 0 : token + 1);
            SharedInputs<Rule> in;
            KeptTokens<Rule>::own().load(token - first, places[0], in);
            float y[SPAN][4];
            step.take(c, places[0], in, values, state, y);
            UNROLLED (j, SPAN)
                store_activation<ORDER>(out + places[j].column,
                                        places[j].key_lane ? 0 : c.value_dim - places[j].column,
                                        y[j]);
            out += c.args.out.strides[1];
        }
    }

  public:
    DEVICE HeadWarp(const attention_call &call, const BatchGrid &shares, int own_head)
        : c(call), grid(shares), head(own_head) {}

    DEVICE void run(int first_strip) {
        const Incoming<ORDER, Step> incoming(in_pool(c.args.state_in, c.sequences.slots_in));
        const StateView to = in_pool(c.args.state_out, c.sequences.slots_out);
        if (count >= c.work.shortest)
            return;
        request(incoming, first_strip);
        request_values(first_strip, 0);
        if (count > 1)
            prefetch_tokens();
#pragma unroll 1
        for (int strip = first_strip; strip < grid.strips; strip += warps) {
            Places places;
            find_places(strip, places);
            const Step step(c, places, head);
            if (strip == first_strip || count > KEPT_TOKENS)
                keep_tokens(0);
            State state;
            incoming.take(state);
            if (strip + warps < grid.strips)
                request(incoming, strip + warps);
#pragma unroll 1
            for (int first = 0; first < count; first += KEPT_TOKENS) {
                if (RARELY(first))
                    keep_tokens(first);
                take_tokens(strip, places, step, first, state);
            }
            UNROLLED (j, SPAN)
                store_tiles<ORDER>(state[j], to, places[j]);
        }
    }
};

template <Order ORDER, class Step>
__global__ void __launch_bounds__(WARPS *WARP, RESIDENT)
    batch_decode_kernel(const __grid_constant__ attention_call c,
                        const __grid_constant__ BatchGrid grid) {
    pdl_trigger();
    const unsigned warp = blockIdx.x * WARPS + warp_index();
    const int head = int(warp >> grid.log2_warps);
    if (head < c.heads && block_sequence() < c.sequences.count)
        after_previous_kernel(c, [&]() INLINED {
            HeadWarp<ORDER, Step>(c, grid, head).run(int(warp & ((1U << grid.log2_warps) - 1)));
        });
}

template <class Step>
cudaError_t launch_step(const attention_call &c, cudaStream_t stream) {
    const BatchGrid grid = BatchGrid::of<Step>(c);
    const int64_t blocks = ceil_div(int64_t(c.heads) << grid.log2_warps, WARPS);
    const int lane_bytes = MOST_TILES * 16 * (c.args.state_in.dtype == LR_F32 ? 4 : 2);
    return launch_dependent(order_of(c, {}) == ALONG_KEYS
                                ? batch_decode_kernel<ALONG_KEYS, Step>
                                : batch_decode_kernel<ALONG_COLUMNS, Step>,
                            grid_by_sequence(blocks, c.sequences.count), WARPS * WARP,
                            WARPS * WARP * lane_bytes, stream, c, grid);
}

} // namespace

// A single step of an f32 pool is bound by memory in either kernel.
bool suits_batch_decode(const attention_call *c) {
    const attention_views &a = c->args;
    const int64_t tokens = c->batch * c->sequences.time;
    const bool has_runs = tokens > c->sequences.count && tokens < c->sequences.count * BREAK_EVEN;
    if (a.q.dtype != LR_BF16 || a.out.dtype != LR_BF16 || a.z.dtype || c->remainders ||
        c->key_dim > MOST_KEYS || tokens > INT32_MAX || order_of(*c, {}) == IRREGULAR ||
        !(has_runs || a.state_in.dtype > LR_F32))
        return false;
    const BatchGrid grid =
        c->delta_rule ? BatchGrid::of<DeltaStep>(*c) : BatchGrid::of<SsdStep>(*c);
    return 2 << grid.log2_warps <= grid.strips;
}

cudaError_t launch_batch_decode(const attention_call *c, cudaStream_t stream) {
    return c->delta_rule ? launch_step<DeltaStep>(*c, stream) : launch_step<SsdStep>(*c, stream);
}
