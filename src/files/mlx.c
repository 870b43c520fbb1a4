#include "files/mlx.h"

#include "core/numbers.h"
#include "files/paths.h"
#include "files/shown.h"
#include "files/siblings.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { WORD_BITS = 32, DEFAULT_BITS = 4, DEFAULT_GROUP = 64, LARGEST_SETTING = 1 << 16 };

static float over_largest_weight(float value) { return value / (448 * 6); }
static float inverse(float value) { return 1 / value; }

/* The second level of nvfp4's scales, as MLX, ModelOpt and compressed-tensors each define it. */
static const struct {
    const char *leaf;
    pm_side_scale_fn meaning;
} SIDE_SCALES[] = {
    {"global_scale", over_largest_weight},
    {"weight_scale_2", NULL},
    {"weight_global_scale", inverse},
};

typedef struct layer_name {
    char text[PM_LONGEST_TENSOR_NAME + 1];
} layer_name;

typedef struct parts {
    pm_tensor *weight, *scales, *biases;
    json_object *entry; /* the layer's own in config.json, of any type; or NULL */
} parts;

/* A weight's key in config.json. */
static layer_name layer_of(const pm_tensor *weight) {
    layer_name layer;
    size_t length = strlen(weight->name);
    snprintf(layer.text, sizeof layer.text, "%.*s",
             (int)(length - pm_min(length, strlen(".weight"))), weight->name);
    return layer;
}

static json_object *entry_of(json_object *quantization, const pm_tensor *weight) {
    return json_object_object_get(quantization, layer_of(weight).text);
}

static bool is_packed(const pm_tensor *tensor) {
    return strcmp(tensor->format, "u32") == 0 &&
           (pm_has_suffix(tensor->name, ".weight") || strcmp(tensor->name, "weight") == 0);
}

bool pm_mlx_present(const pm_file *file) {
    for (size_t i = 0; i < file->tensor_count; i++)
        if (is_packed(&file->tensors[i])) return true;
    return false;
}

/* A part in a shard that was not asked for counts as missing. */
static pm_tensor *take_part(const pm_file *file, const pm_tensor *weight, const char *leaf,
                            pm_bytes *array) {
    pm_tensor *tensor = pm_sibling(file, weight, leaf);
    if (!tensor || tensor->elsewhere) return NULL;
    tensor->folded = true;
    *array = tensor->data;
    return tensor;
}

static uint64_t row_length(const pm_tensor *tensor) { return tensor->shape[tensor->rank - 1]; }

static bool has_layout(const parts *tensor, uint64_t bits, uint64_t group) {
    uint64_t row_bits;
    return !__builtin_mul_overflow(row_length(tensor->scales), bits * group, &row_bits) &&
           row_bits == row_length(tensor->weight) * WORD_BITS;
}

static void set_row_length(const parts *tensor, uint64_t group) {
    tensor->weight->shape[tensor->weight->rank - 1] = row_length(tensor->scales) * group;
}

/* A global scale that all the matrices share is the format's own, pm_weight_desc.global_scale. */
static pm_status read_global_scale(pm_tensor *weight, const pm_tensor *side, pm_error *error) {
    pm_bytes values = side->data;
    /* Comparing the array with itself, shifted by one, compares all its values. */
    if (weight->problem || strcmp(side->format, "f32") != 0 ||
        memcmp(values.start, values.start + sizeof(float), values.size - sizeof(float)) != 0)
        return PM_OK;
    free(weight->matrix_scales);
    weight->matrix_scales = NULL;
    weight->global_scale = pm_load_float(PM_F32, values.start, 0);
    if (weight->global_scale > 0) return PM_OK;
    return pm_tensor_refuse(weight, error, "its .global_scale is %g", weight->global_scale);
}

static pm_status read_side_scale(pm_file *file, const parts *tensor, pm_error *error) {
    pm_tensor *weight = tensor->weight;
    bool is_nvfp4 = strcmp(weight->format, "mlx_nvfp4") == 0;
    const char *found = NULL;
    for (size_t i = 0; i < PM_COUNT(SIDE_SCALES); i++) {
        const char *leaf = SIDE_SCALES[i].leaf;
        pm_tensor *side = pm_sibling(file, weight, leaf);
        if (!side) continue;
        if (side->elsewhere)
            PM_TRY(pm_tensor_refuse(weight, error,
                                    "its .%s is in another shard: open the model's folder", leaf));
        if (found)
            PM_TRY(pm_tensor_refuse(weight, error, "it has both a .%s and a .%s", found, leaf));
        if (!is_nvfp4) PM_TRY(pm_tensor_refuse(weight, error, "its .%s needs nvfp4", leaf));
        PM_TRY(pm_fold_side_scale(file, weight, side, SIDE_SCALES[i].meaning, error));
        if (i == 0) PM_TRY(read_global_scale(weight, side, error));
        found = leaf;
    }
    if (found) return PM_OK;
    if (json_object_get_boolean(json_object_object_get(tensor->entry, "global_scale")))
        return pm_tensor_refuse(weight, error,
                                "config.json gives it a .global_scale, which is missing");
    if (!is_nvfp4 || !file->lacks_shards) return PM_OK;
    return pm_tensor_refuse(weight, error,
                            "it may have a side scale in one of the model's other shards, which "
                            "are missing or damaged");
}

/* MLX passes an entry's members to the layer's to_quantized(), which takes no others. */
static pm_status check_entry(const parts *tensor, pm_error *error) {
    static const char *const known[] = {"bits", "group_size", "mode", "global_scale",
                                        "quantize_input"};
    if (!tensor->entry) return PM_OK;
    if (!json_object_is_type(tensor->entry, json_type_object)) {
        if (json_object_is_type(tensor->entry, json_type_boolean) &&
            json_object_get_boolean(tensor->entry))
            return PM_OK;
        return pm_tensor_refuse(tensor->weight, error,
                                "it is quantized, but its entry in config.json is neither true nor "
                                "an object of settings");
    }
    json_object_iter member;
    json_object_object_foreachC(tensor->entry, member) {
        size_t i = 0;
        while (i < PM_COUNT(known) && strcmp(member.key, known[i]) != 0) i++;
        if (i == PM_COUNT(known))
            return pm_tensor_refuse(tensor->weight, error,
                                    "config.json gives it the setting '%s', which packmul does not "
                                    "know",
                                    pm_show(member.key).text);
    }
    return PM_OK;
}

/* Each of these modes has one layout, so the shapes tell them apart with no help from the config.
 */
static pm_status describe_float_codes(const parts *tensor, pm_error *error) {
    static const struct {
        const char *format;
        uint64_t bits, group;
    } modes[] = {{"mlx_nvfp4", 4, 16}, {"mlx_mxfp4", 4, 32}, {"mlx_mxfp8", 8, 32}};
    pm_tensor *weight = tensor->weight;
    for (size_t i = 0; i < PM_COUNT(modes) && !tensor->biases; i++) {
        if (!has_layout(tensor, modes[i].bits, modes[i].group)) continue;
        snprintf(weight->format, sizeof weight->format, "%s", modes[i].format);
        set_row_length(tensor, modes[i].group);
        return PM_OK;
    }
    return pm_tensor_refuse(weight, error,
                            "it has u8 scales, but is not laid out as mxfp4, nvfp4 or mxfp8");
}

/* A setting that is absent or null keeps its default. */
static bool read_setting(json_object *settings, const char *key, uint64_t *value) {
    json_object *member = json_object_object_get(settings, key);
    return !member || (pm_json_count(member, value) && *value && *value <= LARGEST_SETTING);
}

/* As in MLX, what a layer's entry leaves out does not come from the model's settings. */
static bool read_layout(json_object *settings, bool is_entry, uint64_t *bits, uint64_t *group) {
    *bits = is_entry ? DEFAULT_BITS : 0;
    *group = is_entry ? DEFAULT_GROUP : 0;
    return read_setting(settings, "bits", bits) && read_setting(settings, "group_size", group) &&
           *bits && *group;
}

/* The shapes give only bits times group size: 4 by 64 looks like 8 by 32, so it is never guessed.
 */
static pm_status describe_affine(const parts *tensor, json_object *quantization, pm_error *error) {
    pm_tensor *weight = tensor->weight;
    const pm_tensor *scales = tensor->scales, *biases = tensor->biases;
    if (!biases) return pm_tensor_refuse(weight, error, "its .biases are missing");
    if (scales->problem || strcmp(scales->format, biases->format) != 0 ||
        !pm_tensor_axes_match(scales, biases, scales->rank))
        return pm_tensor_refuse(weight, error,
                                "its .scales and .biases must have one shape and one float type");
    if (!quantization)
        return pm_tensor_refuse(weight, error,
                                "its bits and group size are unknown: it needs a config.json with "
                                "\"quantization\" in its folder");
    bool is_own = json_object_is_type(tensor->entry, json_type_object);
    json_object *settings = is_own ? tensor->entry : quantization;
    uint64_t bits, group;
    if (!read_layout(settings, is_own, &bits, &group))
        return pm_tensor_refuse(
            weight, error, "config.json gives it no whole numbers as \"bits\" and \"group_size\"");
    const char *mode = json_object_get_string(pm_json_member(settings, "mode", json_type_string));
    if (mode && strcmp(mode, "affine") != 0)
        return pm_tensor_refuse(weight, error,
                                "its scales are affine, but config.json gives it the mode '%s'",
                                pm_show(mode).text);
    if (!has_layout(tensor, bits, group))
        return pm_tensor_refuse(weight, error,
                                "config.json gives it %" PRIu64 " bits in groups of %" PRIu64
                                ", but its rows have %" PRIu64 " words and %" PRIu64 " scales",
                                bits, group, row_length(weight), row_length(scales));
    snprintf(weight->format, sizeof weight->format, "mlx_affine%u_g%u_%.4s", (unsigned)bits,
             (unsigned)group, scales->format);
    set_row_length(tensor, group);
    return PM_OK;
}

static pm_status describe(const parts *tensor, json_object *quantization, pm_error *error) {
    pm_tensor *weight = tensor->weight;
    if (!tensor->scales)
        return pm_tensor_refuse(weight, error,
                                "its .scales are missing; if they are in another shard, open the "
                                "model's folder");
    if (!weight->rank || !weight->data.size ||
        !pm_tensor_axes_match(weight, tensor->scales, weight->rank - 1))
        return pm_tensor_refuse(weight, error, "its shape does not match that of its .scales");
    PM_TRY(check_entry(tensor, error));
    if (weight->problem) return PM_OK;
    return strcmp(tensor->scales->format, "u8") == 0 ? describe_float_codes(tensor, error)
                                                     : describe_affine(tensor, quantization, error);
}

static pm_status combine(pm_file *file, pm_tensor *weight, json_object *quantization,
                         pm_error *error) {
    parts tensor = {weight, take_part(file, weight, "scales", &weight->scales),
                    take_part(file, weight, "biases", &weight->offsets),
                    entry_of(quantization, weight)};
    /* That bare u32 is no format for weights is not the reason any more. */
    pm_tensor_forgive(weight);
    PM_TRY(describe(&tensor, quantization, error));
    return read_side_scale(file, &tensor, error);
}

/* ---- Entries that name no layer --------------------------------------------------------------
 *
 * Loaders rename layers, and some converters write the entries under other names than the tensors.
 * A layer that misses its entry falls to the model's settings. The shapes expose that, unless both
 * have the same bits times group size; then each layer that the entry may mean is in doubt. */

/* Each such entry is compared with every tensor. Past this many comparisons, every layer without an
 * entry is in doubt, which bounds the time. */
enum { MOST_COMPARISONS = 1 << 23 };

typedef struct doubts {
    pm_file *file;
    json_object *quantization;
    uint64_t bits, group; /* the model's settings */
    uint64_t comparisons;
    pm_error *error;
} doubts;

/* The part of a layer's name that survives a change of prefix: from its first number on, or else
 * its last word. */
static const char *tail_of(const char *layer) {
    for (const char *dot; (dot = strchr(layer, '.')); layer = dot + 1)
        if (dot > layer && layer + strspn(layer, "0123456789") == dot) break;
    return layer;
}

/* Layers outside the numbered blocks count as one block. */
static bool in_same_block(const char *tail, const char *other) {
    if (!strchr(tail, '.') || !strchr(other, '.')) return !strchr(tail, '.') && !strchr(other, '.');
    return strncmp(tail, other, strcspn(tail, ".") + 1) == 0;
}

static bool has_layer_with_tail(const pm_file *file, const char *tail) {
    for (const pm_tensor *each = file->tensors; each < file->tensors + file->tensor_count; each++)
        if (pm_has_suffix(each->name, ".weight") && strcmp(tail_of(layer_of(each).text), tail) == 0)
            return true;
    return false;
}

/* The entry may mean the layers with its tail. If there are none, it may mean any of its block. */
static pm_status cast_doubt(doubts *model, const char *key) {
    pm_file *file = model->file;
    const char *tail = tail_of(key);
    model->comparisons += file->tensor_count;
    bool means_all = model->comparisons > MOST_COMPARISONS;
    bool by_tail = has_layer_with_tail(file, tail);
    for (pm_tensor *each = file->tensors; each < file->tensors + file->tensor_count; each++) {
        if (each->problem || strncmp(each->format, "mlx_affine", strlen("mlx_affine")) != 0)
            continue;
        layer_name layer = layer_of(each);
        const char *its_tail = tail_of(layer.text);
        bool is_meant = by_tail ? strcmp(tail, its_tail) == 0 : in_same_block(tail, its_tail);
        if (!(is_meant || means_all) || entry_of(model->quantization, each)) continue;
        /* It is listed as the words that the file holds, since any format would be a guess. */
        each->shape[each->rank - 1] = row_length(each) * model->bits / WORD_BITS;
        snprintf(each->format, sizeof each->format, "u32");
        PM_TRY(pm_tensor_refuse(each, model->error,
                                "config.json leaves its format in doubt: its shapes fit the "
                                "model's %" PRIu64 " bits in groups of %" PRIu64
                                ", but the entry '%s' has other settings and may be meant for it; "
                                "give it an entry under its own name",
                                model->bits, model->group, pm_show(key).text));
    }
    return PM_OK;
}

static bool names_layer(const pm_file *file, const char *key) {
    char name[PM_LONGEST_TENSOR_NAME + sizeof ".weight" + 1];
    snprintf(name, sizeof name, "%.*s.weight", PM_LONGEST_TENSOR_NAME + 1, key);
    return pm_model_lookup(file, name) != NULL;
}

/* An object that holds no settings may hold entries, which are then out of MLX's sight. */
static pm_status find_strays(doubts *model, json_object *entries) {
    json_object_iter member;
    json_object_object_foreachC(entries, member) {
        if (model->comparisons > MOST_COMPARISONS) break;
        if (!json_object_is_type(member.val, json_type_object) ||
            (entries == model->quantization && names_layer(model->file, member.key)))
            continue;
        uint64_t bits, group;
        if (!json_object_object_get(member.val, "bits") &&
            !json_object_object_get(member.val, "group_size"))
            PM_TRY(find_strays(model, member.val));
        else if (!read_layout(member.val, true, &bits, &group) ||
                 (bits != model->bits && bits * group == model->bits * model->group))
            PM_TRY(cast_doubt(model, member.key));
    }
    return PM_OK;
}

pm_status pm_mlx_combine(pm_file *file, json_object *quantization, pm_error *error) {
    if (!pm_mlx_present(file)) return PM_OK;
    for (size_t i = 0; i < file->tensor_count; i++)
        if (is_packed(&file->tensors[i]))
            PM_TRY(combine(file, &file->tensors[i], quantization, error));
    doubts model = {.file = file, .quantization = quantization, .error = error};
    if (!quantization || !read_layout(quantization, false, &model.bits, &model.group)) return PM_OK;
    return find_strays(&model, quantization);
}
