/* cuBLAS's matrices are column-major, so it is asked for out^T = weight x^T. */
#include "backend_cuda/ops/linear_cublas.h"

#include "core/view.h"

enum {
    /* Some of cuBLAS's kernels put the tokens on a short axis of their grid. */
    TOKENS_AT_ONCE = 1 << 19,
    /* Some also address rows in 32 bits. Rows that lie further apart than this are staged, and one
     * GEMM takes only the tokens within 2 GiB. */
    WIDEST_PITCH = 1 << 20,
};

/* A matrix whose rows have adjacent elements. */
typedef struct {
    int64_t rows;
    int64_t columns;
    int64_t pitch; /* 0 if the tensor is no such matrix */
} matrix;

/* Views a tensor [batch, time, columns] or [rows, columns] as a matrix. */
static matrix as_matrix(const lr_tensor *tensor) {
    const int last = tensor->rank - 1;
    matrix m = {1, tensor->shape[last], tensor->shape[last]};
    bool regular = view_has_dense_rows(tensor);
    for (int axis = last - 1; axis >= 0; m.rows *= tensor->shape[axis--])
        if (tensor->shape[axis] > 1 && m.rows == 1)
            m.pitch = tensor->strides[axis];
        else if (tensor->shape[axis] > 1)
            regular &= tensor->strides[axis] == capped_product(m.rows, max64(m.pitch, 0));
    if (!regular || m.pitch < m.columns || m.pitch > max64(m.columns, WIDEST_PITCH))
        m.pitch = 0;
    return m;
}

bool is_matrix(const lr_tensor *tensor) {
    return as_matrix(tensor).pitch;
}

#define CUBLAS_TRY(call)                                                                           \
    do {                                                                                           \
        const cublasStatus_t tried = (call);                                                       \
        if (tried != CUBLAS_STATUS_SUCCESS)                                                        \
            return tried;                                                                          \
    } while (0)

typedef struct {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatmulPreferenceOpaque_t wishes;
    cublasLtMatrixLayoutOpaque_t weight;
    cublasLtMatrixLayoutOpaque_t x;
    cublasLtMatrixLayoutOpaque_t out;
} product;

static cublasStatus_t describe_operation(const cublas *lt, const gemm *g, product *d) {
    const void *bias = view_start(&g->args.bias);
    const cublasLtPointerMode_t mode =
        g->factors ? CUBLASLT_POINTER_MODE_DEVICE : CUBLASLT_POINTER_MODE_HOST;
    const cublasOperation_t transposed = CUBLAS_OP_T;
    const cublasLtEpilogue_t epilogue = bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
    CUBLAS_TRY(lt->MatmulDescInit_internal(&d->operation, sizeof d->operation, CUBLAS_COMPUTE_32F,
                                           CUDA_R_32F));
    CUBLAS_TRY(lt->MatmulDescSetAttribute(&d->operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                                          sizeof transposed));
    CUBLAS_TRY(lt->MatmulDescSetAttribute(&d->operation, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue,
                                          sizeof epilogue));
    CUBLAS_TRY(lt->MatmulDescSetAttribute(&d->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                                          (const void *)&bias, sizeof bias));
    CUBLAS_TRY(lt->MatmulDescSetAttribute(&d->operation, CUBLASLT_MATMUL_DESC_POINTER_MODE, &mode,
                                          sizeof mode));

    /* Split sums are added in f32 and in a fixed order. */
    const uint32_t reduction = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    const uint64_t scratch = GEMM_SCRATCH_BYTES;
    CUBLAS_TRY(lt->MatmulPreferenceInit_internal(&d->wishes, sizeof d->wishes));
    CUBLAS_TRY(lt->MatmulPreferenceSetAttribute(
        &d->wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reduction, sizeof reduction));
    return lt->MatmulPreferenceSetAttribute(&d->wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                            &scratch, sizeof scratch);
}

static cublasStatus_t describe_operand(const cublas *lt, product *d, const lr_tensor *tensor,
                                       int64_t rows, cublasLtMatrixLayout_t layout,
                                       cublasLtMatmulPreferenceAttributes_t which) {
    static const cudaDataType types[] = {
        [LR_F32] = CUDA_R_32F, [LR_F16] = CUDA_R_16F, [LR_BF16] = CUDA_R_16BF};
    const matrix m = as_matrix(tensor);
    const uint32_t alignment = (uint32_t)view_alignment(tensor, tensor->rank - 1);
    CUBLAS_TRY(lt->MatrixLayoutInit_internal(layout, sizeof *layout, types[tensor->dtype],
                                             (uint64_t)m.columns, (uint64_t)rows, m.pitch));
    return lt->MatmulPreferenceSetAttribute(&d->wishes, which, &alignment, sizeof alignment);
}

static char *token_at(const lr_tensor *tensor, int64_t token) {
    return (char *)view_start(tensor) +
           token * as_matrix(tensor).pitch * float_bytes(tensor->dtype);
}

static int64_t tokens_in_reach(const lr_tensor *tensor) {
    const int64_t row_bytes = as_matrix(tensor).pitch * float_bytes(tensor->dtype);
    /* An empty view has no pitch. */
    return min64(INT32_MAX / max64(row_bytes, 1), TOKENS_AT_ONCE);
}

static cublasStatus_t multiply(cublas *lt, const gemm *g, int64_t first, int64_t tokens) {
    const lr_linear_args *a = &g->args;
    product d;
    if (!lt->handle)
        CUBLAS_TRY(lt->Create(&lt->handle));
    CUBLAS_TRY(describe_operation(lt, g, &d));
    CUBLAS_TRY(describe_operand(lt, &d, &a->weight, a->weight.shape[0], &d.weight,
                                CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES));
    CUBLAS_TRY(
        describe_operand(lt, &d, &a->x, tokens, &d.x, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES));
    CUBLAS_TRY(describe_operand(lt, &d, &a->out, tokens, &d.out,
                                CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES));
    CUBLAS_TRY(describe_operand(lt, &d, &a->out, tokens, &d.out,
                                CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES));

    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    CUBLAS_TRY(lt->MatmulAlgoGetHeuristic(lt->handle, &d.operation, &d.weight, &d.x, &d.out, &d.out,
                                          &d.wishes, 1, &best, &found));
    if (!found)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    const gemm_factors plain = {1, 0};
    const gemm_factors *f = g->factors ? g->factors : &plain;
    char *out = token_at(&a->out, first);
    return lt->Matmul(lt->handle, &d.operation, &f->alpha, view_start(&a->weight), &d.weight,
                      token_at(&a->x, first), &d.x, &f->beta, out, &d.out, out, &d.out, &best.algo,
                      g->scratch, GEMM_SCRATCH_BYTES, g->stream);
}

cublasStatus_t enqueue_gemm(cublas *lt, const gemm *g) {
    const int64_t tokens = as_matrix(&g->args.x).rows;
    const int64_t at_once = min64(tokens_in_reach(&g->args.x), tokens_in_reach(&g->args.out));
    for (int64_t first = 0; first < tokens; first += at_once)
        CUBLAS_TRY(multiply(lt, g, first, min64(tokens - first, at_once)));
    return CUBLAS_STATUS_SUCCESS;
}
