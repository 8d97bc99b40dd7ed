// The decode kernel's rules for the keyed form. core/families/keyed.h has the equations.
//
// A lane has no registers to spare for the next token's decays, so it only has L2 fetch them.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_DECODE_KEYED_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_DECODE_KEYED_CUH

#include "backend_cuda/linear_attention/decode_rules.cuh"

// Where a token lies.
struct TokenPlace {
    int64_t row;
    int64_t t;
};

// What both rules share.
template <class T_>
struct KeyedRule {
    using T = T_;
    using Rest = TokenPlace;
    static constexpr int TILES = MOST_TILES;

    const int head;

    DEVICE KeyedRule(const attention_call &, const Place &, int own_head) : head(own_head) {}

    template <Order>
    static DEVICE Rest load_rest(const attention_call &c, const Place &, const span &tokens,
                                 int head) {
        if (const int key = lane_index() * (MAX_KEYS / WARP);
            c.args.log_decay.data && tokens.begin < tokens.end && key < c.key_dim)
            prefetch_to_l2(element_at(c.args.log_decay, tokens.row, tokens.begin, head, key));
        return {tokens.row, tokens.begin};
    }

    // Multiplies each row of the state by its decay. The lanes that hold the same keys find the
    // decays of one register tile each.
    DEVICE void decay_rows(const attention_call &c, const Place &place, const TokenPlace &token,
                           RegisterTile (&state)[TILES]) const {
        const attention_views &a = c.args;
        const int column_lanes = WARP / place.key_lanes;
        const int apart = place.spacing == 1 ? place.key_lanes : 1;
        const int own = lane_index() / apart & (column_lanes - 1);
        const PendingLoad A_log = request_if(true, element_at(a.A, head, 0, 0), a.A.dtype);
#pragma unroll 1
        for (int first = 0; first < TILES; first += column_lanes) {
            PendingLoad given[4];
            PendingLoad bias[4];
            UNROLLED (i, 4) {
                const int key = place.first_key(first + own) + i;
                given[i] = request_if(key < c.key_dim,
                                      element_at(a.log_decay, token.row, token.t, head, key),
                                      a.log_decay.dtype);
                bias[i] = request_if(key < c.key_dim, element_at(a.dt_bias, head, key, 0),
                                     a.dt_bias.dtype);
            }
            UNROLLED (i, 4) {
                const float raw =
                    given[i].value(a.log_decay.dtype) + bias[i].value(a.dt_bias.dtype);
                const float w =
                    decay_factor(find_decay(c, raw, negated_rate(A_log.value(a.A.dtype))).log);
                UNROLLED (n, TILES) {
                    const float theirs =
                        __shfl_sync(ALL_LANES, w, lane_index() + (n - first - own) * apart);
                    const float factor = unsigned(n - first) < unsigned(column_lanes) ? theirs : 1;
                    UNROLLED (column, 4)
                        state[n][i][column] *= factor;
                }
            }
        }
    }

  private:
    static constexpr int MAX_KEYS = 2 * MAX_TILE_KEYS;
};

// KDA
template <class T>
struct KeyedDeltaRule : KeyedRule<T> {
    using KeyedRule<T>::KeyedRule;
    static constexpr int RESIDENT = DeltaRule<T>::RESIDENT;
    static constexpr int RESIDENT_WITH_SNAPSHOTS = DeltaRule<T>::RESIDENT_WITH_SNAPSHOTS;

    DEVICE void step(const attention_call &c, const Place &place,
                     const Token<KeyedDeltaRule> &token, RegisterTile (&state)[MOST_TILES],
                     float (&out)[4]) const {
        this->decay_rows(c, place, token.rest, state);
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
                          const TokenPlace &token, Keys &to) const {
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
        this->decay_rows(c, place, token.rest, state);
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
