/* What the rest of the library may ask of a model file, beyond the public API. */
#ifndef PM_FILES_FILE_H
#define PM_FILES_FILE_H

#include "files/model.h"

/* As pm_file_source(), but the model keeps no arrays that it had to convert. They lie in
 * *converted, which the caller frees. */
pm_status pm_file_lend_source(const pm_file *file, size_t index, pm_weight_desc *desc,
                              pm_source *source, void **converted, pm_error *error);

/* Hands the pages under [start, start + size) back to the system, so that packing a model does not
 * keep it resident. They are read again if they are used again. Bytes outside the file's mappings
 * are left alone. */
void pm_file_drop_pages(const pm_file *file, const void *start, size_t size);

#endif
