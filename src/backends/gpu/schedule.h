/* The scheduler of all GPUs: from jobs to dispatches, barriers, submissions and scratch memory.
 *
 * Independent jobs form a wave. A wave runs phase by phase, with a barrier before each phase, so
 * its jobs share their barriers. Products of one call that would prepare the same x do so once.
 * A schedule holds offsets and no addresses, and making it asks nothing of the driver. */
#ifndef PM_GPU_SCHEDULE_H
#define PM_GPU_SCHEDULE_H

#include "backends/backend.h"

/* The dispatches that a job may have, in their order. Every launch has the main one. */
typedef enum pm_phase {
    PM_PHASE_LIST,    /* sorts the tokens' slots by expert */
    PM_PHASE_PREPARE, /* converts x into the form that the main kernel loads */
    PM_PHASE_MAIN,
    PM_PHASE_REDUCE, /* adds up the partial sums of a split k */
    PM_PHASES
} pm_phase;

/* A cache line of any GPU. */
enum { PM_SCRATCH_ALIGNMENT = 256 };

/* The scratch that a job's phases hand to each other. A size of 0 means that the phase is absent.
 */
typedef struct pm_scratch_sizes {
    uint64_t list_bytes, prepared_bytes, partial_bytes;
} pm_scratch_sizes;

/* What the scheduler asks of a back end. A launch is the back end's own record of one job's
 * kernels, grids and arguments. */
typedef struct pm_gpu_launcher {
    size_t launch_size;
    /* Fills both, which start as zeros, or returns why the job cannot run. It is not called for
     * PM_JOB_ENGINE. */
    const char *(*plan)(const pm_device *device, const pm_job *job, void *launch,
                        pm_scratch_sizes *sizes);
    /* Whether two launches would list and prepare the same bytes from the same x and ids. If it is
     * NULL, each job makes its own. */
    bool (*prepare_alike)(const void *launch, const void *other);
} pm_gpu_launcher;

/* A job with its places in scratch memory. */
typedef struct pm_gpu_step {
    const pm_job *job;
    void *launch;
    pm_scratch_sizes sizes;
    uint64_t inputs_at; /* the lists, and right after them the prepared x */
    uint64_t partials_at;
    bool is_fused;     /* an earlier step's launch computes it, so it has none */
    bool makes_inputs; /* false if it has none, or reads those of an earlier step */
} pm_gpu_step;

typedef struct pm_gpu_dispatch {
    const pm_gpu_step *step;
    pm_phase phase;
    bool waits; /* for all earlier dispatches */
} pm_gpu_dispatch;

typedef struct pm_gpu_wave {
    size_t first_step, step_count, first_dispatch, dispatch_count;
    /* A submission is a run of waves that should end within the device's limit on time. */
    bool starts_submission;
} pm_gpu_wave;

typedef struct pm_gpu_schedule {
    pm_gpu_step *steps; /* one for each job */
    pm_gpu_dispatch *dispatches;
    pm_gpu_wave *waves;
    size_t step_count, dispatch_count, wave_count, submission_count;
    uint64_t scratch_bytes;
    void *launches;
} pm_gpu_schedule;

/* The jobs, at least one, must outlive the schedule. Free it even after a failure. */
pm_status pm_gpu_schedule_create(const pm_device *device, const pm_gpu_launcher *launcher,
                                 const pm_job *jobs, size_t count, pm_gpu_schedule *schedule,
                                 pm_error *error);
void pm_gpu_schedule_free(pm_gpu_schedule *schedule);

/* Where a step's operands and its parts of the scratch memory are in one run, as kernels see them.
 * An absent operand is at 0. */
typedef struct pm_gpu_addresses {
    uint64_t w, x, y, bias, extra, ids;
    uint64_t lists, prepared, partials;
} pm_gpu_addresses;

pm_gpu_addresses pm_gpu_step_addresses(const pm_gpu_step *step, const pm_location *bindings);

/* The first wave after `wave` that starts a submission, or else the count of waves. */
size_t pm_gpu_schedule_submission_end(const pm_gpu_schedule *schedule, size_t wave);

/* Whether the jobs want to know their times. */
static inline bool pm_gpu_schedule_is_profiled(const pm_gpu_schedule *schedule) {
    return schedule->steps->job->measured_seconds;
}

/* Divides the time of the waves from `first` up to `end` among their jobs, in proportion to their
 * estimates, since no clock can tell apart jobs that ran together. */
void pm_gpu_schedule_share_time(const pm_gpu_schedule *schedule, size_t first, size_t end,
                                double seconds);

/* A grid with more than `limit` workgroups along an axis is dispatched in several parts. This gives
 * part `index`, or false if there are no more. */
bool pm_gpu_grid_part(const uint32_t grid[3], uint64_t limit, uint64_t index, uint32_t first[3],
                      uint32_t size[3]);

#endif
