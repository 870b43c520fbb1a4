#include "files/layer.h"

#include "files/conversion.h"
#include "files/shown.h"
#include "formats/arrays.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

/* What every library means if its config gives no size of a group or a block. */
enum { USUAL_BLOCK = 128 };

bool pm_layer_refuse(pm_layer *layer, const char *format, ...) {
    if (layer->problem[0]) return false;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(layer->problem, sizeof layer->problem, format, arguments);
    va_end(arguments);
    return false;
}

pm_tensor *pm_layer_take(pm_layer *layer, const char *suffix) {
    pm_tensor *part = pm_model_lookup_joined(layer->file, layer->weight->name, layer->stem, suffix);
    if (!part || part->folded) return NULL;
    part->folded = true;
    layer->weight->side_scale_bytes += part->data.size;
    if (part->elsewhere)
        pm_layer_refuse(layer,
                        "'%s' belongs to it, and is in another shard: open the model's folder",
                        pm_show(part->name).text);
    return layer->problem[0] ? NULL : part;
}

bool pm_layer_lacks(pm_layer *layer, const char *what) {
    return pm_layer_refuse(layer, "it is quantized, but the model has no %s for it", what);
}

/* ---- Settings ------------------------------------------------------------------------------- */

const char *pm_layer_text(const pm_layer *layer, const char *key) {
    const char *text =
        json_object_get_string(pm_json_member(layer->settings, key, json_type_string));
    return text ? text : "";
}

typedef struct numbers {
    int64_t values[16]; /* distinct; real models have one or two */
    size_t count;
} numbers;

static bool holds(const numbers *list, int64_t value) {
    for (size_t i = 0; i < list->count; i++)
        if (list->values[i] == value) return true;
    return false;
}

/* Of a pair for rows and columns, it takes the one at `axis`. */
static void collect(json_object *settings, const char *const *keys, size_t axis, numbers *list) {
    for (; *keys && json_object_is_type(settings, json_type_object); keys++) {
        json_object *member = json_object_object_get(settings, *keys);
        if (json_object_is_type(member, json_type_array))
            member = json_object_array_get_idx(member, axis);
        bool is_number = json_object_is_type(member, json_type_int) ||
                         json_object_is_type(member, json_type_boolean);
        int64_t value = json_object_get_int64(member);
        if (is_number && !holds(list, value) && list->count < PM_COUNT(list->values))
            list->values[list->count++] = value;
    }
}

/* compressed-tensors has settings for each of its "config_groups", and GPTQModel overrides the
 * model's for each of its "dynamic" patterns. */
static numbers stated(const pm_layer *layer, const char *const *keys, size_t axis) {
    numbers list = {0};
    collect(layer->settings, keys, axis, &list);
    json_object *groups = pm_json_member(layer->settings, "config_groups", json_type_object);
    json_object *patterns = pm_json_member(layer->settings, "dynamic", json_type_object);
    if (!groups && !patterns) return list;
    json_object_iter member;
    json_object_object_foreachC(groups ? groups : patterns, member) {
        collect(groups ? pm_json_member(member.val, "weights", json_type_object) : member.val, keys,
                axis, &list);
    }
    return list;
}

bool pm_layer_allows(const pm_layer *layer, const char *const *keys, int64_t number) {
    numbers list = stated(layer, keys, 0);
    return list.count == 0 || holds(&list, number);
}

/* Dividing would not do: 192 columns have two blocks of 128, and not of 96. */
uint64_t pm_layer_block(pm_layer *layer, bool of_rows, uint64_t extent, uint64_t count) {
    static const char *const keys[] = {"group_size", "q_group_size", "weight_block_size",
                                       "block_structure", NULL};
    if (count == 1) return extent;
    if (count == extent) return 1;
    numbers sizes = stated(layer, of_rows ? keys + 2 : keys, !of_rows);
    if (sizes.count == 0) sizes = (numbers){{USUAL_BLOCK}, 1};
    uint64_t found = 0, fitting = 0;
    for (size_t i = 0; i < sizes.count; i++) {
        if (sizes.values[i] <= 0 || pm_divide_up(extent, (uint64_t)sizes.values[i]) != count)
            continue;
        found = (uint64_t)sizes.values[i];
        fitting++;
    }
    if (fitting == 1) return found;
    return pm_layer_refuse(layer,
                           "it has %" PRIu64 " scales along %" PRIu64
                           " %s, which fits %s of the sizes of groups or blocks in config.json",
                           count, extent, of_rows ? "rows" : "columns",
                           fitting ? "several" : "none");
}

/* ---- Scales and formats --------------------------------------------------------------------- */

bool pm_layer_set_scales(pm_layer *layer, const pm_tensor *scales, uint64_t *group) {
    pm_tensor *weight = layer->weight;
    pm_conversion *how = &weight->conversion;
    pm_weight_desc desc = pm_tensor_desc(weight), grid = pm_tensor_desc(scales);
    uint64_t count;
    if (!pm_tensor_volume(scales, scales->rank, 1, &count) || !count)
        return pm_layer_refuse(layer, "'%s' is empty", pm_show(scales->name).text);
    if (count == 1 || (scales->rank == 1 && weight->rank > 2 && count == desc.count)) {
        grid.m = grid.k = 1;
    } else if (scales->rank == 1 && weight->rank == 2 && count == desc.m) {
        grid.m = count;
        grid.k = 1;
    } else if (!pm_tensor_axes_match(weight, scales, weight->rank - 2)) {
        return pm_layer_refuse(layer,
                               "the shape of '%s' gives no scale for each tensor, matrix, row or "
                               "block",
                               pm_show(scales->name).text);
    }
    weight->scales = scales->data;
    how->groups = grid.k;
    how->block_rows = pm_layer_block(layer, true, desc.m, grid.m);
    how->matrix_stride = count == 1 ? 0 : grid.m * grid.k;
    how->row_stride = grid.k;
    how->group_stride = 1;
    *group = pm_layer_block(layer, false, desc.k, grid.k);
    return how->block_rows && *group;
}

bool pm_layer_set_nvfp4(pm_layer *layer, const pm_tensor *scales) {
    pm_tensor *weight = layer->weight;
    uint32_t last = weight->rank - 1;
    if (!pm_tensor_is(scales, "f8_e4m3") || !pm_tensor_axes_match(weight, scales, last) ||
        weight->shape[last] != scales->shape[last] * 8)
        return pm_layer_refuse(layer,
                               "'%s' is not NVFP4's E4M3 scale for every 16 weights along the last "
                               "axis; packmul does not read transposed NVFP4",
                               pm_show(scales->name).text);
    weight->shape[last] *= 2;
    weight->scales = scales->data;
    return true;
}

bool pm_layer_set_format(pm_layer *layer, const char *kind, uint64_t group, const char *type) {
    pm_tensor *weight = layer->weight;
    uint64_t k = pm_tensor_desc(weight).k;
    if (strcmp(type, "f32") != 0 && strcmp(type, "f16") != 0 && strcmp(type, "bf16") != 0)
        return pm_layer_refuse(layer, "its scales are %s, not f32, f16 or bf16", type);
    if (group == k) {
        snprintf(weight->format, sizeof weight->format, "%.8s_row_%.4s", kind, type);
        return true;
    }
    if (group % PM_SMALLEST_GROUP || k % group)
        return pm_layer_refuse(layer,
                               "it has a scale for every %" PRIu64 " of its %" PRIu64
                               " columns, where packmul needs whole groups of a multiple of 16",
                               group, k);
    snprintf(weight->format, sizeof weight->format, "%.8s_g%" PRIu64 "_%.4s", kind, group, type);
    return true;
}

static bool is_symmetric(const pm_tensor *weight) {
    const pm_conversion *how = &weight->conversion;
    pm_weight_desc desc = pm_tensor_desc(weight);
    for (uint64_t group = 0; group < how->groups && weight->offsets.size; group++) {
        for (uint64_t row = 0; row < desc.count * desc.m; row++)
            if (pm_zero_point(weight, row, group) != 1 << (how->bits - 1)) return false;
    }
    return true;
}

/* Symmetric layers often store zero points, and configs are wrong about it too often to be asked.
 */
bool pm_layer_set_integers(pm_layer *layer, uint64_t group, const char *type) {
    pm_tensor *weight = layer->weight;
    if (is_symmetric(weight)) weight->offsets = (pm_bytes){0};
    if (weight->offsets.size && strcmp(type, "f32") == 0)
        return pm_layer_refuse(layer, "it has zero points and f32 scales, whose values packmul "
                                      "cannot hold exactly; quantize the model in f16 or bf16");
    char kind[16];
    snprintf(kind, sizeof kind, "%sint%" PRIu32, weight->offsets.size ? "u" : "",
             weight->conversion.bits);
    return pm_layer_set_format(layer, kind, group, type);
}

/* ---- Act-order ------------------------------------------------------------------------------ */

/* The tensor has an integer of `size` bytes for each of k columns. */
typedef struct group_list {
    const pm_tensor *tensor;
    size_t size;
    uint64_t k;
} group_list;

static uint64_t group_at(group_list list, uint64_t column) {
    return pm_load(list.tensor->data.start + column * list.size, list.size);
}

/* The length of the groups if they follow one another, or else 0. */
static uint64_t ordered_length(group_list list) {
    uint64_t length = 1;
    while (length < list.k && group_at(list, length) == 0) length++;
    for (uint64_t column = 0; column < list.k; column++)
        if (group_at(list, column) != column / length) return 0;
    return length;
}

/* A stable sort, so that layers with equal lists get equal orders. False if a group overflows. */
static bool sort_columns(group_list list, uint64_t count, uint32_t *filled, uint32_t *order) {
    uint64_t length = list.k / count;
    for (uint64_t column = 0; column < list.k; column++) {
        uint64_t group = group_at(list, column);
        if (group >= count || filled[group] == length) return false;
        order[group * length + filled[group]++] = (uint32_t)column;
    }
    return true;
}

static bool read_act_order(pm_layer *layer, group_list list, uint64_t count) {
    pm_tensor *weight = layer->weight;
    if (weight->rank != 2 || list.k > INT32_MAX)
        return pm_layer_refuse(layer, "it is in act-order, but it is a stack or k is too large");
    bool is_even = list.k % count == 0;
    if (is_even) {
        uint32_t *filled = calloc(count, sizeof *filled);
        weight->column_order = malloc(list.k * sizeof *weight->column_order);
        layer->lacks_memory = !filled || !weight->column_order;
        is_even = !layer->lacks_memory && sort_columns(list, count, filled, weight->column_order);
        free(filled);
    }
    return is_even || pm_layer_refuse(layer,
                                      "it is in act-order, and '%s' does not divide its %" PRIu64
                                      " columns into %" PRIu64 " equal groups",
                                      pm_show(list.tensor->name).text, list.k, count);
}

bool pm_layer_read_groups(pm_layer *layer, const pm_tensor *list, uint64_t count, uint64_t *group) {
    uint64_t k = pm_tensor_desc(layer->weight).k;
    size_t size = pm_tensor_is(list, "i32") ? 4 : pm_tensor_is(list, "i64") ? 8 : 0;
    if (!size || list->data.size != k * size)
        return pm_layer_refuse(layer, "'%s' is not an integer for each of its %" PRIu64 " columns",
                               pm_show(list->name).text, k);
    *group = ordered_length((group_list){list, size, k});
    if (*group == 0) {
        *group = k / count;
        return read_act_order(layer, (group_list){list, size, k}, count);
    }
    if (pm_divide_up(k, *group) == count) return true;
    return pm_layer_refuse(layer, "'%s' does not list its %" PRIu64 " groups",
                           pm_show(list->name).text, count);
}
