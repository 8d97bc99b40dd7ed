// The gates, the delta rule and the norm of a fused mixer step.
//
// A block takes one head of one sequence, and its warps hold the state as the decode kernel's do.
// The norm's sum of squares costs one barrier a token, which comes after the state's stores have
// been issued. Few such blocks fit a multiprocessor, so each also prefetches the state of the
// sequence that is `ahead` after its own.
#include "backend_cuda/common/tables.cuh"
#include "backend_cuda/linear_attention/decode_keyed.cuh"
#include "backend_cuda/linear_attention/mixer.h"
#include "backend_cuda/primitives/lanes.cuh"

namespace {

constexpr int MOST_WARPS = 16; // which leaves a thread 128 registers
using Grid = DecodeGrid<MOST_TILES>;

// Returns the address of a head's elements in the first of the tokens, in a, b or z.
DEVICE char *by_key_head(const attention_call &c, const view &v, const span &tokens, int head,
                         int width) {
    return element_at(v, tokens.row, tokens.begin, head / c.group, head % c.group * width);
}

template <Order ORDER, class Rule>
DEVICE Token<Rule> load_mixer_token(const attention_call &c, const Place &place, const span &tokens,
                                    int head) {
    const auto request = [&](const view &gate) {
        return request_if(true, by_key_head(c, gate, tokens, head, 1), gate.dtype);
    };
    Token<Rule> token = load_projections<ORDER, Rule>(c, place, tokens, head);
    token.beta = request(c.args.beta);
    if constexpr (std::is_same_v<typename Rule::Rest, KeyedToken>)
        token.rest = Rule::template load_rest<ORDER>(c, place, tokens, head);
    else
        token.rest = request(c.args.log_decay);
    return token;
}

// The gated norm of one token's outputs.
template <class T>
struct Norm {
    Vec4<T> z;

    DEVICE void begin(const attention_call &c, const Place &place, const span &tokens, int head,
                      const float (&y)[4], float *of_warp) {
        const auto *gate =
            reinterpret_cast<T *>(by_key_head(c, c.args.z, tokens, head, c.value_dim));
        z = load_vec4_if(place.column < c.value_dim, gate + place.column);
        float squares = 0;
        UNROLLED (i, 4)
            squares = fmaf(y[i], y[i], squares);
        squares = sum_over_warp(place.key_lane ? 0 : squares);
        if (lane_index() == 0)
            of_warp[threadIdx.x / WARP] = squares;
    }

    DEVICE void finish(const attention_call &c, const mixer_step_call &m, const Place &place,
                       float (&y)[4], const float *of_warp, const float *weight) const {
        __syncthreads();
        const float squares =
            sum_over_warp(lane_index() < blockDim.x / WARP ? of_warp[lane_index()] : 0);
        const float scale = rsqrtf(squares / float(c.value_dim) + m.eps);
        UNROLLED (i, 4) {
            const float gate = float(z.x[i]);
            y[i] *= scale * weight[place.column + i] * (m.gate_sigmoid ? 1 : gate) * sigmoid(gate);
        }
    }
};

template <Order ORDER, class T>
DEVICE void clear_tokens(const attention_call &c, const Place &place, span tokens, int head) {
#pragma unroll 1
    for (; tokens.begin < tokens.end; tokens.begin++)
        store_output<ORDER, T>(c.args.out, tokens, head, place, c.value_dim, {0, 0, 0, 0});
}

template <Order ORDER, class Rule>
__global__ void __launch_bounds__(MOST_WARPS *WARP, 1)
    step_kernel(const __grid_constant__ attention_call c, const __grid_constant__ mixer_step_call m,
                int log2_key_lanes, int ahead) {
    using T = typename Rule::T;
    __shared__ float squares[2][MOST_WARPS]; // of each warp, for this token and for the next
    __shared__ float weight[MOST_WARPS * WARP * 4];
    const index_tables *t = &m.tables.of;
    const int head = int(blockIdx.x);
    const int64_t sequence = blockIdx.y;
    const Place place = Place::of<ORDER>(log2_key_lanes, warp_index());
    const auto in_pool = [&](const view &pool, int64_t row) {
        return state_view(pool, row, head, c.key_dim, 0, c.value_dim);
    };
    pdl_trigger();

    // Only q, k and v come from the convolution, so all else is read before the wait.
    int fault = 0;
    const int64_t row_in = start_row(t, sequence, &fault);
    const int64_t row_out = final_row(t, sequence, &fault);
    report_fault(m.tables, sequence, fault);
    const int64_t later = sequence + ahead;
    const int64_t row_later = ahead && later < gridDim.y ? start_row(t, later, &fault) : -1;
    span tokens = bounded_span(m.tables, sequence);
    const Rule rule(c, place, head);
    if (tokens.begin < tokens.end && threadIdx.x < 3 && (threadIdx.x || !c.keyed))
        prefetch_to_l2(threadIdx.x == 0   ? by_key_head(c, c.args.log_decay, tokens, head, 1)
                       : threadIdx.x == 1 ? by_key_head(c, c.args.beta, tokens, head, 1)
                                          : by_key_head(c, c.args.z, tokens, head, c.value_dim));
    PendingLoad own_weight[4];
    UNROLLED (i, 4)
        own_weight[i] = request_if(!place.key_lane && place.column < c.value_dim,
                                   element_at(m.weight, place.column + i, 0, 0), m.weight.dtype);
    RegisterTile state[MOST_TILES];
    load_tiles<ORDER>(state, in_pool(c.args.state_in, row_in), place);
    prefetch_tiles<ORDER, MOST_TILES>(in_pool(c.args.state_in, row_later), place);
    UNROLLED (i, 4)
        if (!place.key_lane)
            weight[place.column + i] = own_weight[i].value(m.weight.dtype);
    if (t->offsets.dtype && sequence == 0)
        clear_tokens<ORDER, T>(c, place, {0, 0, tokens.begin}, head);
    if (t->offsets.dtype && sequence + 1 == gridDim.y)
        clear_tokens<ORDER, T>(c, place, {0, tokens.end, t->size.time}, head);
    pdl_wait();

    // An empty sequence goes round once, to pass its state through.
    unsigned i = 0;
#pragma unroll 1
    do {
        const bool exists = tokens.begin < tokens.end;
        int64_t draft = -1;
        float y[4];
        Norm<T> norm;
        if (exists) {
            const auto token = load_mixer_token<ORDER, Rule>(c, place, tokens, head);
            int bad = 0;
            draft = draft_row(t, sequence, i, &bad);
            report_fault(m.tables, sequence, bad);
            rule.step(c, place, token, state, y);
            norm.begin(c, place, tokens, head, y, squares[i % 2]);
        }
#pragma unroll 1
        for (int final = 0; final < 2; final++) {
            const int64_t row = final ? row_out : draft;
            if (row >= 0 && (!final || (tokens.begin + 1 >= tokens.end && row != draft)))
                store_tiles<ORDER>(state, in_pool(c.args.state_out, row), place);
        }
        if (exists) {
            norm.finish(c, m, place, y, squares[i++ % 2], weight);
            store_output<ORDER, T>(c.args.out, tokens, head, place, c.value_dim, y);
        }
    } while (++tokens.begin < tokens.end);
}

Order mixer_order(const attention_call &c) {
    return order_of(c.key_dim, c.value_dim, {&c.args.z, &c.args.out},
                    {&c.args.state_in, &c.args.state_out});
}

template <class Rule>
auto kernel_for(const attention_call &c) {
    return mixer_order(c) == ALONG_KEYS ? step_kernel<ALONG_KEYS, Rule>
                                        : step_kernel<ALONG_COLUMNS, Rule>;
}

} // namespace

bool mixer_kernels_fit(const mixer_conv_call *conv, const attention_call *c) {
    return all_have_whole_vec4s({&conv->q, &conv->k, &conv->v}, 3) &&
           mixer_order(*c) != IRREGULAR &&
           Grid(1, c->heads, c->key_dim, c->value_dim).head_warps <= MOST_WARPS;
}

cudaError_t launch_mixer_step(const attention_call *c, const mixer_step_call *step,
                              int multiprocessors, cudaStream_t stream) {
    const Grid warps(1, c->heads, c->key_dim, c->value_dim);
    const dim3 grid(c->heads, unsigned(step->tables.of.size.sequences));
    // A call of more than one wave prefetches the states of the blocks that start a quarter of a
    // wave later. Further ahead is slower.
    const int wave = 2 * multiprocessors;
    const int ahead = int64_t(grid.x) * grid.y > wave ? int(max64(wave / 4 / c->heads, 1)) : 0;
    return with_float_type(c->args.q.dtype, [&](auto type) {
        using T = decltype(type);
        return launch_dependent(
            c->keyed ? kernel_for<KeyedDeltaRule<T>>(*c) : kernel_for<DeltaRule<T>>(*c), grid,
            int(warps.head_warps) * WARP, 0, stream, *c, *step, warps.log2_key_lanes, ahead);
    });
}
