/* What is learnt about a device: plans, which give a product its route, and the self-check's
 * findings. Both are saved as one text. */
#ifndef PM_PLAN_PLANS_H
#define PM_PLAN_PLANS_H

#include "backends/backend.h"

#include <stdatomic.h>
#include <string.h>

/* ---- Plans ---- */

typedef enum pm_plan_kind { PM_PLAN_PACKED, PM_PLAN_EXPERTS, PM_PLAN_UNPACKED } pm_plan_kind;

/* What plans, trials and profiles tell products apart by: all but n, once the batches that share a
 * matrix have become tokens. */
typedef struct pm_plan_key {
    char format[48];
    uint64_t m, k, matrices;
    uint64_t batch; /* with experts, a token's slots */
    pm_plan_kind kind;
    pm_precision precision;
} pm_plan_key;

/* Of n, with both ends. */
typedef struct pm_interval {
    uint64_t first, last;
} pm_interval;

static inline bool pm_plan_keys_equal(const pm_plan_key *a, const pm_plan_key *b) {
    return a->m == b->m && a->k == b->k && a->matrices == b->matrices && a->batch == b->batch &&
           a->kind == b->kind && a->precision == b->precision && strcmp(a->format, b->format) == 0;
}

typedef struct pm_plan {
    pm_plan_key key;
    pm_interval n;
    const pm_route *route;
    double seconds, default_seconds; /* as measured; not above 0 if unknown */
} pm_plan;

/* Where plans overlap, the later one counts. Start it as {0}. */
typedef struct pm_plan_list {
    pm_plan *plans;
    size_t count, capacity;
} pm_plan_list;

pm_status pm_plan_list_reserve(pm_plan_list *list, size_t more, pm_error *error);
/* Appends `plan`, and drops those that it makes useless. */
pm_status pm_plan_list_add(pm_plan_list *list, const pm_plan *plan, pm_error *error);

/* ---- What the self-check has found of each family of routes ---- */

enum { PM_MOST_FAMILIES = 64 };

typedef struct pm_finding {
    char family[48];
    char evidence[256]; /* of a wrong output, as the fields of a saved line */
    bool wrong;
} pm_finding;

/* It only grows, and by one thread at a time, so readers need no lock. */
typedef struct pm_trust {
    pm_finding findings[PM_MOST_FAMILIES];
    atomic_bool told[PM_MOST_FAMILIES]; /* whether this context has warned of it */
    atomic_size_t count;
} pm_trust;

/* NULL for a family that has not been checked. */
const pm_finding *pm_trust_find(const pm_trust *trust, const char *family);
void pm_trust_add(pm_trust *trust, const pm_finding *finding);
bool pm_family_miscomputes(const pm_trust *trust, const char *family);

/* ---- The text, version 1 ---- */

/* docs/tuning.md describes it. Every later release must read it, so all that is unknown is passed
 * over, and kept when the text is written again. */

typedef enum pm_reach {
    PM_REACH_EXACT,  /* sections of this device, driver, kernels and features */
    PM_REACH_DEVICE, /* of a device of this name */
    PM_REACH_ANY
} pm_reach;

/* Set `reach`, and where to put what is found. */
typedef struct pm_reading {
    pm_reach reach;
    pm_plan_list *plans; /* or NULL */
    pm_trust *trust;     /* or NULL */
    size_t damaged_lines, unknown_routes;
    size_t foreign_plans; /* in sections out of reach */
} pm_reading;

/* What is to be added to a text. */
typedef struct pm_news {
    pm_plan_list plans;
    const pm_finding *finding; /* or NULL */
} pm_news;

/* PM_ERROR_BAD_FILE for what is not such a text, and PM_ERROR_UNSUPPORTED for a later version. */
pm_status pm_document_check(const char *text, pm_error *error);
/* Both take a text that has passed that check. */
pm_status pm_document_read(const pm_device *device, const char *text, pm_reading *reading,
                           pm_error *error);
/* `text` may be NULL. `updated` is malloc'd. */
pm_status pm_document_update(const pm_device *device, const char *text, const pm_news *news,
                             char **updated, pm_error *error);

#endif
