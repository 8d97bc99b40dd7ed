/* The opencl backend: devices, queues and buffers. */
#include "backend_opencl/runtime.h"

#include "backend_opencl/cache.h"
#include "core/settings.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { INTEL_SUB_GROUP_SIZES = 0x4108 }; /* CL_DEVICE_SUB_GROUP_SIZES_INTEL */

#define QUERY(function, object, name, value)                                                       \
    cl.function((object), (name), sizeof(__typeof__(value)), &(value), NULL)

static lr_status count(int *devices) {
    const cl_device_id *ids;
    return opencl_devices(&ids, devices);
}

static int find_sub_groups(cl_device_id id) {
    char *extensions = opencl_device_text(id, CL_DEVICE_EXTENSIONS);
    const bool offered = extensions && strstr(extensions, "cl_intel_subgroups") &&
                         strstr(extensions, "cl_intel_required_subgroup_size");
    free(extensions);
    size_t widths[8] = {0};
    if (offered)
        QUERY(GetDeviceInfo, id, INTEL_SUB_GROUP_SIZES, widths);
    bool whole = false;
    bool half = false;
    for (int i = 0; i < COUNT_OF(widths); i++) {
        whole |= widths[i] == LANES;
        half |= widths[i] == LANES / 2;
    }
    return !whole ? 0 : half ? LANES / 2 : LANES;
}

static void describe(cl_device_id id, device_summary *summary) {
    cl_device_type type = 0;
    cl_bool available = CL_FALSE;
    cl_bool compiler = CL_FALSE;
    QUERY(GetDeviceInfo, id, CL_DEVICE_TYPE, type);
    QUERY(GetDeviceInfo, id, CL_DEVICE_AVAILABLE, available);
    QUERY(GetDeviceInfo, id, CL_DEVICE_COMPILER_AVAILABLE, compiler);
    char *name = opencl_device_text(id, CL_DEVICE_NAME);
    summary->usable = available && compiler;
    summary->preferred = type & CL_DEVICE_TYPE_GPU;
    append_text(summary->text, sizeof summary->text, "%s, %s%s%s", name ? name : "unnamed",
                summary->preferred ? "a GPU" : "not a GPU",
                find_sub_groups(id) ? ", with sub-groups" : "",
                summary->usable ? "" : ", but its driver cannot build or run kernels");
    free(name);
}

static void summarize(int index, device_summary *summary) {
    const cl_device_id *ids;
    int devices;
    if (opencl_devices(&ids, &devices) == LR_OK)
        describe(ids[index], summary);
}

static lr_status inspect_queue(void *queue, cl_context *context, cl_device_id *id) {
    cl_command_queue_properties properties = 0;
    if (!queue)
        return FAIL(LR_ERROR_INVALID, "the OpenCL queue is null");
    TRY(opencl_checked(QUERY(GetCommandQueueInfo, queue, CL_QUEUE_PROPERTIES, properties),
                       "inspect the queue"));
    if (properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE)
        return FAIL(LR_ERROR_INVALID, "the OpenCL queue is out of order, but must be in order");
    QUERY(GetCommandQueueInfo, queue, CL_QUEUE_CONTEXT, *context);
    QUERY(GetCommandQueueInfo, queue, CL_QUEUE_DEVICE, *id);
    return LR_OK;
}

static lr_status adopt_queue(opencl_device *d, int index, void *queue) {
    const cl_device_id *ids;
    int devices;
    cl_context context = NULL;
    TRY(opencl_devices(&ids, &devices));
    TRY(inspect_queue(queue, &context, &d->id));
    if (index >= 0 && ids[index] != d->id)
        return FAIL(LR_ERROR_INVALID, "the OpenCL queue is not on device opencl:%d", index);
    d->base.index = -1; /* a sub-device has no number */
    for (int i = 0; i < devices; i++)
        if (ids[i] == d->id)
            d->base.index = i;
    cl.RetainContext(context);
    cl.RetainCommandQueue(queue);
    d->context = context;
    d->base.queue = queue;
    return LR_OK;
}

static lr_status create_queue(opencl_device *d, int index) {
    const cl_device_id *ids;
    int devices;
    TRY(opencl_devices(&ids, &devices));
    d->base.index = index;
    d->id = ids[index];
    cl_int error;
    d->context = cl.CreateContext(NULL, 1, &d->id, NULL, NULL, &error);
    TRY(opencl_checked(error, "create a context"));
    d->base.queue = cl.CreateCommandQueue(d->context, d->id, 0, &error);
    return opencl_checked(error, "create a queue");
}

static lr_status read_properties(opencl_device *d) {
    cl_ulong buffer_bytes = 0;
    cl_ulong local_bytes = 0;
    size_t group_items = 0;
    cl_uint units = 0;
    cl_device_type type = 0;
    QUERY(GetDeviceInfo, d->id, CL_DEVICE_TYPE, type);
    QUERY(GetDeviceInfo, d->id, CL_DEVICE_MAX_COMPUTE_UNITS, units);
    QUERY(GetDeviceInfo, d->id, CL_DEVICE_MAX_MEM_ALLOC_SIZE, buffer_bytes);
    QUERY(GetDeviceInfo, d->id, CL_DEVICE_LOCAL_MEM_SIZE, local_bytes);
    QUERY(GetDeviceInfo, d->id, CL_DEVICE_MAX_WORK_GROUP_SIZE, group_items);
    d->max_buffer_bytes = (int64_t)buffer_bytes;
    d->local_bytes = (int64_t)local_bytes;
    d->max_group_items = (int64_t)group_items;
    d->compute_units = units;
    d->is_gpu = type & CL_DEVICE_TYPE_GPU;
    d->sub_groups = find_sub_groups(d->id);

    device_summary summary = {0};
    describe(d->id, &summary);
    append_text(d->base.description, sizeof d->base.description, "%s", summary.text);
    static const cl_device_info identifying[] = {CL_DEVICE_NAME, CL_DEVICE_VERSION,
                                                 CL_DRIVER_VERSION};
    d->identity = EMPTY_HASH;
    for (int i = 0; i < COUNT_OF(identifying); i++) {
        char *text = opencl_device_text(d->id, identifying[i]);
        if (!text)
            return FAIL(LR_ERROR_DEVICE, "OpenCL failed to describe the device");
        d->identity = hash_text(d->identity, text);
        free(text);
    }
    return setting_switch("LINREC_LOG", &d->log);
}

static void close_device(device *base) {
    opencl_device *d = (opencl_device *)base;
    opencl_release_kernels(d);
    if (base->queue)
        cl.ReleaseCommandQueue(base->queue);
    if (d->context)
        cl.ReleaseContext(d->context);
    free(d);
}

static lr_status open_device(int index, const lr_context_options *options, device **opened) {
    opencl_device *d = calloc(1, sizeof *d);
    if (!d)
        return FAIL(LR_ERROR_MEMORY, "no memory for a device");
    lr_status status = options->flags & LR_USE_QUEUE ? adopt_queue(d, index, options->queue)
                                                     : create_queue(d, index);
    if (status == LR_OK)
        status = read_properties(d);
    if (status == LR_OK)
        *opened = &d->base;
    else
        close_device(&d->base);
    return status;
}

static lr_status allocate(device *base, int64_t bytes, void **data) {
    const opencl_device *d = (const opencl_device *)base;
    if (bytes > d->max_buffer_bytes)
        return FAIL(LR_ERROR_UNSUPPORTED,
                    "%" PRId64 " bytes are more than this device's limit of %" PRId64
                    " for one buffer",
                    bytes, d->max_buffer_bytes);
    cl_int error;
    *data = cl.CreateBuffer(d->context, CL_MEM_READ_WRITE, (size_t)bytes, NULL, &error);
    return opencl_checked(error, "allocate a buffer");
}

static void release(device *d, void *data) {
    (void)d;
    cl.ReleaseMemObject(data);
}

static lr_status synchronize(device *d, void *queue) {
    (void)d;
    return opencl_checked(cl.Finish(queue), "finish the queue's work");
}

static lr_status transfer(device *d, void *queue, const lr_tensor *to, const lr_tensor *from) {
    const size_t bytes = (size_t)view_bytes(to);
    if (to->memory == LR_MEMORY_HOST)
        return opencl_checked(cl.EnqueueReadBuffer(queue, from->data, CL_TRUE, from->offset, bytes,
                                                   view_start(to), 0, NULL, NULL),
                              "read a buffer");
    TRY(opencl_checked(cl.EnqueueWriteBuffer(queue, to->data, CL_TRUE, to->offset, bytes,
                                             view_start(from), 0, NULL, NULL),
                       "write a buffer"));
    return synchronize(d, queue);
}

static lr_status accept_queue(device *base, void *queue) {
    const opencl_device *d = (const opencl_device *)base;
    cl_context context = NULL;
    cl_device_id id = NULL;
    TRY(inspect_queue(queue, &context, &id));
    if (context != d->context || id != d->id)
        return FAIL(LR_ERROR_INVALID, "call.queue belongs to another OpenCL context or device");
    return LR_OK;
}

static lr_status accept_view(device *base, const char *name, const lr_tensor *view) {
    size_t size = 0;
    cl_context context = NULL;
    QUERY(GetMemObjectInfo, view->data, CL_MEM_SIZE, size);
    QUERY(GetMemObjectInfo, view->data, CL_MEM_CONTEXT, context);
    if (context != ((const opencl_device *)base)->context)
        return FAIL(LR_ERROR_INVALID, "%s is not a buffer of this OpenCL context", name);
    int64_t low;
    int64_t high;
    view_reach(view, &low, &high);
    low += (int64_t)view->offset;
    high += (int64_t)view->offset;
    if (low < 0 || high > (int64_t)size)
        return FAIL(LR_ERROR_INVALID,
                    "%s covers bytes [%" PRId64 ", %" PRId64 "), but its buffer has %zu", name, low,
                    high, size);
    return LR_OK;
}

static const kernel *kernels(const device *d) {
    (void)d;
#define KERNEL_NAME(op, step) opencl_##op##_##step
    static const kernel table[OP_COUNT] = KERNEL_TABLE;
    return table;
}

const backend opencl_backend = {
    .name = "opencl",
    .memory = LR_MEMORY_OPENCL,
    .count = count,
    .summarize = summarize,
    .open = open_device,
    .close = close_device,
    .kernels = kernels,
    .allocate = allocate,
    .release = release,
    .copy = opencl_copy,
    .transfer = transfer,
    .synchronize = synchronize,
    .accept_queue = accept_queue,
    .accept_view = accept_view,
};
