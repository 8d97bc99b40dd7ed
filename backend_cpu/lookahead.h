/* Prefetches a kernel's next chunk of tokens, in the order of memory.
 *
 * A task's rows are far apart, which the processor's own prefetcher does not follow. And a core has
 * only a dozen or so requests in flight, so a burst of prefetches stalls like as many loads. So the
 * kernel stops often in its arithmetic, and each time asks for an equal share. */
#ifndef BACKEND_CPU_LOOKAHEAD_H
#define BACKEND_CPU_LOOKAHEAD_H

#include "backend_cpu/cpu.h"
#include "backend_cpu/simd/simd.h"

/* Adjacent bytes that a task uses in every token. */
typedef struct {
    const char *first; /* in token 0 */
    int64_t pitch;
    int64_t bytes;
} stream;

enum {
    MOST_STREAMS = 64, /* any more are not prefetched */
    FIRST_SHARE = 8,   /* until a chunk's stops have been counted */
};

/* It starts with its `tokens`, and otherwise as zeros. */
typedef struct {
    span tokens;
    int64_t stops;      /* of this chunk so far */
    int64_t most_stops; /* of any chunk */
    int64_t share;      /* lines for each stop */
    /* The next `lines` lines to ask for, and the row that comes after them: */
    const char *at;
    int64_t lines;
    int64_t token;
    int stream;
    int64_t end_token;
    int count;
    stream streams[MOST_STREAMS];
} lookahead;

/* Adds `count` elements from [`head`, `first`] in each token of a view. An absent view adds
 * nothing. */
static inline void add_stream(lookahead *ahead, const lr_tensor *view, int64_t head, int64_t first,
                              int64_t count) {
    if (!view->dtype)
        return;
    const int64_t size = float_size(view->dtype);
    const stream own = {(char *)element_at(view, ahead->tokens.row, 0, head) + first * size,
                        view->strides[1] * size, count * size};
    stream *last = &ahead->streams[max64(ahead->count - 1, 0)];
    if (ahead->count && last->pitch == own.pitch && last->first + last->bytes == own.first)
        last->bytes += own.bytes;
    else if (ahead->count < MOST_STREAMS)
        ahead->streams[ahead->count++] = own;
}

INLINE int64_t count_lines(const char *first, int64_t bytes) {
    return ceil_div((int64_t)((uintptr_t)first % CACHE_LINE) + bytes, CACHE_LINE);
}

/* Starts a chunk, during which to fetch those of `count` tokens from `begin` that the task has. */
static inline void look_ahead(lookahead *ahead, int64_t begin, int64_t count) {
    int64_t lines = 0;
    for (const stream *s = ahead->streams; s < ahead->streams + ahead->count; s++)
        lines += count_lines(s->first, s->bytes) + (s->pitch % CACHE_LINE != 0);
    ahead->most_stops = max64(ahead->most_stops, ahead->stops);
    ahead->stops = 0;
    ahead->share = ahead->most_stops ? ceil_div(lines * count, ahead->most_stops) : FIRST_SHARE;
    ahead->at = (const char *)ahead;
    ahead->lines = 0;
    ahead->token = max64(begin, ahead->tokens.begin);
    ahead->stream = 0;
    ahead->end_token = ahead->count ? min64(begin + count, ahead->tokens.end) : 0;
}

INLINE void fetch_lines(lookahead *ahead, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        __builtin_prefetch(ahead->at + i * CACHE_LINE, 0, 2);
    ahead->at += count * CACHE_LINE;
    ahead->lines -= count;
}

APART void fetch_across_rows(lookahead *ahead) {
    int64_t due = ahead->share;
    while (due > ahead->lines) {
        due -= ahead->lines;
        fetch_lines(ahead, ahead->lines);
        if (ahead->token >= ahead->end_token) {
            ahead->share = 0;
            return;
        }
        const stream *s = &ahead->streams[ahead->stream];
        ahead->at = s->first + ahead->token * s->pitch;
        ahead->lines = count_lines(ahead->at, s->bytes);
        if (++ahead->stream == ahead->count) {
            ahead->stream = 0;
            ahead->token++;
        }
    }
    fetch_lines(ahead, due);
}

INLINE void fetch_share(lookahead *ahead) {
    ahead->stops++;
    if (ahead->share <= ahead->lines)
        fetch_lines(ahead, ahead->share);
    else
        fetch_across_rows(ahead);
}

#endif
