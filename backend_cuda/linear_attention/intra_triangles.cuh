// The lower triangular matrices of the intra-chunk pass, in one warp's registers: Gram matrices
// with their decays, and the inverse of the WY form.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_INTRA_TRIANGLES_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_INTRA_TRIANGLES_CUH

#include "backend_cuda/linear_attention/call.cuh"
#include "backend_cuda/primitives/functions.cuh"
#include "backend_cuda/primitives/two_terms.cuh"
#include "core/families/conditioning.h"

constexpr int CHUNK = TILE_CHUNK;
constexpr int CHUNK_BLOCKS = CHUNK / BLOCK;
constexpr int TRIANGLE = lower(CHUNK_BLOCKS, 0); // blocks on and below the diagonal

// The layout in which the sm_90a state passes copy a triangle into the right operand of a wgmma.
// The GEMM sums down the triangle's rows, or ACROSS them. Each step of that sum reads one line of
// blocks, and each block has the 8x8 quarters of Stored.
template <bool ACROSS>
struct TriangleLines {
    // These give a line's first block that is not zero, the number of such blocks, and the number
    // of blocks in all earlier lines.
    static constexpr __host__ DEVICE int first(int line) {
        return ACROSS ? line : 0;
    }

    static constexpr __host__ DEVICE int length(int line) {
        return ACROSS ? CHUNK_BLOCKS - line : line + 1;
    }

    static constexpr __host__ DEVICE int before(int line) {
        return ACROSS ? TRIANGLE - lower(CHUNK_BLOCKS - line, 0) : lower(line, 0);
    }

    static DEVICE Fragment in_order(const Fragment &f) {
        return ACROSS ? Fragment{{f.pair[0], f.pair[2], f.pair[1], f.pair[3]}} : f;
    }

    // Stores block (i, j) among a chunk's intra-chunk results.
    static DEVICE void store(void *intra, int i, int j, const Fragment &block) {
        const int index = ACROSS ? before(j) + i - j : before(i) + j;
        static_cast<Stored<f16> *>(intra)[index].store(in_order(block));
    }
};

// Returns the diagonal elements of this lane's two rows. Only the lanes that hold them get valid
// values.
DEVICE float2 diagonal_of(const Accumulator &a) {
    return row_of(0) % 2 ? float2{a.x[1], a.x[7]} : float2{a.x[0], a.x[6]};
}

// Calls use(row, entry) in the lanes that hold the diagonal.
template <class Use>
DEVICE void for_own_diagonal(float2 diagonal, Use use) {
    if (row_of(0) / 2 == lane_index() % 4)
        UNROLLED (half, 2)
            use(row_of(2 * half), half ? diagonal.y : diagonal.x);
}

// Writes the norms of block row i: `factor`, which with `l2norm` is multiplied by rsqrt(sum of
// squares + epsilon).
DEVICE void write_norms(float2 diagonal, int i, bool l2norm, float epsilon, float factor,
                        float *norms) {
    for_own_diagonal(diagonal, [&](int row, float squares) {
        norms[i * BLOCK + row] = l2norm ? factor * rsqrtf(squares + epsilon) : factor;
    });
}

template <class T, int KEYS, class Keys>
DEVICE void find_norms(const Keys &tile, int i, bool l2norm, float epsilon, float factor,
                       float *norms) {
    Accumulator squares = {};
    if (l2norm)
        UNROLLED (d, KEYS / BLOCK) {
            const Fragment rows = tile.template load<LEFT>(i, d);
            multiply<T>(squares, rows, rows);
        }
    write_norms(diagonal_of(squares), i, l2norm, epsilon, factor, norms);
}

// Computes the Gram matrix product = lower(rows K^T).
template <class T, int KEYS>
DEVICE void multiply_by_keys(Accumulator (&product)[TRIANGLE], const Tile<CHUNK, KEYS> &rows,
                             const Tile<CHUNK, KEYS> &k) {
#pragma unroll 2
    for (int d = 0; d < KEYS / BLOCK; d++) {
        Fragment right[CHUNK_BLOCKS];
        UNROLLED (i, CHUNK_BLOCKS) {
            right[i] = k.template load<RIGHT>(i, d);
            const Fragment left = rows.template load<LEFT>(i, d);
            UNROLLED (j, i + 1)
                multiply<T>(product[lower(i, j)], left, right[j]);
        }
    }
}

// Multiplies block (i, j) of a Gram matrix by row_factor k_norm^T o Gamma, and zeroes what lies
// above the diagonal.
DEVICE void weigh_block(Accumulator &product, int i, int j, const RowFactors &factor,
                        const float *k_norm, const float *log2_decay) {
    const RowFactors to(log2_decay + i * BLOCK);
    const ColumnFactors from(log2_decay + j * BLOCK);
    const ColumnFactors norm(k_norm + j * BLOCK);
    UNROLLED (e, 8) {
        product.x[e] *= factor[e] * norm[e] * power_of_two(to[e] - from[e]);
        if (i == j && row_of(e) < column_of(e))
            product.x[e] = 0;
    }
}

// Does the same for all blocks, with `row_factor(token)` as each row's factor.
template <class RowFactor>
DEVICE void weigh(Accumulator (&product)[TRIANGLE], RowFactor row_factor, const float *k_norm,
                  const float *log2_decay) {
    UNROLLED (i, CHUNK_BLOCKS) {
        const RowFactors factor(row_factor(i * BLOCK + row_of(0)),
                                row_factor(i * BLOCK + row_of(2)));
        UNROLLED (j, i + 1)
            weigh_block(product[lower(i, j)], i, j, factor, k_norm, log2_decay);
    }
}

// The three sums of core/families/conditioning.h, over some blocks of L.
struct Conditioning {
    float below;
    float diagonal;
    float reflection;

    // Adds a block that has been through `weigh_block`.
    DEVICE void add(const Accumulator &l, bool on_diagonal) {
        UNROLLED (e, 8)
            if (!on_diagonal || row_of(e) > column_of(e))
                below = fmaf(l.x[e], l.x[e], below);
        if (on_diagonal)
            for_own_diagonal(diagonal_of(l), [&](int, float entry) {
                diagonal = fmaf(entry, entry, diagonal);
                reflection += reflection_of(entry);
            });
    }

    DEVICE void add(const Conditioning &other) {
        below += other.below;
        diagonal += other.diagonal;
        reflection += other.reflection;
    }

    // Sums over the warp in fixed point, which takes one instruction. A lane's part is clamped only
    // where it alone makes the chunk ill-conditioned.
    DEVICE Conditioning over_warp() const {
        constexpr float UNIT = 1 << 16;
        const auto sum = [](float own) {
            return float(__reduce_add_sync(ALL_LANES, int(fminf(own, 512) * UNIT))) / UNIT;
        };
        return {sum(below), sum(diagonal), sum(reflection)};
    }

    DEVICE bool is_ill() const {
        return is_ill_conditioned(below, diagonal, reflection, CHUNK);
    }
};

DEVICE bool is_ill_conditioned(const Accumulator (&l)[TRIANGLE]) {
    Conditioning sums = {};
    UNROLLED (i, CHUNK_BLOCKS)
        UNROLLED (j, i + 1)
            sums.add(l[lower(i, j)], i == j);
    return sums.over_warp().is_ill();
}

// Keeps only the entries of a block that join neighbouring diagonal squares of size 2 << level.
DEVICE Fragment bridge_of(const Fragment &l, int level) {
    Fragment bridge;
    UNROLLED (i, 4)
        bridge.pair[i] = (row_of(2 * i) ^ column_of(2 * i)) >> level >> 1 == 1 ? l.pair[i] : 0;
    return bridge;
}

DEVICE TwoTerms bridge_of(const TwoTerms &l, int level) {
    return {bridge_of(l.high, level), bridge_of(l.low, level)};
}

// Returns (I + strict_lower(l))^-1 for one block. It starts from the inverses of the 2x2 squares on
// the diagonal, and doubles their size three times by X <- X - X B X, where B joins neighbouring
// squares. This is recursive block substitution. The alternative, a series in the powers of L,
// blows up on similar keys.
template <bool TWO_TERMS>
DEVICE Accumulator invert_block(const Accumulator &l) {
    Accumulator x;
    UNROLLED (e, 8) {
        const int apart = row_of(e) ^ column_of(e);
        x.x[e] = apart == 0 ? 1 : apart == 1 ? -l.x[e] : 0;
    }
    const auto whole = pack_terms<f16, TWO_TERMS>(l);
    UNROLLED (level, 3) {
        const auto so_far = pack_terms<f16, TWO_TERMS>(x);
        Accumulator bridged = {}; // (B X)^T
        multiply<f16>(bridged, transpose(so_far), bridge_of(whole, level));
        multiply<f16>(x, so_far, pack_terms<f16, TWO_TERMS>(bridged, -1));
    }
    return x;
}

// Computes X = (I + strict_lower(L))^-1 by block substitution, X_ij = -X_ii sum_{j<=m<i} L_im X_mj,
// and calls `write(i, j, block)` for each block. The entries of X stay near 1 or below, so the
// products use f16 for its precision, whatever the activation type is.
template <bool TWO_TERMS, class Write>
DEVICE void invert(const Accumulator (&l)[TRIANGLE], Write write) {
    Terms<TWO_TERMS> below[TRIANGLE];
    UNROLLED (block, TRIANGLE)
        below[block] = pack_terms<f16, TWO_TERMS>(l[block]);

    Terms<TWO_TERMS> diagonal[CHUNK_BLOCKS];
    Terms<TWO_TERMS> transposed[TRIANGLE]; // of each X_ij
    UNROLLED (i, CHUNK_BLOCKS) {
        const Accumulator x = invert_block<TWO_TERMS>(l[lower(i, i)]);
        write(i, i, x);
        diagonal[i] = pack_terms<f16, TWO_TERMS>(x);
        transposed[lower(i, i)] = transpose(diagonal[i]);
    }
    UNROLLED (i, CHUNK_BLOCKS)
        UNROLLED (j, i) {
            Accumulator sum = {}; // transposed
            UNROLLED (m, i)
                if (m >= j)
                    multiply<f16>(sum, transposed[lower(m, j)], below[lower(i, m)]);
            const auto negated = pack_terms<f16, TWO_TERMS>(sum, -1);
            Accumulator x = {};
            multiply<f16>(x, diagonal[i], negated);
            write(i, j, x);
            if (i + 1 < CHUNK_BLOCKS) {
                Accumulator x_t = {};
                multiply<f16>(x_t, negated, diagonal[i]);
                transposed[lower(i, j)] = pack_terms<f16, TWO_TERMS>(x_t);
            }
        }
}

#endif
