/* The part of a write that is the same on each back end whose device packs the rows. */
#ifndef PM_INTEROP_PACKING_H
#define PM_INTEROP_PACKING_H

#include "packmul.h"

/* The caller has checked the rows, and that the weight's back end has `enqueue_packing`. */
pm_status pm_weight_enqueue_write(pm_weight *weight, uint64_t first_row, uint64_t row_count,
                                  uint64_t source, void *queue, pm_error *error);

#endif
