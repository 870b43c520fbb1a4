/* The cache folder: one text for each name of device. Nothing here fails; it warns. */
#ifndef PM_PLAN_CACHE_H
#define PM_PLAN_CACHE_H

#include "plan/document.h"

/* `chosen` is as in pm_context_options. The folder is empty if there is none. */
void pm_cache_locate(const char *chosen, pm_path *folder);
/* For a context that no other thread uses yet. */
void pm_cache_load(pm_context *context, bool with_plans);
/* Adds to whatever the file holds by now. Readers see it whole, before or after. */
void pm_cache_save(pm_context *context, const pm_news *news);

#endif
