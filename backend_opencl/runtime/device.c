/* OpenCL's devices, queues and buffers. */
#include "backend_opencl/runtime/device.h"

#include "backend_opencl/runtime/cache.h"
#include "backend_opencl/runtime/matrix_units.h"
#include "backend_opencl/runtime/program.h"
#include "core/settings.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { INTEL_SUB_GROUP_SIZES = 0x4108 }; /* CL_DEVICE_SUB_GROUP_SIZES_INTEL */

#define QUERY(function, object, name, value)                                                       \
    cl.function((object), (name), sizeof(__typeof__(value)), &(value), NULL)
#define ASK_DEVICE(id, name, value)                                                                \
    opencl_checked(QUERY(GetDeviceInfo, id, name, value), "describe the device")
#define ASK_QUEUE(queue, name, value)                                                              \
    opencl_checked(QUERY(GetCommandQueueInfo, queue, name, value), "inspect the queue")

lr_status opencl_count(int *devices) {
    const cl_device_id *ids;
    return opencl_devices(&ids, devices);
}

static lr_status find_sub_groups(cl_device_id id, int *sub_groups) {
    char *extensions;
    TRY(opencl_device_text(id, CL_DEVICE_EXTENSIONS, &extensions));
    const bool offered = strstr(extensions, "cl_intel_subgroups") &&
                         strstr(extensions, "cl_intel_required_subgroup_size");
    free(extensions);
    size_t widths[8] = {0};
    if (offered)
        TRY(ASK_DEVICE(id, INTEL_SUB_GROUP_SIZES, widths));
    bool whole = false;
    bool half = false;
    for (int i = 0; i < COUNT_OF(widths); i++) {
        whole |= widths[i] == LANES;
        half |= widths[i] == LANES / 2;
    }
    *sub_groups = !whole ? 0 : half ? LANES / 2 : LANES;
    return LR_OK;
}

static lr_status read_limits(opencl_device *d) {
    cl_ulong buffer_bytes;
    cl_ulong local_bytes;
    size_t group_items;
    cl_uint units;
    TRY(ASK_DEVICE(d->id, CL_DEVICE_MAX_COMPUTE_UNITS, units));
    TRY(ASK_DEVICE(d->id, CL_DEVICE_MAX_MEM_ALLOC_SIZE, buffer_bytes));
    TRY(ASK_DEVICE(d->id, CL_DEVICE_LOCAL_MEM_SIZE, local_bytes));
    TRY(ASK_DEVICE(d->id, CL_DEVICE_MAX_WORK_GROUP_SIZE, group_items));
    d->max_buffer_bytes = (int64_t)buffer_bytes;
    d->local_bytes = (int64_t)local_bytes;
    d->max_group_items = (int64_t)group_items;
    d->compute_units = units;
    return find_sub_groups(d->id, &d->sub_groups);
}

/* Adds a property to the device's identity, and to its description unless `before` is null. */
static lr_status add_identity(opencl_device *d, cl_device_info name, const char *before) {
    char *text;
    TRY(opencl_device_text(d->id, name, &text));
    d->identity = hash_text(d->identity, text);
    if (before)
        append_text(d->base.description, sizeof d->base.description, "%s%s", before, text);
    free(text);
    return LR_OK;
}

static lr_status read_properties(opencl_device *d) {
    cl_device_type type;
    TRY(ASK_DEVICE(d->id, CL_DEVICE_TYPE, type));
    TRY(read_limits(d));
    d->is_gpu = type & CL_DEVICE_TYPE_GPU;
    d->identity = EMPTY_HASH;
    TRY(add_identity(d, CL_DEVICE_NAME, ""));
    TRY(add_identity(d, CL_DEVICE_VERSION, NULL));
    TRY(add_identity(d, CL_DRIVER_VERSION,
                     d->is_gpu ? ", a GPU, driver " : ", not a GPU, driver "));
    if (d->sub_groups)
        append_text(d->base.description, sizeof d->base.description, ", with sub-groups");
    return LR_OK;
}

static lr_status read_settings(opencl_device *d) {
    enum { LEAST_KIB = 64 };
    int kib = 0;
    TRY(setting_switch("LINREC_LOG", &d->log));
    TRY(setting_count("LINREC_OPENCL_WORKSPACE_KIB", INT32_MAX, &kib));
    if (kib && kib < LEAST_KIB)
        return FAIL(LR_ERROR_INVALID, "LINREC_OPENCL_WORKSPACE_KIB is %d, but must be at least %d",
                    kib, LEAST_KIB);
    d->base.most_workspace_bytes =
        min64(kib ? (int64_t)kib * 1024 : INT64_MAX, d->max_buffer_bytes);
    return find_matrix_units(d);
}

static void release_objects(opencl_device *d) {
    opencl_release_kernels(d);
    if (d->faults)
        cl.ReleaseMemObject(d->faults);
    if (d->base.queue)
        cl.ReleaseCommandQueue(d->base.queue);
    if (d->context)
        cl.ReleaseContext(d->context);
}

/* A bad setting leaves the device usable, so that opening it reports the setting. */
static lr_status describe(opencl_device *d, int index, device_summary *summary) {
    const cl_device_id *ids;
    int devices;
    cl_bool available;
    cl_bool compiler;
    TRY(opencl_devices(&ids, &devices));
    d->id = ids[index];
    TRY(ASK_DEVICE(d->id, CL_DEVICE_AVAILABLE, available));
    TRY(ASK_DEVICE(d->id, CL_DEVICE_COMPILER_AVAILABLE, compiler));
    TRY(read_properties(d));
    summary->usable = available && compiler;
    summary->preferred = d->is_gpu;
    if (!summary->usable)
        return FAIL(LR_ERROR_UNAVAILABLE, "%s, but its driver cannot build or run kernels",
                    d->base.description);
    return read_settings(d);
}

void opencl_summarize(int index, device_summary *summary) {
    opencl_device d = {0};
    const lr_status status = describe(&d, index, summary);
    append_text(summary->text, sizeof summary->text, "%s",
                status == LR_OK ? d.base.description : lr_last_error());
    release_objects(&d);
}

static lr_status inspect_queue(void *queue, cl_context *context, cl_device_id *id) {
    cl_command_queue_properties properties;
    if (!queue)
        return FAIL(LR_ERROR_INVALID, "the OpenCL queue is null");
    TRY(ASK_QUEUE(queue, CL_QUEUE_PROPERTIES, properties));
    if (properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE)
        return FAIL(LR_ERROR_INVALID, "the OpenCL queue is out of order, but must be in order");
    TRY(ASK_QUEUE(queue, CL_QUEUE_CONTEXT, *context));
    return ASK_QUEUE(queue, CL_QUEUE_DEVICE, *id);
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
    TRY(opencl_checked(cl.RetainContext(context), "share the queue's context"));
    d->context = context;
    TRY(opencl_checked(cl.RetainCommandQueue(queue), "share the queue"));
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

void opencl_close(device *base) {
    release_objects((opencl_device *)base);
    free(base);
}

lr_status opencl_open(int index, const lr_context_options *options, device **opened) {
    opencl_device *d = calloc(1, sizeof *d);
    if (!d)
        return FAIL(LR_ERROR_MEMORY, "no memory for a device");
    lr_status status = options->flags & LR_USE_QUEUE ? adopt_queue(d, index, options->queue)
                                                     : create_queue(d, index);
    if (status == LR_OK)
        status = read_properties(d);
    if (status == LR_OK)
        status = read_settings(d);
    if (status == LR_OK)
        status = open_faults(d);
    if (status == LR_OK)
        *opened = &d->base;
    else
        opencl_close(&d->base);
    return status;
}

lr_status opencl_allocate(device *base, int64_t bytes, void **data) {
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

void opencl_release(device *d, void *data) {
    (void)d;
    cl.ReleaseMemObject(data);
}

lr_status opencl_synchronize(device *d, void *queue) {
    (void)d;
    return opencl_checked(cl.Finish(queue), "finish the queue's work");
}

lr_status opencl_transfer(device *d, void *queue, const lr_tensor *to, const lr_tensor *from) {
    const size_t bytes = (size_t)view_bytes(to);
    if (to->memory == LR_MEMORY_HOST)
        return opencl_checked(cl.EnqueueReadBuffer(queue, from->data, CL_TRUE, from->offset, bytes,
                                                   view_start(to), 0, NULL, NULL),
                              "read a buffer");
    TRY(opencl_checked(cl.EnqueueWriteBuffer(queue, to->data, CL_TRUE, to->offset, bytes,
                                             view_start(from), 0, NULL, NULL),
                       "write a buffer"));
    return opencl_synchronize(d, queue);
}

static void CL_CALLBACK free_uploaded(cl_event event, cl_int outcome, void *bytes) {
    (void)event;
    (void)outcome;
    free(bytes);
}

lr_status opencl_upload(device *d, void *queue, const lr_tensor *to, const lr_tensor *from) {
    const size_t size = (size_t)view_bytes(to);
    void *bytes = malloc(size);
    if (!bytes)
        return FAIL(LR_ERROR_MEMORY, "no memory for a copy of %zu bytes", size);
    cl_event written;
    cl_int error = cl.EnqueueWriteBuffer(queue, to->data, CL_FALSE, to->offset, size,
                                         memcpy(bytes, view_start(from), size), 0, NULL, &written);
    if (error == CL_SUCCESS) {
        error = cl.SetEventCallback(written, CL_COMPLETE, free_uploaded, bytes);
        cl.ReleaseEvent(written);
    }
    if (error != CL_SUCCESS) {
        opencl_synchronize(d, queue); /* the write may have been enqueued */
        free(bytes);
    }
    return opencl_checked(error, "write a buffer");
}

lr_status opencl_accept_queue(device *base, void *queue) {
    const opencl_device *d = (const opencl_device *)base;
    cl_context context = NULL;
    cl_device_id id = NULL;
    TRY(inspect_queue(queue, &context, &id));
    if (context != d->context || id != d->id)
        return FAIL(LR_ERROR_INVALID, "call.queue belongs to another OpenCL context or device");
    return LR_OK;
}

lr_status opencl_accept_view(device *base, const char *name, const lr_tensor *view) {
    size_t size = 0;
    cl_context context = NULL;
    cl_int error = QUERY(GetMemObjectInfo, view->data, CL_MEM_SIZE, size);
    if (error == CL_SUCCESS)
        error = QUERY(GetMemObjectInfo, view->data, CL_MEM_CONTEXT, context);
    if (error != CL_INVALID_MEM_OBJECT)
        TRY(opencl_checked(error, "inspect a buffer"));
    const opencl_device *d = (const opencl_device *)base;
    if (context != d->context)
        return FAIL(LR_ERROR_INVALID, "%s is not a buffer of this OpenCL context", name);
    /* Intel's driver makes such buffers on request, but only programs that are built for them can
     * address them. */
    if (d->sub_groups && (int64_t)size > d->max_buffer_bytes)
        return FAIL(
            LR_ERROR_UNSUPPORTED,
            "%s is in a buffer of %zu bytes, which is more than this device's limit of %" PRId64,
            name, size, d->max_buffer_bytes);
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
