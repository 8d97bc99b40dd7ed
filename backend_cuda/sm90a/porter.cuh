// Moves a leg's rows between memory and the stages. The copy engine does where it can. The loading
// threads take what it cannot: tensors that it does not reach, and a last chunk that other tokens
// follow.
#ifndef BACKEND_CUDA_SM90A_PORTER_CUH
#define BACKEND_CUDA_SM90A_PORTER_CUH

#include "backend_cuda/schedule.cuh"
#include "backend_cuda/sm90a/engine.cuh"
#include "backend_cuda/sm90a/stage.cuh"

// Null for what a walk does without. Spell those out: nvcc 13.0 has taken omitted ones for not
// null.
struct Route {
    const view *q;
    const view *k;
    const view *values;
    const view *results;
    void *kept_states; // like a history's arrays
    void *kept_tokens;
};

struct Maps {
    TensorMap q;
    TensorMap k;
    TensorMap values;
    TensorMap results;
    bool usable;
    bool drains; // results leave through the stages; others are stored an element at a time

    template <class Call>
    cudaError_t describe(const Call &c, const Route &route) {
        TensorMap::Encoder encode = nullptr;
        CUDA_TRY(TensorMap::find_encoder(encode));
        const auto reach = [&](TensorMap &map, const view *tensor, int heads, int columns) {
            return !tensor || map.describe(encode, *tensor, c.sequences.time, heads, columns);
        };
        const view *to = route.results;
        drains = to && to->data && to->dtype != LR_F32 && to->alignment >= HALF_PIECE &&
                 c.value_dim % 4 == 0;
        usable = encode && c.value_dim % 8 == 0 &&
                 reach(q, route.q, c.heads / c.group, c.key_dim) &&
                 reach(k, route.k, c.heads / c.group, c.key_dim) &&
                 reach(values, route.values, c.heads, c.value_dim) &&
                 reach(results, drains ? to : nullptr, c.heads, c.value_dim);
        return cudaSuccess;
    }
};

template <class T, class Call>
class Porter {
    const Call &c;
    const Route route;
    const Maps &maps;
    const Leg &leg;
    const int panels; // of values
    const Corner first = {leg.first_column, leg.head, int(leg.tokens.begin), int(leg.tokens.row)};
    const int key_head = leg.head / c.group;
    const int by_engine = // chunks
        maps.usable ? leg.chunks - (leg.tokens.end < c.sequences.time &&
                                    (leg.tokens.end - leg.tokens.begin) % CHUNK)
                    : 0;

    DEVICE Corner corner(int chunk, int head, int column) const {
        return {column, head, first.token + chunk * CHUNK, first.row};
    }

    DEVICE Rows key_rows(const view *tensor, int chunk) const {
        return token_rows<T>(*tensor, cut(leg.tokens, chunk, CHUNK), key_head, 0, c.key_dim);
    }

    DEVICE Rows value_rows(const view *tensor, int chunk) const {
        return token_rows<T>(*tensor, cut(leg.tokens, chunk, CHUNK), first.head, first.column,
                             min(c.value_dim, first.column + panels * PANEL));
    }

    // Two threads take a row, whose ends and middle are in all of its lines if it has 128 keys.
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
    DEVICE Porter(const Call &call, const Route &tensors, const Maps &described, const Leg &walked,
                  int value_panels)
        : c(call), route(tensors), maps(described), leg(walked), panels(value_panels) {}

    // The threads' copies wait in what little L1 the stages leave, so they must not wait long.
    DEVICE void prefetch(int chunk) const {
        prefetch_rows(key_rows(route.k, chunk));
        prefetch_rows(value_rows(route.values, chunk));
        if (route.q)
            prefetch_rows(key_rows(route.q, chunk));
    }

    template <class Stage>
    DEVICE void fill_keys(Stage &stage, int chunk) const {
        stage.k.fill(key_rows(route.k, chunk));
        if (route.q)
            stage.q.fill(key_rows(route.q, chunk));
    }

    // Writes out the results of one chunk and starts to load another. Either may be -1, for none.
    // The engine reports q and k to `keys`, and the values to the stage. If it is `helped`,
    // another warpgroup fills q and k.
    template <class Stage>
    DEVICE void exchange(Stage &stage, int leaving, int coming, Signal &keys, Meeting &meeting,
                         bool helped) const {
        const bool drains = route.results && maps.drains && leaving >= 0;
        if (drains && leaving >= by_engine) {
            stage.values.drain(value_rows(route.results, leaving));
            if (by_engine)
                meeting.attend();
        }
        if (threadIdx.x == 0 && by_engine) {
            expose_to_products();
            const bool loads = coming >= 0 && coming < by_engine;
            if (loads)
                maps.k.load(stage.k.panel, Stage::DEPTH, corner(coming, key_head, 0), keys);
            if (drains && leaving < by_engine)
                maps.results.store(stage.values.panel, panels,
                                   corner(leaving, first.head, first.column));
            if (loads && route.q)
                maps.q.load(stage.q.panel, Stage::DEPTH, corner(coming, key_head, 0), keys);
            await_stores();
            if (loads)
                maps.values.load(stage.values.panel, panels,
                                 corner(coming, first.head, first.column), stage.filled);
        }
        if (coming < by_engine)
            return;
        if (by_engine)
            meeting.attend();
        stage.values.fill(value_rows(route.values, coming));
        if (!helped)
            fill_keys(stage, coming);
    }
};

#endif
