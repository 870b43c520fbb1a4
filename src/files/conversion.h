/* Checkpoints whose arrays do not lie as their format's do. Their codes, scales and zero points are
 * rearranged when the weight is loaded, without changing any value. */
#ifndef PM_FILES_CONVERSION_H
#define PM_FILES_CONVERSION_H

#include "files/model.h"

/* The zero point of one group, as an unsigned code. The tensor has its format's shape. */
int pm_zero_point(const pm_tensor *tensor, uint64_t row, uint64_t group);

/* Allocates and fills one block with the arrays that need converting. It is NULL if none does. */
pm_status pm_convert_tensor(const pm_file *file, const pm_tensor *tensor, void **block,
                            pm_error *error);
/* Each array of the source lies in that block, or else in the file. */
pm_source pm_tensor_source(const pm_tensor *tensor, const void *block);

#endif
