/* The forward pass in the keyed form. A task finishes a chunk on one panel of its state before it
 * touches the next, and prefetches the next chunk's inputs meanwhile. */
#include "backend_cpu/linear_attention/forward_task.h"
#include "backend_cpu/linear_attention/keyed_chunk.h"

static void run_slice(const forward_task *task, const slice *s, const keyed_chunk *c) {
    const lr_tensor *out = &task->r->args.out;
    _Alignas(vec) float tokens[3][CHUNK * PANEL];
    float *y = out->dtype ? tokens[2] : NULL;
    for (int64_t column = 0; column < s->columns; column += PANEL) {
        float *panel = s->panels + column * task->keys;
        FOR_ISA(load_token_panel)(c, &task->r->args.v, s->first_column + column, tokens[WITH_V]);
        FOR_ISA(take_keyed_panel)(c, panel, tokens[WITH_V], tokens[WITH_E], y, panel);
        if (y)
            FOR_ISA(store_token_panel)(c, out, s->first_column + column, y);
    }
}

void FOR_ISA(chunked_keyed)(const forward_task *task) {
    prefetcher next;
    list_streams(task, &next);
    keyed_chunk c = {
        .r = task->r, .length = CHUNK, .keys = task->keys, .next = &next, .rows = task->k};
    for (int64_t begin = task->tokens.begin; begin < task->tokens.end; begin += CHUNK) {
        const span tokens = {task->tokens.row, begin, min64(begin + CHUNK, task->tokens.end)};
        start_prefetch(&next, begin + CHUNK, CHUNK);
        EACH_SLICE (s, task) {
            FOR_ISA(start_keyed_chunk)(&c, tokens, s->head, false);
            run_slice(task, s, &c);
        }
    }
}
