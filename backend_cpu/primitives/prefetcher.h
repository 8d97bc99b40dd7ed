/* A software prefetcher for a kernel's next chunk of tokens.
 *
 * A task's rows are too far apart for the processor's own prefetcher to follow. A core also has
 * only a dozen or so requests in flight, so a burst of prefetches stalls it just as loads would.
 * The kernel therefore calls prefetch_share() often between its products, and each call asks for an
 * equal share of the next chunk's cache lines, in memory order. */
#ifndef BACKEND_CPU_PRIMITIVES_PREFETCHER_H
#define BACKEND_CPU_PRIMITIVES_PREFETCHER_H

#include "backend_cpu/primitives/simd/simd.h"
#include "backend_cpu/runtime/view.h"
#include "core/arithmetic.h"

/* A range of adjacent bytes that a task uses in every token. */
typedef struct {
    /* The address in token 0. */
    const char *first;
    int64_t pitch;
    int64_t bytes;
} stream;

enum {
    /* Further streams are not prefetched. */
    MOST_STREAMS = 64,
    /* The lines for each call, until the calls of one chunk have been counted. */
    FIRST_SHARE = 8,
};

/* Initialise `tokens`, and leave the rest zero. */
typedef struct {
    span tokens;
    /* The calls of prefetch_share() in this chunk so far. */
    int64_t calls;
    /* The most calls that any chunk has made. */
    int64_t most_calls;
    /* The lines that each call asks for. */
    int64_t share;
    /* The next `lines` lines start at `at`. The row after them is that of `token` and `stream`. */
    const char *at;
    int64_t lines;
    int64_t token;
    int stream;
    int64_t end_token;
    int count;
    stream streams[MOST_STREAMS];
} prefetcher;

/* Adds a stream of `count` elements, from [`head`, `first`] on, in each token of a view. An absent
 * view adds nothing. */
static inline void add_stream(prefetcher *next, const lr_tensor *view, int64_t head, int64_t first,
                              int64_t count) {
    if (!view->dtype)
        return;
    const int64_t size = float_bytes(view->dtype);
    const stream own = {(char *)element_at(view, next->tokens.row, 0, head) + first * size,
                        view->strides[1] * size, count * size};
    stream *last = &next->streams[max64(next->count - 1, 0)];
    if (next->count && last->pitch == own.pitch && last->first + last->bytes == own.first)
        last->bytes += own.bytes;
    else if (next->count < MOST_STREAMS)
        next->streams[next->count++] = own;
}

INLINE int64_t count_lines(const char *first, int64_t bytes) {
    return ceil_div((int64_t)((uintptr_t)first % CACHE_LINE) + bytes, CACHE_LINE);
}

/* Starts a chunk. While it is computed, the `count` tokens from `begin` are prefetched, as far as
 * the task has them. */
static inline void start_prefetch(prefetcher *next, int64_t begin, int64_t count) {
    int64_t lines = 0;
    for (const stream *s = next->streams; s < next->streams + next->count; s++)
        lines += count_lines(s->first, s->bytes) + (s->pitch % CACHE_LINE != 0);
    next->most_calls = max64(next->most_calls, next->calls);
    next->calls = 0;
    next->share = next->most_calls ? ceil_div(lines * count, next->most_calls) : FIRST_SHARE;
    next->at = (const char *)next;
    next->lines = 0;
    next->token = max64(begin, next->tokens.begin);
    next->stream = 0;
    next->end_token = next->count ? min64(begin + count, next->tokens.end) : 0;
}

INLINE void prefetch_lines(prefetcher *next, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        __builtin_prefetch(next->at + i * CACHE_LINE, 0, 2);
    next->at += count * CACHE_LINE;
    next->lines -= count;
}

APART void prefetch_across_rows(prefetcher *next) {
    int64_t due = next->share;
    while (due > next->lines) {
        due -= next->lines;
        prefetch_lines(next, next->lines);
        if (next->token >= next->end_token) {
            next->share = 0;
            return;
        }
        const stream *s = &next->streams[next->stream];
        next->at = s->first + next->token * s->pitch;
        next->lines = count_lines(next->at, s->bytes);
        if (++next->stream == next->count) {
            next->stream = 0;
            next->token++;
        }
    }
    prefetch_lines(next, due);
}

INLINE void prefetch_share(prefetcher *next) {
    next->calls++;
    if (next->share <= next->lines)
        prefetch_lines(next, next->share);
    else
        prefetch_across_rows(next);
}

#endif
