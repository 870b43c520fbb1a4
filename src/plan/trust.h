/* What the self-check has found of each family of routes. */
#ifndef PM_PLAN_TRUST_H
#define PM_PLAN_TRUST_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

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

#endif
