// The producer of a state pass on Hopper, which moves a work tile's rows between global memory and
// the pipeline stages. It uses TMA where it can. Its threads copy the rest themselves: tensors that
// TMA cannot address, and a partial last chunk that another sequence's tokens follow.
#ifndef BACKEND_CUDA_LINEAR_ATTENTION_SM90A_PRODUCER_CUH
#define BACKEND_CUDA_LINEAR_ATTENTION_SM90A_PRODUCER_CUH

#include "backend_cuda/linear_attention/call.cuh"
#include "backend_cuda/linear_attention/sm90a/stage.cuh"
#include "backend_cuda/primitives/tma.cuh"

// The tensors of a pass, with null for those that it does without. Spell those out, because nvcc
// 13.0 has treated omitted ones as not null.
struct PassTensors {
    const view *q;
    const view *k;
    const view *values;
    const view *results;
    void *kept_states; // in the layout of the checkpoints
    void *kept_tokens;
};

struct Maps {
    TensorMap q;
    TensorMap k;
    TensorMap values;
    TensorMap results;
    bool usable;
    // Results leave through the pipeline stages. Otherwise they are stored an element at a time.
    bool drains;

    void describe(const attention_call &c, const PassTensors &tensors) {
        const auto reach = [&](TensorMap &map, const view *tensor, int heads, int columns) {
            return !tensor || map.describe(*tensor, c.sequences.time, heads, columns);
        };
        const view *to = tensors.results;
        drains = to && to->data && to->dtype != LR_F32 && to->alignment >= HALF_PIECE &&
                 c.value_dim % 4 == 0;
        usable = c.value_dim % 8 == 0 && reach(q, tensors.q, c.heads / c.group, c.key_dim) &&
                 reach(k, tensors.k, c.heads / c.group, c.key_dim) &&
                 reach(values, tensors.values, c.heads, c.value_dim) &&
                 reach(results, drains ? to : nullptr, c.heads, c.value_dim);
    }

    DEVICE void prefetch(const PassTensors &tensors) const {
        if (!usable)
            return;
        k.prefetch();
        values.prefetch();
        if (tensors.q)
            q.prefetch();
        if (drains)
            results.prefetch();
    }
};

template <class T>
class Producer {
    const attention_call &c;
    const PassTensors tensors;
    const Maps &maps;
    const WorkTile &work_tile;
    const int panels; // of values
    const Corner first = {work_tile.first_column, work_tile.head, int(work_tile.tokens.begin),
                          int(work_tile.tokens.row)};
    const int key_head = work_tile.head / c.group;
    const int tma_chunks = // the chunks that TMA moves
        maps.usable ? work_tile.chunks - (work_tile.tokens.end < c.sequences.time &&
                                          (work_tile.tokens.end - work_tile.tokens.begin) % CHUNK)
                    : 0;

    DEVICE Corner corner(int chunk, int head, int column) const {
        return {column, head, first.token + chunk * CHUNK, first.row};
    }

    DEVICE Rows key_rows(const view *tensor, int chunk) const {
        return token_rows<T>(*tensor, cut(work_tile.tokens, chunk, CHUNK), key_head, 0, c.key_dim);
    }

    DEVICE Rows value_rows(const view *tensor, int chunk) const {
        return token_rows<T>(*tensor, cut(work_tile.tokens, chunk, CHUNK), first.head, first.column,
                             min(c.value_dim, first.column + panels * PANEL));
    }

    // Two threads take each row. With up to 128 keys, its two ends and its middle touch all of its
    // cache lines.
    static DEVICE void prefetch_rows(const Rows &rows) {
        const int row = int(threadIdx.x % GROUP_THREADS / 2);
        const char *first = rows.first + row * rows.pitch;
        if (row >= rows.count || rows.bytes <= 0)
            return;
        prefetch_to_l2(first + threadIdx.x % 2 * (rows.bytes - 1));
        if (threadIdx.x % 2)
            prefetch_to_l2(first + rows.bytes / 2);
    }

  public:
    DEVICE Producer(const attention_call &call, const PassTensors &tensors, const Maps &described,
                    const WorkTile &assigned, int value_panels)
        : c(call), tensors(tensors), maps(described), work_tile(assigned), panels(value_panels) {}

    // cp.async holds its data in what little L1 the stages leave, so it must not wait long. This
    // brings a chunk into L2 first.
    DEVICE void prefetch(int chunk) const {
        prefetch_rows(key_rows(tensors.k, chunk));
        prefetch_rows(value_rows(tensors.values, chunk));
        if (tensors.q)
            prefetch_rows(key_rows(tensors.q, chunk));
    }

    template <class Stage>
    DEVICE void fill_keys(Stage &stage, int chunk) const {
        stage.k.fill(key_rows(tensors.k, chunk));
        if (tensors.q)
            stage.q.fill(key_rows(tensors.q, chunk));
    }

    // Writes out the results of chunk `finished`, and starts loading `next_chunk`. Either may be
    // -1 for none. TMA signals q and k on `keys`, and the values on the stage's full barrier. If
    // the producer is `helped`, another warpgroup copies q and k.
    template <class Stage>
    DEVICE void store_and_load(Stage &stage, int finished, int next_chunk, Mbarrier &keys,
                               SyncPoint &sync_point, bool helped) const {
        const bool drains = tensors.results && maps.drains && finished >= 0;
        if (drains && finished >= tma_chunks) {
            stage.values.drain(value_rows(tensors.results, finished));
            if (tma_chunks)
                sync_point.arrive_and_wait();
        }
        if (threadIdx.x == 0 && tma_chunks) {
            fence_async_proxy();
            const bool loads = next_chunk >= 0 && next_chunk < tma_chunks;
            // Whatever is awaited first starts first: q and k if they have their own barrier, and
            // otherwise the values, which have to wait for the results to leave.
            const bool keys_first = &keys != &stage.full;
            const auto load_q = [&] {
                maps.q.load(stage.q.panel, Stage::DEPTH, corner(next_chunk, key_head, 0), keys);
            };
            if (loads)
                maps.k.load(stage.k.panel, Stage::DEPTH, corner(next_chunk, key_head, 0), keys);
            if (loads && tensors.q && keys_first)
                load_q();
            if (drains && finished < tma_chunks)
                maps.results.store(stage.values.panel, panels,
                                   corner(finished, first.head, first.column));
            if (loads && tensors.q && !keys_first)
                load_q();
            wait_tma_stores();
            if (loads)
                maps.values.load(stage.values.panel, panels,
                                 corner(next_chunk, first.head, first.column), stage.full);
        }
        if (next_chunk < tma_chunks)
            return;
        if (tma_chunks)
            sync_point.arrive_and_wait();
        stage.values.fill(value_rows(tensors.values, next_chunk));
        if (!helped)
            fill_keys(stage, next_chunk);
    }
};

#endif
