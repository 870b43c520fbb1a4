/* Single lines of saved plans: a word, and then fields such as m=4096. */
#ifndef PM_PLAN_LINES_H
#define PM_PLAN_LINES_H

#include "plan/planner.h"

#include <stdio.h>

/* Part of a text. */
typedef struct pm_span {
    const char *start;
    size_t length;
} pm_span;

typedef enum pm_line_state {
    PM_LINE_READ,
    PM_LINE_UNKNOWN, /* another kind of line, or of product */
    PM_LINE_UNKNOWN_ROUTE,
    PM_LINE_DAMAGED
} pm_line_state;

bool pm_span_is(pm_span span, const char *text);
pm_span pm_span_trim(pm_span span);

/* It leaves the key's precision alone, which is the section's. */
pm_line_state pm_plan_line_read(const pm_device *device, pm_span line, pm_plan *plan);
void pm_plan_line_write(FILE *stream, const pm_plan *plan);
pm_line_state pm_finding_line_read(pm_span line, pm_finding *finding);
void pm_finding_line_write(FILE *stream, const pm_finding *finding);

#endif
