/* Finds the model in a folder. */
#ifndef PM_FILES_FOLDER_H
#define PM_FILES_FOLDER_H

#include "files/model.h"
#include "files/paths.h"

/* Adds the folder's safetensors. If its model is GGUF instead, it adds nothing and names a file of
 * that model in `gguf`, which is otherwise empty. */
pm_status pm_folder_read(pm_file *file, const char *folder, pm_path *gguf, pm_error *error);

#endif
