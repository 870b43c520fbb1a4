/* An open model: its mappings, and one table of tensors that every reader adds to. */
#ifndef PM_FILES_MODEL_H
#define PM_FILES_MODEL_H

#include "core/error.h"
#include "files/mapping.h"

/* docs/files.md states these. Each is far above what real models need. */
enum {
    PM_MOST_TENSORS = 1 << 20,
    PM_MOST_SHARDS = 1 << 14,
    PM_LONGEST_TENSOR_NAME = 1024,
    PM_MOST_SIDE_SCALES = 1 << 24,
};

typedef struct pm_bytes {
    const unsigned char *start;
    size_t size;
} pm_bytes;

/* How a checkpoint stores its codes or its zero points. */
typedef enum pm_packing {
    PM_PACKING_NONE,         /* as the format does */
    PM_PACKING_SIGNED_BYTES, /* a byte for each, in two's complement */
    PM_PACKING_GPTQ,
    PM_PACKING_GPTQ_V1, /* zero points, each less 1 */
    PM_PACKING_AWQ,
    PM_PACKING_COMPRESSED_TENSORS
} pm_packing;

/* Where a checkpoint has the contents of a format's arrays. See conversion.h. */
typedef struct pm_conversion {
    pm_packing codes, zeros;
    uint32_t bits;
    uint64_t groups;     /* in a row; 0 if the file's arrays are the format's */
    uint64_t block_rows; /* that share their scales */
    uint64_t matrix_stride, row_stride, group_stride; /* among the file's scales */
} pm_conversion;

typedef struct pm_tensor {
    char *name;
    char *problem;    /* NULL if it can be a weight */
    const char *path; /* of its file, borrowed from the mapping */
    char format[48];
    uint64_t shape[PM_MAX_RANK]; /* outermost first */
    uint32_t rank;
    bool folded; /* it is part of another tensor, such as its scales, and is not listed */
    bool
        elsewhere; /* it is in a shard that was not asked for: it has no bytes, and is not listed */
    bool harmless; /* its reader knows that it changes no weight, whatever its name suggests */
    uint64_t offset; /* from the start of its file's data */
    pm_bytes data, scales, offsets;
    double global_scale;
    float *matrix_scales;   /* owned; NULL if it has no side scale */
    uint32_t *column_order; /* owned; NULL unless it is in act-order */
    size_t side_scale_bytes;
    bool is_checkpoint; /* a reader of checkpoints.h has taken it up */
    pm_conversion conversion;
    _Atomic(void *) converted; /* owned; the arrays that pm_file_source() has given out, or NULL */
} pm_tensor;

typedef struct pm_metadata {
    char *key, *value;
} pm_metadata;

struct pm_file {
    char kind[64];
    char method[96];   /* of quantization, as config.json names it; or empty */
    bool lacks_shards; /* one shard was asked for, and some of the others cannot be read */
    pm_mapping *mappings;
    size_t mapping_count, mapping_capacity;
    pm_tensor *tensors;
    size_t tensor_count, tensor_capacity;
    pm_tensor **by_name;   /* sorted; see pm_model_index() */
    pm_metadata *metadata; /* of safetensors files, kept until all the tensors are known */
    size_t metadata_count, metadata_capacity;
    uint64_t side_scale_count;
};

#define PM_FAIL_MEMORY(error)                                                                      \
    PM_FAIL(error, PM_ERROR_HOST_MEMORY, "out of host memory while reading a model's header")

/* Maps `path` for as long as the model lives. `mapping` is a copy of the model's own. */
pm_status pm_model_map(pm_file *file, const char *path, pm_mapping *mapping, pm_error *error);
/* The one of the model's files that holds the byte at `start`, or NULL. */
const pm_mapping *pm_file_mapping(const pm_file *file, const void *start);

/* Passes `status` on, and says which shard it is if that was not found. */
pm_status pm_as_shard(pm_status status, uint64_t number, uint64_t count, pm_error *error);

/* Appends a tensor that has only a name, and borrows `path`. The pointer is good until the next one
 * is added. */
pm_status pm_model_add(pm_file *file, const char *path, const char *name, size_t length,
                       pm_tensor **tensor, pm_error *error);
/* Keeps copies of both. A value that is too long to be a tensor's name becomes empty. */
pm_status pm_model_add_metadata(pm_file *file, const char *key, const char *value, pm_error *error);
/* Drops the folded tensors and sorts the names, which must differ. */
pm_status pm_model_index(pm_file *file, pm_error *error);
/* NULL if there is none. It needs the index. */
pm_tensor *pm_model_lookup(const pm_file *file, const char *name);
/* The same for the name that is `length` bytes of `start`, and then `end`. */
pm_tensor *pm_model_lookup_joined(const pm_file *file, const void *start, size_t length,
                                  const char *end);

/* Notes why a tensor cannot be a weight, unless there is a reason already. */
pm_status pm_tensor_refuse(pm_tensor *tensor, pm_error *error, const char *format, ...)
    PM_PRINTF(3, 4);
/* Forgets the reason, to make way for a better one or for none. */
void pm_tensor_forgive(pm_tensor *tensor);
/* Frees what the tensor owns. */
void pm_tensor_release(pm_tensor *tensor);
bool pm_tensor_is(const pm_tensor *tensor, const char *type);
/* Whether both have the same rank, and the same first `axes` sizes. */
bool pm_tensor_axes_match(const pm_tensor *a, const pm_tensor *b, uint32_t axes);
/* The product of the first `axes` sizes and `unit`. False if it overflows. */
bool pm_tensor_volume(const pm_tensor *tensor, uint32_t axes, uint64_t unit, uint64_t *volume);
pm_weight_desc pm_tensor_desc(const pm_tensor *tensor);

#endif
