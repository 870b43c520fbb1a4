/* Opening a model: its path goes to the reader that its contents call for. */
#ifndef PM_FILES_OPEN_H
#define PM_FILES_OPEN_H

#include "files/model.h"

/* The last step of opening: indexes the tensors, and notes which of them cannot be weights. */
pm_status pm_model_finish(pm_file *file, pm_error *error);

#endif
