/* What a safetensors model's config.json and metadata say about its weights. */
#ifndef PM_FILES_CONFIG_H
#define PM_FILES_CONFIG_H

#include "files/model.h"

/* Folds MLX's weights, notes any other method of quantization, and checks the metadata's keys.
 * `config` is NULL if there is no config.json. It needs the index of names. */
pm_status pm_config_apply(pm_file *file, const pm_mapping *config, pm_error *error);
/* Passes on why config.json cannot be read, if the model needs it. Only MLX's weights do. */
pm_status pm_config_failed(const pm_file *file, const pm_error *cause, pm_error *error);

#endif
