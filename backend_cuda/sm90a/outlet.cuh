// Where the results of one warp of a walk go, chunk after chunk.
#ifndef BACKEND_CUDA_SM90A_OUTLET_CUH
#define BACKEND_CUDA_SM90A_OUTLET_CUH

#include "backend_cuda/schedule.cuh"
#include "backend_cuda/sm90a/stage.cuh"
#include "backend_cuda/state_blocks.cuh"

// A branch in a step would stall its one warp on a scheduler, so a walk's usual way has a loop of
// its own.
enum Way {
    DRAINED,          // they replace the stage's values, for the loading warpgroup to write out
    DRAINED_AND_KEPT, // and the history gets its part
    ANY_WAY,
};

template <class Walker>
DEVICE bool keeps_strip(const typename Walker::Call &c, int strip) {
    return Walker::route(c).kept_states && strip < c.history.strips;
}

template <class Walker, Way WAY>
class Outlet {
    using T = typename Walker::T;
    using Call = typename Walker::Call;
    using Stage = typename Walker::Stage;

    const Call &c;
    const Leg &leg;
    const bool drains;
    const int strip; // in the block
    const int own = uniform(leg.first_column / BLOCK + strip);
    const bool keeps = WAY == DRAINED_AND_KEPT || (WAY == ANY_WAY && keeps_strip<Walker>(c, own));
    int chunk = Walker::BACKWARD ? uniform(leg.chunks) - 1 : 0;
    int64_t kept = ((leg.first_chunk + chunk) * c.heads + leg.head) * c.history.strips + own;

    DEVICE void keep(void *array, int64_t first, const Packed &packed) const {
        Stored<T> *to = static_cast<Stored<T> *>(array) + first * PANEL_BLOCKS;
        __builtin_assume(__isGlobal(to));
        UNROLLED (i, PANEL_BLOCKS)
            to[i].store(packed.block[i]);
    }

    DEVICE void store_elements(const view &to, const Sums &results) const {
        const span tokens = cut(leg.tokens, chunk, CHUNK);
        Accumulator blocks[1][PANEL_BLOCKS];
        UNROLLED (i, PANEL_BLOCKS)
            blocks[0][i] = results[i];
        store_state(blocks,
                    {element_at(to, tokens.row, tokens.begin, leg.head, leg.first_column),
                     to.strides[1], 1, int(tokens.end - tokens.begin),
                     c.value_dim - leg.first_column, to.dtype, to.alignment},
                    0, strip * BLOCK);
    }

  public:
    DEVICE Outlet(const Call &call, const Leg &walked, bool through_stages, int index)
        : c(call), leg(walked), drains(through_stages), strip(index) {}

    DEVICE Packed load_values(const Stage &stage) const {
        return stage.values.panel[strip / GROUP_WARPS].load_strip(strip % GROUP_WARPS);
    }

    DEVICE void replace_values(Stage &stage, const Packed &with) const {
        stage.values.panel[strip / GROUP_WARPS].store_strip(strip % GROUP_WARPS, with);
    }

    // The stores are slow to leave, so spread the panels over the step.
    DEVICE void keep_state(int panel, const Packed &state) const {
        if (keeps)
            keep(Walker::route(c).kept_states, kept * Stage::DEPTH + panel, state);
    }

    DEVICE void keep_tokens(const Packed &tokens) const {
        if (keeps)
            keep(Walker::route(c).kept_tokens, kept, tokens);
    }

    DEVICE void write(Stage &stage, const Sums &results) const {
        if (WAY != ANY_WAY || drains)
            replace_values(stage, pack<T>(results));
        else if (Walker::route(c).results->data)
            store_elements(*Walker::route(c).results, results);
    }

    DEVICE void advance() {
        constexpr int STEP = Walker::BACKWARD ? -1 : 1;
        chunk += STEP;
        kept += STEP * c.heads * c.history.strips;
    }
};

#endif
