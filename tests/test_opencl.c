/* What an OpenCL host relies on: its own queues and buffers. */
#include "harness.h"

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <string.h>

/* A context and queue of the test's own, on the target's device. */
static cl_command_queue new_queue(const trial *t, cl_command_queue_properties properties) {
    lr_context_info info = {.size = sizeof info};
    cl_device_id device;
    require_ok(lr_context_describe(target_context(t->target), &info));
    clGetCommandQueueInfo(info.queue, CL_QUEUE_DEVICE, sizeof(cl_device_id), &device, NULL);
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    cl_command_queue queue = clCreateCommandQueue(context, device, properties, NULL);
    if (!queue) {
        clReleaseContext(context);
        skip();
    }
    return queue;
}

static void release_queue(cl_command_queue queue) {
    cl_context context;
    clGetCommandQueueInfo(queue, CL_QUEUE_CONTEXT, sizeof(cl_context), &context, NULL);
    assert_int_equal(clFinish(queue), CL_SUCCESS);
    assert_int_equal(clReleaseCommandQueue(queue), CL_SUCCESS);
    assert_int_equal(clReleaseContext(context), CL_SUCCESS);
}

static lr_status adopt(cl_command_queue queue, lr_context **context) {
    const lr_context_options options = {
        .size = sizeof options, .backend = "opencl", .queue = queue, .flags = LR_USE_QUEUE};
    return lr_context_create(&options, context);
}

static void adopts_a_queue(void **state) {
    const trial *t = *state;
    cl_command_queue queue = new_queue(t, 0);
    lr_context *context;
    lr_context_info info = {.size = sizeof info};
    require_ok(adopt(queue, &context));
    require_ok(lr_context_describe(context, &info));
    assert_ptr_equal(info.queue, queue);

    problem p;
    placement placed;
    results got;
    results want;
    make_problem(t, "", &p);
    require(place(context, &p, (arrangement){0}, &placed));
    require_ok(run_passes(&placed, NULL));
    require(fetch_results(&placed, &got) && solve_by_reference(&p, &want) &&
            within_bounds(&p, &got, &want));

    lr_context *other = target_context(t->target);
    const lr_call call = {.size = sizeof call, .flags = LR_USE_QUEUE, .queue = queue};
    require_refusal(lr_op_forward(other, p.op, placed.args, NULL), LR_ERROR_INVALID,
                    "not a buffer of this OpenCL context");
    require_refusal(lr_synchronize(other, &call), LR_ERROR_INVALID, "another OpenCL context");
    placed_view(&placed, p.operands)->offset += 4;
    require_refusal(lr_op_forward(context, p.op, placed.args, &call), LR_ERROR_INVALID,
                    "but its buffer has");

    unplace(&placed);
    results_free(&got);
    results_free(&want);
    problem_free(&p);
    lr_context_destroy(context);
    release_queue(queue);
}

static void refuses_an_unordered_queue(void **state) {
    lr_context *context;
    require_refusal(adopt(NULL, &context), LR_ERROR_INVALID, "null");
    cl_command_queue queue = new_queue(*state, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE);
    require_refusal(adopt(queue, &context), LR_ERROR_INVALID, "in order");
    release_queue(queue);
}

static void refuses_a_buffer_past_the_limit(void **state) {
    const int64_t bytes = INT64_C(1) << 50;
    lr_tensor tensor;
    require_refusal(lr_tensor_alloc(target_context(((const trial *)*state)->target), LR_BYTE, 1,
                                    &bytes, &tensor),
                    LR_ERROR_UNSUPPORTED, "for one buffer");
}

void add_opencl_tests(void) {
    const trial t = {
        target_named("opencl"), *case_tables, (*case_tables)->samples, LR_F32, "", false};
    add_test(adopts_a_queue, t, "adopts_a_queue");
    add_test(refuses_an_unordered_queue, t, "refuses_an_unordered_queue");
    add_test(refuses_a_buffer_past_the_limit, t, "refuses_a_buffer_past_the_limit");
}
