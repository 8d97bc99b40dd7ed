#include "backend_opencl/runtime/cache.h"

#include "core/system.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PATH_BYTES = 4096, MAX_ENTRY_BYTES = 1 << 28 };

/* A driver may crash on a damaged binary, so each entry records the size and hash that it should
 * have. */
typedef struct {
    uint64_t size;
    uint64_t hash; /* of the bytes, seeded with the key */
} header;

/* FNV-1a */
static uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t size) {
    for (size_t i = 0; i < size; i++)
        hash = (hash ^ ((const unsigned char *)bytes)[i]) * UINT64_C(0x100000001b3);
    return hash;
}

uint64_t hash_text(uint64_t hash, const char *text) {
    return hash_bytes(hash, text, strlen(text) + 1);
}

static bool entry_path(uint64_t key, const char *suffix, char path[PATH_BYTES]) {
    static const char *const roots[][2] = {{"LINREC_CACHE_DIR", ""}, CACHE_ROOTS};
    for (size_t i = 0; i < sizeof roots / sizeof *roots; i++) {
        const char *root = getenv(roots[i][0]);
        if (root && *root)
            return snprintf(path, PATH_BYTES, "%s%s/%016" PRIx64 ".bin%s", root, roots[i][1], key,
                            suffix) < PATH_BYTES;
    }
    return false;
}

unsigned char *cache_read(uint64_t key, size_t *size) {
    char path[PATH_BYTES];
    FILE *file = entry_path(key, "", path) ? fopen(path, "rb") : NULL;
    if (!file)
        return NULL;
    header h;
    unsigned char *bytes = NULL;
    if (fread(&h, sizeof h, 1, file) == 1 && h.size && h.size < MAX_ENTRY_BYTES)
        bytes = malloc(h.size);
    const bool whole =
        bytes && fread(bytes, h.size, 1, file) == 1 && hash_bytes(key, bytes, h.size) == h.hash;
    fclose(file);
    if (!whole) {
        free(bytes);
        return NULL;
    }
    *size = h.size;
    return bytes;
}

/* Writes a temporary file and renames it, so that readers and other writers see only whole
 * entries. */
void cache_write(uint64_t key, const unsigned char *bytes, size_t size) {
    char path[PATH_BYTES];
    char draft[PATH_BYTES];
    if (!entry_path(key, "", path) || !entry_path(key, ".XXXXXX", draft))
        return;
    make_folders(draft);
    const int descriptor = mkstemp(draft);
    if (descriptor < 0)
        return;
    close(descriptor);
    FILE *file = fopen(draft, "wb");
    const header h = {size, hash_bytes(key, bytes, size)};
    const bool written =
        file && fwrite(&h, sizeof h, 1, file) == 1 && fwrite(bytes, 1, size, file) == size;
    if (!file || fclose(file) || !written || !replace_file(draft, path))
        remove(draft);
}

bool cache_read_verdict(uint64_t key, bool *passed) {
    size_t size;
    unsigned char *entry = cache_read(key, &size);
    const bool found = entry != NULL;
    *passed = found && *entry;
    free(entry);
    return found;
}

void cache_write_verdict(uint64_t key, bool passed) {
    cache_write(key, &(unsigned char){passed}, 1);
}
