/* The text of saved plans, version 1. docs/tuning.md describes it. Every later release must read
 * it, so all that is unknown is passed over, and kept when the text is written again. */
#ifndef PM_PLAN_DOCUMENT_H
#define PM_PLAN_DOCUMENT_H

#include "core/context.h"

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
