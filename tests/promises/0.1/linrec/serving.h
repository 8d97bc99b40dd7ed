/* The four headers of release 0.1 as one, without their comments. Never edited. */
#include <stdint.h>
#define LR_VERSION_MAJOR 0
#define LR_VERSION_MINOR 1
#define LR_VERSION_PATCH 0
#define LR_VERSION (LR_VERSION_MAJOR * 10000 + LR_VERSION_MINOR * 100 + LR_VERSION_PATCH)
#define LR_API __attribute__((visibility("default")))
LR_API int32_t lr_version(void);
typedef int32_t lr_status;
enum {
    LR_OK = 0,
    LR_ERROR_INVALID = 1,
    LR_ERROR_UNSUPPORTED = 2,
    LR_ERROR_UNAVAILABLE = 3,
    LR_ERROR_MEMORY = 4,
    LR_ERROR_DEVICE = 5,
    LR_ERROR_FULL = 6
};
LR_API const char *lr_last_error(void);
enum { LR_F32 = 1, LR_F16 = 2, LR_BF16 = 3, LR_I32 = 4, LR_I64 = 5, LR_BYTE = 6 };
enum { LR_MEMORY_HOST = 0, LR_MEMORY_CUDA = 1, LR_MEMORY_OPENCL = 2 };
#define LR_MAX_RANK 6
typedef struct lr_tensor {
    void *data;
    uint64_t offset;
    int32_t memory;
    int32_t dtype;
    int32_t rank;
    int32_t reserved32;
    int64_t shape[LR_MAX_RANK];
    int64_t strides[LR_MAX_RANK];
    uint64_t reserved[2];
} lr_tensor;
LR_API int32_t lr_dtype_size(int32_t dtype);
LR_API const char *lr_dtype_name(int32_t dtype);
LR_API int64_t lr_tensor_elements(const lr_tensor *tensor);
LR_API lr_status lr_tensor_wrap(void *data, int32_t memory, int32_t dtype, int32_t rank,
                                const int64_t *shape, lr_tensor *view);
LR_API lr_status lr_tensor_slice(const lr_tensor *tensor, int32_t axis, int64_t begin, int64_t end,
                                 lr_tensor *view);
LR_API lr_status lr_tensor_permute(const lr_tensor *tensor, const int32_t *order, lr_tensor *view);
typedef struct lr_device_info {
    uint64_t size;
    const char *backend;
    int32_t available;
    int32_t memory;
    char selector[32];
    char description[512];
} lr_device_info;
LR_API int32_t lr_device_count(void);
LR_API lr_status lr_device_describe(int32_t index, lr_device_info *info);
typedef struct lr_context lr_context;
enum { LR_USE_QUEUE = 1, LR_CHECK_INDICES = 2 };
typedef struct lr_context_options {
    uint64_t size;
    const char *backend;
    void *queue;
    uint32_t flags;
    int32_t threads;
} lr_context_options;
typedef struct lr_context_info {
    uint64_t size;
    const char *backend;
    const char *selector;
    const char *description;
    void *queue;
    int32_t memory;
    int32_t threads;
    int32_t vector_bits;
    int32_t reserved;
} lr_context_info;
LR_API lr_status lr_context_create(const lr_context_options *options, lr_context **context);
LR_API void lr_context_destroy(lr_context *context);
LR_API lr_status lr_context_describe(const lr_context *context, lr_context_info *info);
typedef struct lr_call {
    uint64_t size;
    void *queue;
    uint32_t flags;
    uint32_t reserved;
    lr_tensor workspace;
    lr_tensor saved;
} lr_call;
LR_API lr_status lr_synchronize(lr_context *context, const lr_call *call);
LR_API lr_status lr_tensor_alloc(lr_context *context, int32_t dtype, int32_t rank,
                                 const int64_t *shape, lr_tensor *tensor);
LR_API void lr_tensor_free(lr_context *context, lr_tensor *tensor);
LR_API lr_status lr_tensor_copy(lr_context *context, const lr_tensor *to, const lr_tensor *from,
                                const lr_call *call);
#define LR_MAX_OUTPUTS 4
typedef struct lr_query {
    uint64_t size;
    uint64_t workspace_bytes;
    uint64_t saved_bytes;
    uint64_t operations;
    uint64_t min_bytes;
    int64_t output_count;
    lr_tensor outputs[LR_MAX_OUTPUTS];
    uint64_t exponentials;
} lr_query;
typedef struct lr_op lr_op;
LR_API const lr_op *lr_op_at(int32_t index);
LR_API const lr_op *lr_op_find(const char *name);
typedef struct lr_op_info {
    uint64_t size;
    const char *name;
    uint64_t args_size;
    int32_t field_count;
    int32_t has_backward;
} lr_op_info;
enum {
    LR_FIELD_IN = 1,
    LR_FIELD_OUT = 2,
    LR_FIELD_OPTION = 4,
    LR_FIELD_OPTIONAL = 8,
    LR_FIELD_STATE = 16
};
enum {
    LR_TYPE_ACT = 1,
    LR_TYPE_ACT_OR_F32 = 2,
    LR_TYPE_FLOAT = 3,
    LR_TYPE_INDEX = 4,
    LR_TYPE_NUMBER = 5,
    LR_TYPE_FLAG = 6,
    LR_TYPE_CHOICE = 7,
    LR_TYPE_F32 = 8,
    LR_TYPE_COUNT = 9
};
enum {
    LR_VALUES_ANY = 0,
    LR_VALUES_LOG_DECAY = 1,
    LR_VALUES_FRACTION = 2,
    LR_VALUES_UNIT_ROWS = 3,
    LR_VALUES_SCALED_SUMS = 4
};
typedef struct lr_field_info {
    uint64_t size;
    const char *name;
    uint64_t offset;
    int32_t role;
    int32_t type;
    int32_t values;
    int32_t rank;
    const char *axes[LR_MAX_RANK];
    const char *const *choices;
    const char *shared_by;
} lr_field_info;
LR_API lr_status lr_op_describe(const lr_op *op, lr_op_info *info);
LR_API lr_status lr_op_field(const lr_op *op, int32_t index, lr_field_info *info);
LR_API lr_status lr_op_forward(lr_context *context, const lr_op *op, const void *args,
                               const lr_call *call);
LR_API lr_status lr_op_query(lr_context *context, const lr_op *op, const void *args,
                             lr_query *query);
LR_API lr_status lr_op_backward(lr_context *context, const lr_op *op, const void *args,
                                const void *grads, const lr_call *call);
LR_API lr_status lr_op_backward_query(lr_context *context, const lr_op *op, const void *args,
                                      const void *grads, lr_query *query);
enum { LR_ALGORITHM_AUTO = 0, LR_ALGORITHM_RECURRENT = 1, LR_ALGORITHM_CHUNKED = 2 };
typedef struct lr_gated_delta_args {
    uint64_t size;
    lr_tensor q;
    lr_tensor k;
    lr_tensor v;
    lr_tensor log_decay;
    lr_tensor beta;
    lr_tensor out;
    lr_tensor state_in;
    lr_tensor state_out;
    lr_tensor seq_offsets;
    lr_tensor slots_in;
    lr_tensor slots_out;
    float scale;
    int32_t qk_l2norm;
    int32_t algorithm;
    int32_t reserved;
} lr_gated_delta_args;
LR_API lr_status lr_gated_delta(lr_context *context, const lr_gated_delta_args *args,
                                const lr_call *call);
LR_API lr_status lr_gated_delta_query(lr_context *context, const lr_gated_delta_args *args,
                                      lr_query *query);
LR_API lr_status lr_gated_delta_backward(lr_context *context, const lr_gated_delta_args *args,
                                         const lr_gated_delta_args *grads, const lr_call *call);
LR_API lr_status lr_gated_delta_backward_query(lr_context *context, const lr_gated_delta_args *args,
                                               const lr_gated_delta_args *grads, lr_query *query);
typedef struct lr_selective_scan_args {
    uint64_t size;
    lr_tensor x;
    lr_tensor dt;
    lr_tensor A;
    lr_tensor B;
    lr_tensor C;
    lr_tensor D;
    lr_tensor z;
    lr_tensor dt_bias;
    lr_tensor out;
    lr_tensor state_in;
    lr_tensor state_out;
    lr_tensor seq_offsets;
    lr_tensor slots_in;
    lr_tensor slots_out;
    int32_t dt_softplus;
    int32_t reserved;
} lr_selective_scan_args;
LR_API lr_status lr_selective_scan(lr_context *context, const lr_selective_scan_args *args,
                                   const lr_call *call);
LR_API lr_status lr_selective_scan_query(lr_context *context, const lr_selective_scan_args *args,
                                         lr_query *query);
LR_API lr_status lr_selective_scan_backward(lr_context *context, const lr_selective_scan_args *args,
                                            const lr_selective_scan_args *grads,
                                            const lr_call *call);
LR_API lr_status lr_selective_scan_backward_query(lr_context *context,
                                                  const lr_selective_scan_args *args,
                                                  const lr_selective_scan_args *grads,
                                                  lr_query *query);
typedef struct lr_wkv4_args {
    uint64_t size;
    lr_tensor k;
    lr_tensor v;
    lr_tensor log_decay;
    lr_tensor bonus;
    lr_tensor out;
    lr_tensor state_in;
    lr_tensor state_out;
    lr_tensor seq_offsets;
    lr_tensor slots_in;
    lr_tensor slots_out;
} lr_wkv4_args;
LR_API lr_status lr_wkv4(lr_context *context, const lr_wkv4_args *args, const lr_call *call);
LR_API lr_status lr_wkv4_query(lr_context *context, const lr_wkv4_args *args, lr_query *query);
LR_API lr_status lr_wkv4_backward(lr_context *context, const lr_wkv4_args *args,
                                  const lr_wkv4_args *grads, const lr_call *call);
LR_API lr_status lr_wkv4_backward_query(lr_context *context, const lr_wkv4_args *args,
                                        const lr_wkv4_args *grads, lr_query *query);
typedef struct lr_token_shift_args {
    uint64_t size;
    lr_tensor x;
    lr_tensor prev_weight;
    lr_tensor curr_weight;
    lr_tensor out;
    lr_tensor state_in;
    lr_tensor state_out;
    lr_tensor seq_offsets;
    lr_tensor slots_in;
    lr_tensor slots_out;
} lr_token_shift_args;
LR_API lr_status lr_token_shift(lr_context *context, const lr_token_shift_args *args,
                                const lr_call *call);
LR_API lr_status lr_token_shift_query(lr_context *context, const lr_token_shift_args *args,
                                      lr_query *query);
LR_API lr_status lr_token_shift_backward(lr_context *context, const lr_token_shift_args *args,
                                         const lr_token_shift_args *grads, const lr_call *call);
LR_API lr_status lr_token_shift_backward_query(lr_context *context, const lr_token_shift_args *args,
                                               const lr_token_shift_args *grads, lr_query *query);
typedef struct lr_ssd_args {
    uint64_t size;
    lr_tensor x;
    lr_tensor dt;
    lr_tensor A;
    lr_tensor B;
    lr_tensor C;
    lr_tensor D;
    lr_tensor z;
    lr_tensor dt_bias;
    lr_tensor out;
    lr_tensor state_in;
    lr_tensor state_out;
    lr_tensor seq_offsets;
    lr_tensor slots_in;
    lr_tensor slots_out;
    int32_t dt_softplus;
    int32_t algorithm;
    float dt_min;
    float dt_max;
} lr_ssd_args;
LR_API lr_status lr_ssd(lr_context *context, const lr_ssd_args *args, const lr_call *call);
LR_API lr_status lr_ssd_query(lr_context *context, const lr_ssd_args *args, lr_query *query);
LR_API lr_status lr_ssd_backward(lr_context *context, const lr_ssd_args *args,
                                 const lr_ssd_args *grads, const lr_call *call);
LR_API lr_status lr_ssd_backward_query(lr_context *context, const lr_ssd_args *args,
                                       const lr_ssd_args *grads, lr_query *query);
typedef struct lr_causal_conv_args {
    uint64_t size;
    lr_tensor x;
    lr_tensor weight;
    lr_tensor bias;
    lr_tensor out;
    lr_tensor state_in;
    lr_tensor state_out;
    lr_tensor seq_offsets;
    lr_tensor slots_in;
    lr_tensor slots_out;
    int32_t silu;
    int32_t reserved;
} lr_causal_conv_args;
LR_API lr_status lr_causal_conv(lr_context *context, const lr_causal_conv_args *args,
                                const lr_call *call);
LR_API lr_status lr_causal_conv_query(lr_context *context, const lr_causal_conv_args *args,
                                      lr_query *query);
LR_API lr_status lr_causal_conv_backward(lr_context *context, const lr_causal_conv_args *args,
                                         const lr_causal_conv_args *grads, const lr_call *call);
LR_API lr_status lr_causal_conv_backward_query(lr_context *context, const lr_causal_conv_args *args,
                                               const lr_causal_conv_args *grads, lr_query *query);
typedef struct lr_rms_norm_args {
    uint64_t size;
    lr_tensor x;
    lr_tensor gate;
    lr_tensor weight;
    lr_tensor out;
    float eps;
    int32_t gate_first;
} lr_rms_norm_args;
LR_API lr_status lr_rms_norm(lr_context *context, const lr_rms_norm_args *args,
                             const lr_call *call);
LR_API lr_status lr_rms_norm_query(lr_context *context, const lr_rms_norm_args *args,
                                   lr_query *query);
LR_API lr_status lr_rms_norm_backward(lr_context *context, const lr_rms_norm_args *args,
                                      const lr_rms_norm_args *grads, const lr_call *call);
LR_API lr_status lr_rms_norm_backward_query(lr_context *context, const lr_rms_norm_args *args,
                                            const lr_rms_norm_args *grads, lr_query *query);
typedef struct lr_linear_args {
    uint64_t size;
    lr_tensor x;
    lr_tensor weight;
    lr_tensor bias;
    lr_tensor out;
} lr_linear_args;
LR_API lr_status lr_linear(lr_context *context, const lr_linear_args *args, const lr_call *call);
LR_API lr_status lr_linear_query(lr_context *context, const lr_linear_args *args, lr_query *query);
typedef struct lr_mamba2_args {
    uint64_t size;
    lr_tensor x;
    lr_tensor in_weight;
    lr_tensor in_bias;
    lr_tensor conv_weight;
    lr_tensor conv_bias;
    lr_tensor A;
    lr_tensor D;
    lr_tensor dt_bias;
    lr_tensor norm_weight;
    lr_tensor out_weight;
    lr_tensor out_bias;
    lr_tensor out;
    lr_tensor conv_state_in;
    lr_tensor conv_state_out;
    lr_tensor ssm_state_in;
    lr_tensor ssm_state_out;
    lr_tensor seq_offsets;
    lr_tensor slots_in;
    lr_tensor slots_out;
    int32_t groups;
    int32_t norm_groups;
    float eps;
    float dt_min;
    float dt_max;
    int32_t algorithm;
    int32_t no_silu;
    int32_t no_softplus;
} lr_mamba2_args;
LR_API lr_status lr_mamba2(lr_context *context, const lr_mamba2_args *args, const lr_call *call);
LR_API lr_status lr_mamba2_query(lr_context *context, const lr_mamba2_args *args, lr_query *query);
typedef struct lr_cache lr_cache;
typedef struct lr_cache_options {
    uint64_t size;
    int64_t slots;
    int64_t max_rows;
} lr_cache_options;
LR_API lr_status lr_cache_create(lr_context *context, const lr_cache_options *options,
                                 lr_cache **cache);
LR_API void lr_cache_destroy(lr_cache *cache);
LR_API lr_status lr_cache_add_layer(lr_cache *cache, const lr_op *op, const void *args,
                                    const int32_t *dtypes);
typedef struct lr_batch {
    uint64_t size;
    const uint64_t *ids;
    const int64_t *lengths;
    int64_t count;
    int64_t rows;
} lr_batch;
LR_API lr_status lr_cache_prepare(lr_cache *cache, const lr_batch *batch, const lr_call *call);
LR_API lr_status lr_cache_bind(const lr_cache *cache, int32_t layer, void *args);
LR_API lr_status lr_cache_release(lr_cache *cache, uint64_t id);
LR_API lr_status lr_cache_fork(lr_cache *cache, uint64_t from, uint64_t to, const lr_call *call);
LR_API lr_status lr_cache_export(const lr_cache *cache, uint64_t id, void *bytes, uint64_t capacity,
                                 const lr_call *call);
LR_API lr_status lr_cache_import(lr_cache *cache, uint64_t id, const void *bytes, uint64_t length,
                                 const lr_call *call);
LR_API int32_t lr_cache_has(const lr_cache *cache, uint64_t id);
typedef struct lr_cache_info {
    uint64_t size;
    int64_t slots;
    int64_t live;
    int64_t layers;
    uint64_t state_bytes;
} lr_cache_info;
LR_API lr_status lr_cache_describe(const lr_cache *cache, lr_cache_info *info);
LR_API lr_status lr_mamba2_shard(lr_context *context, const lr_mamba2_args *whole, int32_t rank,
                                 int32_t ranks, lr_mamba2_args *shard, const lr_call *call);
LR_API void lr_mamba2_shard_free(lr_context *context, lr_mamba2_args *shard);
