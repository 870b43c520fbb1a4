/* The bytes that a view touches, and whether two views share any. */
#ifndef PM_CORE_FOOTPRINT_H
#define PM_CORE_FOOTPRINT_H

#include "packmul.h"

enum { PM_FOOTPRINT_AXES = 3 };

/* Runs of `run` bytes, repeated along three axes. No count is 0, and it ends below 2^63. */
typedef struct pm_footprint {
    const char *name;  /* of the field, for messages; NULL: it is absent */
    const void *space; /* footprints in different spaces never meet */
    uint64_t start, run;
    uint64_t counts[PM_FOOTPRINT_AXES], strides[PM_FOOTPRINT_AXES];
    uint32_t binding; /* of the placeholder that it lies in, or 0 */
} pm_footprint;

/* From the first byte to the last. */
uint64_t pm_footprint_bytes(const pm_footprint *footprint);

/* Both are exact, except that a search through very many interleaved runs gives up and says yes. */
bool pm_footprints_overlap(const pm_footprint *a, const pm_footprint *b);
bool pm_footprint_overlaps_itself(const pm_footprint *footprint);

/* Whether the same indices lead to the same bytes in both. */
bool pm_footprints_equal(const pm_footprint *a, const pm_footprint *b);

#endif
