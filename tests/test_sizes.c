/* Sizes at which an index could wrap, a tile could be cut wrongly, or a product could overflow. */
#define _DEFAULT_SOURCE /* NOLINT(bugprone-reserved-identifier): for MAP_NORESERVE */
#include "harness.h"

#include <stdlib.h>
#include <sys/mman.h>

/* ---- Offsets past 32 bits ---- */

/* The operands share one buffer. Their strides along one axis are multiples of PERIOD bytes, and
 * each has its own part of a period. */
enum { PERIOD = 1 << 22 };

typedef struct {
    const char *words;
    const char *pool_words; /* for an op that has sequences */
    int axis;               /* of the tensors that have time */
    bool pools;             /* their slots are spread too */
} spreading;

static const spreading spreadings[] = {
    {"time=513", "seq_offsets=none", 1, false},
    {"time=40", "packed=35+1+4", 1, false},
    {"time=3", "seq_offsets=none", 1, false},
    {"batch=3 time=70", "seq_offsets=none", 0, true},
    {"batch=3 time=70 time-fastest", "seq_offsets=none", 0, true},
    {"time=70 time-fastest", "seq_offsets=none", 2, false},
    {"batch=3 time=1", "seq_offsets=none shuffled", 0, true},
    {NULL, "packed=70+1+2 shuffled", 0, true},
};

/* The view in the shared buffer, from `*used` on, or an absent one if the operand stays. */
static lr_tensor spread_view(const lr_tensor *dense, int axis, int64_t last_bytes, int64_t *used) {
    if (dense->shape[axis] < 2)
        return (lr_tensor){0};
    const int64_t size = lr_dtype_size(dense->dtype);
    const int64_t steps = dense->shape[axis] - 1;
    lr_tensor view = *dense;
    for (int other = 0; other < view.rank; other++) /* close the gap that the axis leaves */
        if (other != axis && view.strides[other] > dense->strides[axis])
            view.strides[other] /= dense->shape[axis];
    view.strides[axis] = (last_bytes + steps * PERIOD - 1) / (steps * PERIOD) * PERIOD / size;
    view.offset = (uint64_t)*used;
    *used += (lr_tensor_elements(dense) / dense->shape[axis] * size + 255) / 256 * 256;
    assert_in_range(*used, 0, PERIOD);
    return view;
}

/* Only the pages that are touched are ever backed. Skips the test past an OpenCL device's limit. */
static lr_tensor map_span(lr_context *context, int32_t memory, int64_t bytes) {
    lr_tensor span = {0};
    if (memory == LR_MEMORY_HOST) {
        span.data = mmap(NULL, (size_t)bytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        assert_ptr_not_equal(span.data, MAP_FAILED);
        return span;
    }
    const lr_status status = lr_tensor_alloc(context, LR_BYTE, 1, &bytes, &span);
    require(status == LR_ERROR_UNSUPPORTED || ok(status));
    return span;
}

/* Moves the operands so that the last index along the axis lies `elements` activations on. */
static bool run_spread(lr_context *context, const problem *p, const spreading *how,
                       int64_t elements, results *got) {
    placement placed;
    lr_tensor views[MAX_OPERANDS] = {0};
    int64_t used = 0;
    int64_t bytes = PERIOD;
    require(place(context, p, (arrangement){0}, &placed));
    EACH_OPERAND (x, p) {
        const int axis = has_time(x) ? how->axis : 0;
        lr_tensor *view = &views[x - p->operands];
        if (p->in_place && has_role(x, LR_FIELD_STATE | LR_FIELD_OUT))
            *view = view[-1];
        else if (has_time(x) || (how->pools && is_pool(x)))
            *view =
                spread_view(placed_view(&placed, x), axis, elements * lr_dtype_size(p->act), &used);
        const int64_t last =
            (view->shape[axis] - 1) * view->strides[axis] * lr_dtype_size(view->dtype);
        bytes = last + PERIOD > bytes ? last + PERIOD : bytes;
    }
    const int32_t memory = placed.buffers->memory;
    lr_tensor span = map_span(context, memory, bytes);
    EACH_OPERAND (x, p) {
        lr_tensor *view = &views[x - p->operands];
        view->data = span.data;
        if (span.data && view->dtype) {
            require_ok(lr_tensor_copy(context, view, placed_view(&placed, x), NULL));
            *placed_view(&placed, x) = *view;
        }
    }
    const bool fits = span.data;
    require(!fits || (ok(run_passes(&placed, NULL)) && fetch_results(&placed, got)));
    if (memory == LR_MEMORY_HOST)
        munmap(span.data, (size_t)bytes);
    lr_tensor_free(context, &span);
    unplace(&placed);
    return fits;
}

static void check_offsets_past(const trial *t, int64_t elements) {
    lr_context *context = target_context(t->target);
    for (const spreading *how = spreadings; how < spreadings + COUNT_OF(spreadings); how++) {
        char words[256] = "";
        if (!how->words && !has_sequences(t->table))
            continue;
        append(words, sizeof words, "%s %s", how->words ? how->words : "",
               has_sequences(t->table) ? how->pool_words : "");
        problem p;
        results dense;
        results spread = {0};
        make_problem(t, words, &p);
        require(solve(context, &p, &dense));
        const bool fits = run_spread(context, &p, how, elements, &spread);
        require(!fits || within_bounds(&p, &spread, &dense) ||
                COMPLAIN("%s: %s", words, complaint()));
        results_free(&dense);
        results_free(&spread);
        problem_free(&p);
        if (!fits)
            skip();
    }
}

static void offsets_past_31_bits(void **state) {
    check_offsets_past(*state, INT64_C(1) << 31);
}

static void offsets_past_32_bits(void **state) {
    check_offsets_past(*state, INT64_C(1) << 32);
}

/* ---- Tiles ---- */

/* As rows of a batch. The cases have such lengths packed. */
static void lengths_beside_each_tile(void **state) {
    static const int tiles[] = {2, 4, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024};
    const trial *t = *state;
    for (int i = 0; i < 3 * COUNT_OF(tiles) * 2; i++) {
        char words[128] = "";
        append(words, sizeof words, "time=%d %s %s", tiles[i / 6] + i % 3 - 1,
               i % 6 < 3 ? "batch=1" : "batch=2 time-fastest",
               has_sequences(t->table) ? "seq_offsets=none" : "");
        problem p;
        make_problem(t, words, &p);
        check_against_reference(target_context(t->target), &p);
        problem_free(&p);
    }
}

/* ---- Products that overflow ---- */

static bool is_answered(const placement *outline, int64_t *most_bytes) {
    needs n;
    if (!query_needs(outline, &n))
        return false;
    assert_in_range(n.workspace_bytes, *most_bytes, INT64_C(1) << 56);
    assert_in_range(n.saved_bytes, 0, INT64_C(1) << 56);
    *most_bytes = n.workspace_bytes;
    return true;
}

/* A query's workspace grows with each size until it is refused, and never wraps. */
static void growing_sizes_meet_a_limit(void **state) {
    static const char *const others[] = {"time=1", "time=100", "batch=1", "batch=100000"};
    const trial *t = *state;
    for (int i = 0; i < COUNT_OF(others); i++) {
        int64_t most_bytes = 0;
        bool answered = true;
        for (int shift = 8; answered; shift += 2) {
            char words[512] = "";
            assert_in_range(shift, 0, 62);
            append(words, sizeof words, "%s %s %s %s %s %s=%lld", t->table->op,
                   lr_dtype_name(t->act), t->test_case->words,
                   has_sequences(t->table) ? "seq_offsets=none" : "", others[i],
                   i < 2 ? "batch" : "time", 1LL << shift);
            problem p;
            placement outline = {0};
            answered = outline_from_words(&p, words, true) &&
                       place_outline(target_context(t->target), &p, &outline) &&
                       is_answered(&outline, &most_bytes);
            unplace(&outline);
            problem_free(&p);
        }
        require(strstr(complaint(), "limit of 2^56 bytes"));
    }
}

void add_size_tests(void) {
    for (const case_table *const *table = case_tables; *table; table++) {
        const test_case *samples = (*table)->samples;
        add_cases(growing_sizes_meet_a_limit, "growing_sizes_meet_a_limit", *table, samples);
#define ADD(function, sample, type)                                                                \
    add_test(function, (trial){t, *table, sample, type, "", false}, "%s/" #function "/%s",         \
             (*table)->op, lr_dtype_name(type))
        for (const target *t = targets; t->name; t++)
            for (int32_t act = LR_F32; act <= LR_BF16; act += LR_BF16 - LR_F32) {
                /* mamba2 has no tiles but its steps', whose rounding a few outputs magnify. */
                const bool rounds_steps = act != LR_F32 && !strcmp((*table)->op, "mamba2");
                if (largest_tier(t) >= FULL && t != targets && !rounds_steps)
                    ADD(lengths_beside_each_tile, samples, act);
                if (largest_tier(t) < HUGE || !(t->takes_huge || t == targets))
                    continue;
                ADD(offsets_past_31_bits, samples + (t != targets), act);
                ADD(offsets_past_32_bits, samples + (t != targets), act);
            }
    }
}
