// Four elements to a lane, for kernels that stream straight between memory and registers.
#ifndef BACKEND_CUDA_FOUR_CUH
#define BACKEND_CUDA_FOUR_CUH

#include "backend_cuda/element.cuh"

#include <type_traits>

// In place of an element type: one that is known only at run time, with any strides.
struct Any {};

// In place of T: elements of that type with any strides.
template <class T>
struct Loose {
    uint32_t bits[4];
};

template <class T>
constexpr bool IS_LOOSE = false;
template <class T>
constexpr bool IS_LOOSE<Loose<T>> = true;

// T, or Loose<T> if X is loose.
template <class X, class T>
using Like = std::conditional_t<IS_LOOSE<X>, Loose<T>, T>;

// Adjacent elements that stay in their words until they are used. If a Quad of a 16-bit type is
// kept through a loop, the compiler takes it apart as soon as it is loaded, and so waits for it.
template <class T, int COUNT = 4>
struct Words {
    uint32_t word[COUNT * sizeof(T) / 4];

    // They are aligned, or else not wanted and zero.
    static DEVICE Words load_if(bool wanted, const void *from) {
        Words w = {};
        if constexpr (sizeof w == 4)
            w.word[0] = ::load_if<4>(wanted, static_cast<const char *>(from));
        else if constexpr (sizeof w == 8)
            asm volatile(
                "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.u32 {%0, %1}, [%2]; }"
                : "+r"(w.word[0]), "+r"(w.word[1])
                : "l"(from), "r"(int(wanted)));
        else
            memcpy(&w, load_quad_if(wanted, static_cast<const float *>(from)).x, sizeof w);
        return w;
    }

    DEVICE float operator[](int i) const {
        if constexpr (std::is_same_v<T, bf16>)
            return __uint_as_float(i % 2 ? word[i / 2] & 0xffff0000 : word[i / 2] << 16);
        else if constexpr (std::is_same_v<T, f16>)
            return widen(word[i / 2] >> 16 * (i % 2), LR_F16);
        else
            return __uint_as_float(word[i]);
    }
};

// What a load gives. `widened` waits for it.
template <class T>
using Loaded =
    std::conditional_t<IS_LOOSE<T>, T,
                       std::conditional_t<std::is_same_v<T, Any>, Quad<float>, Words<T>>>;

template <class T>
DEVICE void load_loose(Loose<T> &to, const char *at, int64_t step, int count) {
    UNROLLED (i, 4)
        to.bits[i] = load_if<sizeof(T)>(i < count, at + i * step);
}

template <class T>
DEVICE void store_loose(Loose<T>, char *at, int64_t step, int count, const Quad<float> &values) {
    UNROLLED (i, 4)
        if (i < count)
            *reinterpret_cast<T *>(at + i * step) = T(values.x[i]);
}

// Four elements of a row, of which `count` exist.
struct Four {
    char *at;
    int64_t step;  // in bytes, to the next element
    int64_t pitch; // and to the next token
    int32_t dtype;
    int count;

    // This token's, or none. Then moves to the next.
    DEVICE Four next(bool wanted) {
        const Four own = {at, step, pitch, dtype, wanted ? count : 0};
        at += pitch;
        return own;
    }

    template <class T>
    DEVICE Loaded<T> load() const {
        if constexpr (std::is_same_v<T, Any>) {
            Quad<float> quad;
            UNROLLED (i, 4)
                quad.x[i] = request_if(i < count, at + i * step, dtype).value(dtype);
            return quad;
        } else if constexpr (IS_LOOSE<T>) {
            T loose;
            load_loose(loose, at, step, count);
            return loose;
        } else {
            return Words<T>::load_if(count > 0, at);
        }
    }

    template <class T>
    DEVICE void store(const Quad<float> &values) const {
        if constexpr (std::is_same_v<T, Any>) {
            UNROLLED (i, 4) {
                const float x = values.x[i];
                const uint32_t narrow =
                    dtype == LR_F16 ? __half_as_ushort(f16(x)) : __bfloat16_as_ushort(bf16(x));
                store_bits_if(i < count, at + i * step, dtype,
                              dtype == LR_F32 ? __float_as_uint(x) : narrow);
            }
        } else if constexpr (IS_LOOSE<T>) {
            store_loose(T(), at, step, count, values);
        } else if (count > 0) {
            *reinterpret_cast<Quad<T> *>(at) = {
                {T(values.x[0]), T(values.x[1]), T(values.x[2]), T(values.x[3])}};
        }
    }
};

template <class T>
DEVICE Quad<float> widened(const Quad<T> &quad) {
    return {{float(quad.x[0]), float(quad.x[1]), float(quad.x[2]), float(quad.x[3])}};
}

template <class T>
DEVICE Quad<float> widened(const Words<T> &words) {
    return {{words[0], words[1], words[2], words[3]}};
}

template <class T>
DEVICE Quad<float> widened(const Loose<T> &loose) {
    Quad<T> quad;
    UNROLLED (i, 4)
        memcpy(static_cast<void *>(&quad.x[i]), &loose.bits[i], sizeof(T));
    return widened(quad);
}

// Whether a tensor is absent, or its last axis, `axis`, is made of aligned quads of one type.
inline bool has_quads(const view &v, int axis, int32_t dtype) {
    return !v.dtype ||
           (v.dtype == dtype && v.strides[axis] == 1 && v.alignment >= (dtype == LR_F32 ? 16 : 8));
}

#endif
