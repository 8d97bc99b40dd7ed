/* A small recall task, learnt by plain gradient descent through causal_conv, gated_delta and
 * rms_norm.
 *
 * A sequence lists pairs of a key and a value, and then asks for each key again. A token is
 * one-hot, and has a copy for each of q, k and v. To answer, the convolution has to learn to hand k
 * the token before. Only the filter and the norm's weight are trained. */
#include "harness.h"

#include <math.h>
#include <string.h>

enum {
    PAIRS = 4,
    SYMBOLS = 2 * PAIRS, /* the keys, then the values */
    CHANNELS = 3 * SYMBOLS,
    TAPS = 2,
    ROWS = 8,
    TOKENS = 3 * PAIRS,
    STEPS = 60,
};

static const float RATE = 0.1F;

typedef struct {
    float x[ROWS][TOKENS][CHANNELS];
    float beta[ROWS][TOKENS];
    int answer[ROWS][PAIRS];
    float filter[CHANNELS][TAPS];
    float gain[SYMBOLS];
} task;

static void shuffle(int order[PAIRS], uint32_t *seed) {
    for (int i = 0; i < PAIRS; i++) {
        *seed = *seed * 1664525 + 1013904223;
        const int other = (int)(*seed >> 16) % (i + 1);
        order[i] = i;
        order[i] = order[other];
        order[other] = i;
    }
}

static void make_task(task *t) {
    uint32_t seed = 1;
    memset(t, 0, sizeof *t);
    for (int row = 0; row < ROWS; row++) {
        int keys[PAIRS];
        int values[PAIRS];
        shuffle(keys, &seed);
        shuffle(values, &seed);
        for (int i = 0; i < PAIRS; i++) {
            t->answer[row][i] = PAIRS + values[i];
            for (int copy = 0; copy < CHANNELS; copy += SYMBOLS) {
                t->x[row][2 * i][copy + keys[i]] = 1;
                t->x[row][2 * i + 1][copy + PAIRS + values[keys[i]]] = 1;
                t->x[row][2 * PAIRS + i][copy + i] = 1;
            }
        }
        for (int i = 0; i < TOKENS; i++)
            t->beta[row][i] = 0.5F;
    }
    for (int c = 0; c < CHANNELS; c++) {
        t->filter[c][0] = 0.5F;
        t->filter[c][1] = 1;
        t->gain[c % SYMBOLS] = 1;
    }
}

/* The layers' descriptors, or their gradients. */
typedef struct {
    lr_causal_conv_args conv;
    lr_gated_delta_args delta;
    lr_rms_norm_args norm;
} layers;

static lr_tensor new_tensor(lr_context *context, int32_t rank, const int64_t *shape) {
    lr_tensor tensor;
    require_ok(lr_tensor_alloc(context, LR_F32, rank, shape, &tensor));
    return tensor;
}

/* One of q, k and v, as a view of the convolution's output. */
static lr_tensor third(const lr_tensor *mixed, int64_t index) {
    lr_tensor view = *mixed;
    view.offset += (uint64_t)index * SYMBOLS * sizeof(float);
    view.rank = 4;
    view.shape[2] = 1;
    view.shape[3] = SYMBOLS;
    view.strides[3] = 1;
    return view;
}

static layers make_layers(lr_context *context) {
    const int64_t heads[] = {ROWS, TOKENS, 1, SYMBOLS};
    layers l = {{.size = sizeof l.conv}, {.size = sizeof l.delta}, {.size = sizeof l.norm}};
    l.conv.weight = new_tensor(context, 2, (int64_t[]){CHANNELS, TAPS});
    l.conv.out = new_tensor(context, 3, (int64_t[]){ROWS, TOKENS, CHANNELS});
    l.delta.q = third(&l.conv.out, 0);
    l.delta.k = third(&l.conv.out, 1);
    l.delta.v = third(&l.conv.out, 2);
    l.delta.out = l.norm.x = new_tensor(context, 4, heads);
    l.norm.weight = new_tensor(context, 1, heads + 3);
    l.norm.out = new_tensor(context, 4, heads);
    return l;
}

static void free_layers(lr_context *context, layers *l) {
    lr_tensor *const owned[] = {&l->conv.x,    &l->conv.weight, &l->conv.out, &l->delta.beta,
                                &l->delta.out, &l->norm.weight, &l->norm.out};
    for (int i = 0; i < COUNT_OF(owned); i++)
        lr_tensor_free(context, owned[i]);
}

static void transfer(lr_context *context, const lr_tensor *tensor, void *values, bool up) {
    lr_tensor host;
    require_ok(lr_tensor_wrap(values, LR_MEMORY_HOST, LR_F32, tensor->rank, tensor->shape, &host));
    require_ok(lr_tensor_copy(context, up ? tensor : &host, up ? &host : tensor, NULL));
}

/* The mean cross-entropy of the answers. It replaces the logits by their gradient. */
static double find_loss(const task *t, float logits[ROWS][TOKENS][SYMBOLS]) {
    double loss = 0;
    for (int row = 0; row < ROWS; row++) {
        memset(logits[row], 0, 2 * PAIRS * sizeof logits[row][0]);
        for (int i = 0; i < PAIRS; i++) {
            float *own = logits[row][2 * PAIRS + i];
            double sum = 0;
            for (int s = 0; s < SYMBOLS; s++)
                sum += exp((double)own[s]);
            loss += log(sum) - own[t->answer[row][i]];
            for (int s = 0; s < SYMBOLS; s++)
                own[s] = (float)(exp((double)own[s]) / sum - (s == t->answer[row][i])) / ROWS;
        }
    }
    return loss / (ROWS * PAIRS);
}

static void descend(lr_context *context, const lr_tensor *gradient, float *values) {
    float slopes[CHANNELS * TAPS];
    transfer(context, gradient, slopes, false);
    for (int64_t i = 0; i < lr_tensor_elements(gradient); i++)
        values[i] -= RATE * slopes[i];
}

static void train(lr_context *context, double losses[STEPS]) {
    task t;
    float logits[ROWS][TOKENS][SYMBOLS];
    layers args = make_layers(context);
    layers grads = make_layers(context);
    make_task(&t);
    args.conv.x = new_tensor(context, 3, args.conv.out.shape);
    args.delta.beta = new_tensor(context, 3, args.delta.out.shape);
    args.conv.silu = args.delta.qk_l2norm = 1;
    transfer(context, &args.conv.x, t.x, true);
    transfer(context, &args.delta.beta, t.beta, true);
    for (int step = 0; step < STEPS; step++) {
        transfer(context, &args.conv.weight, t.filter, true);
        transfer(context, &args.norm.weight, t.gain, true);
        require_ok(lr_causal_conv(context, &args.conv, NULL));
        require_ok(lr_gated_delta(context, &args.delta, NULL));
        require_ok(lr_rms_norm(context, &args.norm, NULL));
        transfer(context, &args.norm.out, logits, false);
        losses[step] = find_loss(&t, logits);
        transfer(context, &grads.norm.out, logits, true);
        require_ok(lr_rms_norm_backward(context, &args.norm, &grads.norm, NULL));
        require_ok(lr_gated_delta_backward(context, &args.delta, &grads.delta, NULL));
        require_ok(lr_causal_conv_backward(context, &args.conv, &grads.conv, NULL));
        descend(context, &grads.conv.weight, (float *)t.filter);
        descend(context, &grads.norm.weight, t.gain);
    }
    free_layers(context, &args);
    free_layers(context, &grads);
}

static void learns_to_recall(void **state) {
    double got[STEPS];
    double want[STEPS];
    train(target_context(((const trial *)*state)->target), got);
    train(reference_context(), want);
    /* Guessing among the values would give log(PAIRS). */
    require((got[0] > log(PAIRS) && got[STEPS - 1] < 0.1 * log(PAIRS)) ||
            COMPLAIN("the loss went from %g to %g", got[0], got[STEPS - 1]));
    for (int step = 0; step < STEPS; step++)
        require(fabs(got[step] - want[step]) < 1e-3 * want[step] ||
                COMPLAIN("at step %d the loss is %g, but the reference's is %g", step, got[step],
                         want[step]));
}

void add_training_tests(void) {
    for (const target *t = targets; t->name; t++)
        add_test(learns_to_recall, (trial){.target = t}, "learns_to_recall");
}
