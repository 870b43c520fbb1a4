#include "files/open.h"

#include "files/config.h"
#include "files/folder.h"
#include "files/gguf.h"
#include "files/mlx.h"
#include "files/safetensors.h"
#include "files/siblings.h"
#include "files/sniff.h"
#include "formats/format.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

static pm_status apply_config(pm_file *file, const char *config_path, pm_error *error) {
    if (!pm_path_exists(config_path)) return pm_config_apply(file, NULL, config_path, error);
    pm_mapping config;
    pm_error unread;
    if (pm_mapping_open(config_path, &config, &unread) != PM_OK) {
        PM_TRY(pm_config_failed(file, &unread, error));
        return pm_config_apply(file, NULL, config_path, error);
    }
    pm_status status = pm_config_apply(file, &config, config_path, error);
    pm_mapping_close(&config);
    return status;
}

static pm_status finish_safetensors(pm_file *file, const char *config_path, size_t shards,
                                    pm_error *error) {
    pm_safetensors_sort(file);
    bool is_mlx = pm_mlx_present(file);
    int length = snprintf(file->kind, sizeof file->kind, "%ssafetensors", is_mlx ? "MLX " : "");
    if (shards > 1)
        snprintf(file->kind + length, sizeof file->kind - length, ", %zu shards", shards);
    PM_TRY(pm_model_index(file, error));
    return apply_config(file, config_path, error);
}

static pm_status read_file(pm_file *file, const char *path, pm_error *error) {
    pm_mapping mapping;
    PM_TRY(pm_model_map(file, path, &mapping, error));
    pm_content content = pm_sniff(&mapping);
    if (content == PM_CONTENT_GGUF) return pm_gguf_open(file, &mapping, error);
    if (content == PM_CONTENT_SAFETENSORS)
        PM_TRY(pm_safetensors_read_alone(file, &mapping, error));
    else if (content == PM_CONTENT_JSON)
        PM_TRY(pm_safetensors_read_index(file, &mapping, NULL, error));
    else
        return PM_FAIL_CONTENT(&mapping, "a GGUF or safetensors model", error);
    pm_path config;
    PM_TRY(pm_path_beside(path, "config.json", &config, error));
    /* The first mapping is the index, if there are more. */
    return finish_safetensors(file, config.text, file->mapping_count - 1, error);
}

static pm_status read_folder(pm_file *file, const char *path, pm_error *error) {
    pm_path inside;
    PM_TRY(pm_folder_read(file, path, &inside, error));
    if (inside.text[0]) return read_file(file, inside.text, error);
    PM_TRY(pm_path_inside(path, "config.json", &inside, error));
    return finish_safetensors(file, inside.text, file->mapping_count, error);
}

static pm_status judge(pm_tensor *tensor, pm_error *error) {
    if (tensor->problem) return PM_OK;
    if (tensor->rank == 0) return pm_tensor_refuse(tensor, error, "it is a scalar");
    if (tensor->data.size == 0) return pm_tensor_refuse(tensor, error, "it is empty");
    pm_weight_desc desc = pm_tensor_desc(tensor);
    pm_shape shape;
    pm_error reason;
    if (pm_shape_read(&desc, &shape, &reason) == PM_OK) return PM_OK;
    return pm_tensor_refuse(tensor, error, "%s", reason.message);
}

pm_status pm_model_finish(pm_file *file, pm_error *error) {
    PM_TRY(pm_model_index(file, error));
    PM_TRY(pm_check_siblings(file, error));
    bool is_indexed = true;
    for (size_t i = 0; i < file->tensor_count; i++) {
        file->tensors[i].folded = file->tensors[i].elsewhere;
        is_indexed &= !file->tensors[i].folded;
    }
    if (!is_indexed) PM_TRY(pm_model_index(file, error));
    for (size_t i = 0; i < file->tensor_count; i++) PM_TRY(judge(&file->tensors[i], error));
    return PM_OK;
}

pm_status pm_file_open(const char *path, pm_file **file, pm_error *error) {
    if (!file) return PM_FAIL(error, PM_ERROR_ARGUMENT, "the place for the file's handle is NULL");
    *file = NULL;
    if (!path || !*path) return PM_FAIL(error, PM_ERROR_ARGUMENT, "the model's path is empty");
    pm_file *model = calloc(1, sizeof *model);
    if (!model) return PM_FAIL_MEMORY(error);
    struct stat found;
    bool is_folder = stat(path, &found) == 0 && S_ISDIR(found.st_mode);
    pm_status status = is_folder ? read_folder(model, path, error) : read_file(model, path, error);
    if (status == PM_OK) status = pm_model_finish(model, error);
    if (status == PM_OK)
        *file = model;
    else
        pm_file_release(model);
    return status;
}
