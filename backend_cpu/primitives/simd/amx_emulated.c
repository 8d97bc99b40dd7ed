/* AMX's instructions in vectors, for a build that tests the 16-lane source on other processors.
 * Like the processor, it traps on a register that the thread has not configured. */
#include "backend_cpu/primitives/simd/amx.h"
#include "backend_cpu/primitives/simd/simd.h"

static _Thread_local amx_configuration configuration;
static _Thread_local float registers[AMX_REGISTERS][AMX_SIDE][AMX_SIDE];

static float *register_row(int tmm, int row) {
    if (configuration.palette != 1 || configuration.rows[tmm] != AMX_SIDE ||
        configuration.row_bytes[tmm] != sizeof registers[0][0])
        __builtin_trap();
    return registers[tmm][row];
}

void emulated_amx_load_configuration(const amx_configuration *from) {
    configuration = *from;
    memset(registers, 0, sizeof registers);
}

void emulated_amx_store_configuration(amx_configuration *to) {
    *to = configuration;
}

void emulated_amx_zero(int tmm) {
    memset(register_row(tmm, 0), 0, sizeof registers[0]);
}

void emulated_amx_load(int tmm, const float *from, int64_t pitch) {
    for (int row = 0; row < AMX_SIDE; row++)
        memcpy(register_row(tmm, row), from + row * pitch, sizeof registers[0][0]);
}

void emulated_amx_store(int tmm, float *to, int64_t pitch) {
    for (int row = 0; row < AMX_SIDE; row++)
        memcpy(to + row * pitch, register_row(tmm, row), sizeof registers[0][0]);
}

/* The processor sums the products of the pairs' earlier halves apart from those of the later. */
void emulated_amx_dot(int sum, int a, int b) {
    vec earlier_b[AMX_SIDE];
    vec later_b[AMX_SIDE];
    for (int d = 0; d < AMX_SIDE; d++) {
        const vec_u32 pairs = (vec_u32)vec_load(register_row(b, d));
        earlier_b[d] = (vec)(pairs << 16);
        later_b[d] = (vec)(pairs & 0xffff0000);
    }
    for (int row = 0; row < AMX_SIDE; row++) {
        const vec_u32 pairs = (vec_u32)vec_load(register_row(a, row));
        const vec earlier_a = (vec)(pairs << 16);
        const vec later_a = (vec)(pairs & 0xffff0000);
        vec earlier = {0};
        vec later = {0};
        for (int d = 0; d < AMX_SIDE; d++) {
            earlier += earlier_a[d] * earlier_b[d];
            later += later_a[d] * later_b[d];
        }
        vec_store(register_row(sum, row), vec_load(register_row(sum, row)) + (earlier + later));
    }
}
