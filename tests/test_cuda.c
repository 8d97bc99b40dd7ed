/* What a CUDA host relies on: its own streams, and graphs. */
#include "harness.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <linrec/serving.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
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
 * outlive that workspace's growth, and follow the second batch's indices. */
static void replay_batches(const trial *t, const char *const batches[2]) {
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
    for (int i = 0; i < 2; i++) {
        char words[256] = "time=1500 ";
        if (has_sequences(t->table))
            append(words, sizeof words, "in_place slots=8 %s", batches[i]);
        make_problem(t, words, &p[i]);
    }
    placement placed;
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    require(place(context, &p[0], (arrangement){.margin = 64}, &placed));
    require_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    require_ok(run_passes(&placed, NULL));
    require_refusal(lr_synchronize(context, NULL), LR_ERROR_INVALID, "captured");
    require_cuda(cudaStreamEndCapture(stream, &graph));
    require_cuda(cudaGraphInstantiate(&replay, graph, 0));

    problem larger;
    results got;
    make_problem(t, has_sequences(t->table) ? "packed=6000" : "time=6000", &larger);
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

#define FIRST "seq_offsets=0,1,1400,1500 slots_in=0,1,2 slots_out=0,1,2 "
#define SECOND "seq_offsets=5,700,702,1490 slots_in=3,-1,1 slots_out=3,0,-1 "

static void graph_replays_with_new_indices(void **state) {
    replay_batches(*state, (const char *[]){FIRST, SECOND});
}

static void graph_replays_with_new_snapshots(void **state) {
    replay_batches(*state, (const char *[]){FIRST "snapshot_slots=3,4/5,6/-1,7",
                                            SECOND "snapshot_slots=-1,-1/2,4/1,7"});
    replay_batches(*state,
                   (const char *[]){FIRST "snapshot_slots=3/5/7 snapshot_tokens=1/1000/0",
                                    SECOND "snapshot_slots=2/4/1 snapshot_tokens=64/1/788"});
    replay_batches(
        *state, (const char *[]){
                    "packed=2+1+2 slots_in=0,1,2 slots_out=-1,-1,-1 snapshot_slots=0,3/1,4/2,5",
                    "packed=1+2+2 slots_in=7,-1,2 slots_out=6,-1,-1 snapshot_slots=-1,3/1,4/5,2"});
}

static void a_mixer_step_takes_two_launches(void **state) {
    static const char *const steps[] = {
        "batch=3 time=1 shuffled", "packed=3x1+0 shuffled",
        "packed=4+1+3 drafts=4 spare_columns=3 history_start=0,1,2"};
    lr_context *context = new_context(((const trial *)*state)->target, 0);
    lr_context_info info = {.size = sizeof info};
    require_ok(lr_context_describe(context, &info));
    for (int i = 0; i < COUNT_OF(steps); i++) {
        char words[256] =
            "gated_delta_mixer bf16 width=4 key_heads=2 share=2 key_dim=128 value_dim=128 ";
        problem p;
        placement placed;
        cudaGraph_t graph;
        size_t nodes;
        append(words, sizeof words, "%s", steps[i]);
        require(problem_from_words(&p, words, false) &&
                place(context, &p, (arrangement){0}, &placed));
        require_cuda(cudaStreamBeginCapture(info.queue, cudaStreamCaptureModeGlobal));
        require_ok(run_passes(&placed, NULL));
        require_cuda(cudaStreamEndCapture(info.queue, &graph));
        require_cuda(cudaGraphGetNodes(graph, NULL, &nodes));
        assert_int_equal(nodes, 2);
        cudaGraphDestroy(graph);
        unplace(&placed);
        problem_free(&p);
    }
    lr_context_destroy(context);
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

#define LAYER "mamba2 bf16 out_bias model_dim=64 heads=4 head_dim=32 groups=2 state_dim=64 width=4 "

enum { MODEL_DIM = 64, ROWS = 3, REQUEST_TOKENS = 4, REQUESTS = 5, ARRIVAL_STEPS = 2 };

/* Request r arrives at step r * ARRIVAL_STEPS, and brings a token to each step until it is done. */
static void replay_step(const placement *placed, lr_cache *cache, cudaGraphExec_t replay,
                        cudaStream_t stream, int step, const float *all_x, float *all_out) {
    const problem *p = placed->problem;
    uint64_t ids[ROWS];
    int64_t tokens[ROWS];
    float x[ROWS][MODEL_DIM] = {{0}};
    lr_batch batch = {.size = sizeof batch, .ids = ids, .rows = ROWS};
    for (int r = REQUESTS - 1; r >= 0; r--) {
        const int age = step - r * ARRIVAL_STEPS;
        if (age == REQUEST_TOKENS)
            require_ok(lr_cache_release(cache, r));
        if (age < 0 || age >= REQUEST_TOKENS)
            continue;
        ids[batch.count] = r;
        tokens[batch.count] = r * REQUEST_TOKENS + age;
        memcpy(x[batch.count], all_x + tokens[batch.count] * MODEL_DIM, sizeof *x);
        batch.count++;
    }
    results got;
    const lr_tensor host = operand_view(p->operands, x);
    require_ok(lr_cache_prepare(cache, &batch, NULL));
    require_ok(lr_tensor_copy(placed->context, placed_view(placed, p->operands), &host, NULL));
    require_cuda(cudaGraphLaunch(replay, stream));
    require(fetch_results(placed, &got));
    for (int64_t row = 0; row < batch.count; row++)
        memcpy(all_out + tokens[row] * MODEL_DIM,
               got.of[find_operand(p, "out") - p->operands] + row * MODEL_DIM, sizeof *x);
    results_free(&got);
}

/* The graph is captured on a batch of padding, before any request has come. */
static void decode_graph_serves_new_requests(void **state) {
    lr_context *context = new_context(((const trial *)*state)->target, 0);
    lr_context_info info = {.size = sizeof info};
    problem all;
    problem step;
    placement placed;
    results want;
    results got = {0};
    require_ok(lr_context_describe(context, &info));
    require(problem_from_words(&all, LAYER "batch=5 time=4", false) &&
            solve_by_reference(&all, &want));
    step = all;
    EACH_OPERAND (x, &step)
        if (has_time(x))
            memcpy(x->shape, (int64_t[]){ROWS, 1}, 2 * sizeof(int64_t));
    require(place(context, &step, (arrangement){0}, &placed));

    lr_cache *cache;
    const lr_cache_options options = {.size = sizeof options, .slots = 3};
    const lr_batch padding = {.size = sizeof padding, .rows = ROWS};
    require_ok(lr_cache_create(context, &options, &cache));
    require_ok(lr_cache_add_layer(cache, all.op, placed.args, NULL));
    require_ok(lr_cache_prepare(cache, &padding, NULL));
    require_ok(lr_cache_bind(cache, 0, placed.args));
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    require_cuda(cudaStreamBeginCapture(info.queue, cudaStreamCaptureModeGlobal));
    require_ok(lr_mamba2(context, placed.args, NULL));
    require_refusal(lr_cache_prepare(cache, &padding, NULL), LR_ERROR_INVALID, "being captured");
    require_cuda(cudaStreamEndCapture(info.queue, &graph));
    require_cuda(cudaGraphInstantiate(&replay, graph, 0));

    const operand *out = find_operand(&all, "out");
    float *served = got.of[out - all.operands] = allocate(operand_elements(out), sizeof(float));
    for (int at = 0; at < REQUESTS * ARRIVAL_STEPS + REQUEST_TOKENS; at++)
        replay_step(&placed, cache, replay, info.queue, at, all.operands->values, served);
    require(within_bounds(&all, &got, &want));
    cudaGraphExecDestroy(replay);
    cudaGraphDestroy(graph);
    lr_cache_destroy(cache);
    unplace(&placed);
    results_free(&got);
    results_free(&want);
    problem_free(&all);
    lr_context_destroy(context);
}

/* A filter whose output is the token before, on two rows of one token. */
typedef struct {
    lr_context *context;
    cudaStream_t stream;
    problem problem;
    placement placed;
    cudaGraph_t graph;
    cudaGraphExec_t replay;
} delay;

static void set_up_delay(const trial *t, const char *more_words, delay *d) {
    char words[128] = "causal_conv batch=2 time=1 channels=1 width=2 x=5:5 ";
    lr_context_info info = {.size = sizeof info};
    append(words, sizeof words, "%s", more_words);
    d->context = new_context(t->target, 0);
    require_ok(lr_context_describe(d->context, &info));
    d->stream = info.queue;
    require(problem_from_words(&d->problem, words, false));
    memcpy(find_operand(&d->problem, "weight")->values, (float[]){1, 0}, 2 * sizeof(float));
    require(place(d->context, &d->problem, (arrangement){0}, &d->placed));
}

static void capture_delay(delay *d) {
    require_cuda(cudaStreamBeginCapture(d->stream, cudaStreamCaptureModeGlobal));
    require_ok(run_passes(&d->placed, NULL));
    require_cuda(cudaStreamEndCapture(d->stream, &d->graph));
    require_cuda(cudaGraphInstantiate(&d->replay, d->graph, 0));
}

static void expect_replay(const delay *d, float first, float second) {
    results got;
    require_cuda(cudaGraphLaunch(d->replay, d->stream));
    require(fetch_results(&d->placed, &got));
    assert_memory_equal(got.of[find_operand(&d->problem, "out") - d->problem.operands],
                        ((float[]){first, second}), 2 * sizeof(float));
    results_free(&got);
}

static void tear_down_delay(delay *d) {
    cudaGraphExecDestroy(d->replay);
    cudaGraphDestroy(d->graph);
    unplace(&d->placed);
    problem_free(&d->problem);
    lr_context_destroy(d->context);
}

/* The caller waits by its own means, so it is the next call that tells. */
static void each_replay_reports_its_bad_index(void **state) {
    delay d;
    set_up_delay(*state, "in_place slots_in=0,2 slots_out=0,1", &d);
    capture_delay(&d);
    for (int round = 0; round < 2; round++) {
        require_cuda(cudaGraphLaunch(d.replay, d.stream));
        require_cuda(cudaStreamSynchronize(d.stream));
        require_refusal(run_passes(&d.placed, NULL), LR_ERROR_INVALID, "slots_in[1] was past");
        require_ok(lr_synchronize(d.context, NULL));
    }
    tear_down_delay(&d);
}

static void CUDART_CB await_release(void *released) {
    while (!atomic_load((atomic_bool *)released))
        sched_yield();
}

/* While the stream is held up, a call that waited for it would never return. */
static void a_replay_reaches_no_newcomer_and_prepare_never_waits(void **state) {
    delay d;
    lr_cache *cache;
    const lr_cache_options options = {.size = sizeof options, .slots = 2};
    lr_batch batch = {.size = sizeof batch, .ids = (uint64_t[]){1, 2}, .count = 2};
    set_up_delay(*state, "", &d);
    require_ok(lr_cache_create(d.context, &options, &cache));
    require_ok(lr_cache_add_layer(cache, d.problem.op, d.placed.args, NULL));
    require_ok(lr_cache_prepare(cache, &batch, NULL));
    require_ok(lr_cache_bind(cache, 0, d.placed.args));
    capture_delay(&d);
    expect_replay(&d, 0, 0);
    require_ok(lr_cache_release(cache, 2));
    require_ok(lr_cache_fork(cache, 1, 3, NULL));
    expect_replay(&d, 5, 0);

    atomic_bool released = false;
    require_ok(lr_cache_release(cache, 1));
    require_cuda(cudaLaunchHostFunc(d.stream, await_release, &released));
    batch.ids = (uint64_t[]){4, 3};
    const lr_status status = lr_cache_prepare(cache, &batch, NULL);
    atomic_store(&released, true);
    require_ok(status);
    expect_replay(&d, 0, 5);
    lr_cache_destroy(cache);
    tear_down_delay(&d);
}

/* A backward pass over 2^36 repeats of one token needs terabytes of checkpoints. */
static void a_failed_allocation_spoils_nothing(void **state) {
    const trial *t = *state;
    lr_context *context = target_context(t->target);
    problem p;
    placement placed;
    require(problem_from_words(&p, "wkv4 time=1 channels=64 grad.k=none grad.v=none", true) &&
            place(context, &p, (arrangement){0}, &placed));
    EACH_OPERAND (x, &p)
        if (has_time(x)) {
            placed_view(&placed, x)->shape[1] = INT64_C(1) << 36;
            placed_view(&placed, x)->strides[1] = 0;
        }
    require_refusal(lr_op_backward(context, p.op, placed.args, placed.grads, NULL), LR_ERROR_MEMORY,
                    "wkv4: workspace: CUDA failed to allocate");
    unplace(&placed);
    check_against_reference(context, &p);
    problem_free(&p);
}

static void only_products_need_cublas(void **state) {
    lr_context *context = new_context(((const trial *)*state)->target, 0);
    setenv("LINREC_CUBLAS", "/no/such/libcublasLt.so", 1);
    for (const case_table *const *table = case_tables; *table; table++) {
        problem p;
        placement placed;
        make_problem(&(trial){NULL, *table, (*table)->samples, LR_F32, "", false}, "", &p);
        require(place(context, &p, (arrangement){0}, &placed));
        if ((*table)->multiplies)
            require_refusal(run_passes(&placed, NULL), LR_ERROR_UNAVAILABLE,
                            "needs cuBLAS, which did not load (/no/such/");
        else
            require_ok(run_passes(&placed, NULL));
        unplace(&placed);
        problem_free(&p);
    }
    unsetenv("LINREC_CUBLAS");
    lr_context_destroy(context);
}

typedef struct {
    lr_context *context;
    const problem *problem;
    results got;
    bool solved;
    void *current; /* the thread's CUDA context afterwards */
} thread_work;

static void *solve_on_a_new_thread(void *argument) {
    thread_work *work = argument;
    int (*get_current)(void **) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxGetCurrent");
    lr_device_info info = {.size = sizeof info};
    work->solved = lr_device_describe(0, &info) == LR_OK &&
                   solve(work->context, work->problem, &work->got) && !get_current(&work->current);
    return NULL;
}

static void a_thread_without_a_context_gets_none(void **state) {
    const trial *t = *state;
    problem p;
    results want;
    pthread_t thread;
    thread_work work = {.context = target_context(t->target), .problem = &p};
    make_problem(t, "time=100", &p);
    assert_int_equal(pthread_create(&thread, NULL, solve_on_a_new_thread, &work), 0);
    pthread_join(thread, NULL);
    assert_true(work.solved && solve(work.context, &p, &want));
    assert_null(work.current);
    require(same_bits(&p, &work.got, &want));
    results_free(&work.got);
    results_free(&want);
    problem_free(&p);
}

void add_cuda_tests(void) {
    const target *t = target_named("cuda");
    add_test(decode_graph_serves_new_requests, (trial){.target = t}, "cache/decode_graph");
    add_test(a_replay_reaches_no_newcomer_and_prepare_never_waits, (trial){.target = t},
             "cache/replay");
    add_test(a_mixer_step_takes_two_launches, (trial){.target = t},
             "gated_delta_mixer/two_launches");
    add_test(each_replay_reports_its_bad_index, (trial){.target = t}, "api/replay_with_bad_index");
    add_test(a_failed_allocation_spoils_nothing, (trial){.target = t}, "api/failed_allocation");
    add_test(only_products_need_cublas, (trial){.target = t}, "api/only_products_need_cublas");
    for (const case_table *const *table = case_tables; *table; table++)
        for (int32_t act = LR_F32; act <= LR_BF16; act++) {
            const trial sample = {t, *table, (*table)->samples, act, "", false};
            add_test(graph_replays_with_new_indices, sample, "%s/graph/%s", (*table)->op,
                     lr_dtype_name(act));
            if (has_sequences(*table))
                add_test(graph_replays_with_new_snapshots, sample, "%s/graph/snapshots/%s",
                         (*table)->op, lr_dtype_name(act));
            add_test(a_thread_without_a_context_gets_none, sample, "%s/new_thread/%s", (*table)->op,
                     lr_dtype_name(act));
            add_test(call_runs_on_the_default_stream, sample, "%s/default_stream/%s", (*table)->op,
                     lr_dtype_name(act));
        }
}
