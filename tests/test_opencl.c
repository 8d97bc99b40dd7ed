/* What an OpenCL host relies on: its own queues and buffers. */
#include "harness.h"

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <linrec/serving.h>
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

/* While the queue is held up, a call that waited for it would never return. */
static void prepare_never_waits(void **state) {
    lr_context *context = target_context(((const trial *)*state)->target);
    lr_context_info info = {.size = sizeof info};
    const lr_cache_options options = {.size = sizeof options, .slots = 2};
    const lr_batch batch = {sizeof batch, (uint64_t[]){1, 2}, (int64_t[]){3, 1}, .count = 2};
    problem p;
    placement outline;
    lr_cache *cache;
    cl_context owner;
    require_ok(lr_context_describe(context, &info));
    require(outline_from_words(&p, "wkv4 time=1 channels=4", false) &&
            place_outline(context, &p, &outline));
    require_ok(lr_cache_create(context, &options, &cache));
    require_ok(lr_cache_add_layer(cache, p.op, outline.args, NULL));
    clGetCommandQueueInfo(info.queue, CL_QUEUE_CONTEXT, sizeof(cl_context), &owner, NULL);
    cl_event released = clCreateUserEvent(owner, NULL);
    assert_int_equal(clEnqueueBarrierWithWaitList(info.queue, 1, &released, NULL), CL_SUCCESS);
    const lr_status status = lr_cache_prepare(cache, &batch, NULL);
    clSetUserEventStatus(released, CL_COMPLETE);
    require_ok(status);
    require_ok(lr_synchronize(context, NULL));
    clReleaseEvent(released);
    lr_cache_destroy(cache);
    unplace(&outline);
    problem_free(&p);
}

/* The caller waits by its own means. A device that does not share the host's memory takes up to
 * twice 256 calls to tell. */
static void a_later_call_reports_a_bad_index(void **state) {
    lr_context *context = target_context(((const trial *)*state)->target);
    lr_context_info info = {.size = sizeof info};
    problem p;
    placement placed;
    require_ok(lr_context_describe(context, &info));
    require(problem_from_words(&p, "wkv4 time=1 channels=4 state_in slots_in=1", false) &&
            place(context, &p, (arrangement){0}, &placed));
    require_ok(run_passes(&placed, NULL));
    ((lr_wkv4_args *)placed.args)->slots_in = (lr_tensor){0};
    lr_status status = LR_OK;
    for (int calls = strstr(info.description, "not a GPU") ? 1 : 512; calls && !status; calls--) {
        assert_int_equal(clFinish(info.queue), CL_SUCCESS);
        status = run_passes(&placed, NULL);
    }
    require_refusal(status, LR_ERROR_INVALID, "slots_in[0] was past");
    require_ok(lr_synchronize(context, NULL));
    unplace(&placed);
    problem_free(&p);
}

void add_opencl_tests(void) {
    const trial t = {
        target_named("opencl"), *case_tables, (*case_tables)->samples, LR_F32, "", false};
    add_test(adopts_a_queue, t, "adopts_a_queue");
    add_test(prepare_never_waits, t, "cache/prepare_never_waits");
    add_test(a_later_call_reports_a_bad_index, t, "api/a_later_call_reports_a_bad_index");
    add_test(refuses_an_unordered_queue, t, "refuses_an_unordered_queue");
    add_test(refuses_a_buffer_past_the_limit, t, "refuses_a_buffer_past_the_limit");
}
