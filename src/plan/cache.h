/* The cache folder: one text for each name of device. Nothing here fails; it warns. */
#ifndef PM_PLAN_CACHE_H
#define PM_PLAN_CACHE_H

#include "files/paths.h"
#include "plan/plans.h"

typedef struct pm_cache {
    const pm_device *device;
    pm_path folder; /* empty if there is none */
    atomic_bool told_unwritable;
} pm_cache;

/* `folder` is as in pm_settings. */
void pm_cache_open(pm_cache *cache, const pm_device *device, const char *folder);
/* Adds what is saved for the device to `trust` and, unless it is NULL, to `plans`. */
void pm_cache_load(const pm_cache *cache, pm_plan_list *plans, pm_trust *trust);
/* Adds to whatever the file holds by now. Readers see it whole, before or after. */
void pm_cache_save(pm_cache *cache, const pm_news *news);

#endif
