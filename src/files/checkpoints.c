#include "files/checkpoints.h"

#include "files/layer.h"
#include "files/paths.h"
#include "files/shown.h"
#include "files/siblings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---- Floats of 8 and 4 bits ----------------------------------------------------------------- */

static bool read_fp8_scales(pm_layer *layer, const pm_tensor *scales) {
    uint64_t group;
    return pm_layer_set_scales(layer, scales, &group) &&
           pm_layer_set_format(layer, "fp8", group, scales->format);
}

/* All of these multiply. ModelOpt's fused experts have no ".weight" in their own names. */
static bool read_fp8(pm_layer *layer) {
    static const char *const suffixes[] = {"_scale", "_scale_inv", "_weight_scale"};
    const pm_tensor *scales = NULL, *zeros = pm_layer_take(layer, "_zero_point");
    for (size_t i = 0; i < PM_COUNT(suffixes); i++) {
        const pm_tensor *found = pm_layer_take(layer, suffixes[i]);
        if (found && scales) return pm_layer_refuse(layer, "it has two tensors of scales");
        scales = found ? found : scales;
    }
    if (!scales) return pm_layer_lacks(layer, ".weight_scale or .weight_scale_inv");
    for (size_t i = 0; zeros && i < zeros->data.size; i++)
        if (zeros->data.start[i]) return pm_layer_refuse(layer, "it is FP8 with zero points");
    return read_fp8_scales(layer, scales);
}

static bool read_gguf_fp8(pm_layer *layer) {
    pm_tensor *weight = layer->weight;
    const pm_tensor *scales = pm_sibling(layer->file, weight, "scale");
    if (scales) {
        layer->stem -= strlen("weight");
        return pm_layer_take(layer, "scale") && read_fp8_scales(layer, scales);
    }
    weight->conversion = (pm_conversion){.groups = 1, .block_rows = 1};
    return pm_layer_set_format(layer, "fp8", pm_tensor_desc(weight).k, "f32");
}

/* ModelOpt's bytes are MLX's, and its second scale multiplies. */
static bool read_modelopt_nvfp4(pm_layer *layer) {
    const pm_tensor *scales = pm_layer_take(layer, "_scale");
    layer->side_scale = pm_layer_take(layer, "_scale_2");
    if (!scales) scales = pm_layer_take(layer, "_weight_scale");
    if (!layer->side_scale) layer->side_scale = pm_layer_take(layer, "_weight_scale_2");
    if (!scales || !layer->side_scale)
        return pm_layer_lacks(layer, scales ? ".weight_scale_2" : ".weight_scale");
    if (!pm_layer_set_nvfp4(layer, scales)) return false;
    snprintf(layer->weight->format, sizeof layer->weight->format, "mlx_nvfp4");
    return true;
}

/* gpt-oss's bytes are MLX's too, with one more axis for the 16 bytes of a block. */
static bool read_mxfp4_blocks(pm_layer *layer) {
    pm_tensor *weight = layer->weight;
    const pm_tensor *scales = pm_layer_take(layer, "scales");
    if (!scales) return pm_layer_lacks(layer, "scales");
    uint32_t rank = weight->rank - 1;
    if (!pm_tensor_is(scales, "u8") || rank < 2 || weight->shape[rank] != 16 ||
        scales->rank != rank ||
        memcmp(weight->shape, scales->shape, rank * sizeof weight->shape[0]) != 0)
        return pm_layer_refuse(layer, "it is not MXFP4's blocks of 16 bytes, with a u8 scale each");
    weight->rank = rank;
    weight->shape[rank] = 0;
    weight->shape[rank - 1] *= 32;
    weight->scales = scales->data;
    snprintf(weight->format, sizeof weight->format, "mlx_mxfp4");
    return true;
}

/* ---- Finding the layers --------------------------------------------------------------------- */

/* The shapes cannot tell which zero points GPTQ means, nor ModelOpt's NVFP4 from others' swizzled
 * one, and may mislead about the size of a group. */
static bool refuse_without_config(pm_layer *layer) {
    static const char *const suffixes[] = {"scales",      "qzeros",        "g_idx",
                                           "_scale",      "_scale_2",      "_shape",
                                           "_zero_point", "_global_scale", "_g_idx"};
    const char *name = layer->weight->name;
    for (size_t i = 0; i < PM_COUNT(suffixes); i++) pm_layer_take(layer, suffixes[i]);
    return pm_layer_refuse(
        layer,
        "its layer is quantized with %s, and needs a readable config.json with a "
        "\"quantization_config\" in its folder",
        pm_has_suffix(name, "qweight")  ? "AWQ or GPTQ"
        : pm_has_suffix(name, "packed") ? "compressed-tensors"
                                        : "ModelOpt (NVFP4)");
}

/* The first entry that matches a tensor makes it the codes of a layer. */
static const struct {
    const char *method; /* the config's, or "" if it has none */
    const char *type;   /* of the codes; NULL: any but floats */
    const char *ending; /* of their name */
    const char *tail;   /* the end of that, which the other parts' names lack */
    const char *part;   /* a suffix that one of those must have, or NULL */
    pm_layer_reader read;
} KINDS[] = {
    {"gptq", NULL, "qweight", "qweight", NULL, pm_read_gptq},
    {"awq", NULL, "qweight", "qweight", NULL, pm_read_awq},
    {"compressed-tensors", NULL, "weight_packed", "_packed", NULL, pm_read_packed},
    {"compressed-tensors", "i8", "weight", "", NULL, pm_read_int8},
    {"compressed-tensors", "f8_e4m3", "", "", NULL, read_fp8},
    {"fp8", "f8_e4m3", "", "", NULL, read_fp8},
    {"fbgemm_fp8", "f8_e4m3", "", "", NULL, read_fp8},
    {"modelopt", "f8_e4m3", "", "", NULL, read_fp8},
    {"modelopt", "u8", "", "", "_scale_2", read_modelopt_nvfp4},
    {"modelopt", "u8", "", "", "_weight_scale_2", read_modelopt_nvfp4},
    {"mxfp4", "u8", "blocks", "blocks", NULL, read_mxfp4_blocks},
    {"", "u8", "blocks", "blocks", "scales", read_mxfp4_blocks},
    {"", "f8_e4m3", "", "", NULL, read_fp8},
    {"", NULL, "qweight", "qweight", NULL, refuse_without_config},
    {"", NULL, "weight_packed", "_packed", NULL, refuse_without_config},
    {"", "u8", "weight", "", "_scale_2", refuse_without_config},
};

static bool may_hold_codes(const pm_tensor *tensor, const char *type) {
    /* Scales in FP8 are no weights, even if their own weight has not claimed them. */
    if (tensor->folded || tensor->is_checkpoint || tensor->rank < 2 ||
        pm_has_suffix(tensor->name, "scale"))
        return false;
    return type ? pm_tensor_is(tensor, type) : tensor->problem != NULL;
}

/* The name of the layer's weight, or NULL if memory runs out. */
static char *name_weight(const pm_layer *layer) {
    const char *name = layer->weight->name;
    size_t length = layer->stem;
    if (length && !name[length] && (strcmp(name, "weight") == 0 || pm_has_suffix(name, ".weight")))
        return strdup(name);
    if (pm_has_suffix(name, "weight_packed")) length -= strlen("weight");
    if (length && name[length] && strchr("._", name[length - 1])) length--;
    char *joined;
    return asprintf(&joined, "%.*s%sweight", (int)length, name, length ? "." : "") < 0 ? NULL
                                                                                       : joined;
}

/* compressed-tensors can rotate a layer's inputs or outputs as the model runs. */
static bool has_online_transform(json_object *settings) {
    json_object *transforms = pm_json_member(settings, "transform_config", json_type_object);
    json_object *groups = pm_json_member(transforms, "config_groups", json_type_object);
    if (!groups) return false;
    json_object_iter group;
    json_object_object_foreachC(groups, group) {
        json_object *uses = pm_json_member(group.val, "apply", json_type_array);
        for (size_t i = 0; uses && i < json_object_array_length(uses); i++) {
            const char *place = json_object_get_string(
                pm_json_member(json_object_array_get_idx(uses, i), "location", json_type_string));
            if (place && (strcmp(place, "input") == 0 || strcmp(place, "output") == 0)) return true;
        }
    }
    return false;
}

/* A refused layer keeps the type and the shape that its codes have in the file. */
static pm_status combine(pm_layer *layer, pm_layer_reader read, pm_error *error) {
    pm_tensor *weight = layer->weight, stored = *weight;
    pm_tensor_forgive(weight);
    weight->is_checkpoint = true;
    if (weight->elsewhere || !weight->data.size) pm_layer_refuse(layer, "it is empty");
    read(layer);
    if (layer->lacks_memory) return PM_FAIL_MEMORY(error);
    if (layer->file->lacks_shards)
        pm_layer_refuse(layer,
                        "it may have parts in the model's other shards, which are missing or "
                        "damaged");
    if (has_online_transform(layer->settings))
        pm_layer_refuse(layer, "the \"transform_config\" of config.json may rotate its inputs or "
                               "outputs, which packmul does not do");
    /* So far all the parts' bytes count as side scales'. */
    weight->side_scale_bytes -= weight->scales.size + weight->offsets.size;
    if (layer->problem[0]) {
        memcpy(weight->format, stored.format, sizeof weight->format);
        memcpy(weight->shape, stored.shape, sizeof weight->shape);
        weight->rank = stored.rank;
        return pm_tensor_refuse(weight, error, "%s", layer->problem);
    }
    if (!layer->side_scale) return PM_OK;
    weight->side_scale_bytes -= layer->side_scale->data.size;
    return pm_fold_side_scale(layer->file, weight, layer->side_scale, NULL, error);
}

/* Names change only once all layers are read, since the index is sorted by them. */
static pm_status combine_tensor(pm_layer *layer, const char *method, char **name, pm_error *error) {
    pm_tensor *weight = layer->weight;
    for (size_t i = 0; i < PM_COUNT(KINDS); i++) {
        if (strcmp(method, KINDS[i].method) != 0 || !may_hold_codes(weight, KINDS[i].type) ||
            !pm_has_suffix(weight->name, KINDS[i].ending))
            continue;
        layer->stem = strlen(weight->name) - strlen(KINDS[i].tail);
        if (KINDS[i].part &&
            !pm_model_lookup_joined(layer->file, weight->name, layer->stem, KINDS[i].part))
            continue;
        *name = name_weight(layer);
        if (!*name) return PM_FAIL_MEMORY(error);
        const pm_tensor *rival = pm_model_lookup(layer->file, *name);
        bool is_free = (!rival || rival == weight) && strlen(*name) <= PM_LONGEST_TENSOR_NAME;
        if (!is_free)
            pm_layer_refuse(layer, "it cannot be named '%s', which is taken or too long",
                            pm_show(*name).text);
        PM_TRY(combine(layer, KINDS[i].read, error));
        /* A tensor with no other parts may be anything, and keeps its name. */
        if (!is_free || (!*KINDS[i].tail && !weight->scales.size && !weight->side_scale_bytes)) {
            free(*name);
            *name = NULL;
        }
        break;
    }
    return PM_OK;
}

pm_status pm_checkpoint_combine(pm_file *file, const char *method, json_object *settings,
                                pm_error *error) {
    char **names = calloc(file->tensor_count + 1, sizeof *names);
    if (!names) return PM_FAIL_MEMORY(error);
    pm_status status = PM_OK;
    for (size_t i = 0; i < file->tensor_count && status == PM_OK; i++) {
        pm_layer layer = {.file = file, .settings = settings, .weight = &file->tensors[i]};
        status = combine_tensor(&layer, method, &names[i], error);
    }
    bool is_renamed = false;
    for (size_t i = 0; i < file->tensor_count; i++) {
        if (!names[i]) continue;
        free(file->tensors[i].name);
        file->tensors[i].name = names[i];
        is_renamed = true;
    }
    free(names);
    if (status != PM_OK || !is_renamed) return status;
    /* The zero points that were read need not stay in memory. */
    for (size_t i = 0; i < file->mapping_count; i++)
        pm_mapping_drop_pages(&file->mappings[i], file->mappings[i].bytes, file->mappings[i].size);
    return pm_model_index(file, error);
}

pm_status pm_checkpoint_combine_gguf(pm_file *file, pm_error *error) {
    for (size_t i = 0; i < file->tensor_count; i++) {
        pm_tensor *each = &file->tensors[i];
        pm_layer layer = {.file = file, .weight = each, .stem = strlen(each->name)};
        if (may_hold_codes(each, "f8_e4m3")) PM_TRY(combine(&layer, read_gguf_fp8, error));
    }
    return pm_model_index(file, error);
}
