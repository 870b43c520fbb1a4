#include "plan/trust.h"

#include <string.h>

const pm_finding *pm_trust_find(const pm_trust *trust, const char *family) {
    for (size_t i = atomic_load(&trust->count); i-- > 0;) {
        if (strcmp(trust->findings[i].family, family) == 0) return &trust->findings[i];
    }
    return NULL;
}

void pm_trust_add(pm_trust *trust, const pm_finding *finding) {
    size_t count = atomic_load(&trust->count);
    const pm_finding *known = pm_trust_find(trust, finding->family);
    if (count == PM_MOST_FAMILIES || (known && (known->wrong || !finding->wrong))) return;
    trust->findings[count] = *finding;
    atomic_store(&trust->count, count + 1);
}

bool pm_family_miscomputes(const pm_trust *trust, const char *family) {
    const pm_finding *finding = pm_trust_find(trust, family);
    return finding && finding->wrong;
}
