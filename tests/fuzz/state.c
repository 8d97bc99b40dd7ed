/* Any bytes as an exported state: they are refused and change nothing, or else export the same
 * pools. The cache is that of tests/promises/program.c, whose state is the seed. */
#include "tools/cli/placement.h"
#include "tools/cli/shape.h"

#include <linrec/serving.h>
#include <stdlib.h>

static lr_cache *new_cache(void) {
    static const char *const layers[] = {
        "gated_delta time=1 key_heads=1 heads=1 key_dim=2 value_dim=2",
        "causal_conv time=1 channels=2 width=2"};
    const lr_cache_options options = {.size = sizeof options, .slots = 1};
    lr_cache *cache;
    if (lr_cache_create(reference_context(), &options, &cache))
        abort();
    for (int i = 0; i < COUNT_OF(layers); i++) {
        problem p;
        placement outline;
        if (!outline_from_words(&p, layers[i], false) ||
            !place_outline(reference_context(), &p, &outline) ||
            lr_cache_add_layer(cache, p.op, outline.args, (int32_t[]){i ? LR_BF16 : LR_F32}))
            abort();
        unplace(&outline);
    }
    return cache;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    static lr_cache *cache;
    cache = cache ? cache : new_cache();
    const bool imported = lr_cache_import(cache, 1, bytes, size, NULL) == LR_OK;
    if (imported != lr_cache_has(cache, 1))
        abort();
    if (!imported)
        return 0;
    enum { POOLS_BYTES = 2 * 72 + 4 * 4 + 2 * 2 }; /* with which every version ends */
    char again[512];
    lr_cache_info info = {.size = sizeof info};
    if (lr_cache_describe(cache, &info) || lr_cache_export(cache, 1, again, sizeof again, NULL) ||
        memcmp(again + info.state_bytes - POOLS_BYTES, bytes + size - POOLS_BYTES, POOLS_BYTES) !=
            0 ||
        lr_cache_release(cache, 1))
        abort();
    return 0;
}
