// One token's step of a state that a warp holds as decode_tiles.cuh describes. The rules are
//
//     delta rule   u = beta (v - decay S^T k);   S <- decay S + k u^T;   out = scale S^T q
//     ssd          S <- decay S + k (beta v)^T;   out = (scale S^T q + D v) silu(z)
//
// Every sum is an explicit fmaf, so that all kernels and instances give the same bits.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_DECODE_RULES_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_DECODE_RULES_CUH

#include "backend_cuda/linear_attention/decode_tiles.cuh"
#include "backend_cuda/linear_attention/gates.cuh"

// One token's inputs as they come from memory. Each rule loads its own `rest`.
template <class Rule>
struct Token {
    Vec4<typename Rule::T> q[Rule::TILES];
    Vec4<typename Rule::T> k[Rule::TILES];
    Vec4<typename Rule::T> v;
    PendingLoad beta;
    typename Rule::Rest rest;
};

template <class T_>
struct DeltaRule {
    using T = T_;
    using Rest = PendingLoad; // log_decay
    static constexpr int TILES = MOST_TILES;
    static constexpr int RESIDENT = DECODE_BLOCKS;
    static constexpr int RESIDENT_WITH_SNAPSHOTS = 6;
    static constexpr bool ALWAYS_PREFETCHES = false;

    const HeadRates rates;

    DEVICE DeltaRule(const attention_call &c, const Place &, int head) : rates(c, head) {}

    template <Order>
    static DEVICE Rest load_rest(const attention_call &c, const Place &, const span &tokens,
                                 int head) {
        return request_gate(c.args.log_decay, tokens, 0, head);
    }

    DEVICE void step(const attention_call &c, const Place &place, const Token<DeltaRule> &token,
                     RegisterTile (&state)[TILES], float (&out)[4]) const {
        apply(c, place, token, decay_factor(rates.decay(c, token.rest).log), state, out);
    }

    // With the old S, out = decay S^T q + (q . k) u, so one exchange between lanes serves the step.
    template <class Rule>
    static DEVICE void apply(const attention_call &c, const Place &place, const Token<Rule> &token,
                             float decay, RegisterTile (&state)[TILES], float (&out)[4]) {
        const float beta = delta_beta(c, token.beta);
        enum { BY_K = 0, BY_Q = 4, KK = 8, QQ, QK, SUMS };
        float sum[SUMS] = {};
        UNROLLED (i, 4 * TILES) {
            const float k = float(token.k[i / 4].x[i % 4]);
            const float q = float(token.q[i / 4].x[i % 4]);
            UNROLLED (column, 4) {
                sum[BY_K + column] = fmaf(k, state[i / 4][i % 4][column], sum[BY_K + column]);
                sum[BY_Q + column] = fmaf(q, state[i / 4][i % 4][column], sum[BY_Q + column]);
            }
            sum[KK] = fmaf(k, k, sum[KK]);
            sum[QQ] = fmaf(q, q, sum[QQ]);
            sum[QK] = fmaf(q, k, sum[QK]);
        }
        place.sum_over_keys(sum);

        const float k_norm = c.l2norm ? rsqrtf(sum[KK] + L2_EPSILON) : 1;
        const float q_norm = c.l2norm ? c.scale * rsqrtf(sum[QQ] + L2_EPSILON) : c.scale;
        float u[4]; // times k's norm
        UNROLLED (column, 4) {
            const float residual =
                fmaf(-decay * k_norm, sum[BY_K + column], float(token.v.x[column]));
            u[column] = beta * k_norm * residual;
            out[column] = q_norm * fmaf(sum[QK], u[column], decay * sum[BY_Q + column]);
        }
        UNROLLED (i, 4 * TILES)
            UNROLLED (column, 4) {
                float &s = state[i / 4][i % 4][column];
                s = fmaf(float(token.k[i / 4].x[i % 4]), u[column], decay * s);
            }
    }
};

template <class T_, int TILES_>
struct SsdRule {
    using T = T_;
    using Rest = Vec4<T>; // z
    static constexpr int TILES = TILES_;
    static constexpr int RESIDENT = TILES == MOST_TILES ? 6 : 4; // more blocks would spill
    static constexpr int RESIDENT_WITH_SNAPSHOTS = 4;
    static constexpr bool ALWAYS_PREFETCHES = false;

    const HeadRates rates;
    PendingLoad D[4];

    DEVICE SsdRule(const attention_call &c, const Place &place, int head) : rates(c, head) {
        UNROLLED (i, 4)
            D[i] = request_skip(c, head, place.column + i);
    }

    template <Order ORDER>
    static DEVICE Rest load_rest(const attention_call &c, const Place &place, const span &tokens,
                                 int head) {
        const bool exists = c.args.z.data && tokens.begin < tokens.end;
        return load_activation<ORDER>(element_at<T>(c.args.z, tokens.row, tokens.begin, head) +
                                          place.column,
                                      exists ? c.value_dim - place.column : 0);
    }

    DEVICE void step(const attention_call &c, const Place &place, const Token<SsdRule> &token,
                     RegisterTile (&state)[TILES], float (&out)[4]) const {
        const TokenGates gates = rates.step(c, token.beta);
        const float decay = decay_factor(gates.log_decay);
        float u[4];
        UNROLLED (column, 4) {
            u[column] = gates.beta * float(token.v.x[column]);
            out[column] = 0;
        }
        UNROLLED (i, 4 * TILES)
            UNROLLED (column, 4) {
                float &s = state[i / 4][i % 4][column];
                s = fmaf(float(token.k[i / 4].x[i % 4]), u[column], decay * s);
                out[column] = fmaf(float(token.q[i / 4].x[i % 4]), s, out[column]);
            }
        place.sum_over_keys(out);
        UNROLLED (i, 4) {
            out[i] = fmaf(D[i].value(c.args.D.dtype), float(token.v.x[i]), c.scale * out[i]);
            if (c.args.z.data)
                out[i] *= silu(float(token.rest.x[i]));
        }
    }
};

// Starts loading q, k and v of the first of the tokens, or gives zeros if there is none.
template <Order ORDER, class Rule>
DEVICE Token<Rule> load_projections(const attention_call &c, const Place &place, const span &tokens,
                                    int head) {
    using T = typename Rule::T;
    const bool exists = tokens.begin < tokens.end;
    const int keys = exists ? c.key_dim : 0;
    const T *q = element_at<T>(c.args.q, tokens.row, tokens.begin, head / c.group);
    const T *k = element_at<T>(c.args.k, tokens.row, tokens.begin, head / c.group);
    const T *v = element_at<T>(c.args.v, tokens.row, tokens.begin, head);
    Token<Rule> token;
    UNROLLED (n, Rule::TILES) {
        token.q[n] = load_activation<ORDER>(q + place.first_key(n), keys - place.first_key(n));
        token.k[n] = load_activation<ORDER>(k + place.first_key(n), keys - place.first_key(n));
    }
    token.v = load_activation<ORDER>(v + place.column, exists ? c.value_dim - place.column : 0);
    return token;
}

// The same, with its gates.
template <Order ORDER, class Rule>
DEVICE Token<Rule> load_token(const attention_call &c, const Place &place, const span &tokens,
                              int head) {
    Token<Rule> token = load_projections<ORDER, Rule>(c, place, tokens, head);
    token.beta = request_gate(c.args.beta, tokens, 0, head);
    token.rest = Rule::template load_rest<ORDER>(c, place, tokens, head);
    return token;
}

#endif
