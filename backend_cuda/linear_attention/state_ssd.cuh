// What ssd's state pass and split reduction share: the producer, and the warps that take the state
// through chunks. intra_ssd.cuh has the equations. A shape S is a StateShape with a Stage, which
// has room for C and z if S has OUTPUTS.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_STATE_SSD_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_STATE_SSD_CUH

#include "backend_cuda/linear_attention/intra_ssd.cuh"
#include "backend_cuda/linear_attention/state_blocks.cuh"

constexpr int ROLE_THREADS = CHUNK_BLOCKS * WARP;
constexpr int THREADS = 2 * ROLE_THREADS;

template <class T_, int KEYS_, int COLUMNS_>
struct StateShape {
    using T = T_;
    static constexpr int KEYS = KEYS_;
    static constexpr int COLUMNS = COLUMNS_;
};

// One of the first ROLE_THREADS threads, which fill pipeline stages with a work tile's chunks.
template <class S>
class Loader {
    using T = typename S::T;

    const attention_call &c;
    const WorkTile &work_tile;
    const int thread = int(threadIdx.x);
    const int streamed_keys; // chunks that are whole and aligned
    const int streamed_columns;
    typename Tile<CHUNK, S::KEYS>::template Stream<ROLE_THREADS> B, C;
    typename Tile<CHUNK, S::COLUMNS>::template Stream<ROLE_THREADS> x, z;
    const Gates *gates;

    DEVICE Rows key_rows(const view &tensor, const span &tokens) const {
        return token_rows<T>(tensor, tokens, work_tile.head / c.group, 0, c.key_dim);
    }

    DEVICE Rows column_rows(const view &tensor, const span &tokens) const {
        return token_rows<T>(tensor, tokens, work_tile.head, work_tile.first_column, c.value_dim);
    }

    DEVICE int count_streamed(const Rows &first, const Rows &second) const {
        return first.has_whole_pieces() && second.has_whole_pieces()
                   ? int((work_tile.tokens.end - work_tile.tokens.begin) / CHUNK)
                   : 0;
    }

    DEVICE void start_tiles(int chunk, typename S::Stage &to) {
        if (chunk < streamed_columns) {
            x.copy_next(to.x, thread);
            if constexpr (S::OUTPUTS)
                if (c.args.z.dtype)
                    z.copy_next(to.z, thread);
        } else {
            const span tokens = cut(work_tile.tokens, chunk, CHUNK);
            to.x.template fill_slowly<ROLE_THREADS>(column_rows(c.args.v, tokens), thread);
            if constexpr (S::OUTPUTS)
                if (c.args.z.dtype)
                    to.z.template fill_slowly<ROLE_THREADS>(column_rows(c.args.z, tokens), thread);
        }
        if (chunk < streamed_keys) {
            B.copy_next(to.B, thread);
            if constexpr (S::OUTPUTS)
                C.copy_next(to.C, thread);
        } else {
            const span tokens = cut(work_tile.tokens, chunk, CHUNK);
            to.B.template fill_slowly<ROLE_THREADS>(key_rows(c.args.k, tokens), thread);
            if constexpr (S::OUTPUTS)
                to.C.template fill_slowly<ROLE_THREADS>(key_rows(c.args.q, tokens), thread);
        }
    }

  public:
    DEVICE Loader(const attention_call &call, const WorkTile &assigned)
        : c(call), work_tile(assigned),
          streamed_keys(count_streamed(key_rows(c.args.k, work_tile.tokens),
                                       key_rows(c.args.q, work_tile.tokens))),
          streamed_columns(count_streamed(column_rows(c.args.v, work_tile.tokens),
                                          column_rows(c.args.z, work_tile.tokens))),
          B(key_rows(c.args.k, work_tile.tokens), thread),
          C(key_rows(c.args.q, work_tile.tokens), thread),
          x(column_rows(c.args.v, work_tile.tokens), thread),
          z(column_rows(c.args.z, work_tile.tokens), thread),
          gates(&gates_of(c, work_tile.first_chunk, work_tile.head)) {}

    // Call this with chunks 0, 1, 2 and so on.
    DEVICE void start(int chunk, typename S::Stage &to) {
        start_tiles(chunk, to);
        copy_bytes<sizeof(Gates), ROLE_THREADS>(&to.gates, gates, thread);
        gates += c.heads;
    }
};

// A warp that holds half of the keys of half of the columns, which is the division that reads the
// least of B and x. Its blocks are transposed, with columns as rows.
template <class S>
struct StateWarp {
    using T = typename S::T;
    static constexpr int STRIPS = S::COLUMNS / BLOCK / 2;
    static constexpr int KEY_BLOCKS = S::KEYS / BLOCK / 2;

    const int first_strip;
    const int first_block;
    Accumulator state[STRIPS][KEY_BLOCKS] = {};

    DEVICE explicit StateWarp(int warp)
        : first_strip(warp / 2 * STRIPS), first_block(warp % 2 * KEY_BLOCKS) {}

    // Takes the state through one chunk, and returns the chunk's decay.
    DEVICE float update(const typename S::Stage &stage) {
        const float decay = power_of_two(stage.gates.log2_decay[CHUNK - 1]);
        convert_state(state, [=](float x) { return x * decay; });
        UNROLLED (i, CHUNK_BLOCKS) {
            const ColumnFactors key_write(stage.gates.key_write + i * BLOCK);
            Fragment written[STRIPS];
            UNROLLED (m, STRIPS)
                written[m] = pack<T>(
                    scaled(unpack<T>(stage.x.template load_transposed<LEFT>(i, first_strip + m)),
                           key_write));
            UNROLLED (d, KEY_BLOCKS) {
                const Fragment B = stage.B.template load_transposed<RIGHT>(i, first_block + d);
                UNROLLED (m, STRIPS)
                    multiply<T>(state[m][d], written[m], B);
            }
        }
        return decay;
    }
};

// Calls `action` with a value of the call's shape.
template <template <class, int, int> class Shape, class Action>
auto with_shape(const attention_call &c, Action action) {
    return with_instance(c, [&](auto type, auto keys) {
        using T = decltype(type);
        return c.columns == SSD_WIDE ? action(Shape<T, keys, SSD_WIDE>())
                                     : action(Shape<T, keys, SSD_NARROW>());
    });
}

#endif
