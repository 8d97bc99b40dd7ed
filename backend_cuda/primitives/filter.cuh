// A causal convolution of four channels, whose filters and last inputs stay in a lane's registers.
#ifndef BACKEND_CUDA_PRIMITIVES_FILTER_CUH
#define BACKEND_CUDA_PRIMITIVES_FILTER_CUH

#include "backend_cuda/primitives/functions.cuh"
#include "backend_cuda/primitives/vec4.cuh"

// Starts loading the last `used` of the rows.
template <class X, int ROWS>
DEVICE void request_rows(Loaded<X> (&rows)[ROWS], Vec4Ref from, int used) {
    from.at -= (ROWS - used) * from.pitch;
    UNROLLED (i, ROWS)
        rows[i] = from.next(i >= ROWS - used).load<X>();
}

// A filter or a state, as the last `used` of ENTRIES values of each channel. At the usual width it
// moves as ENTRIES aligned vec4s, whichever of its axes is adjacent.
template <int ENTRIES>
struct Table {
    Vec4<float> entry[ENTRIES];

    DEVICE void load(const Vec4Ref &from, int used) {
        with_float_type(from.dtype ? from.dtype : LR_F32, [&](auto type) {
            using T = decltype(type);
            if (has_vec4s<T>(from, used)) {
                load_vec4s<T>(from);
                return;
            }
            Strided<T> rows[ENTRIES];
            request_rows<Strided<T>>(rows, from, used);
            take(rows);
        });
    }

    DEVICE void store(Vec4Ref to, int used) const {
        with_float_type(to.dtype, [&](auto type) {
            using T = decltype(type);
            if (has_vec4s<T>(to, used)) {
                store_vec4s<T>(to);
                return;
            }
            to.at -= (ENTRIES - used) * to.pitch;
            UNROLLED (i, ENTRIES)
                to.next(i >= ENTRIES - used).store<Strided<T>>(entry[i]);
        });
    }

    template <class Row>
    DEVICE void take(const Row (&rows)[ENTRIES]) {
        UNROLLED (i, ENTRIES)
            entry[i] = widened(rows[i]);
    }

  private:
    template <class T>
    static DEVICE bool is_by_channel(const Vec4Ref &f) {
        return f.step == ENTRIES * sizeof(T) && f.pitch == sizeof(T);
    }

    template <class T>
    static DEVICE bool has_vec4s(const Vec4Ref &f, int used) {
        const bool by_entry = f.step == sizeof(T) && f.pitch % sizeof(Vec4<T>) == 0;
        return ENTRIES <= 4 && used == ENTRIES && f.count >= 4 &&
               uintptr_t(f.at) % sizeof(Vec4<T>) == 0 && (by_entry || is_by_channel<T>(f));
    }

    template <class T>
    DEVICE void load_vec4s(const Vec4Ref &from) {
        const bool by_channel = is_by_channel<T>(from);
        Vec4<T> vec4s[ENTRIES];
        UNROLLED (i, ENTRIES)
            vec4s[i] = *reinterpret_cast<Vec4<T> *>(
                from.at + i * (by_channel ? sizeof(Vec4<T>) : from.pitch));
        UNROLLED (e, 4 * ENTRIES) {
            const int i = e % ENTRIES;
            const int channel = e / ENTRIES;
            entry[i].x[channel] =
                by_channel ? float(vec4s[e / 4].x[e % 4]) : float(vec4s[i].x[channel]);
        }
    }

    template <class T>
    DEVICE void store_vec4s(const Vec4Ref &to) const {
        const bool by_channel = is_by_channel<T>(to);
        UNROLLED (i, ENTRIES) {
            Vec4<T> vec4;
            UNROLLED (k, 4)
                vec4.x[k] = T(by_channel ? entry[(4 * i + k) % ENTRIES].x[(4 * i + k) / ENTRIES]
                                         : entry[i].x[k]);
            *reinterpret_cast<Vec4<T> *>(to.at + i * (by_channel ? sizeof(Vec4<T>) : to.pitch)) =
                vec4;
        }
    }
};

// Returns a token's output, and shifts the token into the last inputs. An unused tap is skipped and
// not multiplied by zero, which would spread a NaN further than the filter reaches.
template <int TAPS>
DEVICE Vec4<float> convolve(const Table<TAPS> &filter, int width, bool activates, Vec4<float> sum,
                            Table<TAPS - 1> &last_inputs, const Vec4<float> &now) {
    UNROLLED (j, TAPS) {
        const Vec4<float> input = j + 1 < TAPS ? last_inputs.entry[j] : now;
        UNROLLED (i, 4)
            if (j + width >= TAPS)
                sum.x[i] = fmaf(filter.entry[j].x[i], input.x[i], sum.x[i]);
        if (j)
            last_inputs.entry[j - 1] = input;
    }
    UNROLLED (i, 4)
        sum.x[i] = activates ? silu(sum.x[i]) : sum.x[i];
    return sum;
}

#endif
