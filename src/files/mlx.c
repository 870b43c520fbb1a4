#include "files/mlx.h"

#include "core/numbers.h"
#include "files/json_text.h"
#include "files/paths.h"
#include "files/shown.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { WORD_BITS = 32, DEFAULT_BITS = 4, DEFAULT_GROUP = 64, LARGEST_SETTING = 1 << 16 };

typedef struct parts {
    char layer[PM_LONGEST_TENSOR_NAME + 1]; /* its key in config.json */
    pm_tensor *weight, *scales, *biases, *global_scale;
} parts;

static bool is_packed(const pm_tensor *tensor) {
    return strcmp(tensor->format, "u32") == 0 &&
           (pm_has_suffix(tensor->name, ".weight") || strcmp(tensor->name, "weight") == 0);
}

bool pm_mlx_present(const pm_file *file) {
    for (size_t i = 0; i < file->tensor_count; i++)
        if (is_packed(&file->tensors[i])) return true;
    return false;
}

static pm_tensor *take_part(const pm_file *file, const char *weight, const char *part) {
    char name[PM_LONGEST_TENSOR_NAME + 32];
    snprintf(name, sizeof name, "%.*s%s", (int)(strlen(weight) - strlen("weight")), weight, part);
    pm_tensor *tensor = pm_model_lookup(file, name);
    if (tensor) tensor->folded = true;
    return tensor;
}

static void gather_parts(const pm_file *file, pm_tensor *weight, parts *found) {
    size_t length = strlen(weight->name);
    snprintf(found->layer, sizeof found->layer, "%.*s",
             (int)(length - pm_min(length, strlen(".weight"))), weight->name);
    found->weight = weight;
    found->scales = take_part(file, weight->name, "scales");
    found->biases = take_part(file, weight->name, "biases");
    found->global_scale = take_part(file, weight->name, "global_scale");
    if (found->scales) weight->scales = found->scales->data;
    if (found->biases) weight->offsets = found->biases->data;
}

static bool same_axes(const pm_tensor *a, const pm_tensor *b, uint32_t axes) {
    return a->rank == b->rank && memcmp(a->shape, b->shape, axes * sizeof a->shape[0]) == 0;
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

static pm_status read_global_scale(const parts *tensor, pm_error *error) {
    pm_tensor *weight = tensor->weight;
    pm_bytes values = tensor->global_scale->data;
    if (strcmp(tensor->global_scale->format, "f32") != 0 || values.size == 0 ||
        strcmp(weight->format, "mlx_nvfp4") != 0)
        return pm_tensor_refuse(weight, error, "its .global_scale must be f32, and needs nvfp4");
    /* Comparing the array with itself, shifted by one, compares all its values. */
    if (memcmp(values.start, values.start + sizeof(float), values.size - sizeof(float)) != 0)
        return pm_tensor_refuse(weight, error,
                                "each of its matrices has a global scale of its own, and a weight "
                                "has one for all");
    weight->global_scale = pm_load_float(PM_F32, values.start, 0);
    if (weight->global_scale > 0 && isfinite(weight->global_scale)) return PM_OK;
    return pm_tensor_refuse(weight, error, "its .global_scale is %g", weight->global_scale);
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

/* The shapes give only bits times group size: 4 by 64 looks like 8 by 32, so it is never guessed.
 */
static pm_status describe_affine(const parts *tensor, json_object *quantization, pm_error *error) {
    pm_tensor *weight = tensor->weight;
    const pm_tensor *scales = tensor->scales, *biases = tensor->biases;
    if (!biases) return pm_tensor_refuse(weight, error, "its .biases are missing");
    if (scales->problem || strcmp(scales->format, biases->format) != 0 ||
        !same_axes(scales, biases, scales->rank))
        return pm_tensor_refuse(weight, error,
                                "its .scales and .biases must have one shape and one float type");
    if (!quantization)
        return pm_tensor_refuse(weight, error,
                                "its bits and group size are unknown: it needs a config.json with "
                                "\"quantization\" in its folder");
    /* As in MLX, what a layer's entry leaves out does not come from the model's settings. */
    json_object *settings = pm_json_member(quantization, tensor->layer, json_type_object);
    bool is_own = settings != NULL;
    if (!is_own) settings = quantization;
    uint64_t bits = is_own ? DEFAULT_BITS : 0, group = is_own ? DEFAULT_GROUP : 0;
    if (!read_setting(settings, "bits", &bits) || !read_setting(settings, "group_size", &group) ||
        !bits || !group)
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

static pm_status combine(const pm_file *file, pm_tensor *weight, json_object *quantization,
                         pm_error *error) {
    parts tensor;
    gather_parts(file, weight, &tensor);
    /* That bare u32 is no format for weights is not the reason any more. */
    free(weight->problem);
    weight->problem = NULL;
    if (!tensor.scales)
        return pm_tensor_refuse(weight, error,
                                "its .scales are missing; if they are in another shard, open the "
                                "model's folder");
    if (!weight->rank || !weight->data.size || !same_axes(weight, tensor.scales, weight->rank - 1))
        return pm_tensor_refuse(weight, error, "its shape does not match that of its .scales");
    if (strcmp(tensor.scales->format, "u8") == 0)
        PM_TRY(describe_float_codes(&tensor, error));
    else
        PM_TRY(describe_affine(&tensor, quantization, error));
    return tensor.global_scale ? read_global_scale(&tensor, error) : PM_OK;
}

static json_object *find_quantization(json_object *config) {
    json_object *const owners[] = {config, pm_json_member(config, "text_config", json_type_object)};
    for (size_t i = 0; i < PM_COUNT(owners); i++) {
        json_object *found = pm_json_member(owners[i], "quantization", json_type_object);
        if (!found) found = pm_json_member(owners[i], "quantization_config", json_type_object);
        if (found) return found;
    }
    return NULL;
}

pm_status pm_mlx_combine(pm_file *file, const pm_mapping *config, pm_error *error) {
    json_object *root = NULL;
    if (config) PM_TRY(pm_json_parse_file(config, &root, error));
    json_object *quantization = find_quantization(root);
    pm_status status = PM_OK;
    for (size_t i = 0; i < file->tensor_count && status == PM_OK; i++)
        if (is_packed(&file->tensors[i]))
            status = combine(file, &file->tensors[i], quantization, error);
    json_object_put(root);
    return status;
}
