#include "files/safetensors.h"

#include "core/numbers.h"
#include "files/json_text.h"
#include "files/overlaps.h"
#include "files/paths.h"
#include "files/shown.h"
#include "files/sniff.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { LENGTH_SIZE = 8 };

static const struct {
    const char *theirs, *ours;
    uint8_t size;
    bool is_weight;
} DTYPES[] = {
    {"F32", "f32", 4, true},          {"F16", "f16", 2, true},
    {"BF16", "bf16", 2, true},        {"F64", "f64", 8, false},
    {"F8_E4M3", "f8_e4m3", 1, false}, {"F8_E5M2", "f8_e5m2", 1, false},
    {"F8_E8M0", "f8_e8m0", 1, false}, {"BOOL", "bool", 1, false},
    {"U8", "u8", 1, false},           {"I8", "i8", 1, false},
    {"U16", "u16", 2, false},         {"I16", "i16", 2, false},
    {"U32", "u32", 4, false},         {"I32", "i32", 4, false},
    {"U64", "u64", 8, false},         {"I64", "i64", 8, false},
};

typedef struct reader {
    const pm_mapping *mapping;
    uint64_t data_start, needed_size;
    pm_error *error;
} reader;

static pm_status refuse_entry(const reader *in, const pm_tensor *tensor, const char *cause) {
    return PM_FAIL(in->error, PM_ERROR_BAD_FILE, "'%s' is damaged: tensor '%s' %s",
                   pm_show(in->mapping->path).text, pm_show(tensor->name).text, cause);
}

static bool read_counts(json_object *array, uint64_t *counts, size_t length) {
    if (!array || json_object_array_length(array) != length) return false;
    for (size_t i = 0; i < length; i++)
        if (!pm_json_count(json_object_array_get_idx(array, i), &counts[i])) return false;
    return true;
}

static pm_status read_shape(const reader *in, json_object *entry, pm_tensor *tensor) {
    json_object *shape = pm_json_member(entry, "shape", json_type_array);
    size_t rank = shape ? json_object_array_length(shape) : 0;
    if (rank > PM_MAX_RANK)
        return PM_FAIL(in->error, PM_ERROR_BAD_FILE,
                       "in '%s', the rank of tensor '%s' is %zu, and the limit is %d",
                       pm_show(in->mapping->path).text, pm_show(tensor->name).text, rank,
                       PM_MAX_RANK);
    tensor->rank = (uint32_t)rank;
    return read_counts(shape, tensor->shape, rank) ? PM_OK
                                                   : refuse_entry(in, tensor, "has no valid shape");
}

static pm_status read_place(reader *in, json_object *entry, pm_tensor *tensor) {
    uint64_t range[2];
    if (!read_counts(pm_json_member(entry, "data_offsets", json_type_array), range, 2) ||
        range[0] > range[1] || range[1] > SIZE_MAX / 4)
        return refuse_entry(in, tensor, "has no valid data_offsets");
    tensor->offset = range[0];
    tensor->data.size = range[1] - range[0];
    /* A short file is reported once its whole size is known. */
    in->needed_size = pm_max(in->needed_size, in->data_start + range[1]);
    if (in->needed_size <= in->mapping->size)
        tensor->data.start = in->mapping->bytes + in->data_start + range[0];
    return PM_OK;
}

static pm_status read_dtype(const reader *in, json_object *entry, pm_tensor *tensor) {
    const char *dtype = json_object_get_string(pm_json_member(entry, "dtype", json_type_string));
    if (!dtype) return refuse_entry(in, tensor, "has no dtype");
    for (size_t i = 0; i < PM_COUNT(DTYPES); i++) {
        if (strcmp(dtype, DTYPES[i].theirs) != 0) continue;
        snprintf(tensor->format, sizeof tensor->format, "%s", DTYPES[i].ours);
        uint64_t bytes;
        if (!pm_tensor_volume(tensor, tensor->rank, DTYPES[i].size, &bytes) ||
            bytes != tensor->data.size)
            return refuse_entry(in, tensor,
                                "has data_offsets that do not match its shape and dtype");
        if (DTYPES[i].is_weight) return PM_OK;
        return pm_tensor_refuse(tensor, in->error, "%s is not a format for weights",
                                tensor->format);
    }
    pm_shown shown = pm_show(dtype);
    snprintf(tensor->format, sizeof tensor->format, "type %.32s",
             strlen(shown.text) <= 32 ? shown.text : "with a long name");
    return pm_tensor_refuse(tensor, in->error, "packmul does not know safetensors %s",
                            tensor->format);
}

static pm_status read_metadata(const reader *in, json_object *metadata, pm_file *file) {
    if (!metadata) return PM_OK;
    json_object_iter member;
    json_object_object_foreachC(metadata, member) {
        bool is_text = json_object_is_type(member.val, json_type_string);
        PM_TRY(pm_model_add_metadata(file, member.key,
                                     is_text ? json_object_get_string(member.val) : "", in->error));
    }
    return PM_OK;
}

static pm_status read_entries(reader *in, json_object *root, pm_file *file) {
    size_t first = file->tensor_count;
    json_object_iter member;
    json_object_object_foreachC(root, member) {
        if (strcmp(member.key, "__metadata__") == 0) continue;
        pm_tensor *tensor;
        PM_TRY(pm_model_add(file, in->mapping->path, member.key, strlen(member.key), &tensor,
                            in->error));
        PM_TRY(read_shape(in, member.val, tensor));
        PM_TRY(read_place(in, member.val, tensor));
        PM_TRY(read_dtype(in, member.val, tensor));
    }
    if (in->needed_size > in->mapping->size)
        return PM_FAIL_INCOMPLETE(in->mapping, "tensor data", in->needed_size, in->error);
    const pm_tensor **order;
    PM_TRY(pm_order_by_offset(file, first, &order, in->error));
    free(order);
    return read_metadata(in, pm_json_member(root, "__metadata__", json_type_object), file);
}

pm_status pm_safetensors_read(pm_file *file, const pm_mapping *mapping, pm_error *error) {
    if (pm_sniff(mapping) != PM_CONTENT_SAFETENSORS)
        return PM_FAIL_CONTENT(mapping, "a safetensors file", error);
    uint64_t length = 0;
    for (size_t i = LENGTH_SIZE; i-- > 0;) length = length << 8 | mapping->bytes[i];
    if (length > PM_LARGEST_JSON)
        return PM_FAIL(error, PM_ERROR_BAD_FILE,
                       "'%s' is damaged or too large: the size of its header is %" PRIu64
                       ", and the limit is %d",
                       pm_show(mapping->path).text, length, PM_LARGEST_JSON);
    reader in = {.mapping = mapping, .data_start = LENGTH_SIZE + length, .error = error};
    if (in.data_start > mapping->size)
        return PM_FAIL_INCOMPLETE(mapping, "header", in.data_start, error);
    json_object *root;
    PM_TRY(pm_json_parse(mapping, (pm_bytes){mapping->bytes + LENGTH_SIZE, length}, &root, error));
    pm_status status = read_entries(&in, root, file);
    json_object_put(root);
    return status;
}

pm_status pm_safetensors_add(pm_file *file, const char *path, pm_error *error) {
    pm_mapping mapping;
    PM_TRY(pm_model_map(file, path, &mapping, error));
    return pm_safetensors_read(file, &mapping, error);
}

/* A shard that is missing or damaged does not keep the one that was asked for from opening. */
static pm_status add_names(pm_file *file, const char *path, pm_error *error) {
    size_t first = file->tensor_count;
    pm_mapping mapping;
    pm_status status = pm_mapping_open(path, &mapping, NULL);
    if (status == PM_OK) {
        status = pm_safetensors_read(file, &mapping, NULL);
        pm_mapping_close(&mapping);
    }
    for (size_t i = first; i < file->tensor_count; i++) {
        file->tensors[i].elsewhere = true;
        file->tensors[i].path = "";
        file->tensors[i].data = (pm_bytes){0};
    }
    file->lacks_shards |= status != PM_OK;
    return status == PM_ERROR_HOST_MEMORY ? PM_FAIL_MEMORY(error) : PM_OK;
}

pm_status pm_safetensors_read_alone(pm_file *file, const pm_mapping *mapping, pm_error *error) {
    PM_TRY(pm_safetensors_read(file, mapping, error));
    pm_path path;
    pm_shard_name shard;
    if (!pm_shard_name_parse(mapping->path, &shard) || shard.count > PM_MOST_SHARDS) return PM_OK;
    PM_TRY(pm_path_inside("", mapping->path, &path, error));
    unsigned first, last;
    pm_shard_range(&path, &shard, &first, &last);
    for (unsigned number = first; number <= last; number++) {
        pm_shard_renumber(&path, &shard, number);
        if (number != shard.number) PM_TRY(add_names(file, path.text, error));
    }
    return PM_OK;
}

static int compare_naturally(const void *a, const void *b) {
    static const char digits[] = "0123456789";
    const char *left = ((const pm_tensor *)a)->name, *right = ((const pm_tensor *)b)->name;
    size_t at = 0;
    while (left[at] && left[at] == right[at]) at++;
    size_t left_digits = strspn(left + at, digits), right_digits = strspn(right + at, digits);
    bool in_number = (left_digits && right_digits) || (at && strchr(digits, left[at - 1]));
    if (in_number && left_digits != right_digits) return left_digits < right_digits ? -1 : 1;
    return (unsigned char)left[at] - (unsigned char)right[at];
}

void pm_safetensors_sort(pm_file *file) {
    if (file->tensors)
        qsort(file->tensors, file->tensor_count, sizeof(pm_tensor), compare_naturally);
}
