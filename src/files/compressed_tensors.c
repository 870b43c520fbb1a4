/* compressed-tensors: NAME.weight_packed or an i8 NAME.weight, with NAME.weight_scale and others.
 */
#include "files/layer.h"
#include "formats/arrays.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

enum { WORD_BITS = 32 };

/* Zero points are signed bytes in the shape of the scales, or words that are filled along m. */
static bool read_zero_points(pm_layer *layer, const pm_tensor *zeros, const pm_tensor *scales) {
    static const char *const keys[] = {"symmetric", NULL};
    pm_tensor *weight = layer->weight;
    pm_conversion *how = &weight->conversion;
    if (!zeros)
        return pm_layer_allows(layer, keys, true) || pm_layer_lacks(layer, ".weight_zero_point");
    weight->offsets = zeros->data;
    if (pm_tensor_is(zeros, "i8") && pm_tensor_axes_match(zeros, scales, scales->rank)) {
        how->zeros = PM_PACKING_SIGNED_BYTES;
        for (size_t i = 0; i < zeros->data.size; i++) {
            if ((uint8_t)(zeros->data.start[i] + (1u << (how->bits - 1))) >> how->bits)
                return pm_layer_refuse(layer, "its zero points do not fit its %" PRIu32 " bits",
                                       how->bits);
        }
        return true;
    }
    how->zeros = PM_PACKING_COMPRESSED_TENSORS;
    pm_weight_desc words = pm_tensor_desc(zeros);
    if (pm_tensor_is(zeros, "i32") && pm_tensor_axes_match(weight, zeros, weight->rank - 2) &&
        how->block_rows == 1 && words.k == how->groups &&
        words.m == pm_divide_up(pm_tensor_desc(weight).m * how->bits, WORD_BITS))
        return true;
    return pm_layer_refuse(layer, "its .weight_zero_point does not match its .weight_scale");
}

/* The library fills a list of groups with -1 until it is used. */
static bool is_unset(const pm_tensor *list) {
    for (size_t i = 0; i < list->data.size; i++)
        if (list->data.start[i] != UINT8_MAX) return false;
    return true;
}

typedef struct parts {
    const pm_tensor *scales, *zeros, *list;
} parts;

static parts take_parts(pm_layer *layer) {
    return (parts){pm_layer_take(layer, "_scale"), pm_layer_take(layer, "_zero_point"),
                   pm_layer_take(layer, "_g_idx")};
}

/* The weight has its shape and its bits. */
static bool read_integers(pm_layer *layer, parts has) {
    uint64_t group, listed;
    if (!has.scales) return pm_layer_lacks(layer, ".weight_scale");
    if (!pm_layer_set_scales(layer, has.scales, &group)) return false;
    if (has.list && !is_unset(has.list)) {
        if (!pm_layer_read_groups(layer, has.list, layer->weight->conversion.groups, &listed))
            return false;
        if (listed != group)
            return pm_layer_refuse(layer, "its .weight_g_idx has other groups than config.json");
    }
    return read_zero_points(layer, has.zeros, has.scales) &&
           pm_layer_set_integers(layer, group, has.scales->format);
}

bool pm_read_int8(pm_layer *layer) {
    layer->weight->conversion = (pm_conversion){.codes = PM_PACKING_SIGNED_BYTES, .bits = 8};
    return read_integers(layer, take_parts(layer));
}

/* weight_shape has the sizes before packing. */
static bool read_shape(pm_layer *layer, const pm_tensor *shape) {
    static const char *const keys[] = {"num_bits", NULL};
    pm_tensor *weight = layer->weight;
    if (!shape) return pm_layer_lacks(layer, ".weight_shape");
    size_t size = pm_tensor_is(shape, "i64") ? 8 : pm_tensor_is(shape, "i32") ? 4 : 0;
    uint32_t last = weight->rank - 1;
    bool matches = shape->data.size && shape->data.size == weight->rank * size;
    for (uint32_t axis = 0; axis < last && matches; axis++)
        matches = pm_load(shape->data.start + axis * size, size) == weight->shape[axis];
    if (!matches)
        return pm_layer_refuse(layer, "its .weight_shape is not that of its .weight_packed");
    uint64_t k = pm_load(shape->data.start + last * size, size);
    uint64_t row_bits = weight->shape[last] * WORD_BITS, bits = k ? row_bits / k : 0;
    if ((bits != 2 && bits != 4 && bits != 8) || bits * k != row_bits ||
        !pm_layer_allows(layer, keys, (int64_t)bits))
        return pm_layer_refuse(layer,
                               "it packs %" PRIu64 " columns into %" PRIu64
                               " words, where packmul reads whole words of 2, 4 or 8 bits, as the "
                               "\"num_bits\" of config.json",
                               k, weight->shape[last]);
    weight->shape[last] = k;
    weight->conversion.bits = (uint32_t)bits;
    return true;
}

static bool read_nvfp4(pm_layer *layer, parts has, pm_tensor *global) {
    pm_tensor *weight = layer->weight;
    if (!has.scales) return pm_layer_lacks(layer, ".weight_scale");
    if (!pm_layer_set_nvfp4(layer, has.scales)) return false;
    if (has.zeros || has.list)
        return pm_layer_refuse(layer, "it is NVFP4 with zero points or a list of groups");
    if (!global) return pm_layer_lacks(layer, ".weight_global_scale");
    float divisor = pm_tensor_is(global, "f32") && global->data.size == sizeof divisor
                        ? pm_load_float(PM_F32, global->data.start, 0)
                        : 0;
    if (!(divisor >= 1e-30f && divisor <= 1e30f))
        return pm_layer_refuse(layer, "its .weight_global_scale is not one f32 from 1e-30 to 1e30");
    layer->side_scale = global;
    snprintf(weight->format, sizeof weight->format, "fp4_g16_e4m3");
    return true;
}

bool pm_read_packed(pm_layer *layer) {
    parts has = take_parts(layer);
    const pm_tensor *shape = pm_layer_take(layer, "_shape");
    if (pm_tensor_is(layer->weight, "u8") && (!has.scales || pm_tensor_is(has.scales, "f8_e4m3")))
        return read_nvfp4(layer, has, pm_layer_take(layer, "_global_scale"));
    if (!pm_tensor_is(layer->weight, "i32"))
        return pm_layer_refuse(
            layer, "its layer is quantized with %s, in a way that packmul does not read",
            layer->file->method);
    return read_shape(layer, shape) && read_integers(layer, has);
}
