/* A program is its jobs' stages in order, all run by one team of threads. */
#include "backends/cpu/product.h"
#include "backends/reference/access.h"
#include "backends/reference/reference.h"
#include "core/clock.h"
#include "core/handle.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

_Static_assert(PM_WORKSPACE_ALIGNMENT % PM_LINE_BYTES == 0, "kernels expect whole cache lines");

/* Jobs run one after another, so they share the scratch memory. */
typedef struct host_program {
    pm_program head;
    const pm_job *jobs;
    size_t count;
    double estimated_seconds;
} host_program;

typedef enum stage { BETWEEN_JOBS, ROUNDING, MULTIPLYING, REFERENCE } stage;

/* Where one run of a program stands. */
typedef struct host_run {
    const pm_device *device;
    const host_program *program;
    const pm_location *bindings;
    size_t started;
    bool notes_end;
    double job_start, end;
    stage stage;
    const pm_job *job; /* the last that was started, with real memory */
    pm_job bound;      /* that job, if it had stand-ins */
    pm_cpu_product product;
} host_run;

static bool uses_kernels(const pm_job *job) {
    return job->kind == PM_JOB_PRODUCT && job->route->parameters;
}

static uint64_t scratch_of(const pm_device *device, const pm_job *job) {
    if (!uses_kernels(job)) return 0;
    pm_cpu_method method = pm_cpu_fit_method(device, job->route, job);
    pm_cpu_form form = pm_cpu_product_form(device, &method, job);
    return pm_cpu_product_scratch(&method, &form, job);
}

pm_status pm_cpu_compile(pm_device *device, const pm_job *jobs, size_t count, pm_program **program,
                         pm_error *error) {
    host_program *made = malloc(sizeof *made);
    if (!made) return PM_NO_MEMORY(error, "a program");
    *made = (host_program){.jobs = jobs, .count = count};
    for (const pm_job *job = jobs; job < jobs + count; job++) {
        made->estimated_seconds += job->estimated_seconds;
        made->head.scratch_bytes = pm_max(made->head.scratch_bytes, scratch_of(device, job));
    }
    *program = &made->head;
    return PM_OK;
}

static void time_last_job(host_run *run) {
    double time = pm_now();
    if (run->started) *run->job->measured_seconds = time - run->job_start;
    run->job_start = time;
}

static void *scratch_in(const host_run *run) {
    if (!run->program->head.scratch_bytes) return NULL;
    const pm_location *scratch = &run->bindings[PM_BINDING_SCRATCH];
    return pm_bytes_at(scratch->memory, scratch->offset);
}

static bool has_stand_ins(const pm_job *job) {
    const pm_memory *all[] = {job->w.memory,    job->x.memory,     job->y.memory,
                              job->bias.memory, job->extra.memory, job->ids.memory};
    for (size_t i = 0; i < PM_COUNT(all); i++) {
        if (all[i] && all[i]->binding) return true;
    }
    return false;
}

static size_t next_stage(void *argument) {
    host_run *run = argument;
    const host_program *program = run->program;
    if (run->stage != ROUNDING) {
        if (program->jobs->measured_seconds) time_last_job(run);
        if (run->started == program->count) {
            if (run->notes_end) run->end = pm_now();
            return 0;
        }
        run->job = &program->jobs[run->started++];
        if (has_stand_ins(run->job)) {
            run->bound = pm_job_bind(run->job, run->bindings);
            run->job = &run->bound;
        }
        run->stage = uses_kernels(run->job) ? ROUNDING : REFERENCE;
        if (run->stage == REFERENCE) return pm_reference_tasks(run->job);
        pm_cpu_product_start(&run->product, run->device, run->job, scratch_in(run));
        size_t tasks = pm_cpu_rounding_tasks(&run->product);
        if (tasks) return tasks;
    }
    run->stage = MULTIPLYING;
    return run->product.schedule.tasks;
}

static void run_task(void *argument, size_t task) {
    const host_run *run = argument;
    if (run->stage == ROUNDING)
        pm_cpu_round(&run->product, task);
    else if (run->stage == MULTIPLYING)
        pm_cpu_multiply(&run->product, task);
    else
        pm_reference_run(&pm_cpu_layout, run->job, task);
}

/* Waking other threads takes as long as a brief program does. And OpenMP waits for every thread,
 * so on a crowded machine a team costs a time slice: for a while after such a stall, programs that
 * are shorter than it run alone. */
static bool is_better_alone(const pm_cpu_device *cpu, const host_program *program) {
    const double brief_seconds = 2e-5;
    double alone = program->estimated_seconds * (double)cpu->head.settings->threads;
    return alone < brief_seconds || (alone < cpu->stall_seconds && pm_now() < cpu->stall_expiry);
}

static void note_stall(pm_cpu_device *cpu, double seconds, double time) {
    const double shortest = 1e-3, longest = 1e-2, patience = 20;
    if (seconds < shortest) return;
    cpu->stall_seconds = fmin(seconds, longest);
    cpu->stall_expiry = time + patience * fmin(seconds, longest);
}

pm_status pm_cpu_enqueue(pm_device *device, const pm_program *program, const pm_location *bindings,
                         void *queue, pm_error *error) {
    if (queue) return PM_FAIL(error, PM_ERROR_ARGUMENT, "the CPU has no queue; leave it NULL");
    static const pm_settings alone = {.threads = 1};
    pm_cpu_device *cpu = (pm_cpu_device *)device;
    host_run run; /* An initializer would clear its large members, which a small product notices. */
    run.device = device;
    run.program = (const host_program *)program;
    run.bindings = bindings;
    run.started = 0;
    run.stage = BETWEEN_JOBS;
    const pm_settings *team = is_better_alone(cpu, run.program) ? &alone : device->settings;
    run.notes_end = !team->parallel_for && team->threads > 1;
    pm_parallel_stages(team, &(pm_stages){next_stage, run_task, &run});
    if (run.notes_end) {
        double time = pm_now();
        note_stall(cpu, time - run.end, time);
    }
    return PM_OK;
}

void pm_cpu_discard(pm_device *device, pm_program *program) {
    (void)device;
    free(program);
}
