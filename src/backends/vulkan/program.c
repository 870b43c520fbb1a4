/* A schedule as command buffers, one for each submission, which are recorded once and replayed. */
#include "backends/vulkan/launch.h"

#include "backends/gpu/schedule.h"
#include "core/clock.h"
#include "core/handle.h"

#include <stdlib.h>
#include <string.h>

/* Timestamps. In a profile, the end of wave i is at WAVE_ENDS + i. */
enum { PROGRAM_START, PROGRAM_END, WAVE_ENDS };

struct pm_program {
    pm_job *jobs; /* without the roundings that products take over */
    pm_gpu_schedule schedule;
    VkPipeline *pipelines; /* one for each dispatch */
    pm_vk_memory scratch;
    VkCommandPool pool;
    VkCommandBuffer *submissions;
    VkFence fence;
    VkQueryPool timestamps;                /* none if the queue has no clock */
    double submitted_at, expected_seconds; /* the estimate, and then the last run's */
};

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
    return are_equal(&a[PM_VK_LISTING], &b[PM_VK_LISTING]) &&
           are_equal(&a[PM_VK_PREPARING], &b[PM_VK_PREPARING]);
}

static const pm_gpu_launcher launcher = {sizeof(pm_vk_launch), plan_launch, prepare_alike};

static const pm_vk_dispatch *launched_by(const pm_gpu_dispatch *dispatch) {
    static const pm_vk_phase phases[PM_PHASES] = {PM_VK_LISTING, PM_VK_PREPARING, PM_VK_MAIN,
                                                  PM_VK_FINISHING};
    return &((const pm_vk_launch *)dispatch->step->launch)->phases[phases[dispatch->phase]];
}

static pm_status bind_launches(pm_vk_device *device, pm_program *program, pm_error *error) {
    const pm_gpu_schedule *schedule = &program->schedule;
    Address scratch = program->scratch.address;
    for (size_t i = 0; i < schedule->dispatch_count; i++) {
        const pm_gpu_dispatch *dispatch = &schedule->dispatches[i];
        const pm_gpu_step *step = dispatch->step;
        const pm_job *job = step->job;
        if (job->kind == PM_JOB_ENGINE) continue;
        if (dispatch->phase == PM_PHASE_MAIN)
            pm_vk_launch_bind(job, scratch + step->inputs_at, scratch + step->partials_at,
                              step->launch);
        const char *purposes[PM_PHASES] = {"listing slots", "preparing x",
                                           job->route ? job->route->name : "moving rows",
                                           "adding sums"};
        PM_TRY(pm_vk_pipeline_for(device, &launched_by(dispatch)->kernel, purposes[dispatch->phase],
                                  &program->pipelines[i], error));
    }
    return PM_OK;
}

static uint32_t timestamp_count(const pm_gpu_schedule *schedule) {
    return WAVE_ENDS + (pm_gpu_schedule_is_profiled(schedule) ? (uint32_t)schedule->wave_count : 0);
}

static void write_timestamp(const pm_vk_device *device, VkCommandBuffer commands,
                            const pm_program *program, size_t index) {
    if (program->timestamps)
        device->vk.CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT,
                                     program->timestamps, (uint32_t)index);
}

/* The waves from `first` up to `end`, between two full barriers. */
static void encode_waves(const pm_vk_device *device, VkCommandBuffer commands,
                         const pm_program *program, size_t first, size_t end, bool times_waves) {
    const pm_gpu_schedule *schedule = &program->schedule;
    size_t start = schedule->waves[first].first_dispatch;
    pm_vk_full_barrier(device, commands);
    for (size_t wave = first, i = start; wave < end; wave++) {
        for (size_t stop = i + schedule->waves[wave].dispatch_count; i < stop; i++) {
            const pm_gpu_dispatch *dispatch = &schedule->dispatches[i];
            const pm_job *job = dispatch->step->job;
            const pm_vk_dispatch *launched = launched_by(dispatch);
            if (dispatch->waits && i > start) pm_vk_compute_barrier(device, commands);
            if (job->kind == PM_JOB_ENGINE)
                job->engine.enqueue(job->engine.user, commands);
            else
                pm_vk_encode_dispatch(device, commands, program->pipelines[i], &launched->arguments,
                                      launched->grid);
        }
        if (times_waves) write_timestamp(device, commands, program, WAVE_ENDS + wave);
    }
    pm_vk_full_barrier(device, commands);
}

void pm_vk_enqueue(pm_device *base, const pm_program *program, void *command_buffer) {
    encode_waves((pm_vk_device *)base, command_buffer, program, 0, program->schedule.wave_count,
                 false);
}

static pm_status encode_submissions(pm_vk_device *device, pm_program *program, pm_error *error) {
    const pm_gpu_schedule *schedule = &program->schedule;
    for (size_t i = 0, first = 0, end; i < schedule->submission_count; i++, first = end) {
        end = pm_gpu_schedule_submission_end(schedule, first);
        PM_TRY(pm_vk_create_commands(device, program->pool, &program->submissions[i], error));
        VkCommandBuffer commands = program->submissions[i];
        PM_TRY(pm_vk_begin(device, commands, error));
        if (program->timestamps && i == 0)
            device->vk.CmdResetQueryPool(commands, program->timestamps, 0,
                                         timestamp_count(schedule));
        if (i == 0) write_timestamp(device, commands, program, PROGRAM_START);
        encode_waves(device, commands, program, first, end, pm_gpu_schedule_is_profiled(schedule));
        if (end == schedule->wave_count) write_timestamp(device, commands, program, PROGRAM_END);
        PM_VK_TRY(device->vk.EndCommandBuffer(commands), "record commands");
    }
    return PM_OK;
}

static pm_status create_timestamps(pm_vk_device *device, pm_program *program, pm_error *error) {
    if (!device->physical.timestamp_bits) return PM_OK;
    VkQueryPoolCreateInfo info = {.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                  .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                  .queryCount = timestamp_count(&program->schedule)};
    VkQueryPool pool;
    PM_VK_TRY(device->vk.CreateQueryPool(device->handle, &info, NULL, &pool), "create timestamps");
    program->timestamps = pool;
    return PM_OK;
}

static pm_status build(pm_vk_device *device, const pm_job *jobs, size_t count, pm_program *program,
                       pm_error *error) {
    pm_gpu_schedule *schedule = &program->schedule;
    program->jobs = calloc(count, sizeof *program->jobs);
    if (!program->jobs) return PM_NO_MEMORY(error, "a recording's commands");
    count = pm_vk_fold_rounding(device, jobs, count, program->jobs);
    for (size_t i = 0; i < count; i++)
        program->expected_seconds += program->jobs[i].estimated_seconds;
    PM_TRY(pm_gpu_schedule_create(&device->base, &launcher, program->jobs, count, schedule, error));
    program->pipelines = calloc(schedule->dispatch_count, sizeof(VkPipeline));
    program->submissions = calloc(schedule->submission_count, sizeof(VkCommandBuffer));
    if (!program->pipelines || !program->submissions)
        return PM_NO_MEMORY(error, "a recording's commands");
    if (schedule->scratch_bytes)
        PM_TRY(
            pm_vk_memory_create(device, schedule->scratch_bytes, false, &program->scratch, error));
    PM_TRY(bind_launches(device, program, error));
    PM_TRY(pm_vk_create_pool(device, &program->pool, error));
    PM_TRY(pm_vk_create_fence(device, &program->fence, error));
    PM_TRY(create_timestamps(device, program, error));
    return encode_submissions(device, program, error);
}

pm_status pm_vk_compile(pm_device *base, const pm_job *jobs, size_t count, pm_program **compiled,
                        pm_error *error) {
    pm_program *program = calloc(1, sizeof *program);
    if (!program) return PM_NO_MEMORY(error, "a recording's commands");
    pm_status status = build((pm_vk_device *)base, jobs, count, program, error);
    if (status == PM_OK) *compiled = program;
    if (status != PM_OK) pm_vk_program_discard(base, program);
    return status;
}

pm_status pm_vk_program_submit(pm_device *base, pm_program *program, pm_error *error) {
    program->submitted_at = pm_now();
    return pm_vk_submit((pm_vk_device *)base, program->submissions,
                        program->schedule.submission_count, program->fence, error);
}

/* From the program's start to a timestamp. */
static pm_status read_seconds(pm_vk_device *device, const pm_program *program, size_t index,
                              double *seconds, pm_error *error) {
    uint64_t ticks[2];
    for (size_t i = 0; i < 2; i++)
        PM_VK_TRY(device->vk.GetQueryPoolResults(device->handle, program->timestamps,
                                                 i ? (uint32_t)index : PROGRAM_START, 1,
                                                 sizeof *ticks, &ticks[i], sizeof *ticks,
                                                 VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
                  "read the device's clock");
    uint64_t mask = UINT64_MAX >> (64 - device->physical.timestamp_bits);
    *seconds = (double)((ticks[1] - ticks[0]) & mask) * device->physical.timestamp_seconds;
    return PM_OK;
}

static pm_status measure_jobs(pm_vk_device *device, const pm_program *program, pm_error *error) {
    const pm_gpu_schedule *schedule = &program->schedule;
    if (!program->timestamps) {
        pm_gpu_schedule_share_time(schedule, 0, schedule->wave_count, program->expected_seconds);
        return PM_OK;
    }
    double before = 0, after;
    for (size_t wave = 0; wave < schedule->wave_count; wave++) {
        PM_TRY(read_seconds(device, program, WAVE_ENDS + wave, &after, error));
        pm_gpu_schedule_share_time(schedule, wave, wave + 1, after - before);
        before = after;
    }
    return PM_OK;
}

pm_status pm_vk_program_wait(pm_device *base, pm_program *program, double *seconds,
                             pm_error *error) {
    pm_vk_device *device = (pm_vk_device *)base;
    PM_TRY(pm_vk_wait(device, program->fence, program->submitted_at + program->expected_seconds,
                      error));
    program->expected_seconds = pm_now() - program->submitted_at;
    if (program->timestamps)
        PM_TRY(read_seconds(device, program, PROGRAM_END, &program->expected_seconds, error));
    if (pm_gpu_schedule_is_profiled(&program->schedule))
        PM_TRY(measure_jobs(device, program, error));
    if (seconds) *seconds = program->expected_seconds;
    return PM_OK;
}

void pm_vk_program_discard(pm_device *base, pm_program *program) {
    pm_vk_device *device = (pm_vk_device *)base;
    device->vk.DestroyQueryPool(device->handle, program->timestamps, NULL);
    device->vk.DestroyFence(device->handle, program->fence, NULL);
    device->vk.DestroyCommandPool(device->handle, program->pool, NULL);
    pm_vk_memory_destroy(device, &program->scratch);
    free(program->submissions);
    free(program->pipelines);
    pm_gpu_schedule_free(&program->schedule);
    free(program->jobs);
    free(program);
}
