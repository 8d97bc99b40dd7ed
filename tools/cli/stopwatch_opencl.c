/* Profiled events on a queue of our own: from the end of a flush of the cache, behind which the
 * work is enqueued, to the end of a marker after it. */
#include "stopwatch.h"

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <math.h>

/* clang-format off */
#define FUNCTIONS(X)                                                                               \
    X(GetCommandQueueInfo) X(GetDeviceInfo) X(CreateCommandQueue) X(ReleaseCommandQueue)           \
    X(CreateBuffer) X(ReleaseMemObject) X(CreateProgramWithSource) X(BuildProgram)                 \
    X(ReleaseProgram) X(CreateKernel) X(ReleaseKernel) X(SetKernelArg) X(EnqueueNDRangeKernel)     \
    X(EnqueueMarkerWithWaitList) X(WaitForEvents) X(GetEventProfilingInfo) X(ReleaseEvent)
/* clang-format on */
#define POINTER(name) __typeof__(cl##name) *(name);
static struct {
    FUNCTIONS(POINTER)
} cl;

enum { FILL, STREAM, SPIN, PROBES };
enum { SPIN_OPERATIONS = 2 * 16 * 4096, SPIN_ITEMS_PER_UNIT = 8192, TRIALS = 5 };

static const char *const PROBE_NAMES[PROBES] = {"fill", "stream", "spin"};
static const char PROBE_SOURCE[] =
    "kernel void fill(global float4 *x) { x[get_global_id(0)] = 1; }\n"
    "kernel void stream(global float4 *x) {\n"
    "    x[get_global_size(0) + get_global_id(0)] = 0.5f * x[get_global_id(0)];\n"
    "}\n"
    "kernel void spin(global float4 *x) {\n"
    "    const float4 a = x[get_global_id(0)];\n"
    "    float16 sum = (float16)(a, a + 1, a + 2, a + 3);\n"
    "    _Pragma(\"unroll 16\") for (int i = 0; i < 4096; i++)\n"
    "        sum = mad(sum, 0.5f, a.x);\n"
    "    x[get_global_id(0)] = sum.lo.lo + sum.lo.hi + sum.hi.lo + sum.hi.hi;\n"
    "}\n";

static cl_command_queue queue;
static cl_mem scratch;
static cl_kernel probes[PROBES];
static workload *work;
static void *work_shared;
static const lr_call *work_call;

static bool opencl(cl_int error) {
    return error == CL_SUCCESS || COMPLAIN("OpenCL failed in the benchmark (error %d)", error);
}

static bool enqueue_probe(int probe, size_t items, cl_event *event) {
    return opencl(
        cl.EnqueueNDRangeKernel(queue, probes[probe], 1, NULL, &items, NULL, 0, NULL, event));
}

static double moment_us(cl_event event, cl_profiling_info which) {
    cl_ulong ns = 0;
    cl.WaitForEvents(1, &event);
    cl.GetEventProfilingInfo(event, which, sizeof ns, &ns, NULL);
    return 1e-3 * (double)(ns % (UINT64_C(1) << 50)); /* a double would round an epoch's ns */
}

static bool best_rate(int probe, size_t items, double amount, double *rate) {
    *rate = 0;
    for (int trial = 0; trial < TRIALS; trial++) {
        cl_event event;
        if (!enqueue_probe(probe, items, &event))
            return false;
        *rate = fmax(*rate, amount / (moment_us(event, CL_PROFILING_COMMAND_END) -
                                      moment_us(event, CL_PROFILING_COMMAND_START)));
        cl.ReleaseEvent(event);
    }
    return true;
}

static bool build_probes(cl_context context, cl_device_id device) {
    cl_int error;
    const char *source = PROBE_SOURCE;
    cl_program program = cl.CreateProgramWithSource(context, 1, &source, NULL, &error);
    if (!opencl(error))
        return false;
    error = cl.BuildProgram(program, 1, &device, "-w", NULL, NULL);
    for (int i = 0; i < PROBES && error == CL_SUCCESS; i++) {
        probes[i] = cl.CreateKernel(program, PROBE_NAMES[i], &error);
        if (error == CL_SUCCESS)
            error = cl.SetKernelArg(probes[i], 0, sizeof(cl_mem), &scratch);
    }
    cl.ReleaseProgram(program);
    return opencl(error);
}

static bool open_opencl(const lr_context_info *info, ceilings *c) {
    void *loader = open_library(OPENCL_LOADER);
#define LOAD(name)                                                                                 \
    loader = (*(void **)&cl.name = find_function(loader, "cl" #name)) ? loader : NULL;
    FUNCTIONS(LOAD)
    if (!loader)
        return COMPLAIN("the benchmark needs " OPENCL_LOADER);

    cl_context context = NULL;
    cl_device_id device = NULL;
    cl_uint units = 1;
    cl_int error;
    cl.GetCommandQueueInfo(info->queue, CL_QUEUE_CONTEXT, sizeof(cl_context), &context, NULL);
    cl.GetCommandQueueInfo(info->queue, CL_QUEUE_DEVICE, sizeof(cl_device_id), &device, NULL);
    cl.GetDeviceInfo(device, CL_DEVICE_MAX_COMPUTE_UNITS, sizeof units, &units, NULL);
    queue = cl.CreateCommandQueue(context, device, CL_QUEUE_PROFILING_ENABLE, &error);
    if (error == CL_SUCCESS)
        scratch = cl.CreateBuffer(context, CL_MEM_READ_WRITE, STREAM_BYTES, NULL, &error);

    const size_t spinning = (size_t)units * SPIN_ITEMS_PER_UNIT;
    const bool done =
        opencl(error) && build_probes(context, device) &&
        enqueue_probe(FILL, STREAM_BYTES / 16, NULL) &&
        best_rate(STREAM, STREAM_BYTES / 32, STREAM_BYTES, &c->bytes_per_us) &&
        best_rate(SPIN, spinning, (double)spinning * SPIN_OPERATIONS, &c->f32_operations_per_us);
    c->narrow_operations_per_us = c->f32_operations_per_us;
    return done;
}

static bool record(workload *function, void *shared, lr_call *call) {
    call->flags |= LR_USE_QUEUE;
    call->queue = queue;
    work = function;
    work_shared = shared;
    work_call = call;
    return true;
}

static bool replay(double *us) {
    cl_event flushed;
    cl_event finished;
    if (!enqueue_probe(FILL, FLUSH_BYTES / 16, &flushed))
        return false;
    const bool done = work(work_shared, work_call) &&
                      opencl(cl.EnqueueMarkerWithWaitList(queue, 0, NULL, &finished));
    if (done) {
        *us = moment_us(finished, CL_PROFILING_COMMAND_END);
        *us -= moment_us(flushed, CL_PROFILING_COMMAND_END);
        cl.ReleaseEvent(finished);
    }
    cl.ReleaseEvent(flushed);
    return done;
}

static void close_opencl(void) {
    for (int i = 0; i < PROBES; i++)
        cl.ReleaseKernel(probes[i]);
    cl.ReleaseMemObject(scratch);
    cl.ReleaseCommandQueue(queue);
}

const stopwatch opencl_stopwatch = {open_opencl, record, replay, close_opencl};
