// One chunk's products in the keyed state pass, in either direction.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_KEYED_STEP_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_KEYED_STEP_CUH

#include "backend_cuda/linear_attention/keyed.cuh"
#include "backend_cuda/primitives/two_terms.cuh"

constexpr int CONSUMER_WARPS = 4;

// The operands of a chunk in one term, from its record.
template <class T>
struct OneTerm {
    DEVICE Operand<T> of(const Accumulator &a) const {
        return to_operand<T>(a);
    }

    DEVICE Operand<T> exact(const Operand<T> &values) const {
        return values;
    }

    template <bool TRANSPOSED, class Filled>
    DEVICE Operand<T> load(Filled &tile, int j) const {
        return TRANSPOSED ? tile.template load_transposed<RIGHT>(0, j)
                          : tile.template load<RIGHT>(0, j);
    }
};

// The same in two terms, for an ill-conditioned chunk.
struct BothTerms {
    const char *record; // in shared memory
    char *low_record;   // there or in global memory

    DEVICE TwoTerms of(const Accumulator &a) const {
        return pack_two_terms<bf16>(a);
    }

    DEVICE TwoTerms exact(const Fragment &values) const {
        return {values, {}};
    }

    template <bool TRANSPOSED, class Filled>
    DEVICE TwoTerms load(Filled &tile, int j) const {
        auto &twin = *reinterpret_cast<Filled *>(low_record + (tile.bytes - record));
        Fragment low;
        UNROLLED (i, 4)
            low.pair[i] = *reinterpret_cast<const uint32_t *>(
                twin.at(row_of(2 * i), j * BLOCK + column_of(2 * i)));
        return {OneTerm<bf16>().load<TRANSPOSED>(tile, j), TRANSPOSED ? transpose(low) : low};
    }
};

template <class Slab>
DEVICE ColumnFactors decays_of(const Slab *slabs, int key_block) {
    return ColumnFactors(slabs[key_block / SLAB_BLOCKS].decay + key_block % SLAB_BLOCKS * BLOCK);
}

// A consumer warp holds the transpose of 16 columns of a state, for KEY_BLOCKS blocks of its keys.
// The tokens' rows are transposed too, so every product's right operand comes from the record.
template <class T, class Update, int KEY_BLOCKS, bool BACKWARD>
struct KeyedConsumer {
    using Record = KeyedRecord<T, Update>;
    static constexpr int READ = BACKWARD ? WRITER_B : READER_A;
    static constexpr int WRITE = BACKWARD ? READER_A : WRITER_B;

    Accumulator state[1][KEY_BLOCKS];
    Accumulator e;   // backwards it is F
    Accumulator out; // backwards it is dV

    // Returns the triangle that takes E or V to one of the two sides.
    template <class Terms>
    static DEVICE auto triangle(const Terms &terms, Record &record, int side, int with) {
        auto &tile = record.triangle[Update::side(BACKWARD ? with : side)]
                                    [Update::side(BACKWARD ? side : with)];
        return terms.template load<BACKWARD>(tile, 0);
    }

    template <bool TRANSPOSED, class Terms, class Slab>
    static DEVICE auto operand(const Terms &terms, Slab *slabs, int name, int d) {
        return terms.template load<TRANSPOSED>(slabs[d / SLAB_BLOCKS].operand[Update::slot(name)],
                                               d % SLAB_BLOCKS);
    }

    // Takes the state's two readings, in `residual` and `out`, to E and O.
    template <class Terms>
    DEVICE void solve(const Terms &terms, Record &record, const Operand<T> &v,
                      Accumulator residual) {
        if constexpr (Update::WRITES_V)
            multiply<T>(out, terms.exact(v), triangle(terms, record, WITH_V, WITH_V));
        if constexpr (Update::RECALLS) {
            if constexpr (Update::DELTA_RULE && !BACKWARD)
                add(residual, from_operand<T>(v));
            else
                multiply<T>(residual, terms.exact(v), triangle(terms, record, WITH_E, WITH_V));
            e = {};
            multiply<T>(e, terms.of(residual), triangle(terms, record, WITH_E, WITH_E));
            if constexpr (Update::DELTA_RULE && BACKWARD)
                out = e;
            else
                multiply<T>(out, terms.of(e), triangle(terms, record, WITH_V, WITH_E));
        }
    }

    template <class Terms, class Slab, class Tokens>
    DEVICE void write_state(const Terms &terms, Slab *slabs, int with, const Tokens &tokens) {
        UNROLLED (d, KEY_BLOCKS)
            multiply<T>(state[0][d], tokens, operand<true>(terms, slabs, WRITE + with, d));
    }

    // `v` is the transpose of these columns of V, or backwards of dO. If other warps have some of
    // the keys, `add_theirs(residual, out)` completes the two readings.
    template <class Terms, class Slab, class AddTheirs = std::nullptr_t>
    DEVICE void step(const Terms &terms, Record &record, Slab *slabs, const Operand<T> &v,
                     const AddTheirs &add_theirs = nullptr) {
        Accumulator residual = {};
        out = {};
        UNROLLED (d, KEY_BLOCKS) {
            const auto own = terms.of(state[0][d]);
            if constexpr (Update::RECALLS)
                multiply<T>(residual, own, operand<false>(terms, slabs, READ + WITH_E, d));
            if constexpr (Update::has(READ + WITH_V))
                multiply<T>(out, own, operand<false>(terms, slabs, READ + WITH_V, d));
            state[0][d] = scaled(state[0][d], decays_of(slabs, d));
        }
        if constexpr (!std::is_null_pointer_v<AddTheirs>)
            add_theirs(residual, out);
        if constexpr (Update::has(WRITE + WITH_V))
            write_state(terms, slabs, WITH_V, terms.exact(v));
        solve(terms, record, v, residual);
        if constexpr (Update::RECALLS)
            write_state(terms, slabs, WITH_E, terms.of(e));
    }
};

#endif
