/* A program is a schedule with its pipelines, which can be written into any command buffer. A
 * replay has it written into command buffers of its own, one for each submission. */
#include "backends/vulkan/launch.h"

#include "core/clock.h"
#include "core/handle.h"

#include <stdlib.h>
#include <string.h>

typedef struct vk_program {
    pm_program head;
    pm_job *jobs; /* without the roundings that products take over */
    pm_gpu_schedule schedule;
    pm_vk_request *kernels; /* one for each dispatch */
} vk_program;

static const char *plan_launch(const pm_device *device, const pm_job *job, void *own,
                               pm_scratch_sizes *sizes) {
    pm_vk_launch *launch = own;
    const char *declined = pm_vk_launch_plan(
        (const pm_vk_device *)device, job->route ? job->route->parameters : NULL, job, launch);
    *sizes = (pm_scratch_sizes){launch->list_bytes, launch->prepared_bytes, launch->partial_bytes};
    return declined;
}

/* Of two that list or prepare, in the arguments that those kernels read. */
static bool are_equal(const pm_vk_dispatch *a, const pm_vk_dispatch *b) {
    const pm_vk_arguments *one = &a->arguments, *other = &b->arguments;
    return memcmp(&a->kernel, &b->kernel, sizeof a->kernel) == 0 &&
           memcmp(a->grid, b->grid, sizeof a->grid) == 0 && one->n == other->n &&
           one->k == other->k && one->batch == other->batch && one->matrices == other->matrices &&
           one->ids_stride == other->ids_stride && one->x_stride == other->x_stride &&
           one->x_batch_stride == other->x_batch_stride;
}

static bool prepare_alike(const void *launch, const void *other) {
    const pm_vk_dispatch *a = ((const pm_vk_launch *)launch)->phases;
    const pm_vk_dispatch *b = ((const pm_vk_launch *)other)->phases;
    return are_equal(&a[PM_PHASE_LIST], &b[PM_PHASE_LIST]) &&
           are_equal(&a[PM_PHASE_PREPARE], &b[PM_PHASE_PREPARE]);
}

static const pm_gpu_launcher launcher = {sizeof(pm_vk_launch), plan_launch, prepare_alike};

static const pm_vk_dispatch *launched_by(const pm_gpu_dispatch *dispatch) {
    return &((const pm_vk_launch *)dispatch->step->launch)->phases[dispatch->phase];
}

static pm_status build(pm_vk_device *device, const pm_job *jobs, size_t count, vk_program *program,
                       pm_error *error) {
    pm_gpu_schedule *schedule = &program->schedule;
    program->jobs = calloc(count, sizeof *program->jobs);
    if (!program->jobs) return PM_NO_MEMORY(error, "a program");
    count = pm_vk_fold_rounding(device, jobs, count, program->jobs);
    PM_TRY(pm_gpu_schedule_create(&device->base, &launcher, program->jobs, count, schedule, error));
    program->head.scratch_bytes = schedule->scratch_bytes;
    program->kernels = calloc(schedule->dispatch_count, sizeof *program->kernels);
    if (!program->kernels) return PM_NO_MEMORY(error, "a program");
    for (size_t i = 0; i < schedule->dispatch_count; i++) {
        const pm_gpu_dispatch *dispatch = &schedule->dispatches[i];
        const pm_job *job = dispatch->step->job;
        if (job->kind == PM_JOB_ENGINE) continue;
        pm_vk_launch *launch = dispatch->step->launch;
        if (dispatch->phase == PM_PHASE_MAIN)
            PM_TRY(
                pm_vk_bind_codebook(device, &job->w.scheme, &launch->phases[PM_PHASE_MAIN], error));
        const char *purposes[PM_PHASES] = {"listing slots", "preparing x",
                                           job->route ? job->route->name : "moving rows",
                                           "adding sums"};
        program->kernels[i] = (pm_vk_request){.kernel = &launched_by(dispatch)->kernel,
                                              .purpose = purposes[dispatch->phase]};
    }
    return pm_vk_pipelines_for(device, program->kernels, schedule->dispatch_count, error);
}

pm_status pm_vk_compile(pm_device *base, const pm_job *jobs, size_t count, pm_program **compiled,
                        pm_error *error) {
    vk_program *program = calloc(1, sizeof *program);
    if (!program) return PM_NO_MEMORY(error, "a program");
    pm_status status = build((pm_vk_device *)base, jobs, count, program, error);
    if (status == PM_OK) *compiled = &program->head;
    if (status != PM_OK) pm_vk_discard(base, &program->head);
    return status;
}

void pm_vk_discard(pm_device *base, pm_program *compiled) {
    (void)base;
    vk_program *program = (vk_program *)compiled;
    free(program->kernels);
    pm_gpu_schedule_free(&program->schedule);
    free(program->jobs);
    free(program);
}

/* `is_first` leaves the barrier before the wave to the caller. */
static void encode_wave(const pm_vk_device *device, VkCommandBuffer commands,
                        const vk_program *program, const pm_location *bindings, size_t index,
                        bool is_first) {
    const pm_gpu_wave *wave = &program->schedule.waves[index];
    for (size_t i = wave->first_dispatch; i < wave->first_dispatch + wave->dispatch_count; i++) {
        const pm_gpu_dispatch *dispatch = &program->schedule.dispatches[i];
        const pm_job *job = dispatch->step->job;
        if (dispatch->waits && !(is_first && i == wave->first_dispatch))
            pm_vk_compute_barrier(device, commands);
        if (job->kind == PM_JOB_ENGINE) {
            job->engine.enqueue(job->engine.user, commands);
            continue;
        }
        pm_vk_arguments arguments = pm_vk_launch_bind(dispatch->step, dispatch->phase, bindings);
        pm_vk_encode_dispatch(device, commands, program->kernels[i].pipeline, &arguments,
                              launched_by(dispatch)->grid);
    }
}

pm_status pm_vk_enqueue(pm_device *base, const pm_program *program, const pm_location *bindings,
                        void *command_buffer, pm_error *error) {
    if (!command_buffer)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "queue is NULL; Vulkan needs a VkCommandBuffer");
    const vk_program *own = (const vk_program *)program;
    for (size_t wave = 0; wave < own->schedule.wave_count; wave++)
        encode_wave((pm_vk_device *)base, command_buffer, own, bindings, wave, wave == 0);
    return PM_OK;
}

/* ---- Replays ---- */

/* Timestamps. In a profile, the end of wave i is at WAVE_ENDS + i. */
enum { PROGRAM_START, PROGRAM_END, WAVE_ENDS };

struct pm_replay {
    const pm_gpu_schedule *schedule;
    VkCommandPool pool;
    VkFence fence;
    VkQueryPool timestamps;                /* none if the queue has no clock */
    double submitted_at, expected_seconds; /* the estimate, and then the last run's */
    VkCommandBuffer submissions[];
};

static uint32_t timestamp_count(const pm_gpu_schedule *schedule) {
    return WAVE_ENDS + (pm_gpu_schedule_is_profiled(schedule) ? (uint32_t)schedule->wave_count : 0);
}

static pm_status create_timestamps(pm_vk_device *device, pm_replay *replay, pm_error *error) {
    if (!device->physical.timestamp_bits) return PM_OK;
    VkQueryPoolCreateInfo info = {.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                  .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                  .queryCount = timestamp_count(replay->schedule)};
    VkQueryPool pool;
    PM_VK_TRY(device->vk.CreateQueryPool(device->handle, &info, NULL, &pool), "create timestamps");
    replay->timestamps = pool;
    return PM_OK;
}

static void write_timestamp(const pm_vk_device *device, VkCommandBuffer commands,
                            const pm_replay *replay, size_t index) {
    if (replay->timestamps)
        device->vk.CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT,
                                     replay->timestamps, (uint32_t)index);
}

static pm_status encode_submissions(pm_vk_device *device, const vk_program *program,
                                    const pm_location *bindings, pm_replay *replay,
                                    pm_error *error) {
    const pm_gpu_schedule *schedule = &program->schedule;
    PM_TRY(pm_vk_create_pool(device, &replay->pool, error));
    PM_TRY(pm_vk_create_fence(device, &replay->fence, error));
    PM_TRY(create_timestamps(device, replay, error));
    for (size_t i = 0, first = 0, end; i < schedule->submission_count; i++, first = end) {
        end = pm_gpu_schedule_submission_end(schedule, first);
        PM_TRY(pm_vk_create_commands(device, replay->pool, &replay->submissions[i], error));
        VkCommandBuffer commands = replay->submissions[i];
        PM_TRY(pm_vk_begin(device, commands, error));
        if (replay->timestamps && i == 0)
            device->vk.CmdResetQueryPool(commands, replay->timestamps, 0,
                                         timestamp_count(schedule));
        if (i == 0) write_timestamp(device, commands, replay, PROGRAM_START);
        pm_vk_full_barrier(device, commands);
        for (size_t wave = first; wave < end; wave++) {
            encode_wave(device, commands, program, bindings, wave, wave == first);
            if (pm_gpu_schedule_is_profiled(schedule))
                write_timestamp(device, commands, replay, WAVE_ENDS + wave);
        }
        pm_vk_full_barrier(device, commands);
        if (end == schedule->wave_count) write_timestamp(device, commands, replay, PROGRAM_END);
        PM_VK_TRY(device->vk.EndCommandBuffer(commands), "record commands");
    }
    return PM_OK;
}

pm_status pm_vk_capture(pm_device *base, const pm_program *program, const pm_location *bindings,
                        pm_replay **captured, pm_error *error) {
    const vk_program *own = (const vk_program *)program;
    pm_replay *replay =
        calloc(1, sizeof *replay + own->schedule.submission_count * sizeof(VkCommandBuffer));
    if (!replay) return PM_NO_MEMORY(error, "a recording's commands");
    replay->schedule = &own->schedule;
    for (size_t i = 0; i < own->schedule.step_count; i++)
        replay->expected_seconds += own->jobs[i].estimated_seconds;
    pm_status status = encode_submissions((pm_vk_device *)base, own, bindings, replay, error);
    if (status == PM_OK) *captured = replay;
    if (status != PM_OK) pm_vk_replay_discard(base, replay);
    return status;
}

pm_status pm_vk_replay_submit(pm_device *base, pm_replay *replay, pm_error *error) {
    replay->submitted_at = pm_now();
    return pm_vk_submit((pm_vk_device *)base, replay->submissions,
                        replay->schedule->submission_count, replay->fence, error);
}

/* From the program's start to a timestamp. */
static pm_status read_seconds(pm_vk_device *device, const pm_replay *replay, size_t index,
                              double *seconds, pm_error *error) {
    uint64_t ticks[2];
    for (size_t i = 0; i < 2; i++)
        PM_VK_TRY(device->vk.GetQueryPoolResults(device->handle, replay->timestamps,
                                                 i ? (uint32_t)index : PROGRAM_START, 1,
                                                 sizeof *ticks, &ticks[i], sizeof *ticks,
                                                 VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
                  "read the device's clock");
    uint64_t mask = UINT64_MAX >> (64 - device->physical.timestamp_bits);
    *seconds = (double)((ticks[1] - ticks[0]) & mask) * device->physical.timestamp_seconds;
    return PM_OK;
}

static pm_status measure_jobs(pm_vk_device *device, const pm_replay *replay, pm_error *error) {
    const pm_gpu_schedule *schedule = replay->schedule;
    if (!replay->timestamps) {
        pm_gpu_schedule_share_time(schedule, 0, schedule->wave_count, replay->expected_seconds);
        return PM_OK;
    }
    double before = 0, after;
    for (size_t wave = 0; wave < schedule->wave_count; wave++) {
        PM_TRY(read_seconds(device, replay, WAVE_ENDS + wave, &after, error));
        pm_gpu_schedule_share_time(schedule, wave, wave + 1, after - before);
        before = after;
    }
    return PM_OK;
}

pm_status pm_vk_replay_wait(pm_device *base, pm_replay *replay, double *seconds, pm_error *error) {
    pm_vk_device *device = (pm_vk_device *)base;
    PM_TRY(
        pm_vk_wait(device, replay->fence, replay->submitted_at + replay->expected_seconds, error));
    replay->expected_seconds = pm_now() - replay->submitted_at;
    if (replay->timestamps)
        PM_TRY(read_seconds(device, replay, PROGRAM_END, &replay->expected_seconds, error));
    if (pm_gpu_schedule_is_profiled(replay->schedule)) PM_TRY(measure_jobs(device, replay, error));
    *seconds = replay->expected_seconds;
    return PM_OK;
}

void pm_vk_replay_discard(pm_device *base, pm_replay *replay) {
    pm_vk_device *device = (pm_vk_device *)base;
    device->vk.DestroyQueryPool(device->handle, replay->timestamps, NULL);
    device->vk.DestroyFence(device->handle, replay->fence, NULL);
    device->vk.DestroyCommandPool(device->handle, replay->pool, NULL);
    free(replay);
}
