/* The backward pass of linear attention on the CPU. This file divides sequences and heads into
 * tasks, and recomputes the state before each chunk with two levels of checkpoints (Chen et al.,
 * 2016, "Training Deep Nets with Sublinear Memory Cost").
 *
 * A sequence of n chunks is cut into intervals of about sqrt(n) chunks. A first pass stores the
 * state before each interval. Then the intervals are taken from the last to the first. For each, a
 * second pass stores the state before every chunk, and a third takes the gradient back through
 * them.
 *
 * Only the sizes decide which heads share a task, and therefore the order of every sum. */
#include "backend_cpu/common/partial_sums.h"
#include "backend_cpu/common/sequences.h"
#include "backend_cpu/linear_attention/backward_task.h"
#include "backend_cpu/linear_attention/keyed_chunk.h"
#include "backend_cpu/linear_attention/passes.h"
#include "backend_cpu/runtime/threads.h"

#include <math.h>

enum { BOUNDS, SCRATCH, KEY_PARTS, HEAD_SUMS };

enum {
    /* With this many columns, a task's dS stays in the second-level cache. */
    TASK_COLUMNS = 256,
    /* A sequence of up to this many chunks needs no first pass. */
    SHORTEST_INTERVAL = 8,
    /* One task adds up the shares of this many tokens. */
    FINISHED_TOKENS = 32,
};

typedef struct {
    int64_t keys;
    int64_t columns;
    int64_t task_heads;
    /* The number of tasks that share one head of q and k. */
    int64_t shares;
    int64_t interval; /* the chunks between checkpoints of the first pass */
} layout;

typedef struct {
    const job *job;
    recurrence r;
    layout layout;
    const int64_t *bounds;
    float *scratch;
    /* [tokens, key heads, shares, 2, keys], if there are several shares. */
    float *key_parts;
    float *head_sums; /* [sequences, sums_per_head, heads] */
} back_call;

static layout choose_layout(const job *j, const recurrence *r) {
    const double chunks = (double)ceil_div(j->size.of[TIME], BACK_CHUNK);
    layout l = {.keys = round_up(r->key_dim, KEY_MULTIPLE),
                .columns = round_up(r->value_dim, PANEL)};
    l.task_heads = min64(max64(TASK_COLUMNS / l.columns, 1), r->group);
    l.shares = ceil_div(r->group, l.task_heads);
    l.interval = (int64_t)fmax(ceil(sqrt(chunks)), fmin(chunks, SHORTEST_INTERVAL));
    return l;
}

static int64_t key_heads(const back_call *c) {
    return c->r.heads / c->r.group;
}

static int64_t state_floats(const back_call *c) {
    return c->layout.task_heads * c->layout.keys * c->layout.columns;
}

static int64_t token_floats(const back_call *c) {
    return c->layout.task_heads * BACK_CHUNK * c->layout.columns;
}

static int64_t spare_floats(const back_call *c) {
    return is_packed(chunk_unit(c->job, &c->r))
               ? max64(c->layout.keys, BACK_CHUNK) * c->layout.columns / 2
               : 0;
}

static int64_t keyed_floats(const back_call *c) {
    const int64_t keys = c->r.keyed ? c->layout.keys : 0;
    return keys * (KEYED_OPERANDS + 1) * BACK_CHUNK + keyed_chunk_floats(BACK_CHUNK, keys);
}

static int64_t scratch_floats(const back_call *c) {
    const int64_t interval = needs_checkpoints(&c->r) ? c->layout.interval : 0;
    return round_up(
        (2 * interval + 1) * state_floats(c) + interval * token_floats(c) +
            BACK_CHUNK * ((KEY_ARRAYS + 1) * c->layout.keys + TOKEN_ARRAYS * c->layout.columns) +
            spare_floats(c) + keyed_floats(c) + c->layout.task_heads * sums_per_head(&c->r),
        WORKSPACE_ALIGNMENT);
}

static bool has_key_parts(const back_call *c) {
    return c->layout.shares > 1 && c->r.wants_keys;
}

static bool has_head_sums(const back_call *c) {
    return c->r.grads.A.dtype || c->r.grads.dt_bias.dtype || c->r.grads.D.dtype ||
           c->r.grads.bonus.dtype;
}

lr_status FOR_ISA(attention_plan_backward)(const job *j, plan *p) {
    back_call c = {.job = j, .r = describe_recurrence(j)};
    c.layout = choose_layout(j, &c.r);
    STORE_CHOICE(p, c.layout);
    const int64_t sequences = j->size.of[SEQUENCES];
    const int64_t tasks_each = key_heads(&c) * c.layout.shares;
    p->name = "chunked";
    plan_dense_rows(j, j->act, p);
    p->region[BOUNDS] = plan_offsets(j, p);
    p->region[SCRATCH] =
        plan_reserve(p, min64(j->device->threads, capped_product(sequences, tasks_each)),
                     scratch_floats(&c) * (int64_t)sizeof(float));
    p->region[KEY_PARTS] =
        plan_reserve(p, has_key_parts(&c) ? j->size.of[BATCH] * j->size.of[TIME] : 0,
                     tasks_each * 2 * c.layout.keys * (int64_t)sizeof(float));
    p->region[HEAD_SUMS] = plan_reserve(p, has_head_sums(&c) ? sequences : 0,
                                        c.r.heads * sums_per_head(&c.r) * (int64_t)sizeof(float));
    return LR_OK;
}

/* Takes the gradient of a token's q or k back through the norm and the scale, and stores it. */
static void finish_key(const recurrence *r, bool is_k, int64_t row, int64_t t, int64_t key_head,
                       float *gradient) {
    const lr_tensor *to = is_k ? &r->grads.k : &r->grads.q;
    const int64_t keys = round_up(r->key_dim, KEY_MULTIPLE);
    const float scale = is_k ? 1 : r->scale;
    if (!to->dtype)
        return;
    if (r->l2norm) {
        float x[MAX_KEY_DIM];
        const float norm = load_key_row(r, is_k ? &r->args.k : &r->args.q, row, t, key_head, x);
        /* In a row of one element the two terms cancel, and only the epsilon is left. */
        const float along = r->key_dim == 1 ? 0 : dot_rows(x, gradient, keys) * norm * norm;
        const float outer = r->key_dim == 1 ? 1e-6F * norm * norm * norm : norm;
        for (int64_t i = 0; i < keys; i += LANES)
            vec_store(gradient + i, (vec_load(gradient + i) - vec_load(x + i) * along) * outer);
    }
    for (int64_t i = 0; i < keys; i += LANES)
        vec_scatter(element_at(to, row, t, key_head), to->dtype, i, 1, r->key_dim - i,
                    vec_load(gradient + i) * scale);
}

static float *parts_of_token(const back_call *c, int64_t number, int64_t key_head) {
    return c->key_parts +
           (number * key_heads(c) + key_head) * c->layout.shares * 2 * c->layout.keys;
}

static void store_keys(const back_call *c, const back_task *task, int64_t begin) {
    const int64_t share = task->first_head % c->r.group / c->layout.task_heads;
    const int64_t row = task->tokens.row;
    for (int64_t t = begin; t < min64(begin + BACK_CHUNK, task->tokens.end); t++)
        for (int is_k = 0; is_k < 2; is_k++) {
            float *gradient = (is_k ? task->k : task->q) + (t - begin) * c->layout.keys;
            if (c->layout.shares == 1)
                finish_key(&c->r, is_k, row, t, task->key_head, gradient);
            else
                memcpy(parts_of_token(c, row * c->job->size.of[TIME] + t, task->key_head) +
                           (2 * share + is_k) * c->layout.keys,
                       gradient, (size_t)c->layout.keys * sizeof *gradient);
        }
}

static void move_states(const back_task *task, const lr_tensor *pool, int64_t sequence,
                        float *states, bool store) {
    for (int64_t h = 0; h < task->heads; h++) {
        const matrix m = {pool->dtype ? element_at(pool, sequence, task->first_head + h, 0) : NULL,
                          pool->dtype,
                          task->r->key_dim,
                          task->r->value_dim,
                          pool->strides[2],
                          pool->strides[3]};
        if (store)
            FOR_ISA(store_panels)(&m, states + h * task->keys * task->columns, task->keys);
        else
            FOR_ISA(load_panels)(states + h * task->keys * task->columns, task->keys, &m);
    }
}

static void take_forwards(const back_task *task, int64_t begin, const float *before, float *after,
                          float *e) {
    (task->r->keyed ? FOR_ISA(keyed_forward) : FOR_ISA(chunk_forward))(task, begin, before, after,
                                                                       e);
}

static void take_backwards(const back_task *task, int64_t begin, const float *before,
                           const float *e, float *d_states) {
    (task->r->keyed ? FOR_ISA(keyed_backward) : FOR_ISA(chunk_backward))(task, begin, before, e,
                                                                         d_states);
}

/* Runs the first pass, which stops before the last interval. */
static void checkpoint_intervals(const back_call *c, const back_task *task, int64_t chunks,
                                 float *checkpoints, float *e) {
    for (int64_t chunk = 0; chunk < (chunks - 1) / c->layout.interval * c->layout.interval; chunk++)
        take_forwards(task, task->tokens.begin + chunk * BACK_CHUNK,
                      checkpoints + ceil_div(chunk, c->layout.interval) * state_floats(c),
                      checkpoints + (chunk / c->layout.interval + 1) * state_floats(c), e);
}

/* Runs the second and third passes over `chunks` chunks, from token `begin` on. */
static void run_interval(const back_call *c, const back_task *task, int64_t begin, int64_t chunks,
                         const float *checkpoint, float *states, float *e, float *d_states) {
    const bool checkpointed = needs_checkpoints(&c->r);
    for (int64_t i = 0; i < chunks && checkpointed; i++)
        take_forwards(
            task, begin + i * BACK_CHUNK, i ? states + (i - 1) * state_floats(c) : checkpoint,
            i + 1 < chunks ? states + i * state_floats(c) : NULL, e + i * token_floats(c));
    for (int64_t i = chunks - 1; i >= 0; i--) {
        const float *before = !checkpointed ? NULL
                              : i           ? states + (i - 1) * state_floats(c)
                                            : checkpoint;
        take_backwards(task, begin + i * BACK_CHUNK, before,
                       checkpointed ? e + i * token_floats(c) : NULL, d_states);
        if (c->r.wants_keys)
            store_keys(c, task, begin + i * BACK_CHUNK);
    }
}

static void list_streams(const back_call *c, const back_task *task) {
    const recurrence *r = &c->r;
    const lr_tensor *const keys[] = {&r->args.k, &r->args.q, &r->grads.k, &r->grads.q};
    const lr_tensor *const values[] = {&r->grads.out, &r->args.z, &r->grads.v, &r->grads.z};
    add_stream(task->forward_prefetch, &r->args.k, task->key_head, 0, r->key_dim);
    for (int64_t h = 0; h < task->heads; h++)
        add_stream(task->forward_prefetch, &r->args.v, task->first_head + h, 0, r->value_dim);
    for (int i = 0; i < (has_key_parts(c) ? 2 : COUNT_OF(keys)); i++)
        add_stream(task->backward_prefetch, keys[i], task->key_head, 0, r->key_dim);
    for (int i = 0; i < COUNT_OF(values); i++)
        for (int64_t h = 0; h < task->heads; h++)
            add_stream(task->backward_prefetch, values[i], task->first_head + h, 0, r->value_dim);
    for (int64_t h = 0; h < task->heads && r->keyed; h++) {
        add_keyed_streams(task->forward_prefetch, &r->args, task->first_head + h);
        add_keyed_streams(task->backward_prefetch, &r->args, task->first_head + h);
        add_keyed_streams(task->backward_prefetch, &r->grads, task->first_head + h);
    }
}

static float *take(float **scratch, int64_t floats) {
    *scratch += floats;
    return *scratch - floats;
}

static void run_task(const void *shared, int64_t index, int thread) {
    const back_call *c = shared;
    const int64_t sequence = index / c->layout.shares / key_heads(c);
    const int64_t member = index % c->layout.shares * c->layout.task_heads;
    const int64_t interval = needs_checkpoints(&c->r) ? c->layout.interval : 0;
    back_task task = {
        .r = &c->r,
        .tokens = sequence_span(c->job, c->bounds, sequence),
        .key_head = index / c->layout.shares % key_heads(c),
        .heads = min64(c->layout.task_heads, c->r.group - member),
        .keys = c->layout.keys,
        .columns = c->layout.columns,
        .unit = chunk_unit(c->job, &c->r),
    };
    task.first_head = task.key_head * c->r.group + member;
    task.forward_prefetch = &(prefetcher){.tokens = task.tokens};
    task.backward_prefetch = &(prefetcher){.tokens = task.tokens};
    list_streams(c, &task);
    float *scratch = c->scratch + thread * scratch_floats(c);
    float **const arrays[KEY_ARRAYS] = {&task.q,   &task.k,     &task.q_t,
                                        &task.k_t, &task.d_q_t, &task.d_k_t};
    for (int i = 0; i < KEY_ARRAYS; i++)
        *arrays[i] = take(&scratch, BACK_CHUNK * c->layout.keys);
    const bool packs = is_packed(task.unit);
    task.q_operand = packs ? take(&scratch, BACK_CHUNK * c->layout.keys / 2) : task.q_t;
    task.k_operand = packs ? take(&scratch, BACK_CHUNK * c->layout.keys / 2) : task.k_t;
    task.spare = take(&scratch, spare_floats(c));
    task.keyed = take(&scratch, keyed_floats(c));
    task.by_token = take(&scratch, TOKEN_ARRAYS * BACK_CHUNK * c->layout.columns);
    float *d_states = take(&scratch, state_floats(c));
    float *checkpoints = take(&scratch, interval * state_floats(c));
    float *states = take(&scratch, interval * state_floats(c));
    float *e = take(&scratch, interval * token_floats(c));
    task.sums = memset(scratch, 0, (size_t)(task.heads * sums_per_head(&c->r)) * sizeof(float));

    const int64_t chunks = ceil_div(task.tokens.end - task.tokens.begin, BACK_CHUNK);
    amx_configuration own;
    acquire_unit(task.unit, &own);
    if (interval && chunks) {
        move_states(&task, &c->r.args.state_in, sequence, checkpoints, false);
        checkpoint_intervals(c, &task, chunks, checkpoints, e);
    }
    move_states(&task, &c->r.grads.state_out, sequence, d_states, false);
    for (int64_t i = chunks ? (chunks - 1) / c->layout.interval : -1; i >= 0; i--)
        run_interval(c, &task, task.tokens.begin + i * c->layout.interval * BACK_CHUNK,
                     min64(c->layout.interval, chunks - i * c->layout.interval),
                     checkpoints + (interval ? i : 0) * state_floats(c), states, e, d_states);
    release_unit(task.unit, &own);
    move_states(&task, &c->r.grads.state_in, sequence, d_states, true);

    for (int64_t h = 0; h < task.heads && has_head_sums(c); h++)
        for (int64_t i = 0, each = sums_per_head(&c->r); i < each; i++)
            c->head_sums[(sequence * each + i) * c->r.heads + task.first_head + h] =
                task.sums[h * each + i];
}

/* Returns the range of tokens that lie within sequences, numbered through the whole batch. */
static span numbers_within(const back_call *c) {
    const int64_t *size = c->job->size.of;
    return c->job->sequences.offsets->dtype ? (span){0, c->bounds[0], c->bounds[size[SEQUENCES]]}
                                            : (span){0, 0, size[BATCH] * size[TIME]};
}

static void add_shares(const void *shared, int64_t index, int thread) {
    (void)thread;
    const back_call *c = shared;
    const int64_t time = c->job->size.of[TIME];
    const int64_t first = numbers_within(c).begin + index * FINISHED_TOKENS;
    for (int64_t number = first; number < min64(first + FINISHED_TOKENS, numbers_within(c).end);
         number++)
        for (int64_t key_head = 0; key_head < key_heads(c); key_head++) {
            const float *parts = parts_of_token(c, number, key_head);
            float sums[2 * MAX_KEY_DIM];
            memcpy(sums, parts, (size_t)(2 * c->layout.keys) * sizeof *sums);
            for (int64_t share = 1; share < c->layout.shares; share++)
                for (int64_t i = 0; i < 2 * c->layout.keys; i += LANES)
                    vec_store(sums + i, vec_load(sums + i) +
                                            vec_load(parts + share * 2 * c->layout.keys + i));
            for (int is_k = 0; is_k < 2; is_k++)
                finish_key(&c->r, is_k, number / time, number % time, key_head,
                           sums + is_k * c->layout.keys);
        }
}

/* Reduces the gradients of A, dt_bias and D over the sequences. If D has one value for each head,
 * its columns are summed first. */
static void reduce_head_sums(const back_call *c) {
    const recurrence_tensors *grads = &c->r.grads;
    const int64_t sequences = c->job->size.of[SEQUENCES];
    const int64_t heads = c->r.heads;
    const int64_t pitch = sums_per_head(&c->r) * heads;
    for (int64_t s = 0; s < sequences && grads->D.rank == 1; s++)
        for (int64_t i = heads; i < c->r.value_dim * heads; i++)
            c->head_sums[s * pitch + 2 * heads + i % heads] +=
                c->head_sums[s * pitch + 2 * heads + i];
    reduce_parameter(c->job, &grads->A, c->head_sums, sequences, pitch);
    reduce_parameter(c->job, &grads->dt_bias,
                     c->head_sums + (grads->dt_bias.rank == 2 ? 2 : 1) * heads, sequences, pitch);
    if (c->r.keyed)
        reduce_parameter(c->job, &grads->bonus, c->head_sums + (2 + c->layout.keys) * heads,
                         sequences, pitch);
    reduce_parameter(c->job, &grads->D, c->head_sums + 2 * heads, sequences, pitch);
}

lr_status FOR_ISA(attention_backward)(const job *j, const plan *p) {
    back_call c = {.job = j, .r = describe_recurrence(j)};
    LOAD_CHOICE(p, c.layout);
    int64_t *bounds = job_region(j, p, BOUNDS);
    resolve_offsets(j, bounds);
    c.bounds = bounds;
    c.scratch = job_region(j, p, SCRATCH);
    c.key_parts = job_region(j, p, KEY_PARTS);
    c.head_sums = job_region(j, p, HEAD_SUMS);
    parallel_for(j->device->threads, j->size.of[SEQUENCES] * key_heads(&c) * c.layout.shares, false,
                 run_task, &c);
    const span numbers = numbers_within(&c);
    if (has_key_parts(&c))
        parallel_for(j->device->threads, ceil_div(numbers.end - numbers.begin, FINISHED_TOKENS),
                     true, add_shares, &c);
    if (has_head_sums(&c))
        reduce_head_sums(&c);
    return LR_OK;
}
