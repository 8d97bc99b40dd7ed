/* A stream of requests through a state cache: each must get what it would get alone. */
#include "harness.h"

#include <linrec/serving.h>
#include <stdlib.h>

#define STREAM "packed=29+5+40+9+17+1+12"

enum { REQUESTS = 7, AT_ONCE = 3, LAYERS = 3, PROMPT_PIECE = 14 };

typedef struct {
    uint64_t id;
    int64_t next; /* token of the whole stream */
    int64_t end;
} request;

typedef struct {
    lr_context *context;
    lr_cache *cache;
    problem layers[LAYERS]; /* each over the whole stream, from empty states */
    results want[LAYERS];
    results got[LAYERS];
    bool chained; /* each layer's x is the last one's out */
    request active[AT_ONCE];
    int64_t lengths[AT_ONCE];
    int count;
} server;

static ptrdiff_t out_index(const problem *p) {
    return find_operand(p, "out") - p->operands;
}

/* Chained layers differ in a field, and so in every value that is drawn after it. */
static void add_layer(server *s, const trial *t, int layer) {
    static const char *const variants[LAYERS] = {"", "in_bias=none",
                                                 "conv_bias=none norm_groups=2"};
    char words[256] = STREAM " ";
    problem *p = &s->layers[layer];
    append(words, sizeof words, "%s", s->chained ? variants[layer] : "");
    make_problem(t, words, p);
    EACH_OPERAND (x, p)
        if (x->is_gradient || has_role(x, LR_FIELD_STATE))
            x->dtype = 0;
    p->trains = false;
    if (s->chained && layer)
        memcpy(p->operands->values, s->want[layer - 1].of[out_index(p)],
               (size_t)operand_elements(p->operands) * sizeof(float));
    require(solve_by_reference(p, &s->want[layer]));
    s->got[layer].of[out_index(p)] =
        allocate(operand_elements(find_operand(p, "out")), sizeof(float));

    placement outline;
    require(place_outline(s->context, p, &outline));
    require_ok(lr_cache_add_layer(s->cache, p->op, outline.args, NULL));
    unplace(&outline);
}

/* Between the whole stream's tokens and the batch's. */
static void move_tokens(const server *s, const operand *x, float *stream, float *batch,
                        bool gathers) {
    const int64_t unit = operand_elements(x) / x->shape[1];
    for (int i = 0; i < s->count; batch += s->lengths[i++] * unit) {
        float *own = stream + s->active[i].next * unit;
        memcpy(gathers ? batch : own, gathers ? own : batch,
               (size_t)(s->lengths[i] * unit) * sizeof(float));
    }
}

static void check_padding(const problem *p, const operand *out, const float *got) {
    const operand *bias = find_operand(p, "out_bias");
    const int64_t unit = operand_elements(out) / out->shape[1];
    for (int64_t i = 0; i < unit; i++)
        assert_true(got[operand_elements(out) - unit + i] ==
                    (bias ? ((const float *)bias->values)[i] : 0));
}

/* One more token than the requests have, of NaN, is padding. */
static void run_layer(server *s, int layer) {
    const problem *whole = &s->layers[layer];
    const ptrdiff_t out = out_index(whole);
    problem p = *whole;
    int64_t tokens = 1;
    for (int i = 0; i < s->count; i++)
        tokens += s->lengths[i];
    find_operand(&p, "seq_offsets")->dtype = 0;
    EACH_OPERAND (x, &p) {
        if (!has_time(x))
            continue;
        float *stream = s->chained && layer ? s->got[layer - 1].of[out] : x->values;
        x->shape[1] = tokens;
        x->values = memset(allocate(operand_elements(x), sizeof(float)), 0xff,
                           (size_t)operand_elements(x) * sizeof(float));
        if (!is_output(x))
            move_tokens(s, x, stream, x->values, true);
    }

    placement placed;
    results got;
    const lr_call call = {.size = sizeof call, .flags = LR_CHECK_INDICES};
    require(place(s->context, &p, (arrangement){0}, &placed));
    require_ok(lr_cache_bind(s->cache, layer, placed.args));
    require_ok(run_passes(&placed, &call));
    require(fetch_results(&placed, &got));
    move_tokens(s, &p.operands[out], s->got[layer].of[out], got.of[out], false);
    check_padding(&p, &p.operands[out], got.of[out]);
    results_free(&got);
    unplace(&placed);
    EACH_OPERAND (x, &p)
        if (has_time(x))
            free(x->values);
}

static void prepare(const server *s) {
    uint64_t ids[AT_ONCE];
    for (int i = 0; i < s->count; i++)
        ids[i] = s->active[i].id;
    const lr_batch batch = {.size = sizeof batch,
                            .ids = ids,
                            .lengths = s->lengths,
                            .count = s->count,
                            .rows = AT_ONCE + 1};
    require_ok(lr_cache_prepare(s->cache, &batch, NULL));
}

/* It goes on under another id and in another slot, by a fork or by way of the host. */
static void move_request(const server *s, request *r, bool forks) {
    lr_cache_info info = {.size = sizeof info};
    require_ok(lr_cache_describe(s->cache, &info));
    char *bytes = allocate((int64_t)info.state_bytes + 1, 1);
    if (forks) {
        require_ok(lr_cache_fork(s->cache, r->id, ~r->id, NULL));
    } else {
        require_ok(lr_cache_export(s->cache, r->id, bytes + 1, info.state_bytes, NULL));
        require_ok(lr_cache_import(s->cache, ~r->id, bytes + 1, info.state_bytes, NULL));
    }
    require_ok(lr_cache_release(s->cache, r->id));
    r->id = ~r->id;
    free(bytes);
}

static void take_step(server *s, int step) {
    const request first = s->active[0];
    s->active[0] = s->active[step % s->count];
    s->active[step % s->count] = first;
    for (int i = 0; i < s->count; i++) {
        const request *r = &s->active[i];
        const int64_t wanted = !lr_cache_has(s->cache, r->id) || (step + i) % 4 == 0
                                   ? PROMPT_PIECE
                                   : (step + i) % 7 != 0;
        s->lengths[i] = r->end - r->next < wanted ? r->end - r->next : wanted;
    }
    prepare(s); /* a batch that never runs */
    if (step % 2)
        move_request(s, &s->active[0], step % 4 == 1);
    prepare(s);
    for (int layer = 0; layer < LAYERS; layer++)
        run_layer(s, layer);

    int kept = 0;
    for (int i = 0; i < s->count; i++) {
        s->active[i].next += s->lengths[i];
        if (s->active[i].next < s->active[i].end)
            s->active[kept++] = s->active[i];
        else
            require_ok(lr_cache_release(s->cache, s->active[i].id));
    }
    s->count = kept;
}

static void each_request_gets_its_own_result(void **state) {
    const trial *t = *state;
    const lr_cache_options options = {.size = sizeof options, .slots = AT_ONCE + 1};
    server s = {.context = target_context(t->target), .chained = t->table->multiplies};
    require_ok(lr_cache_create(s.context, &options, &s.cache));
    for (int layer = 0; layer < LAYERS; layer++)
        add_layer(&s, t, layer);

    const int64_t *offsets = find_operand(s.layers, "seq_offsets")->values;
    for (int step = 0, arrived = 0; arrived < REQUESTS || s.count; step++) {
        if (arrived < REQUESTS && s.count < AT_ONCE) {
            s.active[s.count++] = (request){UINT64_C(0x9e3779b97f4a7c15) * arrived,
                                            offsets[arrived], offsets[arrived + 1]};
            arrived++;
        }
        take_step(&s, step);
    }
    for (int layer = 0; layer < LAYERS; layer++) {
        require(within_bounds(&s.layers[layer], &s.got[layer], &s.want[layer]));
        results_free(&s.got[layer]);
        results_free(&s.want[layer]);
        problem_free(&s.layers[layer]);
    }
    lr_cache_destroy(s.cache);
}

void add_serving_tests(void) {
    for (const case_table *const *table = case_tables; *table; table++) {
        problem p;
        problem_start(&p, (*table)->op);
        for (const target *t = targets; t->name && find_operand(&p, "seq_offsets"); t++)
            add_test(each_request_gets_its_own_result,
                     (trial){t, *table, (*table)->samples, LR_F32, "", false}, "%s/served",
                     (*table)->op);
    }
}
