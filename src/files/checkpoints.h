/* The quantized layers of PyTorch's checkpoints: GPTQ, AWQ, compressed-tensors, FP8, ModelOpt and
 * gpt-oss. Each becomes one tensor NAME.weight, which is a weight or has the reason why not. Both
 * functions need the index of names, and keep it. */
#ifndef PM_FILES_CHECKPOINTS_H
#define PM_FILES_CHECKPOINTS_H

#include "files/json_text.h"

/* `method` is the "quant_method" of the `settings`, or "" if there are none. */
pm_status pm_checkpoint_combine(pm_file *file, const char *method, json_object *settings,
                                pm_error *error);
/* The same for the FP8 tensors of a GGUF model. */
pm_status pm_checkpoint_combine_gguf(pm_file *file, pm_error *error);

#endif
