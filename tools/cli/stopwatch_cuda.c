/* Replays of a captured graph between two events, each after flushing the L2 cache. */
#include "stopwatch.h"

#include <cuda_runtime_api.h>
#include <math.h>
#include <string.h>

static cudaStream_t stream;
static cudaEvent_t start, stop;
static cudaGraphExec_t graph;
static char *scratch;

static bool cuda(cudaError_t error) {
    return error == cudaSuccess || COMPLAIN("CUDA: %s", cudaGetErrorString(error));
}

static bool elapsed(double *us) {
    float ms = 0;
    const bool done = cuda(cudaEventRecord(stop, stream)) && cuda(cudaEventSynchronize(stop)) &&
                      cuda(cudaEventElapsedTime(&ms, start, stop));
    *us = 1e3 * ms;
    return done;
}

/* From the clock and what one multiprocessor does in a cycle. */
static void nominal_peaks(int device, ceilings *c) {
    int units = 0;
    int khz = 0;
    int major = 0;
    int minor = 0;
    cudaDeviceGetAttribute(&units, cudaDevAttrMultiProcessorCount, device);
    cudaDeviceGetAttribute(&khz, cudaDevAttrClockRate, device);
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
    cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
    const bool a100 = major == 8 && minor == 0;
    const double cycles_per_us = 1e-3 * khz * units;
    c->exponentials_per_us = cycles_per_us * 16;
    c->f32_operations_per_us = cycles_per_us * (a100 ? 128 : 256);
    c->narrow_operations_per_us = cycles_per_us * (major == 9 || major == 10 ? 4096
                                                   : a100                    ? 2048
                                                                             : 1024);
}

static bool open_cuda(const lr_context_info *info, ceilings *c) {
    int64_t device = 0;
    parse_integer(strchr(info->selector, ':') + 1, &device);
    if (!cuda(cudaSetDevice((int)device)) || !cuda(cudaStreamCreate(&stream)) ||
        !cuda(cudaEventCreate(&start)) || !cuda(cudaEventCreate(&stop)) ||
        !cuda(cudaMalloc((void **)&scratch, (size_t)2 * STREAM_BYTES)))
        return false;
    *c = (ceilings){0};
    nominal_peaks((int)device, c);
    for (int trial = 0; trial < MAX_REPLAYS; trial++) {
        double us;
        if (!cuda(cudaMemsetAsync(scratch, trial, STREAM_BYTES, stream)) ||
            !cuda(cudaEventRecord(start, stream)) ||
            !cuda(cudaMemcpyAsync(scratch + STREAM_BYTES, scratch, STREAM_BYTES,
                                  cudaMemcpyDeviceToDevice, stream)) ||
            !elapsed(&us))
            return false;
        c->bytes_per_us = fmax(c->bytes_per_us, 2.0 * STREAM_BYTES / us);
    }
    return true;
}

static void drop_graph(void) {
    if (graph)
        cudaGraphExecDestroy(graph);
    graph = NULL;
}

static bool record(workload *work, void *shared, lr_call *call) {
    call->flags |= LR_USE_QUEUE;
    call->queue = stream;
    drop_graph();
    if (!cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal)))
        return false;
    const bool enqueued = work(shared, call);
    cudaGraph_t captured = NULL;
    const cudaError_t error = cudaStreamEndCapture(stream, &captured);
    const bool done = enqueued && cuda(error) && cuda(cudaGraphInstantiate(&graph, captured, 0));
    if (captured)
        cudaGraphDestroy(captured);
    return done;
}

static bool replay(double *us) {
    return cuda(cudaMemsetAsync(scratch, 1, FLUSH_BYTES, stream)) &&
           cuda(cudaEventRecord(start, stream)) && cuda(cudaGraphLaunch(graph, stream)) &&
           elapsed(us);
}

static void close_cuda(void) {
    drop_graph();
    cudaFree(scratch);
    cudaEventDestroy(start);
    cudaEventDestroy(stop);
    cudaStreamDestroy(stream);
}

const stopwatch cuda_stopwatch = {open_cuda, record, replay, close_cuda};
