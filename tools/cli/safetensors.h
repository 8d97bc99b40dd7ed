/* The safetensors format: a 64-bit length, a JSON header of that length, then
 * little-endian data. */
#ifndef TOOLS_CLI_SAFETENSORS_H
#define TOOLS_CLI_SAFETENSORS_H

#include "report.h"

#include <cjson/cJSON.h>
#include <stdio.h>

typedef struct {
    FILE *stream;
    int64_t data_start;
    int64_t data_bytes;
    cJSON *header;   /* its members are the tensors */
    cJSON *metadata; /* taken out of the header; may be NULL */
} tensor_file;

/* Reads only the header. Call tensor_file_close whether or not it succeeds. */
bool tensor_file_open(const char *path, tensor_file *file);
void tensor_file_close(tensor_file *file);

/* Reads a member of the header into a new dense host tensor, whose data the caller frees: as f32
 * from any float or quantised type, or as i64 from either index type. `code_type` gets the stored
 * type if that is quantised, and otherwise 0. If it is NULL, those types are refused. */
bool tensor_file_read(const tensor_file *file, const cJSON *entry, lr_context *host,
                      lr_tensor *tensor, int32_t *code_type);

typedef struct {
    const char *name;
    lr_tensor tensor; /* dense f32 on the host */
} named_tensor;

/* Leaves whatever was at `path` as it was, unless the whole file could be written. */
bool tensor_file_write(const char *path, const char *op, const named_tensor *tensors, int count);

#endif
