/* Whether the tensors of one file keep out of each other's bytes. */
#ifndef PM_FILES_OVERLAPS_H
#define PM_FILES_OVERLAPS_H

#include "files/model.h"

/* Gives a malloc'd list of the tensors from `first` on that are not empty, in the order of their
 * offsets and ending in NULL. It fails if two overlap, unless they have the very same bytes, as
 * tied weights may. */
pm_status pm_order_by_offset(const pm_file *file, size_t first, const pm_tensor ***order,
                             pm_error *error);

#endif
