/* Quantizers that search each group's scale and offset for the least squared error. */
#ifndef PM_FORMATS_SEARCH_H
#define PM_FORMATS_SEARCH_H

#include "formats/importer.h"

/* Table entries are integers, so the nearest one changes only at multiples of a half. */
enum { PM_HALF_STEPS = 512 };

typedef struct pm_search {
    pm_scheme scheme;
    int inner_limit;                     /* as pm_importer.inner_limit */
    float lowest, highest;               /* of the codes' values, which are called levels here */
    float largest_weight;                /* the magnitude beyond which the scales run out */
    uint8_t nearest_code[PM_HALF_STEPS]; /* in a table, for each half step from -128 */
    float nearest_level[PM_HALF_STEPS];
} pm_search;

void pm_search_init(pm_search *search, const pm_format *format);
/* Fills a strip of zeros from `columns` values, of which none is beyond largest_weight. */
void pm_search_strip(const pm_search *search, const float *values, uint32_t columns,
                     pm_strip *strip);

#endif
