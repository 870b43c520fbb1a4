/* Checks of the sizes and views that products and gathers share. */
#ifndef PM_RUNTIME_VIEWS_H
#define PM_RUNTIME_VIEWS_H

#include "runtime/footprint.h"
#include "runtime/weight.h"

#define PM_SIZE_LIMIT ((uint64_t)1 << 31)
#define PM_STRIDE_LIMIT ((uint64_t)1 << 32)

/* How much of a view is used: `rows` of `length` elements, in each of `batches`. */
typedef struct pm_extent {
    uint64_t length, rows, batches[2];
} pm_extent;

pm_status pm_size_check(const char *name, uint64_t value, uint64_t least, pm_error *error);

/* One run of bytes. With no buffer, `offset` is an address. */
pm_footprint pm_footprint_at(const char *name, const pm_buffer *buffer, uint64_t offset,
                             uint64_t run);

/* The view must be there, and its row stride is taken literally. With no rows it is never out of
 * bounds, and its footprint is absent. */
pm_status pm_view_check(const pm_context *context, const char *name, const pm_view *view,
                        pm_extent extent, pm_footprint *footprint, pm_error *error);
/* A weight has a footprint only if it lies in a buffer. */
pm_status pm_weight_check(const pm_context *context, const char *name, const pm_weight *weight,
                          pm_footprint *footprint, pm_error *error);
/* That `y` overlaps neither itself nor any of `inputs`. */
pm_status pm_output_check(const pm_footprint *y, const pm_footprint *inputs, size_t count,
                          pm_error *error);

/* Ids are as wide as f32, and nothing that moves them looks at their values. */
static inline pm_view pm_view_of_ids(const pm_indices *ids) {
    return (pm_view){.buffer = ids->buffer,
                     .offset = ids->offset,
                     .row_stride = ids->row_stride,
                     .type = PM_F32};
}

#endif
