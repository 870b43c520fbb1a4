/* A schedule as lists of commands. A command buffer runs once, so each submit encodes them anew. */
#include "backends/metal/launch.h"

#include "backends/gpu/schedule.h"
#include "core/handle.h"
#include "core/numbers.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

/* The commands of one command buffer. */
typedef struct submission {
    size_t first_wave, end_wave, first_command, command_count;
    pm_mtl_object *running;
} submission;

struct pm_program {
    pm_gpu_schedule schedule;
    pm_mtl_command *commands;
    size_t command_count, command_capacity;
    submission *submissions;
    size_t submission_count;
    pm_memory *scratch;
};

static const char *plan_launch(const pm_device *device, const pm_job *job, void *own,
                               pm_scratch_sizes *sizes) {
    pm_mtl_launch *launch = own;
    const char *declined = pm_mtl_launch_plan(
        (const pm_mtl_device *)device, job->route ? job->route->parameters : NULL, job, launch);
    *sizes = (pm_scratch_sizes){launch->list_bytes, 0, launch->partial_bytes};
    return declined;
}

static const pm_gpu_launcher launcher = {.launch_size = sizeof(pm_mtl_launch), .plan = plan_launch};

static const pm_mtl_dispatch *launched_by(const pm_gpu_dispatch *dispatch) {
    static const pm_mtl_phase phases[PM_PHASES] = {[PM_PHASE_LIST] = PM_MTL_BEFORE,
                                                   [PM_PHASE_MAIN] = PM_MTL_MAIN,
                                                   [PM_PHASE_REDUCE] = PM_MTL_AFTER};
    return &((const pm_mtl_launch *)dispatch->step->launch)->phases[phases[dispatch->phase]];
}

static pm_status append(pm_program *program, const pm_mtl_command *command, pm_error *error) {
    if (program->command_count == program->command_capacity) {
        size_t capacity = 2 * program->command_capacity + PM_MTL_PHASES;
        pm_mtl_command *commands = capacity <= SIZE_MAX / sizeof *commands
                                       ? realloc(program->commands, capacity * sizeof *commands)
                                       : NULL;
        if (!commands) return PM_NO_MEMORY(error, "a recording's commands");
        program->commands = commands;
        program->command_capacity = capacity;
    }
    program->commands[program->command_count++] = *command;
    return PM_OK;
}

/* A kernel with many registers gets fewer threads than the GPU's 1024, and only its compiled
 * pipeline says how many. */
static pm_status fit_threads(const pm_limits *limits, const pm_mtl_dispatch *dispatch,
                             const pm_mtl_pipeline *pipeline, uint32_t *threads, pm_error *error) {
    uint64_t most = pm_min(dispatch->threads, pm_min(pipeline->most_threads, limits->threads));
    uint64_t local_bytes = pm_mtl_local_bytes(dispatch) + pipeline->own_local_bytes;
    *threads = (uint32_t)(most - most % dispatch->fewest_threads);
    bool has_lanes = dispatch->fewest_threads == 1 || pipeline->simd_lanes == SIMD_LANES;
    if (*threads && has_lanes && local_bytes <= limits->shared) return PM_OK;
    return PM_FAIL(
        error, PM_ERROR_DRIVER,
        "%s needs %u threads, in SIMD-groups of %u, and %" PRIu64
        " bytes of threadgroup memory; Metal allows it %" PRIu64 ", %" PRIu64 " and %" PRIu64,
        pm_mtl_function_name(dispatch->kernel.function), dispatch->fewest_threads, SIMD_LANES,
        local_bytes, pipeline->most_threads, pipeline->simd_lanes, limits->shared);
}

static pm_status add_dispatch(pm_mtl_device *device, pm_program *program,
                              const pm_mtl_dispatch *dispatch, bool waits, pm_error *error) {
    pm_mtl_pipeline pipeline;
    PM_TRY(pm_mtl_pipeline_for(device, &dispatch->kernel, &pipeline, error));
    pm_mtl_command command = {
        .pipeline = pipeline.state, .arguments = dispatch->arguments, .waits = waits};
    PM_TRY(fit_threads(&device->base.limits, dispatch, &pipeline, &command.threads, error));
    memcpy(command.local_bytes, dispatch->local_bytes, sizeof command.local_bytes);
    for (size_t i = 0; i < OPERAND_COUNT; i++) {
        const pm_memory *memory = dispatch->operands[i];
        command.buffers[i] =
            ((const pm_mtl_memory *)(memory ? memory : device->placeholder))->buffer;
    }
    uint32_t grid[3] = {dispatch->grid[0], dispatch->grid[1], dispatch->grid[2]};
    if (dispatch->counts_threads) grid[0] = (uint32_t)pm_divide_up(grid[0], command.threads);
    uint64_t limit = device->base.limits.workgroups;
    for (uint64_t i = 0;
         pm_gpu_grid_part(grid, limit, i, command.arguments.first_group, command.grid); i++) {
        PM_TRY(append(program, &command, error));
        command.waits = false;
    }
    return PM_OK;
}

static pm_status add_submission(pm_mtl_device *device, pm_program *program, size_t first,
                                size_t end, pm_error *error) {
    const pm_gpu_schedule *schedule = &program->schedule;
    const pm_gpu_wave *last = &schedule->waves[end - 1];
    size_t first_command = program->command_count;
    for (size_t i = schedule->waves[first].first_dispatch;
         i < last->first_dispatch + last->dispatch_count; i++) {
        const pm_gpu_dispatch *dispatch = &schedule->dispatches[i];
        PM_TRY(add_dispatch(device, program, launched_by(dispatch), dispatch->waits, error));
    }
    program->submissions[program->submission_count++] =
        (submission){first, end, first_command, program->command_count - first_command, NULL};
    return PM_OK;
}

static pm_status build(pm_device *base, const pm_job *jobs, size_t count, pm_program *program,
                       pm_error *error) {
    pm_gpu_schedule *schedule = &program->schedule;
    PM_TRY(pm_gpu_schedule_create(base, &launcher, jobs, count, schedule, error));
    program->submissions = calloc(schedule->wave_count, sizeof *program->submissions);
    if (!program->submissions) return PM_NO_MEMORY(error, "a recording's commands");
    if (schedule->scratch_bytes)
        PM_TRY(base->backend->allocate(base, schedule->scratch_bytes, &program->scratch, error));
    for (const pm_gpu_step *step = schedule->steps; step < schedule->steps + count; step++)
        pm_mtl_launch_bind_scratch(step->launch, program->scratch, step->inputs_at,
                                   step->partials_at);
    /* The GPU's clock is read for each command buffer, so in a profile each wave has its own. */
    for (size_t first = 0, end; first < schedule->wave_count; first = end) {
        end = pm_gpu_schedule_is_profiled(schedule)
                  ? first + 1
                  : pm_gpu_schedule_submission_end(schedule, first);
        PM_TRY(add_submission((pm_mtl_device *)base, program, first, end, error));
    }
    return PM_OK;
}

pm_status pm_mtl_compile(pm_device *base, const pm_job *jobs, size_t count, pm_program **compiled,
                         pm_error *error) {
    pm_program *program = calloc(1, sizeof *program);
    if (!program) return PM_NO_MEMORY(error, "a recording's commands");
    pm_status status = build(base, jobs, count, program, error);
    if (status == PM_OK) *compiled = program;
    if (status != PM_OK) pm_mtl_discard(base, program);
    return status;
}

pm_status pm_mtl_submit(pm_device *base, pm_program *program, pm_error *error) {
    pm_mtl_device *device = (pm_mtl_device *)base;
    pm_status status = PM_OK;
    for (size_t i = 0; i < program->submission_count && status == PM_OK; i++) {
        submission *own = &program->submissions[i];
        status =
            pm_mtl_commit(&device->driver, device->queue, &program->commands[own->first_command],
                          own->command_count, &own->running, error);
    }
    /* No wait follows a failure, and what did start must not outlive its memory. */
    if (status != PM_OK) (void)pm_mtl_wait(base, program, NULL, NULL);
    return status;
}

pm_status pm_mtl_wait(pm_device *base, pm_program *program, double *seconds, pm_error *error) {
    const pm_mtl_driver *driver = &((pm_mtl_device *)base)->driver;
    pm_status status = PM_OK;
    double start = INFINITY, end = 0;
    for (submission *own = program->submissions;
         own < program->submissions + program->submission_count; own++) {
        if (!own->running) break;
        double times[2];
        pm_status outcome = pm_mtl_finish(driver, own->running, times, status ? NULL : error);
        own->running = NULL;
        if (status == PM_OK) status = outcome;
        if (pm_gpu_schedule_is_profiled(&program->schedule))
            pm_gpu_schedule_share_time(&program->schedule, own->first_wave, own->end_wave,
                                       times[1] - times[0]);
        start = fmin(start, times[0]);
        end = fmax(end, times[1]);
    }
    if (seconds && status == PM_OK) *seconds = end - start;
    return status;
}

void pm_mtl_discard(pm_device *base, pm_program *program) {
    if (program->scratch) base->backend->free(base, program->scratch);
    free(program->commands);
    free(program->submissions);
    pm_gpu_schedule_free(&program->schedule);
    free(program);
}
