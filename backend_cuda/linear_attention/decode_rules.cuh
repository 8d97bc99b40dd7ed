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

    // What a token does to every column alike.
    struct Factors {
        float decay;
        float beta;
        float k_norm;
        float q_norm;
        float qk;
    };
    enum { BY_K = 0, BY_Q = 4, KK = 8, QQ, QK, SUMS };
    using Keys = Vec4<T>[TILES];

    static DEVICE void add_dots(const Keys &q, const Keys &k, float *kk_qq_qk) {
        UNROLLED (i, 4 * TILES) {
            const float own_k = float(k[i / 4].x[i % 4]);
            const float own_q = float(q[i / 4].x[i % 4]);
            kk_qq_qk[0] = fmaf(own_k, own_k, kk_qq_qk[0]);
            kk_qq_qk[1] = fmaf(own_q, own_q, kk_qq_qk[1]);
            kk_qq_qk[2] = fmaf(own_q, own_k, kk_qq_qk[2]);
        }
    }

    static DEVICE Factors factors(const attention_call &c, float decay, PendingLoad beta,
                                  const float *kk_qq_qk) {
        return {decay, delta_beta(c, beta), c.l2norm ? rsqrtf(kk_qq_qk[0] + L2_EPSILON) : 1,
                c.l2norm ? c.scale * rsqrtf(kk_qq_qk[1] + L2_EPSILON) : c.scale, kk_qq_qk[2]};
    }

    static DEVICE void recall(const Keys &q, const Keys &k, const RegisterTile (&state)[TILES],
                              float *sum) {
        UNROLLED (i, 4 * TILES)
            UNROLLED (column, 4) {
                const float s = state[i / 4][i % 4][column];
                sum[BY_K + column] = fmaf(float(k[i / 4].x[i % 4]), s, sum[BY_K + column]);
                sum[BY_Q + column] = fmaf(float(q[i / 4].x[i % 4]), s, sum[BY_Q + column]);
            }
    }

    static DEVICE void update(const Factors &f, const Keys &k, const Vec4<T> &v, const float *sum,
                              RegisterTile (&state)[TILES], float (&out)[4]) {
        float u[4]; // times k's norm
        UNROLLED (column, 4) {
            const float residual =
                fmaf(-f.decay * f.k_norm, sum[BY_K + column], float(v.x[column]));
            u[column] = f.beta * f.k_norm * residual;
            out[column] = f.q_norm * fmaf(f.qk, u[column], f.decay * sum[BY_Q + column]);
        }
        UNROLLED (i, 4 * TILES)
            UNROLLED (column, 4) {
                float &s = state[i / 4][i % 4][column];
                s = fmaf(float(k[i / 4].x[i % 4]), u[column], f.decay * s);
            }
    }

    // With the old S, out = decay S^T q + (q . k) u, so one exchange between lanes serves the step.
    template <class Rule>
    static DEVICE void apply(const attention_call &c, const Place &place, const Token<Rule> &token,
                             float decay, RegisterTile (&state)[TILES], float (&out)[4]) {
        float sum[SUMS] = {};
        add_dots(token.q, token.k, sum + KK);
        recall(token.q, token.k, state, sum);
        place.sum_over_keys(sum);
        update(factors(c, decay, token.beta, sum + KK), token.k, token.v, sum, state, out);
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

    // What a token does to every column alike.
    struct Factors {
        float decay;
        float beta;
    };
    using Keys = Vec4<T>[TILES];

    static DEVICE Factors factors(const TokenGates &gates) {
        return {decay_factor(gates.log_decay), gates.beta};
    }

    // Adds this lane's part of S^T q to `sum`.
    static DEVICE void update(const Factors &f, const Keys &q, const Keys &k, const Vec4<T> &v,
                              RegisterTile (&state)[TILES], float *sum) {
        UNROLLED (i, 4 * TILES)
            UNROLLED (column, 4) {
                float &s = state[i / 4][i % 4][column];
                s = fmaf(float(k[i / 4].x[i % 4]), f.beta * float(v.x[column]), f.decay * s);
                sum[column] = fmaf(float(q[i / 4].x[i % 4]), s, sum[column]);
            }
    }

    static DEVICE float output(const attention_call &c, float sum, float D, T v) {
        return fmaf(D, float(v), c.scale * sum);
    }

    DEVICE void step(const attention_call &c, const Place &place, const Token<SsdRule> &token,
                     RegisterTile (&state)[TILES], float (&out)[4]) const {
        float sum[4] = {};
        update(factors(rates.step(c, token.beta)), token.q, token.k, token.v, state, sum);
        place.sum_over_keys(sum);
        UNROLLED (i, 4) {
            out[i] = output(c, sum[i], D[i].value(c.args.D.dtype), token.v.x[i]);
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
