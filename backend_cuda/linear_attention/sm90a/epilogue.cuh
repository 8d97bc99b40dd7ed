// The epilogue of a state pass on Hopper: where one consumer warp's results and checkpoints go,
// chunk after chunk.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_SM90A_EPILOGUE_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_SM90A_EPILOGUE_CUH

#include "backend_cuda/linear_attention/call.cuh"
#include "backend_cuda/linear_attention/sm90a/stage.cuh"
#include "backend_cuda/linear_attention/state_blocks.cuh"

// A consumer warp is alone on its scheduler, so a branch in its step would stall it. The usual path
// of each pass therefore gets its own copy of the loop.
enum EpiloguePath {
    // Results replace the stage's values, and the producer writes them out.
    DRAINED,
    DRAINED_AND_KEPT, // the same, and checkpoints are written
    ANY_PATH,
};

template <class Consumer>
DEVICE bool keeps_strip(const attention_call &c, int strip) {
    return Consumer::tensors(c).kept_states && strip < c.checkpoints.strips;
}

template <class Consumer, EpiloguePath PATH>
class Epilogue {
    using T = typename Consumer::T;
    using Stage = typename Consumer::Stage;

    const attention_call &c;
    const WorkTile &work_tile;
    const bool drains;
    const int strip; // within the block
    const int own = uniform(work_tile.first_column / BLOCK + strip);
    const bool keeps =
        PATH == DRAINED_AND_KEPT || (PATH == ANY_PATH && keeps_strip<Consumer>(c, own));
    int chunk = Consumer::BACKWARD ? uniform(work_tile.chunks) - 1 : 0;
    int64_t kept =
        ((work_tile.first_chunk + chunk) * c.heads + work_tile.head) * c.checkpoints.strips + own;

    DEVICE void keep(void *array, int64_t first, const Packed &packed) const {
        Stored<T> *to = static_cast<Stored<T> *>(array) + first * PANEL_BLOCKS;
        __builtin_assume(__isGlobal(to));
        UNROLLED (i, PANEL_BLOCKS)
            to[i].store(packed.block[i]);
    }

    DEVICE void store_elements(const view &to, const Sums &results) const {
        const span tokens = cut(work_tile.tokens, chunk, CHUNK);
        Accumulator blocks[1][PANEL_BLOCKS];
        UNROLLED (i, PANEL_BLOCKS)
            blocks[0][i] = results[i];
        store_state(
            blocks,
            {element_at(to, tokens.row, tokens.begin, work_tile.head, work_tile.first_column),
             to.strides[1], 1, int(tokens.end - tokens.begin), c.value_dim - work_tile.first_column,
             to.dtype, to.alignment},
            0, strip * BLOCK);
    }

  public:
    DEVICE Epilogue(const attention_call &call, const WorkTile &assigned, bool through_stages,
                    int index)
        : c(call), work_tile(assigned), drains(through_stages), strip(index) {}

    DEVICE Packed load_values(const Stage &stage) const {
        return stage.values.panel[strip / GROUP_WARPS].load_strip(strip % GROUP_WARPS);
    }

    DEVICE void replace_values(Stage &stage, const Packed &with) const {
        stage.values.panel[strip / GROUP_WARPS].store_strip(strip % GROUP_WARPS, with);
    }

    // Stores one panel of the state's checkpoint. These stores are slow to retire, so callers
    // spread the panels over the step.
    DEVICE void keep_state(int panel, const Packed &state) const {
        if (keeps)
            keep(Consumer::tensors(c).kept_states, kept * Stage::DEPTH + panel, state);
    }

    DEVICE void keep_tokens(const Packed &tokens) const {
        if (keeps)
            keep(Consumer::tensors(c).kept_tokens, kept, tokens);
    }

    DEVICE void write(Stage &stage, const Sums &results) const {
        if (PATH != ANY_PATH || drains)
            replace_values(stage, pack<T>(results));
        else if (Consumer::tensors(c).results->data)
            store_elements(*Consumer::tensors(c).results, results);
    }

    DEVICE void advance() {
        constexpr int STEP = Consumer::BACKWARD ? -1 : 1;
        chunk += STEP;
        kept += STEP * c.heads * c.checkpoints.strips;
    }
};

#endif
