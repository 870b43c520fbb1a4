/* Checking what the caller asks for. */
#ifndef PM_RUNTIME_PRODUCT_H
#define PM_RUNTIME_PRODUCT_H

#include "runtime/footprint.h"
#include "runtime/weight.h"

#define PM_SIZE_LIMIT ((uint64_t)1 << 31)
#define PM_STRIDE_LIMIT ((uint64_t)1 << 32)

pm_status pm_size_check(const char *name, uint64_t value, uint64_t least, pm_error *error);

/* One run of bytes. With no buffer, `offset` is an address. */
pm_footprint pm_footprint_at(const char *name, const pm_buffer *buffer, uint64_t offset,
                             uint64_t run);

/* Ids are as wide as f32, and nothing that moves them looks at their values. */
static inline pm_view pm_view_of_ids(const pm_indices *ids) {
    return (pm_view){.buffer = ids->buffer,
                     .offset = ids->offset,
                     .row_stride = ids->row_stride,
                     .type = PM_F32};
}

enum { PM_MOST_INPUTS = 7 };

/* The bytes that a product or a gather writes and reads. If it does nothing, all are absent. */
typedef struct pm_accesses {
    pm_footprint output;
    pm_footprint inputs[PM_MOST_INPUTS];
    size_t input_count;
    size_t in_place_input; /* a residual that may turn out to be y; or PM_MOST_INPUTS */
} pm_accesses;

/* A valid product with its defaults filled in: row strides are literal, no batch count is 0, and
 * the precision is explicit. */
typedef struct pm_checked {
    pm_product product;
    uint64_t m, k;
    const pm_route *route; /* the forced one, or NULL */
    pm_accesses accesses;
} pm_checked;

/* It leaves the route's name alone, and `route` NULL. */
pm_status pm_product_check(const pm_context *context, const pm_product *theirs, pm_checked *checked,
                           pm_error *error);
/* Checks each product and finds its route, and that none writes what another reads or writes. */
pm_status pm_products_check(const pm_context *context, const pm_product *const *products,
                            size_t count, pm_checked *checked, pm_error *error);
/* Makes a failure's message say which of several products failed. */
pm_status pm_blame_product(size_t index, size_t count, pm_status status, pm_error *error);

/* Row strides are literal in `gather` afterwards. */
pm_status pm_gather_check(const pm_context *context, const pm_gather *theirs, pm_gather *gather,
                          pm_accesses *accesses, pm_error *error);

#endif
