/* Jobs as lists of commands. A command buffer runs once, so each submission encodes them anew.
 *
 * Independent jobs form a wave, which runs in up to three phases with a barrier before each. All
 * waves use the same scratch memory. A stretch of waves is one command buffer. */
#include "backends/metal/launch.h"

#include "core/handle.h"
#include "core/numbers.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { SCRATCH_ALIGNMENT = 256 };

typedef struct step {
    pm_mtl_launch launch;
    uint64_t scratch_at;
    bool starts_wave, starts_stretch;
} step;

typedef struct stretch {
    size_t first_job, job_count, first_command, command_count;
    pm_mtl_object *running;
} stretch;

struct pm_program {
    const pm_job *jobs;
    pm_mtl_command *commands;
    size_t command_count, command_capacity;
    stretch *stretches;
    size_t stretch_count;
    pm_memory *scratch;
};

/* Sets each step's wave, stretch and place in scratch memory, and returns that memory's size. The
 * GPU's clock is read for each command buffer, so in a profile each wave has its own. */
static uint64_t arrange(const pm_limits *limits, const pm_job *jobs, step *steps, size_t count) {
    uint64_t most = pm_min(limits->allocation, (uint64_t)1 << 30), used = 0, size = 0;
    double seconds = 0, longest = (double)limits->submit_microseconds * 1e-6;
    for (size_t i = 0; i < count; i++) {
        step *own = &steps[i];
        uint64_t needed = pm_mtl_scratch_bytes(&own->launch);
        bool is_due = i == 0 || seconds + jobs[i].estimated_seconds > longest;
        own->starts_wave = is_due || jobs[i].waits || used + needed > most;
        own->starts_stretch = is_due || (own->starts_wave && jobs[i].measured_seconds);
        seconds = (own->starts_stretch ? 0 : seconds) + jobs[i].estimated_seconds;
        own->scratch_at = own->starts_wave ? 0 : used;
        size = pm_max(size, own->scratch_at + needed);
        used = pm_round_up(own->scratch_at + needed, SCRATCH_ALIGNMENT);
    }
    return size;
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

/* A grid that passes the limit goes in pieces. */
static pm_status append_pieces(pm_program *program, pm_mtl_command command, const uint64_t grid[3],
                               uint64_t most, pm_error *error) {
    uint64_t counts[3];
    for (size_t axis = 0; axis < 3; axis++) counts[axis] = pm_divide_up(grid[axis], most);
    for (uint64_t piece = 0; piece < counts[0] * counts[1] * counts[2]; piece++) {
        for (uint64_t axis = 0, rest = piece; axis < 3; rest /= counts[axis++]) {
            uint64_t first = rest % counts[axis] * most;
            command.arguments.first_group[axis] = (uint32_t)first;
            command.grid[axis] = (uint32_t)pm_min(grid[axis] - first, most);
        }
        PM_TRY(append(program, &command, error));
        command.waits = false;
    }
    return PM_OK;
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
    uint64_t grid[3] = {dispatch->grid[0], dispatch->grid[1], dispatch->grid[2]};
    if (dispatch->counts_threads) grid[0] = pm_divide_up(grid[0], command.threads);
    return append_pieces(program, command, grid, device->base.limits.workgroups, error);
}

static pm_status add_wave(pm_mtl_device *device, pm_program *program, const step *steps,
                          size_t count, pm_error *error) {
    for (pm_mtl_phase phase = 0; phase < PM_MTL_PHASES; phase++) {
        size_t before = program->command_count;
        for (size_t i = 0; i < count; i++) {
            const pm_mtl_dispatch *dispatch = &steps[i].launch.phases[phase];
            if (dispatch->threads)
                PM_TRY(add_dispatch(device, program, dispatch, program->command_count == before,
                                    error));
        }
    }
    return PM_OK;
}

static pm_status build(pm_mtl_device *device, pm_program *program, step *steps, size_t count,
                       pm_error *error) {
    pm_device *base = &device->base;
    for (size_t i = 0; i < count; i++) {
        const pm_job *job = &program->jobs[i];
        const char *declined = pm_mtl_launch_plan(
            device, job->route ? job->route->parameters : NULL, job, &steps[i].launch);
        if (declined) return PM_FAIL(error, PM_ERROR_UNSUPPORTED, "on Metal, %s", declined);
    }
    uint64_t scratch_bytes = arrange(&base->limits, program->jobs, steps, count);
    if (scratch_bytes)
        PM_TRY(base->backend->allocate(base, scratch_bytes, &program->scratch, error));
    for (size_t i = 0; i < count; i++)
        pm_mtl_launch_bind_scratch(&steps[i].launch, program->scratch, steps[i].scratch_at);

    for (size_t first = 0, end; first < count; first = end) {
        for (end = first + 1; end < count && !steps[end].starts_wave;) end++;
        if (steps[first].starts_stretch)
            program->stretches[program->stretch_count++] =
                (stretch){.first_job = first, .first_command = program->command_count};
        PM_TRY(add_wave(device, program, steps + first, end - first, error));
        stretch *open = &program->stretches[program->stretch_count - 1];
        open->job_count = end - open->first_job;
        open->command_count = program->command_count - open->first_command;
    }
    return PM_OK;
}

pm_status pm_mtl_compile(pm_device *base, const pm_job *jobs, size_t count, pm_program **compiled,
                         pm_error *error) {
    pm_program *program = calloc(1, sizeof *program);
    if (!program) return PM_NO_MEMORY(error, "a recording's commands");
    program->jobs = jobs;
    program->stretches = calloc(count, sizeof *program->stretches);
    step *steps = calloc(count, sizeof *steps);
    pm_status status = program->stretches && steps
                           ? build((pm_mtl_device *)base, program, steps, count, error)
                           : PM_NO_MEMORY(error, "a recording's commands");
    free(steps);
    if (status == PM_OK) *compiled = program;
    if (status != PM_OK) pm_mtl_discard(base, program);
    return status;
}

pm_status pm_mtl_submit(pm_device *base, pm_program *program, pm_error *error) {
    pm_mtl_device *device = (pm_mtl_device *)base;
    pm_status status = PM_OK;
    for (size_t i = 0; i < program->stretch_count && status == PM_OK; i++) {
        stretch *own = &program->stretches[i];
        status =
            pm_mtl_commit(&device->driver, device->queue, &program->commands[own->first_command],
                          own->command_count, &own->running, error);
    }
    /* No wait follows a failure, and what did start must not outlive its memory. */
    if (status != PM_OK) (void)pm_mtl_wait(base, program, NULL, NULL);
    return status;
}

/* Jobs that ran together share their time as their estimates do. */
static void share_time(const pm_job *jobs, size_t count, double seconds) {
    double estimated = 0;
    for (size_t i = 0; i < count; i++) estimated += jobs[i].estimated_seconds;
    for (size_t i = 0; i < count; i++)
        *jobs[i].measured_seconds = seconds * jobs[i].estimated_seconds / estimated;
}

pm_status pm_mtl_wait(pm_device *base, pm_program *program, double *seconds, pm_error *error) {
    const pm_mtl_driver *driver = &((pm_mtl_device *)base)->driver;
    pm_status status = PM_OK;
    double start = INFINITY, end = 0;
    for (stretch *own = program->stretches; own < program->stretches + program->stretch_count;
         own++) {
        if (!own->running) break;
        double times[2];
        pm_status outcome = pm_mtl_finish(driver, own->running, times, status ? NULL : error);
        own->running = NULL;
        if (status == PM_OK) status = outcome;
        if (program->jobs->measured_seconds)
            share_time(&program->jobs[own->first_job], own->job_count, times[1] - times[0]);
        start = fmin(start, times[0]);
        end = fmax(end, times[1]);
    }
    if (seconds && status == PM_OK) *seconds = end - start;
    return status;
}

void pm_mtl_discard(pm_device *base, pm_program *program) {
    if (program->scratch) base->backend->free(base, program->scratch);
    free(program->commands);
    free(program->stretches);
    free(program);
}
