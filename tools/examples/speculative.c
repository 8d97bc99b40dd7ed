/* A serving loop with a shared prefix and speculative decoding, on one gated-delta layer.
 *
 * The first prompt leaves a snapshot after the prefix, from which the other requests are forked.
 * Each step then verifies drafts for all requests, with a snapshot after every token, and moves the
 * last accepted one into its request's place. With the algorithm `invariant`, the tokens are
 * exactly those that each request gets alone, one at a time. */
#include <linrec/serving.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    DIM = 32, /* of the one head, and also the size of the vocabulary */
    CONV_DIM = 3 * DIM,
    PREFIX = 64,
    PROMPT = PREFIX + 5,
    LENGTH = PROMPT + 40,
    REQUESTS = 3,
    STEP = 4, /* a step has a request's newest token, and three drafts */
    PREFIX_ID = 100,
    FIRST_SNAPSHOT_ID = 200,
};

typedef struct {
    lr_context *context;
    lr_cache *cache;
    lr_gated_delta_mixer_args layer;
    lr_tensor projected; /* [1, PROMPT, 6, DIM]: q, k, v, z, a and b */
    lr_tensor out;       /* [1, PROMPT, 1, DIM] */
} model;

static void check(lr_status status) {
    if (status != LR_OK) {
        fprintf(stderr, "%s\n", lr_last_error());
        exit(1);
    }
}

/* Stands in for weights, and for the projections of a token: values from -1 to 1. */
static void make_up(float *values, int64_t count, uint32_t seed) {
    for (int64_t i = 0; i < count; i++) {
        seed = (seed ^ seed >> 15) * 2654435761U + 1;
        values[i] = (float)(seed >> 8) / (1 << 23) - 1;
    }
}

static lr_tensor on_host(const lr_tensor *like, float *values) {
    lr_tensor view;
    check(lr_tensor_wrap(values, LR_MEMORY_HOST, LR_F32, like->rank, like->shape, &view));
    return view;
}

static lr_tensor new_weight(const model *m, int64_t rows, int64_t columns, uint32_t seed) {
    float values[CONV_DIM * 4];
    lr_tensor weight;
    check(
        lr_tensor_alloc(m->context, LR_F32, columns ? 2 : 1, (int64_t[]){rows, columns}, &weight));
    make_up(values, lr_tensor_elements(&weight), seed);
    const lr_tensor host = on_host(&weight, values);
    check(lr_tensor_copy(m->context, &weight, &host, NULL));
    return weight;
}

static void open_model(model *m) {
    const lr_cache_options options = {
        .size = sizeof options, .slots = REQUESTS * (1 + STEP) + 1, .max_snapshots = STEP};
    lr_gated_delta_mixer_args *a = &m->layer;
    lr_tensor *const parts[] = {&a->q, &a->k, &a->v, &a->z, &a->a, &a->b};
    check(lr_context_create(NULL, &m->context));
    check(lr_tensor_alloc(m->context, LR_F32, 4, (int64_t[]){1, PROMPT, 6, DIM}, &m->projected));
    check(lr_tensor_alloc(m->context, LR_F32, 4, (int64_t[]){1, PROMPT, 1, DIM}, &m->out));
    *a = (lr_gated_delta_mixer_args){.size = sizeof *a,
                                     .conv_weight = new_weight(m, CONV_DIM, 4, 1000),
                                     .A_log = new_weight(m, 1, 0, 0),
                                     .dt_bias = new_weight(m, 1, 0, 0),
                                     .norm_weight = new_weight(m, DIM, 0, 2000),
                                     .out = m->out,
                                     .algorithm = LR_ALGORITHM_INVARIANT};
    for (int i = 0; i < 6; i++)
        check(lr_tensor_slice(&m->projected, 2, i, i + 1, parts[i]));
    a->a.shape[3] = a->b.shape[3] = 1;
    check(lr_cache_create(m->context, &options, &m->cache));
    check(lr_cache_add_layer(m->cache, lr_op_find("gated_delta_mixer"), a, NULL));
}

static void close_model(model *m) {
    lr_gated_delta_mixer_args *a = &m->layer;
    lr_tensor *const owned[] = {&m->projected, &m->out,     &a->conv_weight,
                                &a->A_log,     &a->dt_bias, &a->norm_weight};
    for (int i = 0; i < 6; i++)
        lr_tensor_free(m->context, owned[i]);
    lr_cache_destroy(m->cache);
    lr_context_destroy(m->context);
}

/* Runs a batch on `count` packed tokens, and predicts the token after each. */
static void predict(model *m, lr_batch batch, const int *tokens, int count, int *next) {
    static float projected[PROMPT][6 * DIM];
    static float out[PROMPT][DIM];
    const lr_tensor host_projected = on_host(&m->projected, *projected);
    const lr_tensor host_out = on_host(&m->out, *out);
    for (int t = 0; t < count; t++)
        make_up(projected[t], 6 * DIM, (uint32_t)tokens[t] + 1);
    batch.size = sizeof batch;
    check(lr_tensor_copy(m->context, &m->projected, &host_projected, NULL));
    check(lr_cache_prepare(m->cache, &batch, NULL));
    check(lr_cache_bind(m->cache, 0, &m->layer));
    check(lr_gated_delta_mixer(m->context, &m->layer, NULL));
    check(lr_tensor_copy(m->context, &host_out, &m->out, NULL));
    for (int t = 0; t < count; t++) {
        next[t] = 0;
        for (int token = 1; token < DIM; token++)
            next[t] = out[t][token] > out[t][next[t]] ? token : next[t];
    }
}

/* Runs one request on text[from] to text[to - 1], and appends the next token. */
static void extend(model *m, lr_batch batch, uint64_t id, int *text, int from, int to) {
    const int64_t length = to - from;
    int next[PROMPT] = {0};
    batch.ids = &id;
    batch.lengths = &length;
    batch.count = 1;
    predict(m, batch, text + from, to - from, next);
    text[to] = next[length - 1];
}

static void decode_plainly(model *m, int *text) {
    for (int end = PROMPT; end < LENGTH + STEP; end++)
        extend(m, (lr_batch){0}, 0, text, end == PROMPT ? 0 : end - 1, end);
    check(lr_cache_release(m->cache, 0));
}

static void read_prompts(model *m, int text[REQUESTS][LENGTH + STEP]) {
    const lr_batch with_snapshot = {.snapshot_ids = (uint64_t[STEP]){PREFIX_ID},
                                    .snapshot_tokens = (int64_t[STEP]){PREFIX}};
    extend(m, with_snapshot, 0, text[0], 0, PROMPT);
    for (int r = 1; r < REQUESTS; r++) {
        check(lr_cache_fork(m->cache, PREFIX_ID, r, NULL));
        extend(m, (lr_batch){0}, r, text[r], PREFIX, PROMPT);
    }
}

/* `newest` is the place of each request's last token, which its state has not seen. A draft model
 * would make the guesses. Returns how many requests there were to run. */
static int speculate(model *m, int text[REQUESTS][LENGTH + STEP], int *newest,
                     int guesses[REQUESTS][LENGTH + STEP]) {
    uint64_t ids[REQUESTS];
    int64_t lengths[REQUESTS];
    uint64_t snapshots[REQUESTS][STEP];
    int tokens[REQUESTS][STEP];
    int next[REQUESTS][STEP];
    int count = 0;
    for (int r = 0; r < REQUESTS; r++) {
        if (newest[r] >= LENGTH)
            continue;
        for (int i = 0; i < STEP; i++) {
            tokens[count][i] = i ? guesses[r][newest[r] + i] : text[r][newest[r]];
            snapshots[count][i] = FIRST_SNAPSHOT_ID + r * STEP + i;
        }
        ids[count] = r;
        lengths[count++] = STEP;
    }
    const lr_batch batch = {
        .ids = ids, .lengths = lengths, .count = count, .snapshot_ids = *snapshots};
    predict(m, batch, (int *)tokens, count * STEP, (int *)next);

    for (int row = 0; row < count; row++) {
        int kept = 1;
        while (kept < STEP && tokens[row][kept] == next[row][kept - 1])
            kept++;
        memcpy(&text[ids[row]][newest[ids[row]] + 1], next[row], (size_t)kept * sizeof(int));
        newest[ids[row]] += kept;
        check(lr_cache_move(m->cache, snapshots[row][kept - 1], ids[row]));
    }
    return count;
}

int main(void) {
    static int plain[REQUESTS][LENGTH + STEP];
    static int guesses[REQUESTS][LENGTH + STEP];
    static int text[REQUESTS][LENGTH + STEP];
    int newest[REQUESTS];
    model m;
    open_model(&m);
    for (int r = 0; r < REQUESTS; r++) {
        for (int t = 0; t < PROMPT; t++)
            text[r][t] = plain[r][t] = (t * t + (t < PREFIX ? 0 : 7 * r)) % DIM;
        decode_plainly(&m, plain[r]);
        for (int t = 0; t < LENGTH + STEP; t++) /* of which some are wrong */
            guesses[r][t] = plain[r][t] ^ (t % (2 * r + 3) == 0);
        newest[r] = PROMPT;
    }

    read_prompts(&m, text);
    int steps = 0;
    while (speculate(&m, text, newest, guesses))
        steps++;
    close_model(&m);

    int differing = 0;
    for (int r = 0; r < REQUESTS; r++)
        differing += memcmp(text[r], plain[r], LENGTH * sizeof(int)) != 0;
    printf("%d requests got %d tokens each in %d steps, and %d differ from plain decoding\n",
           REQUESTS, LENGTH - PROMPT, steps, differing);
    return differing != 0;
}
