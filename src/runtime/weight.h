/* A packed weight, and the walk over its bands that packing and unpacking share. */
#ifndef PM_RUNTIME_WEIGHT_H
#define PM_RUNTIME_WEIGHT_H

#include "formats/format.h"
#include "runtime/buffer.h"

/* From one matrix's factor to the next, as pm_matrices.factors asks. */
enum { PM_FACTOR_BYTES = 64 };

/* What kernels read besides the bands. Each field counts bytes from the appendix's start, where the
 * list of factors is, and is a multiple of 64. */
typedef struct pm_appendix {
    uint64_t exact_factors; /* for gathers: a second list if the scheme divides, and else 0 */
    uint64_t column_order, end;
} pm_appendix;

/* The same rows of every matrix, in one allocation: the first matrix's bands, then the second's,
 * and at last a copy of the appendix. */
typedef struct pm_part {
    pm_memory *memory;
    uint64_t offset;
    uint64_t first_row, rows;
    uint64_t bands; /* of one matrix */
} pm_part;

struct pm_weight {
    pm_handle handle;
    pm_context *context;
    pm_shape shape; /* what it points to is the weight's own copy */
    pm_appendix appendix;
    uint64_t band_bytes;
    uint64_t bytes;
    pm_buffer *storage; /* NULL if the parts' memory is the weight's own */
    uint64_t storage_offset;
    uint64_t part_rows; /* of all parts but the last */
    size_t part_count;
    pm_part parts[];
};

static inline uint64_t pm_part_band_bytes(const pm_weight *weight, const pm_part *part) {
    return weight->shape.count * part->bands * weight->band_bytes;
}

/* In the part's memory. */
static inline uint64_t pm_appendix_offset(const pm_weight *weight, const pm_part *part) {
    return part->offset + pm_part_band_bytes(weight, part);
}

/* Rows from `first` up to `end`, numbered through the whole stack. */
typedef struct pm_rows {
    uint64_t first, end;
} pm_rows;

/* Consecutive bands of one part, few enough to stage in host memory. */
typedef struct pm_stretch {
    const pm_weight *weight;
    const pm_part *part;
    pm_rows wanted;
    uint64_t first_band, bands;
    uint64_t offset, size; /* in the part's memory */
    unsigned char *host;
    bool staged; /* whether `host` is a staging area rather than the part's own memory */
} pm_stretch;

/* The rows that the stretch's band `index` holds, and the wanted ones among them. */
pm_rows pm_band_rows(const pm_stretch *stretch, uint64_t index);
pm_rows pm_band_wanted(const pm_stretch *stretch, uint64_t index);

typedef pm_status (*pm_stretch_fn)(const pm_stretch *stretch, void *user, pm_error *error);

/* Visits every band that holds a wanted row. */
pm_status pm_weight_walk(const pm_weight *weight, pm_rows wanted, pm_stretch_fn visit, void *user,
                         pm_error *error);
pm_status pm_weight_check_rows(const pm_weight *weight, uint64_t first_row, uint64_t row_count,
                               pm_error *error);

/* Packs all of a checked `source`. `file`, unless NULL, is where it is mapped from. */
pm_status pm_weight_fill(pm_weight *weight, const pm_source *source, const pm_file *file,
                         const pm_weight_options *options, pm_error *error);

#endif
