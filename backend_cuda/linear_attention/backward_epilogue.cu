// The backward pass of ssd's epilogue, out = y silu(z), where y includes the term D x.
//
// A lane takes four columns of one head through a chunk. It writes dz, replaces y by its gradient,
// and leaves the chunk's sum of dy x for D's gradient. It is bound by memory.
#include "backend_cuda/linear_attention/backward_gates.cuh"
#include "backend_cuda/primitives/vec4.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int BATCH = 4; // tokens in flight

// X is the type of the activations. It is Strided unless every tensor consists of aligned vec4s,
// and Any if their types differ.
template <class X>
__global__ void __launch_bounds__(THREADS)
    backward_epilogue_kernel(const __grid_constant__ attention_call c) {
    const int vec4s = int(ceil_div(c.value_dim, 4));
    const int64_t item = block_index() * THREADS + threadIdx.x;
    const int64_t chunk = item / vec4s / c.heads;
    if (chunk >= c.work.chunk_bound)
        return;
    const int head = int(item / vec4s % c.heads);
    const int column = 4 * int(item % vec4s);
    const span tokens = chunk_at(c.sequences, c.work, unsigned(chunk));
    const auto own = [&](const view &v, bool wanted = true) {
        const int size = float_bytes(v.dtype);
        return Vec4Ref{element_at(v, tokens.row, tokens.begin, head, column), size,
                       v.strides[1] * size, v.dtype, v.data && wanted ? c.value_dim - column : 0};
    };
    Vec4Ref from[] = {own(c.grads.out), own(c.args.v, c.grads.D.data), own(c.args.z),
                      own(c.args.out, c.grads.z.data)};
    Vec4Ref to_y = own(c.args.out);
    Vec4Ref to_z = own(c.grads.z);

    Vec4<float> d_D = {};
    for (int left = int(tokens.end - tokens.begin); left > 0; left -= BATCH) {
        Loaded<X> loaded[BATCH][4];
        UNROLLED (t, BATCH)
            UNROLLED (which, 4)
                loaded[t][which] = from[which].next(t < left).template load<X>();
        UNROLLED (t, BATCH) {
            Vec4<float> d_y = widened(loaded[t][0]);
            Vec4<float> d_z = widened(loaded[t][3]);
            UNROLLED (i, 4) {
                const Silu gate(widened(loaded[t][2]).x[i]);
                d_z.x[i] *= d_y.x[i] * gate.slope;
                d_y.x[i] *= gate.value;
            }
            to_y.next(t < left).store<X>(d_y);
            to_z.next(t < left).store<std::conditional_t<IS_STRIDED<X>, Any, X>>(d_z);
            UNROLLED (i, 4)
                d_D.x[i] = fmaf(d_y.x[i], widened(loaded[t][1]).x[i], d_D.x[i]);
        }
    }
    UNROLLED (i, 4)
        if (c.grads.D.data && column + i < c.value_dim)
            skips_of(c, chunk, head)[column + i] = d_D.x[i];
}

} // namespace

cudaError_t launch_backward_epilogue(const attention_call *c, cudaStream_t stream) {
    const int32_t act = c->args.v.dtype;
    bool vec4s = c->value_dim % 4 == 0;
    for (const view *v : {&c->grads.out, &c->args.v, &c->args.z, &c->grads.z})
        vec4s &= has_vec4s(*v, 3, act);
    const int64_t items = c->work.chunk_bound * c->heads * ceil_div(c->value_dim, 4);
    if (c->tf32x3 && act != LR_F32)
        return launch(backward_epilogue_kernel<Any>, grid_of(ceil_div(items, THREADS)), THREADS, 0,
                      stream, *c);
    return with_float_type(act, [&](auto type) {
        using T = decltype(type);
        return launch(vec4s ? backward_epilogue_kernel<T> : backward_epilogue_kernel<Strided<T>>,
                      grid_of(ceil_div(items, THREADS)), THREADS, 0, stream, *c);
    });
}
