// The warps that carry the Mamba-2 scan's state through chunks (see ssd_chunked.cuh), in the walk
// and in the summary. A shape S is a StateShape with a Stage, which has room for C and z if there
// are OUTPUTS.
#ifndef BACKEND_CUDA_OPS_SSD_STATE_CUH
#define BACKEND_CUDA_OPS_SSD_STATE_CUH

#include "backend_cuda/ops/ssd_chunked.cuh"
#include "backend_cuda/state_blocks.cuh"

constexpr int ROLE_THREADS = CHUNK_BLOCKS * WARP;
constexpr int THREADS = 2 * ROLE_THREADS;

template <class T_, int KEYS_, int COLUMNS_>
struct StateShape {
    using T = T_;
    static constexpr int KEYS = KEYS_;
    static constexpr int COLUMNS = COLUMNS_;
};

// One of the first role's threads, which fill stages with a leg's chunks.
template <class S>
class Loader {
    using T = typename S::T;

    const ssd_call &c;
    const Leg &leg;
    const int thread = int(threadIdx.x);
    const int streamed_keys; // chunks that are whole and aligned
    const int streamed_columns;
    typename Tile<CHUNK, S::KEYS>::template Stream<ROLE_THREADS> B, C;
    typename Tile<CHUNK, S::COLUMNS>::template Stream<ROLE_THREADS> x, z;
    const Gates *gates;

    DEVICE Rows key_rows(const view &tensor, const span &tokens) const {
        return token_rows<T>(tensor, tokens, leg.head / c.group, 0, c.state_dim);
    }

    DEVICE Rows column_rows(const view &tensor, const span &tokens) const {
        return token_rows<T>(tensor, tokens, leg.head, leg.first_column, c.head_dim);
    }

    DEVICE int count_streamed(const Rows &first, const Rows &second) const {
        return first.has_whole_pieces() && second.has_whole_pieces()
                   ? int((leg.tokens.end - leg.tokens.begin) / CHUNK)
                   : 0;
    }

    DEVICE void start_tiles(int chunk, typename S::Stage &to) {
        if (chunk < streamed_columns) {
            x.copy_next(to.x, thread);
            if constexpr (S::OUTPUTS)
                if (c.z.dtype)
                    z.copy_next(to.z, thread);
        } else {
            const span tokens = cut(leg.tokens, chunk, CHUNK);
            to.x.template fill_slowly<ROLE_THREADS>(column_rows(c.x, tokens), thread);
            if constexpr (S::OUTPUTS)
                if (c.z.dtype)
                    to.z.template fill_slowly<ROLE_THREADS>(column_rows(c.z, tokens), thread);
        }
        if (chunk < streamed_keys) {
            B.copy_next(to.B, thread);
            if constexpr (S::OUTPUTS)
                C.copy_next(to.C, thread);
        } else {
            const span tokens = cut(leg.tokens, chunk, CHUNK);
            to.B.template fill_slowly<ROLE_THREADS>(key_rows(c.B, tokens), thread);
            if constexpr (S::OUTPUTS)
                to.C.template fill_slowly<ROLE_THREADS>(key_rows(c.C, tokens), thread);
        }
    }

  public:
    DEVICE Loader(const ssd_call &call, const Leg &walked)
        : c(call), leg(walked),
          streamed_keys(count_streamed(key_rows(c.B, leg.tokens), key_rows(c.C, leg.tokens))),
          streamed_columns(
              count_streamed(column_rows(c.x, leg.tokens), column_rows(c.z, leg.tokens))),
          B(key_rows(c.B, leg.tokens), thread), C(key_rows(c.C, leg.tokens), thread),
          x(column_rows(c.x, leg.tokens), thread), z(column_rows(c.z, leg.tokens), thread),
          gates(&gates_of(c, leg.first_chunk, leg.head)) {}

    // Called with 0, 1, 2, ...
    DEVICE void start(int chunk, typename S::Stage &to) {
        start_tiles(chunk, to);
        copy_bytes<sizeof(Gates), ROLE_THREADS>(&to.gates, gates, thread);
        gates += c.heads;
    }
};

// Half of the keys of half of the columns, which reads the least of B and x. Its blocks are
// transposed, with columns as rows.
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

    // Returns the chunk's decay.
    DEVICE float update(const typename S::Stage &stage) {
        const float decay = power_of_two(stage.gates.log2_decay[CHUNK - 1]);
        convert_state(state, [=](float x) { return x * decay; });
        UNROLLED (i, CHUNK_BLOCKS) {
            const ColumnFactors carry(stage.gates.carry + i * BLOCK);
            Fragment carried[STRIPS];
            UNROLLED (m, STRIPS)
                carried[m] = pack<T>(scaled(
                    unpack<T>(stage.x.template load_transposed<LEFT>(i, first_strip + m)), carry));
            UNROLLED (d, KEY_BLOCKS) {
                const Fragment B = stage.B.template load_transposed<RIGHT>(i, first_block + d);
                UNROLLED (m, STRIPS)
                    multiply<T>(state[m][d], carried[m], B);
            }
        }
        return decay;
    }
};

// Calls `action` with a value of the call's shape.
template <template <class, int, int> class Shape, class Action>
auto with_shape(const ssd_call &c, Action action) {
    return with_instance(c, [&](auto type, auto keys) {
        using T = decltype(type);
        return c.columns == SSD_WIDE ? action(Shape<T, keys, SSD_WIDE>())
                                     : action(Shape<T, keys, SSD_NARROW>());
    });
}

#endif
