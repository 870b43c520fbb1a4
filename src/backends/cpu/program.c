/* A program is its jobs' stages in order, all run by one team of threads. */
#include "backends/cpu/product.h"
#include "backends/reference/reference.h"
#include "core/clock.h"
#include "core/handle.h"

#include <inttypes.h>
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

typedef enum stage { BETWEEN_JOBS, ROUNDING, MULTIPLYING, REFERENCE } stage;

typedef struct host_program {
    const pm_device *device;
    const pm_job *jobs;
    size_t count;
    pm_cpu_scratch *scratch; /* jobs run one after another, so they share it */
    double estimated_seconds, seconds;
    /* Where a submission stands. */
    size_t started;
    double job_start, end;
    stage stage;
    pm_cpu_product product;
} host_program;

static bool uses_kernels(const pm_job *job) {
    return job->kind == PM_JOB_PRODUCT && job->route->parameters;
}

static uint64_t scratch_of(const pm_device *device, const pm_job *job) {
    if (!uses_kernels(job)) return 0;
    pm_cpu_method method = pm_cpu_fit_method(device, job->route, job);
    pm_cpu_form form = pm_cpu_product_form(device, &method, job);
    return pm_cpu_product_scratch(&method, &form, job);
}

static pm_cpu_scratch *take_scratch(pm_cpu_device *cpu, uint64_t size) {
    pm_cpu_scratch *scratch = atomic_exchange(&cpu->spare_scratch, NULL);
    if (scratch && scratch->size >= size) return scratch;
    free(scratch);
    scratch = pm_cpu_allocate(sizeof *scratch + size);
    if (scratch) scratch->size = size;
    return scratch;
}

static void leave_scratch(pm_cpu_device *cpu, pm_cpu_scratch *scratch) {
    enum { LARGEST_KEPT = 64 << 20 };
    if (scratch && scratch->size <= LARGEST_KEPT)
        scratch = atomic_exchange(&cpu->spare_scratch, scratch);
    free(scratch);
}

pm_status pm_cpu_compile(pm_device *device, const pm_job *jobs, size_t count, pm_program **program,
                         pm_error *error) {
    host_program *made = malloc(sizeof *made);
    if (!made) return PM_NO_MEMORY(error, "a recording");
    *made = (host_program){.device = device, .jobs = jobs, .count = count};
    uint64_t scratch = 0;
    for (const pm_job *job = jobs; job < jobs + count; job++) {
        made->estimated_seconds += job->estimated_seconds;
        uint64_t bytes = scratch_of(device, job);
        if (bytes > scratch) scratch = bytes;
    }
    made->scratch = scratch ? take_scratch((pm_cpu_device *)device, scratch) : NULL;
    if (scratch && !made->scratch) {
        free(made);
        return PM_FAIL(error, PM_ERROR_DEVICE_MEMORY,
                       "cannot allocate %" PRIu64 " bytes of scratch memory on the CPU", scratch);
    }
    *program = (pm_program *)made;
    return PM_OK;
}

static void time_last_job(host_program *work) {
    double time = pm_now();
    if (work->started) *work->jobs[work->started - 1].measured_seconds = time - work->job_start;
    work->job_start = time;
}

static size_t next_stage(void *argument) {
    host_program *work = argument;
    if (work->stage != ROUNDING) {
        if (work->jobs->measured_seconds) time_last_job(work);
        if (work->started == work->count) {
            work->end = pm_now();
            return 0;
        }
        const pm_job *job = &work->jobs[work->started++];
        work->stage = uses_kernels(job) ? ROUNDING : REFERENCE;
        if (work->stage == REFERENCE) return pm_reference_tasks(job);
        pm_cpu_product_start(&work->product, work->device, job,
                             work->scratch ? work->scratch->bytes : NULL);
        size_t tasks = pm_cpu_rounding_tasks(&work->product);
        if (tasks) return tasks;
    }
    work->stage = MULTIPLYING;
    return work->product.schedule.tasks;
}

static void run_task(void *argument, size_t task) {
    const host_program *work = argument;
    if (work->stage == ROUNDING)
        pm_cpu_round(&work->product, task);
    else if (work->stage == MULTIPLYING)
        pm_cpu_multiply(&work->product, task);
    else
        pm_reference_run(&pm_cpu_layout, &work->jobs[work->started - 1], task);
}

/* Waking other threads takes as long as a brief program does. And OpenMP waits for every thread,
 * so on a crowded machine a team costs a time slice: for a while after such a stall, programs that
 * are shorter than it run alone. */
static bool is_better_alone(const pm_cpu_device *cpu, const host_program *work, double time) {
    const double brief_seconds = 2e-5;
    double alone = work->estimated_seconds * (double)cpu->head.settings->threads;
    return alone < brief_seconds || (time < cpu->stall_expiry && alone < cpu->stall_seconds);
}

static void note_stall(pm_cpu_device *cpu, double seconds, double time) {
    const double shortest = 1e-3, longest = 1e-2, patience = 20;
    if (seconds < shortest) return;
    cpu->stall_seconds = fmin(seconds, longest);
    cpu->stall_expiry = time + patience * fmin(seconds, longest);
}

pm_status pm_cpu_submit(pm_device *device, pm_program *program, pm_error *error) {
    (void)error;
    const pm_settings alone = {.threads = 1};
    pm_cpu_device *cpu = (pm_cpu_device *)device;
    host_program *work = (host_program *)program;
    work->started = 0;
    work->stage = BETWEEN_JOBS;
    double start = pm_now();
    pm_parallel_stages(is_better_alone(cpu, work, start) ? &alone : device->settings,
                       &(pm_stages){next_stage, run_task, work});
    double end = pm_now();
    if (!device->settings->parallel_for && device->settings->threads > 1)
        note_stall(cpu, end - work->end, end);
    work->seconds = end - start;
    return PM_OK;
}

pm_status pm_cpu_wait(pm_device *device, pm_program *program, double *seconds, pm_error *error) {
    (void)device, (void)error;
    *seconds = ((host_program *)program)->seconds;
    return PM_OK;
}

void pm_cpu_discard(pm_device *device, pm_program *program) {
    leave_scratch((pm_cpu_device *)device, ((host_program *)program)->scratch);
    free(program);
}
