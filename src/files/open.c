/* Hands a path to the reader that its contents call for. */
#include "files/gguf.h"
#include "files/sniff.h"

#include <stdlib.h>

static pm_status read_file(pm_file *file, const char *path, pm_error *error) {
    pm_mapping mapping;
    PM_TRY(pm_model_map(file, path, &mapping, error));
    return pm_gguf_open(file, &mapping, error);
}

pm_status pm_file_open(const char *path, pm_file **file, pm_error *error) {
    if (!file) return PM_FAIL(error, PM_ERROR_ARGUMENT, "the place for the file's handle is NULL");
    *file = NULL;
    if (!path || !*path) return PM_FAIL(error, PM_ERROR_ARGUMENT, "the model's path is empty");
    pm_file *model = calloc(1, sizeof *model);
    if (!model) return PM_FAIL_MEMORY(error);
    pm_status status = read_file(model, path, error);
    if (status == PM_OK) status = pm_model_finish(model, path, error);
    if (status == PM_OK)
        *file = model;
    else
        pm_file_release(model);
    return status;
}
