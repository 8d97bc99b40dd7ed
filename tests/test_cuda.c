/* What a CUDA host relies on: its own streams, and graphs. */
#include "harness.h"

#include <cuda_runtime_api.h>
#include <string.h>

#define require_cuda(call) assert_int_equal(call, cudaSuccess)

static void upload_indices(const placement *placed, const problem *p) {
    EACH_OPERAND (x, p) {
        const lr_tensor host = operand_view(x, x->values);
        if (x->dtype &&
            (x->info.type == LR_TYPE_INDEX || has_role(x, LR_FIELD_STATE | LR_FIELD_IN)))
            require_ok(lr_tensor_copy(placed->context, placed_view(placed, x), &host, NULL));
    }
}

/* The capture is the context's first call, so it also allocates the workspace. The graph must then
 * outlive that workspace's growth, and follow new offsets and slots. */
static void graph_replays_with_new_indices(void **state) {
    static const char *const batches[] = {
        "seq_offsets=0,1,1400,1500 slots_in=0,1,2 slots_out=0,1,2",
        "seq_offsets=5,700,702,1490 slots_in=3,-1,1 slots_out=3,0,-1",
    };
    const trial *t = *state;
    target_context(t->target);
    cudaStream_t stream;
    require_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    const lr_context_options options = {.size = sizeof options,
                                        .backend = "cuda",
                                        .queue = stream,
                                        .flags = LR_USE_QUEUE | LR_CHECK_INDICES};
    lr_context *context;
    require_ok(lr_context_create(&options, &context));

    problem p[2];
    const bool has_sequences = problem_start(p, t->table->op) && find_operand(p, "seq_offsets");
    for (int i = 0; i < 2; i++) {
        char words[256] = "time=1500 ";
        if (has_sequences)
            append(words, sizeof words, "in_place slots=4 %s", batches[i]);
        make_problem(t, words, &p[i]);
    }
    placement placed;
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    require(place(context, &p[0], (arrangement){.margin = 64}, &placed));
    require_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    require_ok(lr_op_forward(context, p->op, placed.args, NULL));
    require_refusal(lr_synchronize(context, NULL), LR_ERROR_INVALID, "captured");
    require_cuda(cudaStreamEndCapture(stream, &graph));
    require_cuda(cudaGraphInstantiate(&replay, graph, 0));

    problem larger;
    results got;
    make_problem(t, has_sequences ? "packed=6000" : "time=6000", &larger);
    require(solve(context, &larger, &got));
    results_free(&got);
    problem_free(&larger);

    for (int i = 0; i < 2; i++) {
        results want;
        upload_indices(&placed, &p[i]);
        require_cuda(cudaGraphLaunch(replay, stream));
        require(fetch_results(&placed, &got) && solve_by_reference(&p[i], &want) &&
                within_bounds(&p[i], &got, &want));
        results_free(&got);
        results_free(&want);
    }
    cudaGraphExecDestroy(replay);
    cudaGraphDestroy(graph);
    unplace(&placed);
    problem_free(&p[0]);
    problem_free(&p[1]);
    lr_context_destroy(context);
    require_cuda(cudaStreamDestroy(stream));
}

/* Handle 0 is a stream like any other, and a call's queue overrides the context's. */
static void call_runs_on_the_default_stream(void **state) {
    const trial *t = *state;
    lr_context *context = target_context(t->target);
    const lr_call call = {.size = sizeof call, .flags = LR_USE_QUEUE, .queue = NULL};
    problem p;
    placement placed;
    results got;
    results want;
    make_problem(t, "", &p);
    require(solve(context, &p, &want) && place(context, &p, (arrangement){0}, &placed));
    require_ok(run_passes(&placed, &call));
    require_cuda(cudaStreamSynchronize(NULL));
    require(fetch_results(&placed, &got) && same_bits(&p, &got, &want));
    unplace(&placed);
    results_free(&got);
    results_free(&want);
    problem_free(&p);
}

void add_cuda_tests(void) {
    const target *t = targets;
    while (strcmp(t->name, "cuda") != 0)
        t++;
    for (const case_table *const *table = case_tables; *table; table++)
        for (int32_t act = LR_F32; act <= LR_BF16; act++) {
            const trial sample = {t, *table, (*table)->samples, act, "", false};
            add_test(graph_replays_with_new_indices, sample, "%s/graph/%s", (*table)->op,
                     lr_dtype_name(act));
            add_test(call_runs_on_the_default_stream, sample, "%s/default_stream/%s", (*table)->op,
                     lr_dtype_name(act));
        }
}
