/* A recording: operations with a workspace of their own, which the back end replays. */
#ifndef PM_RUNTIME_RECORDING_H
#define PM_RUNTIME_RECORDING_H

#include "runtime/operations.h"

struct pm_recording {
    pm_operations operations;
    pm_location bindings[PM_BINDING_PLACEHOLDERS];
    pm_memory *allocations[PM_BINDING_PLACEHOLDERS]; /* for the bindings that are not in `lent` */
    pm_buffer *lent;                                 /* or NULL */
    pm_replay *replay;                               /* in a back end that has them */
    bool prepared, running;
    double seconds;
};

/* Appends an engine's own work, which takes about `seconds`, for a back end that runs it. The
 * profile shows it under `name`, unless that is NULL. Independent work may run beside the
 * engine's work just before it. */
pm_status pm_record_engine_work(pm_recording *recording, void (*enqueue)(void *user, void *queue),
                                void *user, const char *name, double seconds, bool is_independent,
                                pm_error *error);

#endif
