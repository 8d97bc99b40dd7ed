/* The host code of `linear`. cuBLAS multiplies by a float weight. A quantised one is streamed past
 * a few tokens by the library's own kernel, and otherwise widened for cuBLAS, panel by panel. */
#include "backend_cuda/common/copy.h"
#include "backend_cuda/ops/linear_cublas.h"
#include "backend_cuda/ops/passes.h"
#include "core/families/quantised.h"

enum { SCRATCH, BIAS, PANEL, FACTORS };

/* The streaming kernel converts the codes again for every 16 tokens. Past this many, widening them
 * once is cheaper. */
enum { MOST_STREAMED_TOKENS = 64 };

typedef enum { PLAIN, STREAMED, WIDENED } form;

static bool has_aligned_rows(const lr_tensor *tensor) {
    return view_has_dense_rows(tensor) && view_alignment(tensor, tensor->rank - 1) == 16;
}

static form choose_form(const job *j) {
    const lr_linear_args *a = &j->args.linear;
    if (!is_quantised(a->weight.dtype))
        return PLAIN;
    const bool streams = j->size.of[BATCH] * j->size.of[TIME] <= MOST_STREAMED_TOKENS &&
                         j->size.of[INPUTS] % 16 == 0 && has_aligned_rows(&a->x) &&
                         has_aligned_rows(&a->weight) &&
                         (a->weight_scale.shape[1] <= 1 || a->scale_columns % STREAM_STEP == 0);
    return streams ? STREAMED : WIDENED;
}

lr_status plan_linear(const job *j, plan *p) {
    static const char *const names[] = {"cuBLAS", "streamed codes", "widened panels, cuBLAS"};
    const form chosen = choose_form(j);
    STORE_CHOICE(p, chosen);
    p->name = names[chosen];
    TRY(cublas_open(&((cuda_device *)j->device)->cublas));
    if (chosen == STREAMED)
        return LR_OK;
    for (int i = 0; i < j->op->field_count; i++) {
        const lr_tensor *tensor = job_tensor(j, i);
        const int32_t type = j->op->fields[i].type;
        if ((type == LR_TYPE_ACT || type == LR_TYPE_ACT_OR_F32) && is_float(tensor->dtype) &&
            lr_tensor_elements(tensor) && !is_matrix(tensor))
            p->staged[0][i] = (int8_t)tensor->dtype;
    }
    const lr_tensor panel = widened_panel(j, j->act);
    p->region[SCRATCH] = plan_reserve(p, 1, GEMM_SCRATCH_BYTES);
    p->region[BIAS] = plan_reserve(p, lr_tensor_elements(&j->args.linear.bias), sizeof(float));
    p->region[PANEL] = plan_reserve(p, chosen == WIDENED, view_bytes(&panel));
    p->region[FACTORS] = plan_reserve(p, chosen == WIDENED, sizeof(gemm_factors));
    return LR_OK;
}

static quantised_weight describe_weight(const lr_linear_args *a) {
    const int32_t rows = (int32_t)a->weight.shape[0];
    const int32_t columns = (int32_t)a->weight.shape[1];
    const bool scaled = a->weight_scale.dtype;
    return (quantised_weight){
        .codes = make_view(&a->weight),
        .scale = make_view(&a->weight_scale),
        .rows = rows,
        .columns = columns,
        .block_rows = scaled ? a->scale_rows : rows,
        .block_columns = scaled ? a->scale_columns : columns,
    };
}

static cudaError_t stream_codes(const job *j) {
    const lr_linear_args *a = &j->args.linear;
    const stream_call c = {
        .weight = describe_weight(a),
        .x = make_view(&a->x),
        .bias = make_view(&a->bias),
        .out = make_view(&a->out),
        .tokens = (int32_t)(j->size.of[BATCH] * j->size.of[TIME]),
        .time = (int32_t)j->size.of[TIME],
        .multiprocessors = device_of(j)->multiprocessors,
    };
    return launch_linear_stream(&c, j->queue);
}

static cudaError_t multiply(const job *j, const plan *p, const lr_linear_args *a,
                            const gemm_factors *factors) {
    gemm g = {*a, factors, job_region(j, p, SCRATCH), j->queue};
    if (a->bias.dtype && (a->bias.dtype != a->out.dtype || !has_aligned_rows(&a->bias))) {
        g.args.bias = view_dense(LR_MEMORY_CUDA, a->out.dtype, 1, a->bias.shape);
        g.args.bias.data = job_region(j, p, BIAS);
        CUDA_TRY(launch_copy(&g.args.bias, &a->bias, j->queue));
    }
    cublas *lt = ((cuda_device *)j->device)->cublas;
    const cublasStatus_t status = enqueue_gemm(lt, &g);
    if (status == CUBLAS_STATUS_SUCCESS)
        return cudaSuccess;
    set_error("cuBLAS failed: %s", lt->GetStatusString(status));
    return CUDA_ERROR_REPORTED;
}

/* A code times its scale may be outside f16's range, so there the GEMM's alpha takes part of it. */
static cudaError_t multiply_by_panels(const job *j, const plan *p) {
    const quantised_weight w = describe_weight(&j->args.linear);
    gemm_factors *factors = j->act == LR_F16 && w.scale.data ? job_region(j, p, FACTORS) : NULL;
    if (factors)
        CUDA_TRY(launch_find_alpha(&w, factors, j->queue));
    lr_tensor panel = widened_panel(j, j->act);
    panel.data = job_region(j, p, PANEL);
    for (int64_t first = 0; first < w.rows; first += panel.shape[0]) {
        const lr_linear_args part = panel_product(j, &panel, first);
        CUDA_TRY(launch_widen(&w, first, factors, make_view(&part.weight), j->queue));
        CUDA_TRY(multiply(j, p, &part, factors));
    }
    return cudaSuccess;
}

cudaError_t enqueue_linear_forward(const job *j, const plan *p) {
    form chosen;
    LOAD_CHOICE(p, chosen);
    if (chosen == PLAIN)
        return multiply(j, p, &j->args.linear, NULL);
    return chosen == STREAMED ? stream_codes(j) : multiply_by_panels(j, p);
}
