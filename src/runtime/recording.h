/* A recording: jobs, the handles that they need, and the program made from them. */
#ifndef PM_RUNTIME_RECORDING_H
#define PM_RUNTIME_RECORDING_H

#include "runtime/lower.h"

struct pm_recording {
    pm_context *context;
    pm_job_list list;
    void **held; /* weights and buffers */
    size_t held_count, held_capacity;
    pm_memory *temporaries[PM_TEMPORARIES];
    uint64_t temporary_bytes[PM_TEMPORARIES];
    pm_job *placed;      /* the program's copy of the jobs, with real temporaries */
    pm_program *program; /* NULL until it is prepared, and if there are no jobs */
    bool running;
    bool quiet; /* its routes are not logged */
    double seconds;
};

/* Appends an engine's own work, which takes about `seconds`, for a back end that can enqueue. The
 * profile shows it under `name`, unless that is NULL. */
pm_status pm_record_engine_work(pm_recording *recording, void (*enqueue)(void *user, void *queue),
                                void *user, const char *name, double seconds, pm_error *error);

#endif
