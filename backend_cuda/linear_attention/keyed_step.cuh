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

    template <Side SIDE, bool TRANSPOSED, class Filled>
    DEVICE Operand<T> load(Filled &tile, int j) const {
        return TRANSPOSED ? tile.template load_transposed<SIDE>(0, j)
                          : tile.template load<SIDE>(0, j);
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

    template <Side SIDE, bool TRANSPOSED, class Filled>
    DEVICE TwoTerms load(Filled &tile, int j) const {
        auto &twin = *reinterpret_cast<Filled *>(low_record + (tile.bytes - record));
        Fragment low;
        UNROLLED (i, 4)
            low.pair[i] = *reinterpret_cast<const uint32_t *>(
                twin.at(row_of(2 * i), j * BLOCK + column_of(2 * i)));
        return {OneTerm<bf16>().load<SIDE, TRANSPOSED>(tile, j), TRANSPOSED ? transpose(low) : low};
    }
};

// A consumer warp holds the transpose of 16 columns of a state, for KEY_BLOCKS blocks of its keys.
// If that is not all of them, `key_warps` adjacent warps share the columns and exchange their sums.
template <class T, class Update, int KEY_BLOCKS, bool BACKWARD>
struct KeyedConsumer {
    using Record = KeyedRecord<T, Update>;
    using Exchange = LaneOrderedSum[CONSUMER_WARPS][2];
    static constexpr int READ = BACKWARD ? WRITER_B : READER_A;
    static constexpr int WRITE = BACKWARD ? READER_A : WRITER_B;

    const int key_warps;
    const int first_block;
    Exchange &exchange;
    Accumulator state[1][KEY_BLOCKS];
    Accumulator e;         // transposed; backwards it is F
    Accumulator out[1][1]; // backwards it is dV

    DEVICE auto &slab(Record &record, int d) const {
        return record.slabs()[first_block / SLAB_BLOCKS + d / SLAB_BLOCKS];
    }

    // Returns the triangle that takes E or V to one of the two sides.
    template <Side SIDE, class Terms>
    static DEVICE auto triangle(const Terms &terms, Record &record, int side, int with) {
        auto &tile = record.triangle[Update::side(BACKWARD ? with : side)]
                                    [Update::side(BACKWARD ? side : with)];
        return terms.template load<SIDE, BACKWARD>(tile, 0);
    }

    template <class Terms>
    DEVICE void read_state(const Terms &terms, Record &record, Accumulator &residual) {
        Accumulator odd = {}; // which halves the chain that E waits for
        UNROLLED (d, KEY_BLOCKS) {
            auto &operands = slab(record, d).operand;
            const auto own = terms.of(state[0][d]);
            if constexpr (Update::RECALLS)
                multiply<T>(d % 2 ? odd : residual, own,
                            terms.template load<RIGHT, false>(operands[Update::slot(READ + WITH_E)],
                                                              d % SLAB_BLOCKS));
            if constexpr (Update::has(READ + WITH_V))
                multiply<T>(out[0][0],
                            terms.template load<LEFT, false>(operands[Update::slot(READ + WITH_V)],
                                                             d % SLAB_BLOCKS),
                            own);
        }
        add(residual, odd);
    }

    DEVICE void add_other_keys(Accumulator &residual) {
        const int warp = int(threadIdx.x / WARP);
        exchange[warp][WITH_E].store(residual);
        exchange[warp][WITH_V].store(out[0][0]);
        named_barrier<CONSUMER_WARPS * WARP>();
        residual = out[0][0] = {};
#pragma unroll 1
        for (int other = warp & -key_warps; other < (warp & -key_warps) + key_warps; other++) {
            add(residual, exchange[other][WITH_E].load());
            add(out[0][0], exchange[other][WITH_V].load());
        }
    }

    template <class Terms, class Tokens>
    DEVICE void write_state(const Terms &terms, Record &record, int with, const Tokens &tokens) {
        UNROLLED (d, KEY_BLOCKS)
            multiply<T>(state[0][d], tokens,
                        terms.template load<RIGHT, true>(
                            slab(record, d).operand[Update::slot(WRITE + with)], d % SLAB_BLOCKS));
    }

    // `v` is the transpose of these columns of V, or backwards of dO.
    template <class Terms>
    DEVICE void step(const Terms &terms, Record &record, const Operand<T> &v) {
        const auto values = terms.exact(v);
        Accumulator residual = {};
        e = out[0][0] = {};
        read_state(terms, record, residual);
        if (key_warps > 1)
            add_other_keys(residual);
        UNROLLED (d, KEY_BLOCKS)
            state[0][d] =
                scaled(state[0][d], ColumnFactors(slab(record, d).decay + d % SLAB_BLOCKS * BLOCK));
        if constexpr (Update::has(WRITE + WITH_V))
            write_state(terms, record, WITH_V, values);
        if constexpr (Update::WRITES_V)
            multiply<T>(out[0][0], triangle<LEFT>(terms, record, WITH_V, WITH_V), values);
        if constexpr (Update::RECALLS) {
            if constexpr (Update::DELTA_RULE && !BACKWARD)
                add(residual, from_operand<T>(v));
            else
                multiply<T>(residual, values, triangle<RIGHT>(terms, record, WITH_E, WITH_V));
            const auto unsolved = terms.of(residual);
            multiply<T>(e, unsolved, triangle<RIGHT>(terms, record, WITH_E, WITH_E));
            const auto solved = terms.of(e);
            write_state(terms, record, WITH_E, solved);
            if constexpr (Update::DELTA_RULE && BACKWARD)
                multiply<T>(out[0][0], triangle<LEFT>(terms, record, WITH_E, WITH_E), unsolved);
            else
                multiply<T>(out[0][0], triangle<LEFT>(terms, record, WITH_V, WITH_E), solved);
        }
    }
};

#endif
