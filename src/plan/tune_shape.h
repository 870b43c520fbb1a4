/* A shape to tune, checked, with the n to measure it at. */
#ifndef PM_PLAN_TUNE_SHAPE_H
#define PM_PLAN_TUNE_SHAPE_H

#include "plan/key.h"

typedef struct pm_tune_point {
    uint64_t n;
    pm_interval covers; /* the n that take its winner */
} pm_tune_point;

typedef struct pm_tune_task {
    pm_plan_key key;
    pm_tune_point *points; /* malloc'd, by rising n */
    size_t count;
} pm_tune_task;

/* Free task->points even after a failure. */
pm_status pm_tune_task_read(const pm_tune_shape *theirs, pm_tune_task *task, pm_error *error);

#endif
