/* The public view of an open model. */
#include "files/file.h"

#include "files/conversion.h"
#include "files/shown.h"
#include "files/suggest.h"
#include "formats/format.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

const char *pm_file_kind(const pm_file *file) { return file ? file->kind : ""; }

size_t pm_file_tensor_count(const pm_file *file) { return file ? file->tensor_count : 0; }

static pm_status check_index(const pm_file *file, size_t index, pm_error *error) {
    if (!file) return PM_FAIL(error, PM_ERROR_ARGUMENT, "the file is NULL");
    if (index < file->tensor_count) return PM_OK;
    return PM_FAIL(error, PM_ERROR_ARGUMENT, "there is no tensor %zu: the model has %zu, from 0",
                   index, file->tensor_count);
}

pm_status pm_file_tensor(const pm_file *file, size_t index, pm_tensor_info *info, pm_error *error) {
    PM_TRY(check_index(file, index, error));
    const pm_tensor *tensor = &file->tensors[index];
    pm_weight_desc desc = pm_tensor_desc(tensor);
    pm_tensor_info ours = {
        .name = tensor->name,
        .format = tensor->format,
        .problem = tensor->problem,
        .rank = tensor->rank,
        .m = desc.m,
        .k = desc.k,
        .count = desc.count,
        .file_bytes = (uint64_t)tensor->data.size + tensor->scales.size + tensor->offsets.size +
                      tensor->side_scale_bytes,
    };
    memcpy(ours.shape, tensor->shape, sizeof ours.shape);
    return PM_WRITE_STRUCT(pm_tensor_info, info, &ours, error);
}

pm_status pm_file_find(const pm_file *file, const char *name, size_t *index, pm_error *error) {
    if (!file || !name || !index)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "the file, the tensor's name or the index is NULL");
    const pm_tensor *tensor = pm_model_lookup(file, name);
    if (tensor) {
        *index = (size_t)(tensor - file->tensors);
        return PM_OK;
    }
    if (!error || file->tensor_count == 0)
        return PM_FAIL(error, PM_ERROR_NOT_FOUND, "no tensor is named '%s': the model has none",
                       pm_show(name).text);
    char closest[736];
    pm_suggest_names(file, name, closest, sizeof closest);
    return PM_FAIL(error, PM_ERROR_NOT_FOUND, "no tensor is named '%s'; the closest: %s",
                   pm_show(name).text, closest);
}

static pm_status check_unchanged(const pm_file *file, const pm_tensor *tensor, pm_error *error) {
    const pm_bytes arrays[] = {tensor->data, tensor->scales, tensor->offsets};
    for (size_t i = 0; i < PM_COUNT(arrays); i++) {
        const pm_mapping *mapping = arrays[i].size ? pm_file_mapping(file, arrays[i].start) : NULL;
        if (mapping) PM_TRY(pm_mapping_check(mapping, error));
    }
    return PM_OK;
}

static pm_status check_weight(const pm_file *file, size_t index, pm_error *error) {
    PM_TRY(check_index(file, index, error));
    const pm_tensor *tensor = &file->tensors[index];
    if (tensor->problem)
        return PM_FAIL(error, PM_ERROR_UNSUPPORTED, "tensor '%s' cannot be a weight: %s",
                       pm_show(tensor->name).text, tensor->problem);
    return check_unchanged(file, tensor, error);
}

/* Threads that ask at once all convert the tensor, and the first result stays. */
static pm_status keep_converted(const pm_file *file, pm_tensor *tensor, pm_error *error) {
    if (tensor->converted) return PM_OK;
    void *block, *none = NULL;
    PM_TRY(pm_convert_tensor(file, tensor, &block, error));
    if (!atomic_compare_exchange_strong(&tensor->converted, &none, block)) free(block);
    return PM_OK;
}

pm_status pm_file_source(const pm_file *file, size_t index, pm_weight_desc *desc, pm_source *source,
                         pm_error *error) {
    PM_TRY(check_weight(file, index, error));
    pm_tensor *tensor = &file->tensors[index];
    pm_weight_desc our_desc = pm_tensor_desc(tensor);
    if (!source) return pm_desc_write(desc, &our_desc, error);
    /* A failed call changes nothing, so the second struct is checked before the first is written.
     */
    pm_source ours;
    PM_TRY(PM_READ_STRUCT(pm_source, &ours, source, error));
    PM_TRY(keep_converted(file, tensor, error));
    ours = pm_tensor_source(tensor, tensor->converted);
    PM_TRY(pm_desc_write(desc, &our_desc, error));
    return PM_WRITE_STRUCT(pm_source, source, &ours, error);
}

pm_status pm_file_lend_source(const pm_file *file, size_t index, pm_weight_desc *desc,
                              pm_source *source, void **converted, pm_error *error) {
    PM_TRY(check_weight(file, index, error));
    const pm_tensor *tensor = &file->tensors[index];
    PM_TRY(pm_convert_tensor(file, tensor, converted, error));
    *desc = pm_tensor_desc(tensor);
    *source = pm_tensor_source(tensor, *converted);
    return PM_OK;
}

void pm_file_drop_pages(const pm_file *file, const void *start, size_t size) {
    for (size_t i = 0; i < file->mapping_count; i++)
        pm_mapping_drop_pages(&file->mappings[i], start, size);
}

void pm_file_release(pm_file *file) {
    if (!file) return;
    for (size_t i = 0; i < file->tensor_count; i++) pm_tensor_release(&file->tensors[i]);
    for (size_t i = 0; i < file->metadata_count; i++) {
        free(file->metadata[i].key);
        free(file->metadata[i].value);
    }
    for (size_t i = 0; i < file->mapping_count; i++) pm_mapping_close(&file->mappings[i]);
    free(file->metadata);
    free(file->by_name);
    free(file->tensors);
    free(file->mappings);
    free(file);
}
