/* A program is a schedule as a list of commands. A command buffer runs only once, so a replay
 * encodes them anew for each submit. */
#include "backends/metal/launch.h"

#include "core/handle.h"
#include "core/numbers.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

/* A command that still lacks its buffers. */
typedef struct unbound {
    pm_mtl_command command;
    const pm_mtl_dispatch *dispatch;
} unbound;

typedef struct mtl_program {
    pm_program head;
    pm_gpu_schedule schedule;
    pm_memory scratch; /* a stand-in */
    unbound *commands;
    size_t command_count, command_capacity;
    size_t *wave_starts; /* each wave's first command, and then their count */
} mtl_program;

static const char *plan_launch(const pm_device *device, const pm_job *job, void *own,
                               pm_scratch_sizes *sizes) {
    pm_mtl_launch *launch = own;
    const char *declined = pm_mtl_launch_plan(
        (const pm_mtl_device *)device, job->route ? job->route->parameters : NULL, job, launch);
    *sizes = (pm_scratch_sizes){launch->list_bytes, 0, launch->partial_bytes};
    return declined;
}

static const pm_gpu_launcher launcher = {.launch_size = sizeof(pm_mtl_launch), .plan = plan_launch};

static pm_status append(mtl_program *program, unbound command, pm_error *error) {
    if (program->command_count == program->command_capacity) {
        size_t capacity = 2 * program->command_capacity + PM_PHASES;
        unbound *commands = capacity <= SIZE_MAX / sizeof *commands
                                ? realloc(program->commands, capacity * sizeof *commands)
                                : NULL;
        if (!commands) return PM_NO_MEMORY(error, "a program");
        program->commands = commands;
        program->command_capacity = capacity;
    }
    program->commands[program->command_count++] = command;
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

static pm_status add_dispatch(pm_mtl_device *device, mtl_program *program,
                              const pm_gpu_dispatch *scheduled, pm_error *error) {
    const pm_mtl_launch *launch = scheduled->step->launch;
    const pm_mtl_dispatch *dispatch = &launch->phases[scheduled->phase];
    pm_mtl_pipeline pipeline;
    PM_TRY(pm_mtl_pipeline_for(device, &dispatch->kernel, &pipeline, error));
    pm_mtl_command command = {
        .pipeline = pipeline.state, .arguments = dispatch->arguments, .waits = scheduled->waits};
    PM_TRY(fit_threads(&device->base.limits, dispatch, &pipeline, &command.threads, error));
    memcpy(command.local_bytes, dispatch->local_bytes, sizeof command.local_bytes);
    uint32_t grid[3] = {dispatch->grid[0], dispatch->grid[1], dispatch->grid[2]};
    if (dispatch->counts_threads) grid[0] = (uint32_t)pm_divide_up(grid[0], command.threads);
    uint64_t limit = device->base.limits.workgroups;
    for (uint64_t i = 0;
         pm_gpu_grid_part(grid, limit, i, command.arguments.first_group, command.grid); i++) {
        PM_TRY(append(program, (unbound){command, dispatch}, error));
        command.waits = false;
    }
    return PM_OK;
}

static pm_status build(pm_device *base, const pm_job *jobs, size_t count, mtl_program *program,
                       pm_error *error) {
    pm_gpu_schedule *schedule = &program->schedule;
    PM_TRY(pm_gpu_schedule_create(base, &launcher, jobs, count, schedule, error));
    program->head.scratch_bytes = schedule->scratch_bytes;
    program->scratch.binding = PM_BINDING_SCRATCH;
    program->wave_starts = calloc(schedule->wave_count + 1, sizeof *program->wave_starts);
    if (!program->wave_starts) return PM_NO_MEMORY(error, "a program");
    for (size_t i = 0; i < count; i++)
        pm_mtl_launch_place_scratch(&schedule->steps[i], &program->scratch);
    for (size_t wave = 0, i = 0; wave < schedule->wave_count; wave++) {
        for (size_t end = i + schedule->waves[wave].dispatch_count; i < end; i++)
            PM_TRY(add_dispatch((pm_mtl_device *)base, program, &schedule->dispatches[i], error));
        program->wave_starts[wave + 1] = program->command_count;
    }
    return PM_OK;
}

pm_status pm_mtl_compile(pm_device *base, const pm_job *jobs, size_t count, pm_program **compiled,
                         pm_error *error) {
    mtl_program *program = calloc(1, sizeof *program);
    if (!program) return PM_NO_MEMORY(error, "a program");
    pm_status status = build(base, jobs, count, program, error);
    if (status == PM_OK) *compiled = &program->head;
    if (status != PM_OK) pm_mtl_discard(base, &program->head);
    return status;
}

void pm_mtl_discard(pm_device *base, pm_program *compiled) {
    (void)base;
    mtl_program *program = (mtl_program *)compiled;
    free(program->commands);
    free(program->wave_starts);
    pm_gpu_schedule_free(&program->schedule);
    free(program);
}

typedef struct mtl_run {
    const pm_mtl_device *device;
    const mtl_program *program;
    const pm_location *bindings;
} mtl_run;

static pm_mtl_command bound_command(const void *user, size_t index) {
    const mtl_run *run = user;
    const unbound *own = &run->program->commands[index];
    pm_mtl_command command = own->command;
    for (size_t i = 0; i < OPERAND_COUNT; i++) {
        pm_location place =
            pm_locate(run->bindings, own->dispatch->operands[i], command.arguments.offsets[i]);
        const pm_memory *memory = place.memory ? place.memory : run->device->unused;
        command.buffers[i] = ((const pm_mtl_memory *)memory)->buffer;
        command.arguments.offsets[i] = place.offset;
    }
    return command;
}

static pm_status encode_waves(const mtl_run *run, size_t first, size_t end, pm_mtl_object *buffer,
                              pm_error *error) {
    const size_t *starts = run->program->wave_starts;
    return pm_mtl_encode(&run->device->driver, buffer,
                         (pm_mtl_commands){starts[first], starts[end], bound_command, run}, error);
}

pm_status pm_mtl_enqueue(pm_device *base, const pm_program *program, const pm_location *bindings,
                         void *command_buffer, pm_error *error) {
    if (!command_buffer)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "queue is NULL; Metal needs an MTLCommandBuffer");
    mtl_run run = {(pm_mtl_device *)base, (const mtl_program *)program, bindings};
    return encode_waves(&run, 0, run.program->schedule.wave_count, command_buffer, error);
}

/* ---- Replays ---- */

/* The waves of one command buffer. */
typedef struct submission {
    size_t first_wave, end_wave;
    pm_mtl_object *running;
} submission;

struct pm_replay {
    mtl_run run;
    size_t count;
    submission submissions[];
};

pm_status pm_mtl_capture(pm_device *base, const pm_program *program, const pm_location *bindings,
                         pm_replay **captured, pm_error *error) {
    mtl_run run = {(pm_mtl_device *)base, (const mtl_program *)program, bindings};
    const pm_gpu_schedule *schedule = &run.program->schedule;
    pm_replay *replay = calloc(1, sizeof *replay + schedule->wave_count * sizeof(submission));
    if (!replay) return PM_NO_MEMORY(error, "a recording's commands");
    replay->run = run;
    /* The GPU's clock is read for each command buffer, so in a profile each wave has its own. */
    for (size_t first = 0, end; first < schedule->wave_count; first = end) {
        end = pm_gpu_schedule_is_profiled(schedule)
                  ? first + 1
                  : pm_gpu_schedule_submission_end(schedule, first);
        replay->submissions[replay->count++] = (submission){first, end, NULL};
    }
    *captured = replay;
    return PM_OK;
}

static pm_status start(const mtl_run *run, submission *own, pm_error *error) {
    const pm_mtl_driver *driver = &run->device->driver;
    pm_mtl_object *buffer;
    PM_TRY(pm_mtl_new_command_buffer(driver, run->device->queue, &buffer, error));
    pm_status status = encode_waves(run, own->first_wave, own->end_wave, buffer, error);
    if (status != PM_OK) {
        pm_mtl_release(driver, buffer);
        return status;
    }
    pm_mtl_commit(driver, buffer);
    own->running = buffer;
    return PM_OK;
}

pm_status pm_mtl_submit(pm_device *base, pm_replay *replay, pm_error *error) {
    pm_status status = PM_OK;
    for (size_t i = 0; i < replay->count && status == PM_OK; i++)
        status = start(&replay->run, &replay->submissions[i], error);
    /* No wait follows a failure, and what did start must not outlive its memory. */
    if (status != PM_OK) (void)pm_mtl_wait(base, replay, NULL, NULL);
    return status;
}

pm_status pm_mtl_wait(pm_device *base, pm_replay *replay, double *seconds, pm_error *error) {
    const pm_mtl_driver *driver = &((pm_mtl_device *)base)->driver;
    const pm_gpu_schedule *schedule = &replay->run.program->schedule;
    pm_status status = PM_OK;
    double first = INFINITY, last = 0;
    for (submission *own = replay->submissions;
         own < replay->submissions + replay->count && own->running; own++) {
        double times[2];
        pm_status outcome = pm_mtl_finish(driver, own->running, times, status ? NULL : error);
        own->running = NULL;
        if (status == PM_OK) status = outcome;
        if (pm_gpu_schedule_is_profiled(schedule))
            pm_gpu_schedule_share_time(schedule, own->first_wave, own->end_wave,
                                       times[1] - times[0]);
        first = fmin(first, times[0]);
        last = fmax(last, times[1]);
    }
    if (seconds && status == PM_OK) *seconds = last - first;
    return status;
}

void pm_mtl_discard_replay(pm_device *base, pm_replay *replay) {
    (void)base;
    free(replay);
}
