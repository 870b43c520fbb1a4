/* Formats that keep their scales in an array of their own. */
#ifndef PM_FORMATS_ARRAYS_H
#define PM_FORMATS_ARRAYS_H

#include "formats/bits.h"
#include "formats/importer.h"

static inline size_t pm_scale_size(pm_scale_kind kind) {
    return kind == PM_SCALE_F32 ? 4 : kind == PM_SCALE_F16 || kind == PM_SCALE_BF16 ? 2 : 1;
}

/* Element `index` of an array of `size`-byte scales. Constant sizes make single loads and stores.
 */
static inline uint32_t pm_load_scale(const void *array, size_t size, size_t index) {
    const uint8_t *bytes = (const uint8_t *)array + index * size;
    return (uint32_t)(size == 4 ? pm_load(bytes, 4) : size == 2 ? pm_load(bytes, 2) : *bytes);
}

static inline void pm_store_scale(void *array, size_t size, size_t index, uint32_t scale) {
    uint8_t *bytes = (uint8_t *)array + index * size;
    if (size == 4)
        pm_store(bytes, 4, scale);
    else if (size == 2)
        pm_store(bytes, 2, scale);
    else
        *bytes = (uint8_t)scale;
}

#endif
