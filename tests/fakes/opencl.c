/* The part of OpenCL that the library calls, for a device with the limits of Intel's Arc. An
 * integrated GPU, which is not available, is listed before it. */
#include "fakes.h"

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* NOLINTBEGIN(misc-unused-parameters) */

enum { SUB_GROUP_SIZES = 0x4108, MAX_PARAMETER_BYTES = 2048, MAX_SOURCES = 32 };

/* Any of OpenCL's objects. */
typedef struct {
    int references;
    cl_context context;
    size_t bytes; /* of a buffer, or of a kernel's parameters */
    const char *sources[MAX_SOURCES];
    int64_t launches;
    void (*destructor)(cl_mem, void *);
    void *destructor_data;
} object;

static char the_device;
static char integrated_device;

#define USUALLY_WORKS                                                                              \
    if (FAILS)                                                                                     \
    return CL_OUT_OF_RESOURCES

static void *create(const char *call, cl_context context, size_t bytes, cl_int *error) {
    object *o = fails(call) ? NULL : new_object(sizeof *o);
    if (o)
        *o = (object){.references = 1, .context = context, .bytes = bytes};
    if (error)
        *error = o ? CL_SUCCESS : CL_OUT_OF_HOST_MEMORY;
    return o;
}

static void release(object *o) {
    if (--o->references)
        return;
    if (o->destructor)
        o->destructor((cl_mem)o, o->destructor_data);
    delete_object(o);
}

#define RETAIN(Kind, type)                                                                         \
    cl_int clRetain##Kind(type handle) {                                                           \
        USUALLY_WORKS;                                                                             \
        ((object *)handle)->references++;                                                          \
        return CL_SUCCESS;                                                                         \
    }
#define RELEASE(Kind, type)                                                                        \
    cl_int clRelease##Kind(type handle) {                                                          \
        release((object *)handle);                                                                 \
        return FAILS ? CL_OUT_OF_RESOURCES : CL_SUCCESS;                                           \
    }
RETAIN(Context, cl_context)
RETAIN(CommandQueue, cl_command_queue)
RETAIN(Program, cl_program)
RELEASE(Context, cl_context)
RELEASE(CommandQueue, cl_command_queue)
RELEASE(Program, cl_program)
RELEASE(Kernel, cl_kernel)
RELEASE(MemObject, cl_mem)
RELEASE(Event, cl_event)

static cl_int answer(const void *value, size_t bytes, size_t room, void *to, size_t *needed) {
    if (needed)
        *needed = bytes;
    if (to && !obeys(bytes <= room, "a query needs room for its answer"))
        return CL_INVALID_VALUE;
    if (to)
        memcpy(to, value, bytes);
    return CL_SUCCESS;
}

#define QUERY_PARAMETERS cl_uint name, size_t room, void *to, size_t *needed
#define ANSWER(type, ...)                                                                          \
    return answer((type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__}), room, to, needed)
#define ANSWER_TEXT(text) return answer(text, strlen(text) + 1, room, to, needed)

/* ---- The device ---- */

#define SUB_GROUPS "cl_intel_subgroups cl_intel_required_subgroup_size "
#define MATRIX_UNITS                                                                               \
    "cl_intel_subgroup_matrix_multiply_accumulate cl_intel_bfloat16_conversions "                  \
    "cl_intel_subgroup_local_block_io"

cl_int clGetPlatformIDs(cl_uint room, cl_platform_id *platforms, cl_uint *count) {
    *platforms = NULL;
    *count = 1;
    return CL_SUCCESS;
}

cl_int clGetDeviceIDs(cl_platform_id platform, cl_device_type type, cl_uint room, cl_device_id *ids,
                      cl_uint *count) {
    ids[0] = (cl_device_id)&integrated_device;
    ids[1] = (cl_device_id)&the_device;
    *count = 2;
    return CL_SUCCESS;
}

cl_int clGetDeviceInfo(cl_device_id id, QUERY_PARAMETERS) {
    USUALLY_WORKS;
    const bool plain = getenv("FAKE_PLAIN_GPU");
    switch (name) {
    case CL_DEVICE_TYPE:
        ANSWER(cl_device_type, CL_DEVICE_TYPE_GPU);
    case CL_DEVICE_AVAILABLE:
    case CL_DEVICE_COMPILER_AVAILABLE:
        ANSWER(cl_bool, id == (cl_device_id)&the_device);
    case CL_DEVICE_HOST_UNIFIED_MEMORY:
        ANSWER(cl_bool, id == (cl_device_id)&integrated_device);
    case CL_DEVICE_NAME:
        ANSWER_TEXT(id == (cl_device_id)&the_device ? "Fake Arc" : "Fake Iris");
    case CL_DEVICE_MAX_COMPUTE_UNITS:
        ANSWER(cl_uint, plain ? 1 : 96);
    case CL_DEVICE_MAX_MEM_ALLOC_SIZE:
        ANSWER(cl_ulong, (cl_ulong)fake.buffer_limit);
    case CL_DEVICE_LOCAL_MEM_SIZE:
        ANSWER(cl_ulong, 65536);
    case CL_DEVICE_MAX_WORK_GROUP_SIZE:
        ANSWER(size_t, 512);
    case SUB_GROUP_SIZES:
        ANSWER(size_t, 8, 16, 32);
    case CL_DEVICE_EXTENSIONS:
        ANSWER_TEXT(plain                         ? ""
                    : getenv("FAKE_MATRIX_UNITS") ? SUB_GROUPS MATRIX_UNITS
                                                  : SUB_GROUPS);
    case CL_DRIVER_VERSION:
        ANSWER_TEXT(fake.driver_version);
    default:
        ANSWER_TEXT("Fake");
    }
}

cl_context clCreateContext(const cl_context_properties *properties, cl_uint count,
                           const cl_device_id *ids,
                           void (*notify)(const char *, const void *, size_t, void *), void *data,
                           cl_int *error) {
    return create(__func__, NULL, 0, error);
}

/* ---- Queues and buffers, which have no bytes ---- */

cl_command_queue clCreateCommandQueue(cl_context context, cl_device_id id,
                                      cl_command_queue_properties properties, cl_int *error) {
    return create(__func__, context, 0, error);
}

cl_int clGetCommandQueueInfo(cl_command_queue queue, QUERY_PARAMETERS) {
    USUALLY_WORKS;
    if (name == CL_QUEUE_PROPERTIES)
        ANSWER(cl_command_queue_properties, 0);
    ANSWER(void *, name == CL_QUEUE_DEVICE ? (void *)&the_device : ((object *)queue)->context);
}

cl_int clFlush(cl_command_queue queue) {
    return FAILS ? CL_OUT_OF_RESOURCES : CL_SUCCESS;
}

cl_int clFinish(cl_command_queue queue) {
    return FAILS ? CL_OUT_OF_RESOURCES : CL_SUCCESS;
}

cl_mem clCreateBuffer(cl_context context, cl_mem_flags flags, size_t bytes, void *host,
                      cl_int *error) {
    obeys(bytes && bytes <= (size_t)fake.buffer_limit, "a buffer has from 1 byte to the limit");
    return create(__func__, context, bytes, error);
}

cl_int clGetMemObjectInfo(cl_mem buffer, QUERY_PARAMETERS) {
    USUALLY_WORKS;
    if (name == CL_MEM_SIZE)
        ANSWER(size_t, ((object *)buffer)->bytes);
    ANSWER(void *, ((object *)buffer)->context);
}

cl_int clSetMemObjectDestructorCallback(cl_mem buffer, void (*callback)(cl_mem, void *),
                                        void *data) {
    USUALLY_WORKS;
    ((object *)buffer)->destructor = callback;
    ((object *)buffer)->destructor_data = data;
    return CL_SUCCESS;
}

/* All work is complete as soon as it is enqueued. */
cl_int clSetEventCallback(cl_event event, cl_int when, void (*callback)(cl_event, cl_int, void *),
                          void *data) {
    USUALLY_WORKS;
    callback(event, CL_COMPLETE, data);
    return CL_SUCCESS;
}

#define EVENTS cl_uint waits, const cl_event *awaited, cl_event *event

cl_int clEnqueueWriteBuffer(cl_command_queue queue, cl_mem buffer, cl_bool blocks, size_t offset,
                            size_t bytes, const void *from, EVENTS) {
    obeys(offset + bytes <= ((object *)buffer)->bytes, "a transfer lies within its buffer");
    cl_int error = FAILS ? CL_MEM_OBJECT_ALLOCATION_FAILURE : CL_SUCCESS;
    if (event && error == CL_SUCCESS)
        *event = create(__func__, NULL, 0, &error);
    return error;
}

cl_int clEnqueueReadBuffer(cl_command_queue queue, cl_mem buffer, cl_bool blocks, size_t offset,
                           size_t bytes, void *to, EVENTS) {
    memset(to, 0, bytes);
    return clEnqueueWriteBuffer(queue, buffer, blocks, offset, bytes, to, waits, awaited, event);
}

/* ---- Programs. A binary is the driver's version. ---- */

cl_program clCreateProgramWithSource(cl_context context, cl_uint count, const char **sources,
                                     const size_t *lengths, cl_int *error) {
    object *program = create(__func__, context, 0, error);
    for (cl_uint i = 0; program && i < count; i++)
        program->sources[i] = sources[i];
    return (cl_program)program;
}

cl_program clCreateProgramWithBinary(cl_context context, cl_uint count, const cl_device_id *ids,
                                     const size_t *lengths, const unsigned char **binaries,
                                     cl_int *outcomes, cl_int *error) {
    obeys(*lengths == strlen(fake.driver_version) &&
              !memcmp(*binaries, fake.driver_version, *lengths),
          "a binary is whole, and this driver's");
    return create(__func__, context, 0, error);
}

static void dump(const object *program, const char *options, const char *folder) {
    char path[4096];
    snprintf(path, sizeof path, "%s/XXXXXX", folder);
    const int descriptor = mkstemp(path);
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, "w");
    if (!file)
        abort();
    fprintf(file, "// %s\n", options);
    for (const char *const *source = program->sources; *source; source++)
        fputs(*source, file);
    fclose(file);
}

cl_int clBuildProgram(cl_program program, cl_uint count, const cl_device_id *ids,
                      const char *options, void (*notify)(cl_program, void *), void *data) {
    USUALLY_WORKS;
    const char *folder = getenv("FAKE_PROGRAMS");
    const bool from_source = ((object *)program)->sources[0];
    fake.builds += from_source;
    if (from_source && folder)
        dump((object *)program, options, folder);
    return CL_SUCCESS;
}

cl_int clGetProgramBuildInfo(cl_program program, cl_device_id id, QUERY_PARAMETERS) {
    ANSWER_TEXT("a made-up error");
}

cl_int clGetProgramInfo(cl_program program, QUERY_PARAMETERS) {
    USUALLY_WORKS;
    const size_t bytes = strlen(fake.driver_version);
    if (name == CL_PROGRAM_DEVICES)
        ANSWER(void *, &the_device);
    if (name == CL_PROGRAM_BINARY_SIZES)
        ANSWER(size_t, bytes);
    return answer(fake.driver_version, bytes, bytes, *(void **)to, NULL);
}

/* ---- Kernels ---- */

cl_kernel clCreateKernel(cl_program program, const char *name, cl_int *error) {
    return create(__func__, NULL, 0, error);
}

cl_int clSetKernelArg(cl_kernel kernel, cl_uint index, size_t bytes, const void *value) {
    USUALLY_WORKS;
    object *k = (object *)kernel;
    k->bytes = index ? k->bytes + bytes : bytes;
    return CL_SUCCESS;
}

cl_int clEnqueueNDRangeKernel(cl_command_queue queue, cl_kernel kernel, cl_uint rank,
                              const size_t *offsets, const size_t *items, const size_t *group,
                              EVENTS) {
    USUALLY_WORKS;
    object *k = (object *)kernel;
    obeys(*items && *items <= INT32_MAX && *items % *group == 0 && *group <= 512,
          "a launch is from 1 to 2^31 items, in whole groups of up to 512");
    obeys(k->bytes <= MAX_PARAMETER_BYTES, "a kernel has up to 2 KiB of parameters");
    k->bytes -= sizeof(cl_long); /* the next launch may set only its last */
    if (++k->launches > fake.most_launches)
        fake.most_launches = k->launches;
    trace(*items + *group);
    return CL_SUCCESS;
}

/* NOLINTEND(misc-unused-parameters) */
