/* A Mamba-2 layer, tensor parallel under MPI:
 *
 *     mpirun -n 2 build/example_tensor_parallel
 *
 * Each rank shards the layer, keeps its own part of every request's state, and adds its output to
 * the others'. Rank 0 also runs the whole layer, and compares. The norm has one group, as in
 * Granite 4, so each token's sum of squares goes with `out` in the same all-reduce. The library
 * itself knows nothing of MPI. */
#include <linrec/serving.h>
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MODEL_DIM = 96,
    HEADS = 8,
    HEAD_DIM = 16,
    GROUPS = 1,
    STATE_DIM = 32,
    INNER = HEADS * HEAD_DIM,
    CONV_DIM = INNER + 2 * GROUPS * STATE_DIM,
    MAX_TOKENS = 64,
    ROW = MODEL_DIM + 1, /* a token's out, and then its squares */
    REQUESTS = 2,
};

static void check(lr_status status) {
    if (status != LR_OK) {
        fprintf(stderr, "%s\n", lr_last_error());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

/* Stands in for a checkpoint: the same values on every rank, on the host. `columns` is 0 for a
 * vector. */
static lr_tensor made_up(int64_t rows, int64_t columns, float low, float high) {
    static float values[1 << 17];
    static int64_t used;
    static uint32_t random = 1;
    lr_tensor view;
    check(lr_tensor_wrap(values + used, LR_MEMORY_HOST, LR_F32, columns ? 2 : 1,
                         (int64_t[]){rows, columns}, &view));
    for (const int64_t end = used + lr_tensor_elements(&view); used < end; used++) {
        random = random * 1664525 + 1013904223;
        values[used] = low + (high - low) * (float)(random >> 8) / (1 << 24);
    }
    return view;
}

/* What an engine keeps for a layer on one rank. */
typedef struct {
    int ranks;
    lr_mamba2_args layer;
    lr_cache *cache;
    lr_tensor x;
    lr_tensor rows; /* [1, MAX_TOKENS, ROW] */
} part;

static void bind_tokens(part *p, int64_t tokens) {
    lr_tensor rows;
    check(lr_tensor_slice(&p->x, 1, 0, tokens, &p->layer.x));
    check(lr_tensor_slice(&p->rows, 1, 0, tokens, &rows));
    check(lr_tensor_slice(&rows, 2, 0, MODEL_DIM, &p->layer.out));
    if (p->layer.norm_ranks) {
        check(lr_tensor_slice(&rows, 2, MODEL_DIM, ROW, &p->layer.squares));
        p->layer.squares.rank = 2;
    }
}

static part open_part(lr_context *context, const lr_mamba2_args *whole, int rank, int ranks) {
    part p = {.ranks = ranks, .layer.size = sizeof p.layer};
    check(lr_mamba2_shard(context, whole, rank, ranks, &p.layer, NULL));
    check(lr_tensor_alloc(context, LR_F32, 3, (int64_t[]){1, MAX_TOKENS, MODEL_DIM}, &p.x));
    check(lr_tensor_alloc(context, LR_F32, 3, (int64_t[]){1, MAX_TOKENS, ROW}, &p.rows));
    bind_tokens(&p, MAX_TOKENS);
    const lr_cache_options options = {.size = sizeof options, .slots = REQUESTS};
    check(lr_cache_create(context, &options, &p.cache));
    check(lr_cache_add_layer(p.cache, lr_op_find("mamba2"), &p.layer, NULL));
    return p;
}

static void close_part(lr_context *context, part *p) {
    lr_cache_destroy(p->cache);
    lr_mamba2_shard_free(context, &p->layer);
    lr_tensor_free(context, &p->x);
    lr_tensor_free(context, &p->rows);
}

/* An engine would give the device's own buffer to NCCL, or to an MPI that knows its memory. */
static void all_reduce(lr_context *context, const part *p, int64_t tokens) {
    static float values[MAX_TOKENS * ROW];
    lr_tensor rows;
    lr_tensor host;
    check(lr_tensor_slice(&p->rows, 1, 0, tokens, &rows));
    check(lr_tensor_wrap(values, LR_MEMORY_HOST, LR_F32, 3, rows.shape, &host));
    check(lr_tensor_copy(context, &host, &rows, NULL));
    MPI_Allreduce(MPI_IN_PLACE, values, (int)tokens * ROW, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    check(lr_tensor_copy(context, &rows, &host, NULL));
}

/* x and out are [tokens, MODEL_DIM] on the host. */
static void run_part(lr_context *context, part *p, const lr_batch *batch, int64_t tokens, float *x,
                     float *out) {
    lr_tensor host;
    bind_tokens(p, tokens);
    check(lr_tensor_wrap(x, LR_MEMORY_HOST, LR_F32, 3, p->layer.x.shape, &host));
    check(lr_tensor_copy(context, &p->layer.x, &host, NULL));
    check(lr_cache_prepare(p->cache, batch, NULL));
    check(lr_cache_bind(p->cache, 0, &p->layer));
    check(lr_mamba2(context, &p->layer, NULL));
    if (p->ranks > 1)
        all_reduce(context, p, tokens);
    check(lr_mamba2_finish(context, &p->layer, NULL));
    host.data = out;
    check(lr_tensor_copy(context, &host, &p->layer.out, NULL));
}

int main(int argc, char **argv) {
    int rank;
    int ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    lr_context *context;
    check(lr_context_create(NULL, &context));

    lr_mamba2_args layer = {.size = sizeof layer, .groups = GROUPS};
    layer.in_weight = made_up(INNER + CONV_DIM + HEADS, MODEL_DIM, -0.2F, 0.2F);
    layer.conv_weight = made_up(CONV_DIM, 4, -0.5F, 0.5F);
    layer.conv_bias = made_up(CONV_DIM, 0, -0.5F, 0.5F);
    layer.A = made_up(HEADS, 0, -0.1F, 0);
    layer.D = made_up(HEADS, 0, 0, 1);
    layer.dt_bias = made_up(HEADS, 0, -2, 0);
    layer.norm_weight = made_up(INNER, 0, 0.5F, 1.5F);
    layer.out_weight = made_up(MODEL_DIM, INNER, -0.2F, 0.2F);
    layer.out_bias = made_up(MODEL_DIM, 0, -1, 1);
    part own = open_part(context, &layer, rank, ranks);
    part whole = rank == 0 ? open_part(context, &layer, 0, 1) : (part){0};

    /* Two prompts, a continued prompt beside a decode step, and two decode steps. */
    static const uint64_t ids[REQUESTS] = {7001, 42};
    static const int64_t steps[][REQUESTS] = {{37, 20}, {1, 15}, {1, 1}};
    static float sum[MAX_TOKENS * MODEL_DIM];
    static float alone[MAX_TOKENS * MODEL_DIM];
    double wrong = 0;
    double size = 0;
    for (size_t step = 0; step < sizeof steps / sizeof *steps; step++) {
        const lr_batch batch = {
            .size = sizeof batch, .ids = ids, .lengths = steps[step], .count = REQUESTS};
        const int64_t tokens = steps[step][0] + steps[step][1];
        float *x = made_up(tokens, MODEL_DIM, -1, 1).data;
        run_part(context, &own, &batch, tokens, x, sum);
        if (rank)
            continue;
        run_part(context, &whole, &batch, tokens, x, alone);
        for (int64_t i = 0; i < tokens * MODEL_DIM; i++) {
            wrong += (sum[i] - alone[i]) * (sum[i] - alone[i]);
            size += alone[i] * alone[i];
        }
    }
    if (rank == 0)
        printf("%d ranks differ from one by %.1e\n", ranks, sqrt(wrong / size));

    close_part(context, &own);
    close_part(context, &whole);
    lr_context_destroy(context);
    MPI_Finalize();
    return rank || sqrt(wrong / size) <= 2e-5 ? 0 : 1;
}
