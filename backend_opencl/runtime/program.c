#include "backend_opencl/runtime/program.h"

#include "backend_opencl/runtime/cache.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct built_kernel {
    struct built_kernel *next;
    recipe recipe;
    const char *name;
    cl_program program; /* each kernel holds a reference */
    cl_kernel kernel;
} built_kernel;

typedef struct {
    const char **sources;
    cl_uint source_count;
    char options[MAX_OPTIONS + 64];
    uint64_t key;
} build;

static build spell_out(const opencl_device *d, const recipe *r) {
    build b = {.sources = (const char **)r->sources};
    while (b.sources[b.source_count])
        b.source_count++;
    /* Without -w, some compilers count their warnings on the host's stderr. */
    append_text(b.options, sizeof b.options, "-cl-std=CL1.2 -w -DSUB_GROUPS=%d %s", d->sub_groups,
                r->options);
    b.key = hash_text(d->identity, b.options);
    for (cl_uint i = 0; i < b.source_count; i++)
        b.key = hash_text(b.key, b.sources[i]);
    return b;
}

uint64_t opencl_program_key(const opencl_device *d, const recipe *r) {
    return spell_out(d, r).key;
}

static cl_program load_cached(const opencl_device *d, const build *b) {
    size_t size;
    unsigned char *binary = cache_read(b->key, &size);
    if (!binary)
        return NULL;
    cl_program program = cl.CreateProgramWithBinary(d->context, 1, &d->id, &size,
                                                    (const unsigned char **)&binary, NULL, NULL);
    free(binary);
    if (program && cl.BuildProgram(program, 1, &d->id, b->options, NULL, NULL) != CL_SUCCESS) {
        cl.ReleaseProgram(program);
        return NULL;
    }
    return program;
}

/* A program has a binary for each device of its context, and an adopted context may have several
 * devices. */
static void store_cached(const opencl_device *d, const build *b, cl_program program) {
    enum { MAX_DEVICES = 16 };
    cl_device_id ids[MAX_DEVICES] = {NULL};
    size_t lengths[MAX_DEVICES] = {0};
    unsigned char *binaries[MAX_DEVICES] = {NULL};
    cl.GetProgramInfo(program, CL_PROGRAM_DEVICES, sizeof ids, ids, NULL);
    cl.GetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof lengths, lengths, NULL);
    for (int i = 0; i < MAX_DEVICES; i++) {
        if (ids[i] != d->id || !lengths[i])
            continue;
        binaries[i] = malloc(lengths[i]);
        if (binaries[i] && cl.GetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof binaries,
                                             binaries, NULL) == CL_SUCCESS)
            cache_write(b->key, binaries[i], lengths[i]);
        free(binaries[i]);
        return;
    }
}

static lr_status fail_with_log(const opencl_device *d, cl_program program, const char *name,
                               cl_int error) {
    size_t size = 0;
    cl.GetProgramBuildInfo(program, d->id, CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
    char *log = calloc(size + 1, 1);
    if (log)
        cl.GetProgramBuildInfo(program, d->id, CL_PROGRAM_BUILD_LOG, size, log, NULL);
    set_error("OpenCL failed to build %s (error %d):\n%s", name, error, log ? log : "");
    free(log);
    return LR_ERROR_DEVICE;
}

static lr_status build_program(const opencl_device *d, const recipe *r, const char *name,
                               cl_program *program) {
    build b = spell_out(d, r);
    *program = load_cached(d, &b);
    if (d->log)
        fprintf(stderr, "linrec: opencl: %s %s (%s)\n", *program ? "loaded" : "building", name,
                b.options);
    if (*program)
        return LR_OK;

    cl_int error;
    *program = cl.CreateProgramWithSource(d->context, b.source_count, b.sources, NULL, &error);
    TRY(opencl_checked(error, "create a program"));
    error = cl.BuildProgram(*program, 1, &d->id, b.options, NULL, NULL);
    if (error != CL_SUCCESS) {
        const lr_status status = fail_with_log(d, *program, name, error);
        cl.ReleaseProgram(*program);
        return status;
    }
    store_cached(d, &b, *program);
    return LR_OK;
}

lr_status opencl_kernel(opencl_device *d, const recipe *r, const char *name, cl_kernel *result) {
    cl_program program = NULL;
    for (const built_kernel *k = d->kernels; k; k = k->next) {
        if (k->recipe.sources != r->sources || strcmp(k->recipe.options, r->options) != 0)
            continue;
        program = k->program;
        if (!strcmp(k->name, name)) {
            *result = k->kernel;
            return LR_OK;
        }
    }

    if (program)
        TRY(opencl_checked(cl.RetainProgram(program), "share a program"));
    else
        TRY(build_program(d, r, name, &program));
    cl_int error = CL_OUT_OF_HOST_MEMORY;
    built_kernel *k = malloc(sizeof *k);
    *result = k ? cl.CreateKernel(program, name, &error) : NULL;
    if (!*result) {
        free(k);
        cl.ReleaseProgram(program);
        return opencl_checked(error, "create a kernel");
    }
    if (d->log)
        fprintf(stderr, "linrec: opencl kernel: %s (%s)\n", name, r->options);
    *k = (built_kernel){d->kernels, *r, name, program, *result};
    d->kernels = k;
    return LR_OK;
}

void opencl_release_kernels(opencl_device *d) {
    while (d->kernels) {
        built_kernel *k = d->kernels;
        d->kernels = k->next;
        cl.ReleaseKernel(k->kernel);
        cl.ReleaseProgram(k->program);
        free(k);
    }
}
