/* Measured corrections to the cost model. An architecture's table holds, for some cases, each
 * route's measured time as a percentage of the model's. A job takes those of the nearest cases.
 * benchmarks/make_table.py writes the tables, in tables/. */
#ifndef PM_PLAN_CORRECTIONS_H
#define PM_PLAN_CORRECTIONS_H

#include "backends/backend.h"

/* Its sizes mean what they do to `packmul bench`. */
typedef struct pm_table_case {
    const char *format; /* NULL ends a list */
    uint32_t m, n, k, batch, experts, used;
    pm_dtype x_type;
    /* The median of all routes comes first, and then each route's, or 0 if it did not run. */
    const uint16_t *percents;
} pm_table_case;

typedef struct pm_table {
    const char *backend; /* NULL ends a list */
    const char *architecture;
    const char *const *routes; /* ends with NULL */
    const pm_table_case *cases;
} pm_table;

extern const pm_table pm_tables[];

/* Returns the table of the architecture, or else one of its vendor, or else NULL. */
const pm_table *pm_table_for(const pm_table *tables, const char *backend, const char *architecture);

enum { PM_MOST_CASES = 512, PM_MOST_CORRECTED_ROUTES = 256, PM_FEATURES = 8, PM_NEIGHBORS = 16 };

/* A table, made ready for one device. */
typedef struct pm_corrections {
    const pm_table_case *cases;
    size_t count;
    bool has_16_bit_x; /* in any case */
    float features[PM_MOST_CASES][PM_FEATURES];
    uint16_t columns[PM_MOST_CORRECTED_ROUTES]; /* of `percents`, for each route of the device */
} pm_corrections;

/* A NULL table corrects nothing. */
void pm_corrections_open(pm_corrections *corrections, const pm_device *device,
                         const pm_table *table);

/* The cases that are nearest to a job. */
typedef struct pm_neighbors {
    const pm_corrections *corrections;
    size_t count;
    struct pm_neighbor {
        const uint16_t *percents;
        float weight;
    } nearest[PM_NEIGHBORS];
} pm_neighbors;

/* `corrections` may be NULL. */
pm_neighbors pm_neighbors_of(const pm_corrections *corrections, const pm_job *job);
/* Returns the factor on the model's time for the device's route of that index. */
double pm_correction(const pm_neighbors *neighbors, size_t route);

#endif
