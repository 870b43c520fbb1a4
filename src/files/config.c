#include "files/config.h"

#include "files/checkpoints.h"
#include "files/mlx.h"
#include "files/paths.h"
#include "files/shown.h"
#include "files/siblings.h"
#include "files/state_dict.h"

#include <stdio.h>
#include <string.h>

/* MLX writes the first key and transformers the second, which MLX also repeats its own under. Early
 * versions of compressed-tensors wrote the third. */
static json_object *find_quantization(json_object *config) {
    static const char *const keys[] = {"quantization", "quantization_config", "compression_config"};
    json_object *const owners[] = {config, pm_json_member(config, "text_config", json_type_object)};
    for (size_t i = 0; i < PM_COUNT(owners); i++) {
        for (size_t key = 0; key < PM_COUNT(keys); key++) {
            json_object *found = pm_json_member(owners[i], keys[key], json_type_object);
            if (found) return found;
        }
    }
    return NULL;
}

static const char *text_of(json_object *settings, const char *key) {
    const char *text = json_object_get_string(pm_json_member(settings, key, json_type_string));
    return text ? text : "";
}

/* bitsandbytes writes the settings for 4 bits whether it uses them or not. */
static const char *variant_of(json_object *settings) {
    if (json_object_get_boolean(pm_json_member(settings, "load_in_4bit", json_type_boolean)))
        return text_of(settings, "bnb_4bit_quant_type");
    return *text_of(settings, "quant_algo") ? text_of(settings, "quant_algo")
                                            : text_of(settings, "format");
}

static void note_method(pm_file *file, const char *name, json_object *settings) {
    enum { LONGEST_NAME = 40 };
    pm_shown method = pm_show(name);
    pm_shown variant = pm_show(variant_of(settings));
    if (strlen(method.text) > LONGEST_NAME)
        snprintf(file->method, sizeof file->method, "the \"quant_method\" of config.json");
    else if (method.text[0] && variant.text[0] && strlen(variant.text) <= LONGEST_NAME)
        snprintf(file->method, sizeof file->method, "%.*s (%.*s)", LONGEST_NAME, method.text,
                 LONGEST_NAME, variant.text);
    else
        snprintf(file->method, sizeof file->method, "%.*s", LONGEST_NAME, method.text);
}

/* Such a BitNet stores the floats that it was trained with, and nothing but the config tells that
 * it multiplies by their ternary roundings. That holds for the matrices of its numbered blocks. */
static pm_status check_online_bitnet(pm_file *file, json_object *settings, pm_error *error) {
    if (strcmp(text_of(settings, "quant_method"), "bitnet") != 0 ||
        strcmp(text_of(settings, "quantization_mode"), "online") != 0)
        return PM_OK;
    for (pm_tensor *tensor = file->tensors; tensor < file->tensors + file->tensor_count; tensor++) {
        if (tensor->rank == 2 && pm_has_suffix(tensor->name, ".weight") &&
            strpbrk(tensor->name, "0123456789"))
            PM_TRY(pm_tensor_refuse(tensor, error,
                                    "config.json says that the model quantizes it with bitnet as "
                                    "it runs, which packmul does not do"));
    }
    return PM_OK;
}

static pm_status check_metadata(const pm_file *file, pm_error *error) {
    for (const pm_metadata *pair = file->metadata; pair < file->metadata + file->metadata_count;
         pair++) {
        /* safetensors' save_model() maps each name of a tied weight to the one that it kept. */
        if (pm_model_lookup(file, pair->value)) continue;
        PM_TRY(
            pm_check_key(file, (pm_bytes){(unsigned char *)pair->key, strlen(pair->key)}, error));
    }
    return PM_OK;
}

/* Some libraries write their settings to a file of their own, whose name gives the method. It sets
 * *root and *method if it finds one that it can read. */
static pm_status read_own_config(const char *config_path, json_object **root, const char **method,
                                 pm_error *error) {
    static const struct {
        const char *name, *method;
    } files[] = {{"hf_quant_config.json", "modelopt"},
                 {"quantize_config.json", "gptq"},
                 {"quant_config.json", "awq"}};
    for (size_t i = 0; i < PM_COUNT(files) && !*root; i++) {
        pm_path path;
        pm_mapping mapping;
        if (pm_path_beside(config_path, files[i].name, &path, NULL) != PM_OK ||
            !pm_path_exists(path.text))
            continue;
        pm_status status = pm_mapping_open(path.text, &mapping, NULL);
        if (status == PM_OK) {
            status = pm_json_parse_file(&mapping, root, NULL);
            pm_mapping_close(&mapping);
        }
        if (status == PM_ERROR_HOST_MEMORY) return PM_FAIL_MEMORY(error);
        if (status == PM_OK) *method = files[i].method;
    }
    return PM_OK;
}

static pm_status read_checkpoint(pm_file *file, json_object *settings, const char *config_path,
                                 pm_error *error) {
    json_object *own = NULL;
    const char *method = *text_of(settings, "quant_algo") ? "modelopt" : "";
    if (!settings && config_path) PM_TRY(read_own_config(config_path, &own, &method, error));
    if (own) settings = find_quantization(own) ? find_quantization(own) : own;
    if (*text_of(settings, "quant_method")) method = text_of(settings, "quant_method");
    note_method(file, method, settings);
    pm_status status = pm_checkpoint_combine(file, method, settings, error);
    json_object_put(own);
    return status;
}

pm_status pm_config_apply(pm_file *file, const pm_mapping *config, const char *config_path,
                          pm_error *error) {
    json_object *root = NULL;
    pm_error unread;
    if (config && pm_json_parse_file(config, &root, &unread) != PM_OK)
        PM_TRY(pm_config_failed(file, &unread, error));
    json_object *quantization = find_quantization(root);
    pm_status status = pm_state_dict_combine(file, error);
    if (status == PM_OK) status = pm_mlx_combine(file, quantization, error);
    if (status == PM_OK) status = read_checkpoint(file, quantization, config_path, error);
    if (status == PM_OK) status = check_online_bitnet(file, quantization, error);
    json_object_put(root);
    return status == PM_OK && file->metadata ? check_metadata(file, error) : status;
}

pm_status pm_config_failed(const pm_file *file, const pm_error *cause, pm_error *error) {
    if (cause->status != PM_ERROR_HOST_MEMORY && !pm_mlx_present(file)) return PM_OK;
    return PM_FAIL(error, cause->status, "%s", cause->message);
}
