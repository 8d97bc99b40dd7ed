#include "backend_opencl/runtime/tile_check.h"

#include "backend_opencl/runtime/launch.h"
#include "core/element.h"

enum { SIDE = TILE_CHECK_SIDE };

typedef uint16_t operands[2][SIDE][SIDE];

/* The entries are from -2 to 2, so X Y^T is within the integers that bf16 holds. */
static void make_operands(operands xy) {
    uint32_t seed = 1;
    for (int n = 0; n < 2 * SIDE * SIDE; n++) {
        seed = seed * 1664525 + 1013904223;
        xy[n / SIDE / SIDE][n / SIDE % SIDE][n % SIDE] = to_bf16((float)((seed >> 16) % 5) - 2);
    }
}

static float expected(operands xy, int i, int j) {
    float sum = from_bf16(xy[1][i][j]) + 2 * from_bf16(xy[1][j][i]);
    for (int m = 0; m < SIDE; m++)
        for (int d = 0; d < SIDE; d++)
            sum += from_bf16(xy[0][m][i]) * from_bf16(xy[0][m][d]) * from_bf16(xy[1][j][d]);
    return sum;
}

static lr_status compare(cl_command_queue queue, cl_kernel function, int64_t items, operands xy,
                         void *const buffers[2], bool *exact) {
    const int32_t unused = 0;
    float got[SIDE][SIDE];
    TRY(opencl_launch(queue, function, &(arguments){&unused, sizeof unused, buffers, 2, 0}, 1,
                      items));
    TRY(opencl_checked(
        cl.EnqueueReadBuffer(queue, buffers[1], CL_TRUE, 0, sizeof got, got, 0, NULL, NULL),
        "run the self-test"));
    *exact = true;
    for (int n = 0; n < SIDE * SIDE; n++)
        *exact &= got[n / SIDE][n % SIDE] == expected(xy, n / SIDE, n % SIDE);
    return LR_OK;
}

lr_status run_tile_check(opencl_device *d, const recipe *r, int64_t items, bool *exact) {
    cl_int error = CL_SUCCESS;
    if (!d->context)
        d->context = cl.CreateContext(NULL, 1, &d->id, NULL, NULL, &error);
    TRY(opencl_checked(error, "create a context"));
    cl_kernel function;
    TRY(opencl_kernel(d, r, "check_tiles", &function));

    /* The result starts as zeros, since a new buffer may hold an earlier self-test's. */
    operands xy;
    float zeros[SIDE][SIDE] = {{0}};
    make_operands(xy);
    void *const buffers[] = {
        cl.CreateBuffer(d->context, CL_MEM_COPY_HOST_PTR, sizeof xy, xy, NULL),
        cl.CreateBuffer(d->context, CL_MEM_COPY_HOST_PTR, sizeof zeros, zeros, NULL)};
    cl_command_queue queue = cl.CreateCommandQueue(d->context, d->id, 0, NULL);
    const lr_status status = queue && buffers[0] && buffers[1]
                                 ? compare(queue, function, items, xy, buffers, exact)
                                 : FAIL(LR_ERROR_MEMORY, "OpenCL has no memory for the self-test");
    for (int i = 0; i < COUNT_OF(buffers); i++)
        if (buffers[i])
            cl.ReleaseMemObject(buffers[i]);
    if (queue)
        cl.ReleaseCommandQueue(queue);
    return status;
}
