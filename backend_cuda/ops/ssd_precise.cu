// The chunked Mamba-2 scan at f32 accuracy, for f32 inputs and for the widest states. It follows
// the equations of ssd_chunked.cuh with chunks of one block, and with decays as products of steps,
// which lose nothing to a strong one.
//
// Prepare gives a warp one chunk of one group, and writes a Record for each of its heads. The walk
// is precise_walk.cuh's. Each of its blocks reads B, C and the records once.
#include "backend_cuda/ops/ssd_steps.cuh"
#include "backend_cuda/precise_walk.cuh"

namespace {

struct alignas(PIECE) Record {
    float p[CHUNK][CHUNK]; // (C B^T o Gamma) diag(delta)
    float query[CHUNK];    // exp(G)
    float carry[CHUNK];    // exp(G_last - G) delta
};
static_assert(sizeof(Record) == SSD_PRECISE_RECORD_BYTES);

constexpr int PREPARING_WARPS = 4;

// Lane j of a half-warp makes column j of P, given that of C B^T.
DEVICE void write_record(Step step, const float (&overlap)[CHUNK], Record *to) {
    const int j = lane_index() % CHUNK;
    const float own_decay = decay_factor(step.log_decay);
    float from_start = 1;
    float weight = 0;
    UNROLLED (i, CHUNK) {
        const float decay = __shfl_sync(ALL_LANES, own_decay, i, CHUNK);
        from_start *= i <= j ? decay : 1;
        weight = i == j ? step.delta : weight * decay;
        if (to)
            to->p[i][j] = i < j ? 0 : overlap[i] * weight;
    }
    if (to) {
        to->query[j] = from_start;
        to->carry[j] = weight;
    }
}

template <class T>
DEVICE void multiply_projections(const ssd_call &c, const span &tokens, int group,
                                 float (&column)[CHUNK]) {
    __shared__ float overlaps[PREPARING_WARPS][CHUNK][CHUNK];
    auto &own = overlaps[warp_index()];
    Accumulator sum = {};
#pragma unroll 2
    for (int key = 0; key < c.state_dim; key += BLOCK)
        add(sum, product(split(load_keys<T>(c.C, tokens, group, key, c.state_dim)),
                         split(load_keys<T>(c.B, tokens, group, key, c.state_dim))));
    UNROLLED (e, 8)
        own[row_of(e)][column_of(e)] = sum.x[e];
    __syncwarp();
    UNROLLED (i, CHUNK)
        column[i] = own[i][lane_index() % CHUNK];
}

template <class T>
__global__ void __launch_bounds__(PREPARING_WARPS *WARP)
    precise_prepare_kernel(const __grid_constant__ ssd_call c) {
    follow_predecessor();
    const int groups = c.heads / c.group;
    const int64_t item = block_index() * PREPARING_WARPS + warp_index();
    const int64_t chunk = item / groups;
    const int group = int(item % groups);
    const span tokens =
        chunk < c.work.chunk_bound ? chunk_at(c.sequences, c.work, unsigned(chunk)) : span{};
    if (tokens.begin == tokens.end)
        return;
    float overlap[CHUNK];
    multiply_projections<T>(c, tokens, group, overlap);

    const int64_t t = tokens.begin + lane_index() % CHUNK;
    Record *records = static_cast<Record *>(c.records) + chunk * c.heads;
    for (int pair = 0; pair < c.group; pair += 2) {
        const int member = pair + lane_index() / CHUNK;
        const int head = group * c.group + min(member, c.group - 1);
        const Arriving dt =
            request_if(t < tokens.end, element_at(c.dt, tokens.row, t, head), c.dt.dtype);
        write_record(HeadRates(c, head).step(c, dt, t < tokens.end), overlap,
                     member < c.group ? records + head : nullptr);
    }
}

// A block of z that has tokens as rows.
template <class T>
DEVICE void request_gate(const ssd_call &c, const span &tokens, int head, int column,
                         uint32_t (&bits)[8]) {
    UNROLLED (e, 8) {
        const int64_t t = tokens.begin + row_of(e);
        const T *from = element_at<T>(c.z, tokens.row, t, head) + column + column_of(e);
        bits[e] = load_if<sizeof(T)>((t < tokens.end) & (column + column_of(e) < c.head_dim),
                                     reinterpret_cast<const char *>(from));
    }
}

template <class T, int KEYS>
__global__ void __launch_bounds__(PreciseWalk<T, KEYS, Record>::THREADS, 1)
    precise_walk_kernel(const __grid_constant__ ssd_call c) {
    follow_predecessor();
    PreciseWalk<T, KEYS, Record> walk;
    if (!walk.find_work(c, c.head_dim))
        return;
    const int column = walk.column + walk.strip;
    Accumulator D;
    UNROLLED (e, 8)
        D.x[e] = request_skip(c, walk.head, column + column_of(e)).value(c.D.dtype);

    walk.run(c, {c.C, c.B, c.x, c.state_dim, c.head_dim},
             [&](const auto &stage, const span &tokens, auto write) {
                 uint32_t z[8] = {};
                 if (walk.first_key == 0 && c.z.data)
                     request_gate<T>(c, tokens, walk.head, column, z);
                 Accumulator recalled = {};
                 UNROLLED (d, walk.WARP_KEY_BLOCKS)
                     add(recalled, product(walk.keys(stage.q, d), split(walk.state[0][d])));
                 walk.share(0, recalled);
                 const Accumulator x_transposed = walk.values(stage);
                 walk.update(stage.k, scaled(x_transposed, ColumnFactors(stage.record.carry)),
                             stage.record.query[CHUNK - 1]);
                 __syncthreads();
                 if (walk.first_key)
                     return;

                 Accumulator out = walk.outputs(stage, 0, x_transposed);
                 const Accumulator x = load_block(&stage.v[0][walk.strip], COUNT_OF(stage.v[0]));
                 UNROLLED (e, 8) {
                     out.x[e] = fmaf(D.x[e], x.x[e], out.x[e]);
                     if (c.z.data)
                         out.x[e] *= silu(Arriving{z[e], z[e]}.value(c.z.dtype));
                 }
                 write(out);
             });
}

} // namespace

cudaError_t launch_ssd_precise(const ssd_call *c, int64_t sequence_bound, cudaStream_t stream) {
    const dim3 preparing =
        grid_of(divide_up(c->work.chunk_bound * (c->heads / c->group), PREPARING_WARPS));
    return with_precise_instance(c->x.dtype, c->keys, [&](auto type, auto keys) {
        using T = decltype(type);
        CUDA_TRY(launch_under(c->work.condition, precise_prepare_kernel<T>, preparing,
                              PREPARING_WARPS * WARP, 0, stream, *c));
        return PreciseWalk<T, keys, Record>::start(precise_walk_kernel<T, keys>, *c, sequence_bound,
                                                   c->head_dim, stream);
    });
}
