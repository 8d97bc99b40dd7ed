#include "safetensors.h"

#include "quantised.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LENGTH_BYTES = 8, F64 = -1 };
enum { MAX_HEADER_BYTES = 100000000 }; /* the format's own limit */

static bool read_bytes(FILE *stream, void *to, size_t count) {
    return fread(to, 1, count, stream) == count || COMPLAIN("cannot read it: %s", strerror(errno));
}

static bool read_header(FILE *stream, int64_t size, tensor_file *file) {
    uint64_t length;
    if (size < LENGTH_BYTES)
        return COMPLAIN("not a safetensors file: it has only %" PRId64 " bytes", size);
    if (!read_bytes(stream, &length, LENGTH_BYTES))
        return false;
    if (length > (uint64_t)size - LENGTH_BYTES || length > MAX_HEADER_BYTES)
        return COMPLAIN("not a safetensors file, or a truncated one: its header is to have %" PRIu64
                        " bytes, but the file has %" PRId64 " and the format allows %d",
                        length, size, MAX_HEADER_BYTES);
    char *text = allocate((int64_t)length, 1);
    const bool done = read_bytes(stream, text, length);
    file->header = done ? cJSON_ParseWithLength(text, length) : NULL;
    free(text);
    if (done && !cJSON_IsObject(file->header))
        return COMPLAIN("not a safetensors file: its header is not a JSON object");
    file->metadata = cJSON_DetachItemFromObjectCaseSensitive(file->header, "__metadata__");
    file->data_start = LENGTH_BYTES + (int64_t)length;
    file->data_bytes = size - file->data_start;
    return done;
}

bool tensor_file_open(const char *path, tensor_file *file) {
    *file = (tensor_file){.stream = fopen(path, "rb")};
    struct stat status;
    if (!file->stream)
        return COMPLAIN("%s", strerror(errno));
    if (fstat(fileno(file->stream), &status) || !S_ISREG(status.st_mode))
        return COMPLAIN("this is not a regular file");
    return read_header(file->stream, status.st_size, file);
}

void tensor_file_close(tensor_file *file) {
    cJSON_Delete(file->header);
    cJSON_Delete(file->metadata);
    if (file->stream)
        fclose(file->stream);
}

/* An array of at most `most` whole numbers. Returns their count, or -1. */
static int read_counts(const cJSON *entry, const char *key, int most, int64_t *counts) {
    const cJSON *array = cJSON_GetObjectItem(entry, key);
    int found = 0;
    if (!cJSON_IsArray(array) || cJSON_GetArraySize(array) > most)
        return -1;
    for (const cJSON *item = array->child; item; item = item->next) {
        const double value = cJSON_GetNumberValue(item);
        if (!(value >= 0 && value < 0x1p53) || value != (double)(int64_t)value)
            return -1;
        counts[found++] = (int64_t)value;
    }
    return found;
}

static bool read_type(const cJSON *entry, int32_t *dtype) {
    const char *name = cJSON_GetStringValue(cJSON_GetObjectItem(entry, "dtype"));
    if (!name)
        return COMPLAIN("it has no dtype");
    for (*dtype = LR_F32; lr_dtype_name(*dtype); ++*dtype)
        if (*dtype != LR_BYTE && is_word(name, lr_dtype_name(*dtype)))
            return true;
    *dtype = F64;
    return is_word(name, "f64") ||
           COMPLAIN("its dtype is %s, but must be F32, F16, BF16, F64, I32, I64, F8_E4M3 or I8",
                    name);
}

static bool convert(lr_context *host, void *bytes, int32_t dtype, const lr_tensor *to) {
    lr_tensor from = *to;
    from.dtype = dtype;
    from.data = bytes;
    for (int64_t i = 0, count = dtype == F64 ? lr_tensor_elements(to) : 0; i < count; i++)
        ((float *)to->data)[i] = (float)((const double *)bytes)[i];
    return dtype == F64 || copy_values(host, to, &from);
}

bool tensor_file_read(const tensor_file *file, const cJSON *entry, lr_context *host,
                      lr_tensor *tensor, int32_t *code_type) {
    *tensor = (lr_tensor){0};
    int32_t dtype;
    int64_t shape[LR_MAX_RANK];
    int64_t offsets[2];
    const int rank = read_counts(entry, "shape", LR_MAX_RANK, shape);
    if (!read_type(entry, &dtype))
        return false;
    if (code_type)
        *code_type = is_code_type(dtype) ? dtype : 0;
    else if (is_code_type(dtype))
        return COMPLAIN("it is %s, but must not be quantised", lr_dtype_name(dtype));
    if (rank < 0)
        return COMPLAIN("its shape is not a list of up to %d whole numbers", LR_MAX_RANK);
    if (read_counts(entry, "data_offsets", 2, offsets) != 2)
        return COMPLAIN("its data_offsets are not two whole numbers");
    const int32_t wide = dtype == LR_I32 || dtype == LR_I64 ? LR_I64 : LR_F32;
    if (!ok(lr_tensor_wrap(NULL, LR_MEMORY_HOST, wide, rank, shape, tensor)))
        return false;

    const int64_t size = lr_tensor_elements(tensor) * (dtype == F64 ? 8 : lr_dtype_size(dtype));
    if (offsets[1] - offsets[0] != size)
        return COMPLAIN("its shape needs %" PRId64 " bytes, but its data_offsets span %" PRId64,
                        size, offsets[1] - offsets[0]);
    if (offsets[1] > file->data_bytes)
        return COMPLAIN("the file is truncated: its data ends at byte %" PRId64 " of %" PRId64,
                        file->data_bytes, offsets[1]);
    tensor->data = allocate(lr_tensor_elements(tensor), (size_t)lr_dtype_size(wide));
    void *bytes = allocate(size, 1);
    fseeko(file->stream, file->data_start + offsets[0], SEEK_SET);
    const bool done =
        read_bytes(file->stream, bytes, (size_t)size) && convert(host, bytes, dtype, tensor);
    free(bytes);
    return done;
}

static char *print_header(const char *op, const named_tensor *tensors, int count) {
    cJSON *header = cJSON_CreateObject();
    cJSON_AddStringToObject(cJSON_AddObjectToObject(header, "__metadata__"), "op", op);
    double offsets[2] = {0, 0};
    for (int i = 0; i < count; i++) {
        const lr_tensor *tensor = &tensors[i].tensor;
        double shape[LR_MAX_RANK];
        for (int axis = 0; axis < tensor->rank; axis++)
            shape[axis] = (double)tensor->shape[axis];
        offsets[0] = offsets[1];
        offsets[1] += (double)lr_tensor_elements(tensor) * sizeof(float);
        cJSON *entry = cJSON_AddObjectToObject(header, tensors[i].name);
        cJSON_AddStringToObject(entry, "dtype", "F32");
        cJSON_AddItemToObject(entry, "shape", cJSON_CreateDoubleArray(shape, tensor->rank));
        cJSON_AddItemToObject(entry, "data_offsets", cJSON_CreateDoubleArray(offsets, 2));
    }
    char *text = cJSON_PrintUnformatted(header);
    cJSON_Delete(header);
    return text;
}

static bool write_and_close(FILE *stream, const char *op, const named_tensor *tensors, int count) {
    if (!stream)
        return false;
    char *header = print_header(op, tensors, count);
    const uint64_t length = header ? (strlen(header) + 7) / 8 * 8 : 0; /* aligns the data */
    bool done = header && fwrite(&length, sizeof length, 1, stream) == 1 &&
                fprintf(stream, "%-*s", (int)length, header) > 0;
    for (int i = 0; i < count && done; i++) {
        const size_t elements = (size_t)lr_tensor_elements(&tensors[i].tensor);
        done = fwrite(tensors[i].tensor.data, sizeof(float), elements, stream) == elements;
    }
    cJSON_free(header);
    return !fclose(stream) && done;
}

bool tensor_file_write(const char *path, const char *op, const named_tensor *tensors, int count) {
    if (is_special_file(path)) /* never replace /dev/null or a link */
        return write_and_close(fopen(path, "wb"), op, tensors, count) ||
               COMPLAIN("cannot write %s: %s", path, strerror(errno));

    const size_t size = strlen(path) + 32;
    char *draft = allocate(1, size);
    append(draft, size, "%s.%ld.part", path, (long)getpid());
    const bool done =
        (write_and_close(fopen(draft, "wb"), op, tensors, count) && replace_file(draft, path)) ||
        COMPLAIN("cannot write %s: %s", path, strerror(errno));
    if (!done)
        unlink(draft);
    free(draft);
    return done;
}
