// Strided references to four elements, for kernels that stream between memory and registers without
// shared memory.
#ifndef BACKEND_CUDA_PRIMITIVES_VEC4_CUH
#define BACKEND_CUDA_PRIMITIVES_VEC4_CUH

#include "backend_cuda/primitives/element.cuh"

#include <type_traits>

// Stands for an element type that is known only at run time, with any strides.
struct Any {};

// Stands for elements of type T with any strides.
template <class T>
struct Strided {
    uint32_t bits[4];
};

template <class T>
constexpr bool IS_STRIDED = false;
template <class T>
constexpr bool IS_STRIDED<Strided<T>> = true;

// Strided<T> if X is strided, and otherwise T.
template <class X, class T>
using Like = std::conditional_t<IS_STRIDED<X>, Strided<T>, T>;

// Adjacent elements that stay packed in their words until they are used. If a Vec4 of a 16-bit type
// lives through a loop, the compiler unpacks it right after the load, and so waits for that load.
template <class T, int COUNT = 4>
struct Words {
    uint32_t word[COUNT * sizeof(T) / 4];

    // The words must be aligned if they are wanted. Otherwise they are zero.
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
            memcpy(&w, load_vec4_if(wanted, static_cast<const float *>(from)).x, sizeof w);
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

// The result of a load that has not been waited for. `widened` waits for it.
template <class T>
using Loaded =
    std::conditional_t<IS_STRIDED<T>, T,
                       std::conditional_t<std::is_same_v<T, Any>, Vec4<float>, Words<T>>>;

template <class T>
DEVICE void load_strided(Strided<T> &to, const char *at, int64_t step, int count) {
    UNROLLED (i, 4)
        to.bits[i] = load_if<sizeof(T)>(i < count, at + i * step);
}

template <class T>
DEVICE void store_strided(Strided<T>, char *at, int64_t step, int count,
                          const Vec4<float> &values) {
    UNROLLED (i, 4)
        if (i < count)
            *reinterpret_cast<T *>(at + i * step) = T(values.x[i]);
}

// A reference to four elements of a token's row, of which `count` exist.
struct Vec4Ref {
    char *at;
    int64_t step;  // in bytes, to the next element
    int64_t pitch; // in bytes, to the next token
    int32_t dtype;
    int count;

    // Returns the reference for this token, which is empty unless it is wanted, and moves on to the
    // next token.
    DEVICE Vec4Ref next(bool wanted) {
        const Vec4Ref own = {at, step, pitch, dtype, wanted ? count : 0};
        at += pitch;
        return own;
    }

    template <class T>
    DEVICE Loaded<T> load() const {
        if constexpr (std::is_same_v<T, Any>) {
            Vec4<float> vec4;
            UNROLLED (i, 4)
                vec4.x[i] = request_if(i < count, at + i * step, dtype).value(dtype);
            return vec4;
        } else if constexpr (IS_STRIDED<T>) {
            T strided;
            load_strided(strided, at, step, count);
            return strided;
        } else {
            return Words<T>::load_if(count > 0, at);
        }
    }

    template <class T>
    DEVICE void store(const Vec4<float> &values) const {
        if constexpr (std::is_same_v<T, Any>) {
            UNROLLED (i, 4) {
                const float x = values.x[i];
                const uint32_t narrow =
                    dtype == LR_F16 ? __half_as_ushort(f16(x)) : __bfloat16_as_ushort(bf16(x));
                store_bits_if(i < count, at + i * step, dtype,
                              dtype == LR_F32 ? __float_as_uint(x) : narrow);
            }
        } else if constexpr (IS_STRIDED<T>) {
            store_strided(T(), at, step, count, values);
        } else if (count > 0) {
            *reinterpret_cast<Vec4<T> *>(at) = {
                {T(values.x[0]), T(values.x[1]), T(values.x[2]), T(values.x[3])}};
        }
    }
};

template <class T>
DEVICE Vec4<float> widened(const Vec4<T> &vec4) {
    return {{float(vec4.x[0]), float(vec4.x[1]), float(vec4.x[2]), float(vec4.x[3])}};
}

template <class T>
DEVICE Vec4<float> widened(const Words<T> &words) {
    return {{words[0], words[1], words[2], words[3]}};
}

template <class T>
DEVICE Vec4<float> widened(const Strided<T> &strided) {
    Vec4<T> vec4;
    UNROLLED (i, 4)
        memcpy(static_cast<void *>(&vec4.x[i]), &strided.bits[i], sizeof(T));
    return widened(vec4);
}

// Returns whether a tensor is absent, or has aligned vec4s of this type along `axis`.
inline bool has_vec4s(const view &v, int axis, int32_t dtype) {
    return !v.dtype ||
           (v.dtype == dtype && v.strides[axis] == 1 && v.alignment >= (dtype == LR_F32 ? 16 : 8));
}

#endif
