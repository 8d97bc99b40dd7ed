/* The keyed form of linear attention, in which each key has its own decay. It serves KDA
 * (arXiv:2510.26692), GLA (arXiv:2312.06635), RWKV-6 and RWKV-7 (arXiv:2503.14456). With w the
 * decays and S the state before a token, that token does
 *
 *     e = S^T a                       (KDA adds v)
 *     out = S^T q' + (q . b) e + (q . k) v
 *     S <- diag(w) S + b e^T + k v^T
 *
 * where q' = q o w, and q has `scale`. The readers of S are q' and a, and its writers are b and k.
 * KDA has a = -k o w and b = beta k, and no term k v^T. GLA has no a and b. With `bonus`, q' is q
 * itself, and q . k becomes q . (bonus o k).
 *
 * In a chunk, let head_i be the decay before token i, tail_j the decay after token j, and lambda
 * the whole chunk's. For a reader x and a writer y, the triangle <x, y> has below its diagonal
 *
 *     <x, y>_ij = sum over keys d of x_id y_jd (the product of w_td for j < t < i)
 *
 * and q's triangles have the token's own dot product on it. The operands are the readers times head
 * and the writers times tail, written here with capitals. A chunk then does
 *
 *     E = T (A S + <a, k> V)          where T = (I - <a, b>)^-1; KDA has V for <a, k> V
 *     O = Q S + <q, b> E + <q, k> V
 *     S <- diag(lambda) S + B^T E + K^T V
 *
 * Every decay is a product of numbers in [0, 1], never a quotient or the exponential of a
 * difference. Any decay is therefore exact, -inf included.
 *
 * The backward pass is the same chunk, with readers for writers and each triangle transposed:
 *
 *     F = T^T (B dS + <q, b>^T dO)
 *     dV = K dS + <a, k>^T F + <q, k>^T dO      (for KDA, F)
 *     dS <- diag(lambda) dS + A^T F + Q^T dO
 *
 * With S before a chunk and dS after it, the operands and the triangles have the gradients
 *
 *     dQ = dO S^T     dA = F S^T     dB = E dS^T     dK = V dS^T     d_lambda = rowsum(S o dS)
 *     d<q, b> = dO E^T     d<q, k> = dO V^T     d<a, b> = F E^T     d<a, k> = F V^T
 *
 * Each key then takes those back through its running products, in one sweep over the tokens t. It
 * keeps a sum R_i for each reader of each token i, which starts as the gradient of that operand,
 * and a sum R_end, which starts as d_lambda. For G the triangles' gradients, summing over the
 * readers x and the writers y, and with p_i the product of w between t and i:
 *
 *     dx_t = R_t
 *     dy_t = p_end dY_t + sum_{i>t} p_i G_it x_i
 *     dw_t = p_end R_end + sum_{i>t} p_i R_i x_i
 *     R_i <- w_t R_i + G_it y_t           R_end <- w_t R_end + dY_t y_t
 *
 * The gradient of log_decay is w_t dw_t. All its terms have that decay as a factor, so nothing
 * cancels where the decay is strong. */
#ifndef CORE_FAMILIES_KEYED_H
#define CORE_FAMILIES_KEYED_H

#include "core/anywhere.h"

/* The work of the triangles, which no matrix unit can take, grows with the chunk. */
#define KEYED_CHUNK 16

/* A GPU's backward pass stores a checkpoint for this many chunks, and recomputes the others. */
#define CHECKPOINT_CHUNKS 4

/* Each pair is in the order of its token rows: the one that goes with e first, then with v. In the
 * backward pass F takes the place of E, and dO that of V. */
enum { READER_A, READER_Q, WRITER_B, WRITER_K, KEYED_OPERANDS };
enum { WITH_E, WITH_V };

#endif
