/* The vector types. An instruction set's header includes this after it has defined LANES. */
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline, unused))

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t vec_u32 __attribute__((vector_size(4 * LANES)));
typedef uint16_t vec_u16 __attribute__((vector_size(2 * LANES)));
typedef int16_t vec_i16 __attribute__((vector_size(4 * LANES))); /* of 2 LANES elements */
/* A comparison gives this type. */
typedef int32_t vec_mask __attribute__((vector_size(4 * LANES)));

INLINE vec vec_select(vec_mask which, vec if_set, vec if_clear) {
    return (vec)((which & (vec_mask)if_set) | (~which & (vec_mask)if_clear));
}
