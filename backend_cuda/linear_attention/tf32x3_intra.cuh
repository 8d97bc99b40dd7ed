// The 3xTF32 intra-chunk pass, for the delta rule forwards and for both ops backwards. It follows
// the equations of intra_delta.cuh with chunks of one block. Its decays are products of steps,
// which unlike differences of sums lose nothing to a strong step.
//
// One warp takes a chunk: it finds the Gram matrices once, and then the results of each head.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_TF32X3_INTRA_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_TF32X3_INTRA_CUH

#include "backend_cuda/linear_attention/call.cuh"
#include "backend_cuda/linear_attention/gates.cuh"

constexpr int CHUNK = TF32X3_CHUNK;
static_assert(CHUNK == BLOCK);

// Loads 16 keys of each token of a chunk straight from global memory. Their order within a row does
// not matter to a Gram matrix.
template <class T>
DEVICE Accumulator load_keys(const view &v, const span &tokens, int head, int key, int key_dim) {
    Accumulator a;
    const int first = key + lane_index() % 4 * 4;
    UNROLLED (half, 2) {
        const int64_t t = tokens.begin + row_of(2 * half);
        const auto *from = reinterpret_cast<const T *>(element_at(v, tokens.row, t, head)) + first;
        const Vec4<T> vec4 = load_vec4(from, t < tokens.end ? key_dim - first : 0, v.alignment);
        UNROLLED (i, 4)
            a.x[2 * half + i % 2 + i / 2 * 4] = float(vec4.x[i]);
    }
    return a;
}

// The Gram matrices of one chunk, in one warp's shared memory.
struct Grams {
    float kk[CHUNK][CHUNK];
    float qk[CHUNK][CHUNK];
    float l[CHUNK][CHUNK]; // room for the triangle that is inverted
    float q_squares[CHUNK];
};

template <class T>
DEVICE void find_grams(const attention_call &c, const span &tokens, int key_head, Grams &to) {
    Accumulator kk = {};
    Accumulator qk = {};
    float q_squares[2] = {};
#pragma unroll 2
    for (int key = 0; key < c.key_dim; key += BLOCK) {
        const Accumulator q = load_keys<T>(c.args.q, tokens, key_head, key, c.key_dim);
        const Split k = split(load_keys<T>(c.args.k, tokens, key_head, key, c.key_dim));
        add(kk, product(k, k));
        add(qk, product(split(q), k));
        UNROLLED (e, 8)
            q_squares[e / 2 % 2] += q.x[e] * q.x[e];
    }
    UNROLLED (e, 8) {
        to.kk[row_of(e)][column_of(e)] = kk.x[e];
        to.qk[row_of(e)][column_of(e)] = qk.x[e];
    }
    UNROLLED (half, 2) {
        q_squares[half] += __shfl_xor_sync(ALL_LANES, q_squares[half], 1);
        q_squares[half] += __shfl_xor_sync(ALL_LANES, q_squares[half], 2);
        if (lane_index() % 4 == 0)
            to.q_squares[row_of(2 * half)] = q_squares[half];
    }
    __syncwarp();
}

// Writes this lane's column of (I + strict_lower(l))^-1 times `factor`, by forward substitution.
DEVICE void solve_column(const float (&l)[CHUNK][CHUNK], float factor, float (&to)[CHUNK][CHUNK]) {
    float column[CHUNK];
    UNROLLED (i, CHUNK) {
        column[i] = i == lane_index() ? factor : 0;
        UNROLLED (m, i)
            column[i] -= l[i][m] * column[m];
        to[i][lane_index()] = column[i];
    }
}

// The results for one chunk of one head.
struct alignas(PIECE) Tf32x3Intra {
    float solve[CHUNK][CHUNK]; // T in the forward pass, and X in the backward pass
    float p[CHUNK][CHUNK];
    float recall[CHUNK];    // -exp(G), on k
    float query[CHUNK];     // exp(G), on q
    float key_write[CHUNK]; // exp(G_last - G), on k
    float beta[CHUNK];
    float decay[8]; // exp(G_last), in a whole sector
};
static_assert(sizeof(Tf32x3Intra) == TF32X3_INTRA_BYTES);

// Lane j of the first half-warp writes column j of both triangles, from token j's gates and norms.
// `solve` is the inverse times the lanes' `factor`.
DEVICE void write_intra(const attention_call &c, TokenGates own, float q_norm, float k_norm,
                        float factor, Grams &shared, Tf32x3Intra &to) {
    constexpr unsigned LANES = (1U << CHUNK) - 1;
    const int j = lane_index();
    const float decay = decay_factor(own.log_decay);
    float from_start = 1;
    float gamma = 0;
    UNROLLED (i, CHUNK) {
        const float step = __shfl_sync(LANES, decay, i);
        const float k_factor = __shfl_sync(LANES, own.beta * k_norm, i);
        const float q_factor = __shfl_sync(LANES, q_norm, i);
        from_start *= i <= j ? step : 1;
        gamma = i == j ? 1 : gamma * step;
        shared.l[i][j] = c.delta_rule ? shared.kk[i][j] * k_factor * k_norm * gamma : 0;
        to.p[i][j] = i < j ? 0 : shared.qk[i][j] * q_factor * k_norm * gamma;
    }
    to.recall[j] = -from_start * k_norm;
    to.query[j] = from_start * q_norm;
    to.key_write[j] = gamma * k_norm;
    to.beta[j] = c.delta_rule ? own.beta : own.beta / k_norm;
    const float whole = __shfl_sync(LANES, from_start, CHUNK - 1);
    if (j < COUNT_OF(to.decay))
        to.decay[j] = whole;
    __syncwarp(LANES);
    solve_column(shared.l, factor, to.solve);
    __syncwarp(LANES);
}

#endif
