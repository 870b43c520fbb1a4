/* What a safetensors model's config.json and metadata say about its weights. */
#ifndef PM_FILES_CONFIG_H
#define PM_FILES_CONFIG_H

#include "files/model.h"

/* Folds the quantized weights, notes their method, and checks the metadata's keys. `config` is NULL
 * if `config_path` holds no config.json. Other configs are looked for beside that path, unless it
 * is NULL. It needs the index of names. */
pm_status pm_config_apply(pm_file *file, const pm_mapping *config, const char *config_path,
                          pm_error *error);
/* Passes on why config.json cannot be read, if the model needs it. Only MLX's weights do. */
pm_status pm_config_failed(const pm_file *file, const pm_error *cause, pm_error *error);

#endif
