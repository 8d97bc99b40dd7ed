// The decode kernel's rules for the keyed form. core/families/keyed.h has the equations.
//
// A token's decays take long to find, so these rules have L2 fetch the state meanwhile.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_DECODE_KEYED_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_DECODE_KEYED_CUH

#include "backend_cuda/linear_attention/decode_rules.cuh"

struct KeyedToken {
    int64_t row;
    int64_t t;
    float w[MOST_TILES][4];
};

// What both rules share.
template <class T_>
struct KeyedRule {
    using T = T_;
    using Rest = KeyedToken;
    static constexpr int TILES = MOST_TILES;
    static constexpr bool ALWAYS_PREFETCHES = true;

    const int head;

    DEVICE KeyedRule(const attention_call &, const Place &, int own_head) : head(own_head) {}

    // The lanes that hold the same keys find the decays of one register tile each.
    template <Order>
    static DEVICE Rest load_rest(const attention_call &c, const Place &place, const span &tokens,
                                 int head) {
        const attention_views &a = c.args;
        const int column_lanes = WARP / place.key_lanes;
        const int apart = place.spacing == 1 ? place.key_lanes : 1;
        const int own = lane_index() / apart & (column_lanes - 1);
        const int keys = tokens.begin < tokens.end ? c.key_dim : 0;
        const PendingLoad A_log = request_if(true, element_at(a.A, head, 0, 0), a.A.dtype);
        Rest rest = {tokens.row, tokens.begin};
#pragma unroll 1
        for (int first = 0; first < TILES; first += column_lanes) {
            const int key = place.first_key(first + own);
            const char *given = element_at(a.log_decay, tokens.row, tokens.begin, head, key);
            const char *bias = element_at(a.dt_bias, head, key, 0);
            PendingLoad loads[4][2];
            UNROLLED (i, 4) {
                loads[i][0] =
                    request_if(key + i < keys,
                               given + i * a.log_decay.strides[3] * float_bytes(a.log_decay.dtype),
                               a.log_decay.dtype);
                loads[i][1] = request_if(
                    key + i < keys, bias + i * a.dt_bias.strides[1] * float_bytes(a.dt_bias.dtype),
                    a.dt_bias.dtype);
            }
            float w[4];
            UNROLLED (i, 4)
                w[i] = loads[i][0].value(a.log_decay.dtype) + loads[i][1].value(a.dt_bias.dtype);
            for_each_decay<4>(c, w, negated_rate(A_log.value(a.A.dtype)),
                              [&](int i, const Decay &decay)
                                  INLINED { w[i] = decay_factor(decay.log); });
            UNROLLED (n, TILES)
                UNROLLED (i, 4) {
                    const float theirs =
                        __shfl_sync(ALL_LANES, w[i], lane_index() + (n - first - own) * apart);
                    rest.w[n][i] = n >= first ? theirs : rest.w[n][i];
                }
        }
        return rest;
    }

    static DEVICE void decay_rows(const KeyedToken &token, RegisterTile (&state)[TILES]) {
        UNROLLED (i, 4 * TILES)
            UNROLLED (column, 4)
                state[i / 4][i % 4][column] *= token.w[i / 4][i % 4];
    }
};

// KDA
template <class T>
struct KeyedDeltaRule : KeyedRule<T> {
    using KeyedRule<T>::KeyedRule;
    static constexpr int RESIDENT = 6;
    static constexpr int RESIDENT_WITH_SNAPSHOTS = DeltaRule<T>::RESIDENT_WITH_SNAPSHOTS;

    DEVICE void step(const attention_call &c, const Place &place,
                     const Token<KeyedDeltaRule> &token, RegisterTile (&state)[MOST_TILES],
                     float (&out)[4]) const {
        this->decay_rows(token.rest, state);
        DeltaRule<T>::apply(c, place, token, 1, state, out);
    }
};

// gated_linear
template <class T>
struct KeyedLinearRule : KeyedRule<T> {
    using KeyedRule<T>::KeyedRule;
    using State = RegisterTile[MOST_TILES];
    using Keys = Vec4<T>[MOST_TILES];
    static constexpr int RESIDENT = 6;
    static constexpr int RESIDENT_WITH_SNAPSHOTS = 4;

    // Computes sums = S^T x.
    static DEVICE void read(const Place &place, const State &state, const Keys &x,
                            float (&sums)[4]) {
        UNROLLED (column, 4) {
            sums[column] = 0;
            UNROLLED (i, 4 * MOST_TILES)
                sums[column] =
                    fmaf(float(x[i / 4].x[i % 4]), state[i / 4][i % 4][column], sums[column]);
        }
        place.sum_over_keys(sums);
    }

    // Computes S += x values^T.
    static DEVICE void write(State &state, const Keys &x, const float (&values)[4]) {
        UNROLLED (i, 4 * MOST_TILES)
            UNROLLED (column, 4) {
                float &s = state[i / 4][i % 4][column];
                s = fmaf(float(x[i / 4].x[i % 4]), values[column], s);
            }
    }

    DEVICE void load_keys(const attention_call &c, const Place &place, const view &from,
                          const KeyedToken &token, Keys &to) const {
        UNROLLED (n, MOST_TILES)
            to[n] =
                load_vec4(element_at<T>(from, token.row, token.t, this->head) + place.first_key(n),
                          c.key_dim - place.first_key(n), from.alignment);
    }

    DEVICE void read_with_bonus(const attention_call &c, const Place &place,
                                const Token<KeyedLinearRule> &token, const State &state,
                                float (&out)[4]) const {
        const view &bonus = c.args.bonus;
        float own[1] = {};
        UNROLLED (i, 4 * MOST_TILES) {
            const int key = place.first_key(i / 4) + i % 4;
            const float weight =
                request_if(key < c.key_dim, element_at(bonus, this->head, key, 0), bonus.dtype)
                    .value(bonus.dtype);
            own[0] = fmaf(weight * float(token.q[i / 4].x[i % 4]), float(token.k[i / 4].x[i % 4]),
                          own[0]);
        }
        place.sum_over_keys(own);
        read(place, state, token.q, out);
        UNROLLED (column, 4)
            out[column] = fmaf(own[0], float(token.v.x[column]), out[column]);
    }

    DEVICE void step(const attention_call &c, const Place &place,
                     const Token<KeyedLinearRule> &token, State &state, float (&out)[4]) const {
        Keys keys;
        float values[4];
        if (c.args.bonus.data)
            read_with_bonus(c, place, token, state, out);
        if (c.args.a.data) {
            load_keys(c, place, c.args.a, token.rest, keys);
            read(place, state, keys, values);
            load_keys(c, place, c.args.b, token.rest, keys);
        }
        this->decay_rows(token.rest, state);
        if (c.args.a.data)
            write(state, keys, values);
        UNROLLED (column, 4)
            values[column] = float(token.v.x[column]);
        write(state, token.k, values);
        if (!c.args.bonus.data)
            read(place, state, token.q, out);
        UNROLLED (column, 4)
            out[column] *= c.scale;
    }
};

#endif
