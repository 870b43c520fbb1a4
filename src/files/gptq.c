/* GPTQ and AWQ keep a layer transposed: qweight has its codes in i32 words, scales is [groups][m],
 * and qzeros is [groups][m] zero points in words. GPTQ fills a word of qweight along k, and AWQ
 * along m. */
#include "core/numbers.h"
#include "files/conversion.h"
#include "files/layer.h"
#include "files/paths.h"
#include "files/shown.h"

#include <inttypes.h>
#include <stdio.h>
#include <strings.h>

enum { WORD_BITS = 32 };

typedef struct parts {
    const pm_tensor *scales, *zeros;
} parts;

static bool is_on(const pm_layer *layer, const char *key) {
    return json_object_get_boolean(pm_json_member(layer->settings, key, json_type_boolean));
}

/* The first of these settings that the config has, or `usual`. */
static const char *layout_of(const pm_layer *layer, const char *const *keys, const char *usual) {
    for (; *keys; keys++)
        if (*pm_layer_text(layer, *keys)) return pm_layer_text(layer, *keys);
    return usual;
}

/* A config may give some layers other bits, so they come from the length of qzeros' rows. */
static bool find_bits(pm_layer *layer, uint64_t m, uint64_t words, uint32_t *bits) {
    static const char *const keys[] = {"bits", "w_bit", NULL};
    uint32_t fitting = 0;
    for (uint32_t each = 1; each <= 8; each++) {
        if (pm_divide_up(m * each, WORD_BITS) != words || !pm_layer_allows(layer, keys, each))
            continue;
        *bits = each;
        fitting++;
    }
    if (fitting != 1)
        return pm_layer_refuse(layer, "the \"bits\" of config.json do not settle the shapes of its "
                                      ".qzeros and .scales");
    if (*bits == 2 || *bits == 4 || *bits == 8) return true;
    return pm_layer_refuse(
        layer, "it is quantized with %s to %" PRIu32 " bits, where packmul reads 2, 4 and 8",
        layer->file->method, *bits);
}

/* Sets all of the weight but its format and shape. */
static bool read_parts(pm_layer *layer, parts has, pm_packing codes, pm_packing zeros) {
    pm_tensor *weight = layer->weight;
    if (!has.scales || !has.zeros) return pm_layer_lacks(layer, has.scales ? ".qzeros" : ".scales");
    if (!pm_tensor_is(weight, "i32") || !pm_tensor_is(has.zeros, "i32"))
        return pm_layer_refuse(layer,
                               "its .qweight and .qzeros are %s and %s, where packmul reads i32",
                               weight->format, has.zeros->format);
    if (weight->rank != 2 || has.scales->rank != 2 || !has.scales->data.size ||
        !pm_tensor_axes_match(has.scales, has.zeros, 1) || has.scales->shape[1] > INT32_MAX)
        return pm_layer_refuse(layer,
                               "its .qweight, .qzeros and .scales are not matching matrices");
    uint64_t m = has.scales->shape[1];
    weight->scales = has.scales->data;
    weight->offsets = has.zeros->data;
    weight->conversion = (pm_conversion){.codes = codes,
                                         .zeros = zeros,
                                         .groups = has.scales->shape[0],
                                         .block_rows = 1,
                                         .row_stride = 1,
                                         .group_stride = m};
    return find_bits(layer, m, has.zeros->shape[1], &weight->conversion.bits);
}

static bool refuse_shape(pm_layer *layer) {
    return pm_layer_refuse(layer, "the shapes of its .qweight and .scales are not those of %s",
                           layer->file->method);
}

/* GPTQModel stores an embedding with the tokens along k, so its rows would not be the tokens'. */
static bool is_embedding(const pm_tensor *weight) {
    static const char *const names[] = {"embed_tokens.qweight", "embeddings.qweight",
                                        "embed_in.qweight", "wte.qweight"};
    for (size_t i = 0; i < PM_COUNT(names); i++)
        if (pm_has_suffix(weight->name, names[i])) return true;
    return false;
}

/* Symmetric zero points that are all one off were saved under the other convention. */
static bool check_convention(pm_layer *layer) {
    const pm_tensor *weight = layer->weight;
    int first = pm_zero_point(weight, 0, 0), middle = 1 << (weight->conversion.bits - 1);
    if (!is_on(layer, "sym") || (first != middle - 1 && first != middle + 1)) return true;
    for (uint64_t group = 0; group < weight->conversion.groups; group++) {
        for (uint64_t row = 0; row < weight->shape[0]; row++)
            if (pm_zero_point(weight, row, group) != first) return true;
    }
    return pm_layer_refuse(layer,
                           "config.json says that it is symmetric, but its zero points are all %d: "
                           "the \"checkpoint_format\" should probably be \"%s\"",
                           first, first > middle ? "gptq_v2" : "gptq");
}

bool pm_read_gptq(pm_layer *layer) {
    static const char *const keys[] = {"checkpoint_format", "format", NULL};
    pm_tensor *weight = layer->weight;
    parts has = {pm_layer_take(layer, "scales"), pm_layer_take(layer, "qzeros")};
    const pm_tensor *list = pm_layer_take(layer, "g_idx");
    const char *layout = layout_of(layer, keys, "gptq");
    bool is_v1 = strcasecmp(layout, "gptq") == 0;
    if (!is_v1 && strcasecmp(layout, "gptq_v2") != 0)
        return pm_layer_refuse(layer, "it is in GPTQ's format '%s', which packmul does not read",
                               pm_show(layout).text);
    if (*pm_layer_text(layer, "rotation"))
        return pm_layer_refuse(layer, "config.json gives it a \"rotation\" of its inputs, which "
                                      "packmul does not apply");
    if (is_embedding(weight))
        return pm_layer_refuse(layer, "it is an embedding in GPTQ, which packmul does not read");
    if (!read_parts(layer, has, PM_PACKING_GPTQ, is_v1 ? PM_PACKING_GPTQ_V1 : PM_PACKING_GPTQ))
        return false;
    uint64_t m = has.scales->shape[1], groups = weight->conversion.groups, group;
    if (weight->shape[1] != m) return refuse_shape(layer);
    weight->shape[1] = weight->shape[0] * (WORD_BITS / weight->conversion.bits);
    weight->shape[0] = m;

    if (list) {
        if (!pm_layer_read_groups(layer, list, groups, &group)) return false;
    } else if (groups > 1 && is_on(layer, "desc_act") && !is_on(layer, "static_groups")) {
        return pm_layer_lacks(layer, ".g_idx, as act-order (desc_act) needs,");
    } else {
        group = pm_layer_block(layer, false, weight->shape[1], groups);
    }
    return group && check_convention(layer) &&
           pm_layer_set_integers(layer, group, has.scales->format);
}

bool pm_read_awq(pm_layer *layer) {
    static const char *const keys[] = {"version", "checkpoint_format", "format", NULL};
    pm_tensor *weight = layer->weight;
    parts has = {pm_layer_take(layer, "scales"), pm_layer_take(layer, "qzeros")};
    const char *layout = layout_of(layer, keys, "gemm");
    if (strcasecmp(layout, "gemm") != 0)
        return pm_layer_refuse(layer, "it is in AWQ's version '%s', where packmul reads 'gemm'",
                               pm_show(layout).text);
    if (!read_parts(layer, has, PM_PACKING_AWQ, PM_PACKING_AWQ)) return false;
    uint64_t m = has.scales->shape[1], k = weight->shape[0];
    if (weight->conversion.bits != 4 || weight->shape[1] * 8 != m) return refuse_shape(layer);
    weight->shape[0] = m;
    weight->shape[1] = k;
    uint64_t group = pm_layer_block(layer, false, k, weight->conversion.groups);
    return group && pm_layer_set_integers(layer, group, has.scales->format);
}
