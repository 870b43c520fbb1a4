#include "files/state_dict.h"

#include "files/layer.h"
#include "files/paths.h"
#include "files/shown.h"
#include "files/siblings.h"
#include "formats/format.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char DATA[] = ".data";

typedef struct parts {
    const pm_tensor *format, *shape, *scales, *offsets, *global_scale, *column_order;
} parts;

static bool has_part(const pm_layer *layer, const char *suffix, const char *type) {
    const pm_tensor *part =
        pm_model_lookup_joined(layer->file, layer->weight->name, layer->stem, suffix);
    return part && part->rank == 1 && pm_tensor_is(part, type);
}

static parts take_parts(pm_layer *layer) {
    parts found;
    found.format = pm_layer_take(layer, ".format");
    found.shape = pm_layer_take(layer, ".shape");
    found.scales = pm_layer_take(layer, ".scales");
    found.offsets = pm_layer_take(layer, ".offsets");
    found.global_scale = pm_layer_take(layer, ".global_scale");
    found.column_order = pm_layer_take(layer, ".column_order");
    layer->side_scale = pm_layer_take(layer, ".matrix_scales");
    /* These two bytes only make a loader of floats stop, and name the cause. */
    pm_layer_take(layer, ".packed_by_packmul");
    const pm_tensor *marker =
        pm_model_lookup_joined(layer->file, layer->weight->name, layer->stem, "");
    if (marker && marker->rank == 1 && marker->shape[0] == 1) pm_layer_take(layer, "");
    return found;
}

static bool read_format(pm_layer *layer, pm_bytes name, pm_tensor *weight) {
    pm_format format;
    bool fits = name.size && name.size < sizeof weight->format && !memchr(name.start, 0, name.size);
    if (fits) snprintf(weight->format, sizeof weight->format, "%.*s", (int)name.size, name.start);
    if (!fits || pm_format_parse(weight->format, &format, NULL) != PM_OK)
        return pm_layer_refuse(layer, "this version of packmul has no format '%s'",
                               pm_show_bytes(name.start, name.size).text);
    snprintf(weight->format, sizeof weight->format, "%s", format.name);
    return true;
}

static bool read_shape(pm_layer *layer, pm_bytes sizes, pm_tensor *weight) {
    if (!sizes.size || sizes.size > sizeof weight->shape)
        return pm_layer_refuse(layer, "its shape must have 1 to %d axes", PM_MAX_RANK);
    memcpy(weight->shape, sizes.start, sizes.size);
    weight->rank = (uint32_t)(sizes.size / sizeof weight->shape[0]);
    return true;
}

static bool read_global_scale(pm_layer *layer, const pm_tensor *scale, pm_tensor *weight) {
    if (!scale) return true;
    if (!pm_tensor_is(scale, "f64") || scale->data.size != sizeof weight->global_scale)
        return pm_layer_refuse(layer, "its global_scale is not one f64");
    memcpy(&weight->global_scale, scale->data.start, sizeof weight->global_scale);
    return true;
}

static bool check_arrays(pm_layer *layer, const pm_tensor *weight) {
    pm_weight_desc desc = pm_tensor_desc(weight);
    pm_source checked, arrays = {sizeof arrays,         weight->data.start, weight->scales.start,
                                 weight->offsets.start, weight->data.size,  weight->scales.size,
                                 weight->offsets.size};
    pm_shape shape;
    pm_error reason;
    if (pm_shape_read(&desc, &shape, &reason) == PM_OK &&
        pm_source_read(&shape, shape.count * shape.m, &arrays, &checked, &reason) == PM_OK)
        return true;
    return pm_layer_refuse(layer, "its parts do not fit together: %s", reason.message);
}

/* It is copied, since the file need not align it. */
static pm_status read_column_order(pm_tensor *weight, const pm_tensor *order, pm_error *error) {
    pm_weight_desc desc = pm_tensor_desc(weight);
    if (!pm_tensor_is(order, "i32") || order->data.size / sizeof(uint32_t) != desc.count * desc.k)
        return pm_tensor_refuse(weight, error,
                                "its column_order is not an i32 for each column of each matrix");
    weight->column_order = malloc(order->data.size);
    if (!weight->column_order) return PM_FAIL_MEMORY(error);
    memcpy(weight->column_order, order->data.start, order->data.size);
    weight->side_scale_bytes += order->data.size;
    pm_shape shape = {.k = desc.k, .column_order = weight->column_order};
    for (uint64_t matrix = 0; matrix < desc.count; matrix++) {
        pm_error reason;
        pm_status status = pm_check_column_order(&shape, matrix, &reason);
        if (status == PM_ERROR_HOST_MEMORY) return PM_FAIL_MEMORY(error);
        if (status != PM_OK) return pm_tensor_refuse(weight, error, "its %s", reason.message);
    }
    return PM_OK;
}

/* A refused weight keeps the type and the shape that its data has in the file. */
static pm_status combine(pm_layer *layer, pm_error *error) {
    pm_tensor *weight = layer->weight;
    pm_tensor_forgive(weight);
    weight->is_checkpoint = true;
    parts found = take_parts(layer);
    if (layer->file->lacks_shards)
        pm_layer_refuse(layer, "it may have parts in the model's other shards, which are missing "
                               "or damaged");
    pm_tensor read = *weight;
    if (found.scales) read.scales = found.scales->data;
    if (found.offsets) read.offsets = found.offsets->data;
    if (layer->problem[0] || !found.format || !found.shape ||
        !read_format(layer, found.format->data, &read) ||
        !read_shape(layer, found.shape->data, &read) ||
        !read_global_scale(layer, found.global_scale, &read) || !check_arrays(layer, &read)) {
        pm_layer_refuse(layer, "its format or its shape belongs to another weight");
        return pm_tensor_refuse(weight, error, "%s", layer->problem);
    }
    *weight = read;
    weight->side_scale_bytes = found.global_scale ? found.global_scale->data.size : 0;
    if (found.column_order) PM_TRY(read_column_order(weight, found.column_order, error));
    if (!layer->side_scale) return PM_OK;
    return pm_fold_side_scale(layer->file, weight, layer->side_scale, NULL, error);
}

/* A stack of experts gets the ending ".weight", as it does in other checkpoints. */
static pm_status rename_weight(pm_tensor *weight, pm_error *error) {
    weight->name[strlen(weight->name) - strlen(DATA)] = 0;
    if (strcmp(weight->name, "weight") == 0 || pm_has_suffix(weight->name, ".weight")) return PM_OK;
    char *name;
    if (asprintf(&name, "%s.weight", weight->name) < 0) return PM_FAIL_MEMORY(error);
    free(weight->name);
    weight->name = name;
    return PM_OK;
}

pm_status pm_state_dict_combine(pm_file *file, pm_error *error) {
    bool is_found = false;
    for (size_t i = 0; i < file->tensor_count; i++) {
        pm_tensor *each = &file->tensors[i];
        if (each->folded || !pm_has_suffix(each->name, DATA)) continue;
        pm_layer layer = {.file = file, .weight = each, .stem = strlen(each->name) - strlen(DATA)};
        if (!has_part(&layer, DATA, "u8") || !has_part(&layer, ".format", "u8") ||
            !has_part(&layer, ".shape", "i64"))
            continue;
        PM_TRY(combine(&layer, error));
        is_found = true;
    }
    if (!is_found) return PM_OK;
    /* Names change only now, since the index is sorted by them. No other reader has run yet. */
    for (size_t i = 0; i < file->tensor_count; i++)
        if (file->tensors[i].is_checkpoint) PM_TRY(rename_weight(&file->tensors[i], error));
    return pm_model_index(file, error);
}
