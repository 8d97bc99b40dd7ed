/* linrec: recurrent kernels on CUDA, OpenCL and the CPU.
 *
 * This header has errors, contexts, tensors, calls and queries. The ops are in <linrec/ops.h>.
 *
 * Every struct but lr_tensor starts with `size`. Set that to sizeof the struct, and zero whatever
 * you do not set: structs grow at the end, and zero in a new field means the old behaviour. */
#ifndef LINREC_LINREC_H
#define LINREC_LINREC_H

#include <stdint.h>

#define LR_VERSION_MAJOR 0
#define LR_VERSION_MINOR 2
#define LR_VERSION_PATCH 0
#define LR_VERSION (LR_VERSION_MAJOR * 10000 + LR_VERSION_MINOR * 100 + LR_VERSION_PATCH)

#if defined(_WIN32) && defined(LINREC_BUILDING)
#define LR_API __declspec(dllexport)
#elif defined(_WIN32)
#define LR_API
#else
#define LR_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* The LR_VERSION of the library that is loaded. */
LR_API int32_t lr_version(void);

/* ---- Errors ---- */

typedef int32_t lr_status;
enum {
    LR_OK = 0,
    LR_ERROR_INVALID = 1,     /* an argument breaks the contract */
    LR_ERROR_UNSUPPORTED = 2, /* a valid request is past a limit of the library or the device */
    LR_ERROR_UNAVAILABLE = 3, /* the backend, device or cuBLAS is not on this machine */
    LR_ERROR_MEMORY = 4,      /* an allocation failed */
    LR_ERROR_DEVICE = 5,      /* the device or its driver failed; outputs may be half written */
    LR_ERROR_FULL = 6         /* a state cache has too few free slots */
};

/* Why this thread's last failed call failed. The text lasts until the thread's next failure. */
LR_API const char *lr_last_error(void);

/* ---- Tensors ---- */

/* Element types. 0 marks an absent tensor. */
enum { LR_F32 = 1, LR_F16 = 2, LR_BF16 = 3, LR_I32 = 4, LR_I64 = 5, LR_BYTE = 6 };

/* The types of quantised weights. FP8 is the E4M3 without infinities, whose largest value is 448.
 */
enum { LR_F8_E4M3 = 7, LR_I8 = 8 };

/* What `data` is: a host pointer, a CUDA device pointer or a cl_mem. */
enum { LR_MEMORY_HOST = 0, LR_MEMORY_CUDA = 1, LR_MEMORY_OPENCL = 2 };

#define LR_MAX_RANK 6

/* A borrowed view. It owns nothing, and its size never changes. */
typedef struct lr_tensor {
    void *data;      /* may be null when there are no elements */
    uint64_t offset; /* bytes from `data` to element [0, ..., 0] */
    int32_t memory;  /* LR_MEMORY_* */
    int32_t dtype;   /* LR_F32, ...; 0: absent */
    int32_t rank;
    int32_t reserved32; /* zero */
    int64_t shape[LR_MAX_RANK];
    int64_t strides[LR_MAX_RANK]; /* in elements; ignored on an axis of extent 1 */
    uint64_t reserved[2];         /* zero */
} lr_tensor;

/* Bytes in one element, and the type's name ("bf16"); 0 and NULL for an unknown type. */
LR_API int32_t lr_dtype_size(int32_t dtype);
LR_API const char *lr_dtype_name(int32_t dtype);

/* The product of the extents; 0 for an absent tensor. */
LR_API int64_t lr_tensor_elements(const lr_tensor *tensor);

/* A dense row-major view of the caller's memory. */
LR_API lr_status lr_tensor_wrap(void *data, int32_t memory, int32_t dtype, int32_t rank,
                                const int64_t *shape, lr_tensor *view);

/* The view of indices [begin, end) along one axis. `view` may be `tensor`. */
LR_API lr_status lr_tensor_slice(const lr_tensor *tensor, int32_t axis, int64_t begin, int64_t end,
                                 lr_tensor *view);

/* The view whose axis i is the tensor's axis order[i]. `view` may be `tensor`. */
LR_API lr_status lr_tensor_permute(const lr_tensor *tensor, const int32_t *order, lr_tensor *view);

/* ---- Devices and contexts ---- */

typedef struct lr_device_info {
    uint64_t size;
    const char *backend;   /* "cuda", "opencl", "cpu" or "reference"; static */
    int32_t available;     /* 0: `description` says why not, and what to install */
    int32_t memory;        /* the LR_MEMORY_* of its tensors */
    char selector[32];     /* what LINREC_BACKEND calls it: "cuda:0" */
    char description[512]; /* "NVIDIA H100 80GB HBM3, sm_90" */
} lr_device_info;

/* Lists every device of every backend. A backend with no device has one unavailable entry. */
LR_API int32_t lr_device_count(void);
LR_API lr_status lr_device_describe(int32_t index, lr_device_info *info);

/* One device, one queue and one workspace. Use a context from one thread at a time; different
 * contexts are independent. */
typedef struct lr_context lr_context;

/* Flags of lr_context_options and lr_call. */
enum {
    /* `queue` is set. It takes a flag because handle 0 is a real CUDA stream. */
    LR_USE_QUEUE = 1,
    /* Read a device's offsets and slots back and refuse bad ones, as LINREC_CHECK=1 does. This
     * waits for the queue, and is skipped while a CUDA graph is being captured. Indices in host
     * memory are always checked. */
    LR_CHECK_INDICES = 2,
    /* For an op's lr_call: make every check of the descriptor, overlap included, and stop there.
     * No tensor is read or written, so the addresses need not be real. */
    LR_VALIDATE_ONLY = 4
};

typedef struct lr_context_options {
    uint64_t size;
    const char *backend; /* auto, cuda[:N], opencl[:N], cpu or reference; NULL: LINREC_BACKEND */
    void *queue;         /* a cudaStream_t or in-order cl_command_queue to adopt; needs `backend` */
    uint32_t flags;
    int32_t threads; /* the most CPU threads to use; 0: OpenMP's default */
} lr_context_options;

typedef struct lr_context_info {
    uint64_t size;
    const char *backend;     /* the three strings live as long as the context */
    const char *selector;    /* as in lr_device_info */
    const char *description; /* as in lr_device_info */
    void *queue;             /* the cudaStream_t or cl_command_queue; NULL on the host */
    int32_t memory;          /* the LR_MEMORY_* that its ops take */
    int32_t threads;         /* CPU threads that an op may use; 0 on a GPU backend */
    int32_t vector_bits;     /* the width of the cpu backend's vectors; 0 elsewhere */
    int32_t reserved;
} lr_context_info;

/* `options` may be NULL. A backend that is named but missing is an error, never a fallback. */
LR_API lr_status lr_context_create(const lr_context_options *options, lr_context **context);

/* Frees the context and its workspace, so graphs captured with that workspace end here too. An
 * adopted queue stays the caller's. NULL is allowed. */
LR_API void lr_context_destroy(lr_context *context);

LR_API lr_status lr_context_describe(const lr_context *context, lr_context_info *info);

/* ---- Calls ---- */

/* Where one call runs. Every function that takes one also takes NULL. */
typedef struct lr_call {
    uint64_t size;
    void *queue; /* with LR_USE_QUEUE: a queue of the context's device, in place of its own */
    uint32_t flags;
    uint32_t reserved;
    lr_tensor workspace; /* dense scratch memory; with it the call allocates nothing */
    /* Optional and opaque: lr_query.saved_bytes, dense and aligned to 16. Forward fills it, and
     * backward then need not recompute it. It holds for one build, device and set of views. */
    lr_tensor saved;
} lr_call;

/* Waits for the call's queue. Ops return once their work is enqueued. */
LR_API lr_status lr_synchronize(lr_context *context, const lr_call *call);

/* Allocates a dense, uninitialised tensor in the context's memory. */
LR_API lr_status lr_tensor_alloc(lr_context *context, int32_t dtype, int32_t rank,
                                 const int64_t *shape, lr_tensor *tensor);

/* Frees what lr_tensor_alloc made and marks the handle absent. An absent handle is allowed. */
LR_API void lr_tensor_free(lr_context *context, lr_tensor *tensor);

/* Copies between views of one shape with any strides, converting among the float types (to nearest
 * even) or the index types. Other types are not converted. Each side is on the host or in the
 * context's memory. A copy within the device is enqueued; one that involves the host is complete on
 * return. */
LR_API lr_status lr_tensor_copy(lr_context *context, const lr_tensor *to, const lr_tensor *from,
                                const lr_call *call);

#define LR_MAX_OUTPUTS 4

/* What a call would need and do. A query takes the real descriptor, in which outputs may be absent
 * and `data` null, and reads no tensor. That of a backward call lists no outputs. */
typedef struct lr_query {
    uint64_t size;
    uint64_t workspace_bytes; /* also serves any smaller batch, time or number of sequences */
    uint64_t saved_bytes;     /* a backward call that has `saved` needs this much less workspace */
    uint64_t operations; /* floating-point operations of the plain recurrence; an FMA counts 2 */
    uint64_t min_bytes;  /* each input read once and each output written once */
    int64_t output_count;
    lr_tensor outputs[LR_MAX_OUTPUTS]; /* dense and without data, in the descriptor's order */
    uint64_t exponentials;             /* of the state's decays, where these bound the speed */
} lr_query;

#ifdef __cplusplus
}
#endif
#endif
