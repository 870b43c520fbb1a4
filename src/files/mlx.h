/* MLX keeps a quantized weight as several safetensors: NAME.weight with its codes in u32 words,
 * NAME.scales, and NAME.biases or a side scale. config.json gives its bits and group size. */
#ifndef PM_FILES_MLX_H
#define PM_FILES_MLX_H

#include "files/json_text.h"

/* Whether any tensor has packed codes. */
bool pm_mlx_present(const pm_file *file);

/* Folds each weight's parts into its NAME.weight. `quantization` is that member of config.json, or
 * NULL. It needs the index of names, and leaves the table to be indexed again. */
pm_status pm_mlx_combine(pm_file *file, json_object *quantization, pm_error *error);

#endif
