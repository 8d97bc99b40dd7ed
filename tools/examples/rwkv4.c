/* A whole RWKV-4 text generator on the public API. The library does the matrix products and the
 * recurrence, on the device that LINREC_BACKEND names; the layer norms and elementwise steps are
 * the host loops below. The command's safetensors reader loads the checkpoint. */
#include "safetensors.h"

#include <getopt.h>
#include <linrec/ops.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char USAGE[] =
    "usage: example_rwkv4 [options] MODEL.safetensors PROMPT\n"
    "The prompt is text for a model of 256 tokens, and otherwise token ids: \"510 3158\".\n"
    "  --tokens N      how many to generate, greedily (32)\n"
    "  --dtype TYPE    of the weights and activations: f32, f16 or bf16 (f32)\n"
    "  --one-by-one    feeds the prompt a token at a time, instead of in one call\n"
    "  --logits        prints the logits after the prompt, instead of generating\n";

enum { BYTE_VOCABULARY = 256 };

typedef struct {
    float *weight;
    float *bias;
} norm;

/* Arrays of floats are on the host, and tensors on the device. */
typedef struct {
    norm ln1, ln2;
    struct {
        float *mix_k, *mix_v, *mix_r;
        lr_tensor key, value, receptance, output, log_decay, bonus;
        float *last; /* its input at the token before */
        lr_tensor state;
    } att;
    struct {
        float *mix_k, *mix_r;
        lr_tensor key, value, receptance;
        float *last;
    } ffn;
} block;

typedef struct {
    lr_context *context;
    int32_t dtype;
    int64_t vocabulary;
    int64_t channels;
    int64_t widest; /* of the activations */
    int layers;
    float *embedding;
    norm ln0, ln_out;
    block *blocks;
    lr_tensor head;
    lr_tensor buffers[3]; /* each for `widest` elements a token, in f32 */
} model;

/* The model lasts as long as the program, which ends when anything fails. */
static void require(bool condition) {
    if (!condition) {
        fprintf(stderr, "example_rwkv4: %s\n", complaint());
        exit(1);
    }
}

static float *floats(int64_t count) {
    return allocate(count, sizeof(float));
}

static lr_tensor on_host(float *values, const lr_tensor *like) {
    lr_tensor view;
    require(ok(lr_tensor_wrap(values, LR_MEMORY_HOST, LR_F32, like->rank, like->shape, &view)));
    return view;
}

static void upload(const model *m, const lr_tensor *to, float *values) {
    const lr_tensor from = on_host(values, to);
    require(ok(lr_tensor_copy(m->context, to, &from, NULL)));
}

static void download(const model *m, float *values, const lr_tensor *from) {
    const lr_tensor to = on_host(values, from);
    require(ok(lr_tensor_copy(m->context, &to, from, NULL)));
}

/* Takes `values` over. */
static lr_tensor to_device(const model *m, int32_t dtype, int32_t rank, const int64_t *shape,
                           float *values) {
    lr_tensor tensor;
    require(ok(lr_tensor_alloc(m->context, dtype, rank, shape, &tensor)));
    upload(m, &tensor, values);
    free(values);
    return tensor;
}

/* ---- Loading ---- */

typedef struct {
    model *model;
    tensor_file file;
    bool from_transformers;
    char prefix[32]; /* of the names */
} loader;

/* The parts of a name that transformers spells differently from RWKV-LM. */
static const char *const SPELLINGS[][2] = {
    {"blocks", "rwkv.blocks"},
    {"emb", "rwkv.embeddings"},
    {"ln_out", "rwkv.ln_out"},
    {"ln0", "pre_ln"},
    {"att", "attention"},
    {"ffn", "feed_forward"},
    {"time_mix_k", "time_mix_key"},
    {"time_mix_v", "time_mix_value"},
    {"time_mix_r", "time_mix_receptance"},
};

/* Gives the file's name for what RWKV-LM calls the prefix and `name`. */
static void spell(const loader *l, const char *name, char *spelt, size_t capacity) {
    char whole[96] = "";
    char *rest;
    append(whole, sizeof whole, "%s%s", l->prefix, name);
    for (const char *part = strtok_r(whole, ".", &rest); part; part = strtok_r(NULL, ".", &rest)) {
        for (int i = 0; i < COUNT_OF(SPELLINGS) && l->from_transformers; i++)
            part = strcmp(part, SPELLINGS[i][0]) ? part : SPELLINGS[i][1];
        append(spelt, capacity, "%s%s", *spelt ? "." : "", part);
    }
}

static const cJSON *find_tensor(const loader *l, const char *name) {
    return cJSON_GetObjectItemCaseSensitive(l->file.header, name);
}

/* A matrix [rows, columns], or with one row a vector in any rank. A size of 0 takes the file's. */
static lr_tensor read_tensor(const loader *l, const char *name, int64_t rows, int64_t columns) {
    char full[96] = "";
    spell(l, name, full, sizeof full);
    const cJSON *entry = find_tensor(l, full);
    require(entry || COMPLAIN("the model has no tensor %s; it needs a whole RWKV-4 in one file, as "
                              "RWKV-LM or transformers names it",
                              full));
    lr_tensor t;
    require(tensor_file_read(&l->file, entry, l->model->context, &t, NULL) ||
            COMPLAIN("%s: %s", full, complaint()));
    const int64_t width = t.rank ? t.shape[t.rank - 1] : 1;
    const int64_t height = width ? lr_tensor_elements(&t) / width : 0;
    require((t.dtype == LR_F32 && height && (!rows || height == rows) &&
             (!columns || width == columns)) ||
            COMPLAIN("%s has %lld rows of %lld, which does not fit the other tensors, or it is not "
                     "of floats",
                     full, (long long)height, (long long)width));
    t.shape[0] = height;
    t.shape[1] = width;
    return t;
}

static float *read_vector(const loader *l, const char *name) {
    return read_tensor(l, name, 1, l->model->channels).data;
}

static lr_tensor read_matrix(const loader *l, const char *name, int64_t outputs, int64_t inputs) {
    const lr_tensor t = read_tensor(l, name, outputs, inputs);
    if (t.shape[0] > l->model->widest)
        l->model->widest = t.shape[0];
    return to_device(l->model, l->model->dtype, 2, t.shape, t.data);
}

static void load_block(const loader *l, block *b) {
    const model *m = l->model;
    const int64_t c = m->channels;
    b->ln1 = (norm){read_vector(l, "ln1.weight"), read_vector(l, "ln1.bias")};
    b->att.mix_k = read_vector(l, "att.time_mix_k");
    b->att.mix_v = read_vector(l, "att.time_mix_v");
    b->att.mix_r = read_vector(l, "att.time_mix_r");
    b->att.key = read_matrix(l, "att.key.weight", c, c);
    b->att.value = read_matrix(l, "att.value.weight", c, c);
    b->att.receptance = read_matrix(l, "att.receptance.weight", c, c);
    b->att.output = read_matrix(l, "att.output.weight", c, c);
    b->att.bonus = to_device(m, LR_F32, 1, &c, read_vector(l, "att.time_first"));
    float *decay = read_vector(l, "att.time_decay");
    for (int64_t i = 0; i < c; i++)
        decay[i] = -expf(decay[i]);
    b->att.log_decay = to_device(m, LR_F32, 1, &c, decay);
    b->att.state = to_device(m, LR_F32, 3, (int64_t[]){1, 3, c}, floats(3 * c)); /* zeros: empty */
    b->att.last = floats(c);

    b->ln2 = (norm){read_vector(l, "ln2.weight"), read_vector(l, "ln2.bias")};
    b->ffn.mix_k = read_vector(l, "ffn.time_mix_k");
    b->ffn.mix_r = read_vector(l, "ffn.time_mix_r");
    b->ffn.key = read_matrix(l, "ffn.key.weight", 0, c);
    b->ffn.value = read_matrix(l, "ffn.value.weight", c, b->ffn.key.shape[0]);
    b->ffn.receptance = read_matrix(l, "ffn.receptance.weight", c, c);
    b->ffn.last = floats(c);
}

static void load_model(const char *path, model *m) {
    loader l = {.model = m};
    require(tensor_file_open(path, &l.file) || COMPLAIN("%s: %s", path, complaint()));
    l.from_transformers = find_tensor(&l, "rwkv.embeddings.weight");
    const lr_tensor embedding = read_tensor(&l, "emb.weight", 0, 0);
    m->embedding = embedding.data;
    m->vocabulary = embedding.shape[0];
    m->channels = embedding.shape[1];
    m->ln0 = (norm){read_vector(&l, "blocks.0.ln0.weight"), read_vector(&l, "blocks.0.ln0.bias")};
    m->ln_out = (norm){read_vector(&l, "ln_out.weight"), read_vector(&l, "ln_out.bias")};
    /* transformers does not save a head that is tied to the embedding. */
    const bool tied = l.from_transformers && !find_tensor(&l, "head.weight");
    m->head = read_matrix(&l, tied ? "emb.weight" : "head.weight", m->vocabulary, m->channels);
    m->widest = 0; /* only the last token meets the head */

    const cJSON *entry;
    cJSON_ArrayForEach(entry, l.file.header) {
        const char *number = strstr(entry->string, "blocks.");
        const long index = number ? strtol(number + strlen("blocks."), NULL, 10) : -1;
        if (index >= m->layers && index < cJSON_GetArraySize(l.file.header))
            m->layers = (int)index + 1;
    }
    m->blocks = allocate(m->layers, sizeof *m->blocks);
    for (int i = 0; i < m->layers; i++) {
        snprintf(l.prefix, sizeof l.prefix, "blocks.%d.", i);
        load_block(&l, &m->blocks[i]);
    }
    tensor_file_close(&l.file);
}

/* ---- The model ---- */

/* [1, tokens, width], in one of the device's buffers. */
static lr_tensor activation(const model *m, int buffer, int32_t dtype, int64_t tokens,
                            int64_t width) {
    lr_tensor view;
    const lr_tensor *whole = &m->buffers[buffer];
    require(ok(lr_tensor_wrap(whole->data, whole->memory, dtype, 3, (int64_t[]){1, tokens, width},
                              &view)));
    return view;
}

/* x weight^T, from the host into buffer 1 or 2. */
static lr_tensor multiply(const model *m, float *x, int64_t tokens, const lr_tensor *weight,
                          int buffer) {
    const lr_linear_args args = {
        .size = sizeof args,
        .x = activation(m, 0, m->dtype, tokens, weight->shape[1]),
        .weight = *weight,
        .out = activation(m, buffer, LR_F32, tokens, weight->shape[0]),
    };
    upload(m, &args.x, x);
    require(ok(lr_linear(m->context, &args, NULL)));
    return args.out;
}

/* The same, back to the host. `out` may be x. */
static void project(const model *m, float *out, float *x, int64_t tokens, const lr_tensor *weight) {
    const lr_tensor product = multiply(m, x, tokens, weight, 1);
    download(m, out, &product);
}

static void layer_norm(float *out, const float *x, int64_t tokens, int64_t c, norm n) {
    for (; tokens > 0; tokens--, x += c, out += c) {
        double mean = 0;
        double variance = 0;
        for (int64_t i = 0; i < c; i++)
            mean += x[i] / (double)c;
        for (int64_t i = 0; i < c; i++)
            variance += (x[i] - mean) * (x[i] - mean) / (double)c;
        for (int64_t i = 0; i < c; i++)
            out[i] = (float)((x[i] - mean) / sqrt(variance + 1e-5)) * n.weight[i] + n.bias[i];
    }
}

static float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

/* Host arrays [tokens, channels]; `a` has room for the widest. */
typedef struct {
    int64_t tokens;
    float *x; /* the residual stream */
    float *normed;
    float *a;
    float *b;
} stream;

/* Each normed token blended with the one before it. */
static float *blend(float *out, const model *m, const stream *s, const float *last,
                    const float *mix) {
    const int64_t c = m->channels;
    for (int64_t i = 0; i < s->tokens * c; i++)
        out[i] =
            s->normed[i] * mix[i % c] + (i < c ? last[i] : s->normed[i - c]) * (1 - mix[i % c]);
    return out;
}

static void mix_time(const model *m, const block *b, const stream *s) {
    const int64_t c = m->channels;
    const int64_t tokens = s->tokens;
    layer_norm(s->normed, s->x, tokens, c, b->ln1);
    lr_wkv4_args wkv = {.size = sizeof wkv,
                        .log_decay = b->att.log_decay,
                        .bonus = b->att.bonus,
                        .state_in = b->att.state,
                        .state_out = b->att.state};
    wkv.k = multiply(m, blend(s->a, m, s, b->att.last, b->att.mix_k), tokens, &b->att.key, 1);
    wkv.v = multiply(m, blend(s->a, m, s, b->att.last, b->att.mix_v), tokens, &b->att.value, 2);
    wkv.out = activation(m, 0, LR_F32, tokens, c);
    require(ok(lr_wkv4(m->context, &wkv, NULL)));
    download(m, s->a, &wkv.out);

    project(m, s->b, blend(s->b, m, s, b->att.last, b->att.mix_r), tokens, &b->att.receptance);
    for (int64_t i = 0; i < tokens * c; i++)
        s->a[i] *= sigmoid(s->b[i]);
    project(m, s->a, s->a, tokens, &b->att.output);
    for (int64_t i = 0; i < tokens * c; i++)
        s->x[i] += s->a[i];
    memcpy(b->att.last, s->normed + (tokens - 1) * c, (size_t)c * sizeof(float));
}

static void mix_channels(const model *m, const block *b, const stream *s) {
    const int64_t c = m->channels;
    const int64_t tokens = s->tokens;
    layer_norm(s->normed, s->x, tokens, c, b->ln2);
    project(m, s->a, blend(s->a, m, s, b->ffn.last, b->ffn.mix_k), tokens, &b->ffn.key);
    for (int64_t i = 0; i < tokens * b->ffn.key.shape[0]; i++)
        s->a[i] = s->a[i] > 0 ? s->a[i] * s->a[i] : 0;
    project(m, s->a, s->a, tokens, &b->ffn.value);
    project(m, s->b, blend(s->b, m, s, b->ffn.last, b->ffn.mix_r), tokens, &b->ffn.receptance);
    for (int64_t i = 0; i < tokens * c; i++)
        s->x[i] += s->a[i] * sigmoid(s->b[i]);
    memcpy(b->ffn.last, s->normed + (tokens - 1) * c, (size_t)c * sizeof(float));
}

/* Advances the state over some tokens, and gives the logits after the last. */
static void feed(const model *m, const int64_t *ids, int64_t tokens, float *logits) {
    const int64_t c = m->channels;
    const stream s = {tokens, floats(tokens * c), floats(tokens * c), floats(tokens * m->widest),
                      floats(tokens * c)};
    for (int64_t t = 0; t < tokens; t++)
        layer_norm(s.x + t * c, m->embedding + ids[t] * c, 1, c, m->ln0);
    for (int i = 0; i < m->layers; i++) {
        mix_time(m, &m->blocks[i], &s);
        mix_channels(m, &m->blocks[i], &s);
    }
    layer_norm(s.normed, s.x + (tokens - 1) * c, 1, c, m->ln_out);
    project(m, logits, s.normed, 1, &m->head);
    free(s.x);
    free(s.normed);
    free(s.a);
    free(s.b);
}

/* ---- The program ---- */

static int64_t read_prompt(const model *m, char *text, int64_t *ids) {
    int64_t count = 0;
    char *rest;
    if (m->vocabulary == BYTE_VOCABULARY) {
        for (; text[count]; count++)
            ids[count] = (unsigned char)text[count];
    } else {
        for (char *word = strtok_r(text, " ,[]\t\r\n", &rest); word;
             word = strtok_r(NULL, " ,[]\t\r\n", &rest), count++)
            require((parse_integer(word, &ids[count]) && ids[count] >= 0 &&
                     ids[count] < m->vocabulary) ||
                    COMPLAIN("the prompt has \"%s\", but this model takes token ids from 0 to %lld",
                             word, (long long)m->vocabulary - 1));
    }
    require(count || COMPLAIN("the prompt is empty"));
    return count;
}

static void generate(const model *m, float *logits, int64_t count) {
    for (int64_t n = 0; n < count; n++) {
        int64_t best = 0;
        for (int64_t id = 0; id < m->vocabulary; id++) {
            require(isfinite(logits[id]) ||
                    COMPLAIN("the logits are not finite in %s", lr_dtype_name(m->dtype)));
            best = logits[id] > logits[best] ? id : best;
        }
        if (m->vocabulary == BYTE_VOCABULARY)
            putchar((int)best);
        else
            printf("%s%lld", n ? " " : "", (long long)best);
        fflush(stdout);
        if (n + 1 < count)
            feed(m, &best, 1, logits);
    }
    putchar('\n');
}

int main(int argc, char **argv) {
    static const struct option flags[] = {
        {"tokens", required_argument, NULL, 'n'}, {"dtype", required_argument, NULL, 'd'},
        {"one-by-one", no_argument, NULL, 'o'},   {"logits", no_argument, NULL, 'l'},
        {"help", no_argument, NULL, 'h'},         {0}};
    static model m = {.dtype = LR_F32};
    int64_t wanted = 32;
    bool one_by_one = false;
    bool prints_logits = false;
    int flag;
    while ((flag = getopt_long(argc, argv, "h", flags, NULL)) != -1 && flag != '?' && flag != 'h') {
        if (flag == 'n')
            require((parse_integer(optarg, &wanted) && wanted >= 0) ||
                    COMPLAIN("--tokens is \"%s\", but must be a whole number", optarg));
        if (flag == 'd')
            require((m.dtype = parse_float_type(optarg)) ||
                    COMPLAIN("--dtype is \"%s\", but must be f32, f16 or bf16", optarg));
        one_by_one |= flag == 'o';
        prints_logits |= flag == 'l';
    }
    if (flag != -1 || argc - optind != 2) {
        fputs(USAGE, flag == 'h' ? stdout : stderr);
        return flag == 'h' ? 0 : 2;
    }

    require(ok(lr_context_create(NULL, &m.context)));
    load_model(argv[optind], &m);
    int64_t *ids = allocate((int64_t)strlen(argv[optind + 1]), sizeof *ids);
    const int64_t tokens = read_prompt(&m, argv[optind + 1], ids);
    const int64_t room = tokens * m.widest + m.vocabulary;
    for (int i = 0; i < COUNT_OF(m.buffers); i++)
        require(ok(lr_tensor_alloc(m.context, LR_F32, 1, &room, &m.buffers[i])));

    float *logits = floats(m.vocabulary);
    const int64_t at_once = one_by_one ? 1 : tokens;
    for (int64_t t = 0; t < tokens; t += at_once)
        feed(&m, ids + t, at_once, logits);
    for (int64_t id = 0; prints_logits && id < m.vocabulary; id++)
        printf("%.9g\n", logits[id]);
    if (!prints_logits)
        generate(&m, logits, wanted);
    free(logits);
    free(ids);
    return 0;
}
