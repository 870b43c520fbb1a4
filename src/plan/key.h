/* What plans, trials and profiles tell products apart by. */
#ifndef PM_PLAN_KEY_H
#define PM_PLAN_KEY_H

#include "packmul.h"

#include <string.h>

typedef enum pm_plan_kind { PM_PLAN_PACKED, PM_PLAN_EXPERTS, PM_PLAN_UNPACKED } pm_plan_kind;

/* A product but for its n, once the batches that share a matrix have become tokens. */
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

#endif
