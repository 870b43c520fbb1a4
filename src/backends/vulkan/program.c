/* Jobs as command buffers.
 *
 * Independent jobs form a wave, which runs in up to four phases with a barrier before each: all
 * lists of experts' slots, all preparations, all products, all reductions. Scratch memory is used
 * anew by each call's waves. */
#include "backends/vulkan/launch.h"

#include "core/clock.h"
#include "core/numbers.h"

#include <stdlib.h>

/* Timestamps. In a profile, the end of the wave that step i starts is at WAVE_ENDS + i. */
enum { PROGRAM_START, PROGRAM_END, WAVE_ENDS };

typedef struct step {
    const pm_job *job;
    pm_vk_launch launch;
    VkPipeline pipelines[PM_VK_PHASES]; /* none for a phase that has nothing to do */
    uint64_t prepared_at, partials_at;
    bool starts_wave, starts_submission, prepares;
} step;

struct pm_program {
    pm_job *jobs;
    step *steps;
    size_t step_count;
    pm_vk_memory scratch;
    VkCommandPool pool;
    VkCommandBuffer *submissions;
    size_t submission_count;
    VkFence fence;
    VkQueryPool timestamps;                /* none if the queue has no clock */
    double submitted_at, expected_seconds; /* the estimate, and then the last run's */
};

static uint64_t input_bytes(const step *own) {
    return pm_round_up(own->launch.list_bytes + own->launch.prepared_bytes,
                       PM_VK_SCRATCH_ALIGNMENT);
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

/* Before their addresses are bound. */
static bool prepare_the_same(const step *a, const step *b) {
    return a->job->x.memory == b->job->x.memory && a->job->x.offset == b->job->x.offset &&
           a->job->ids.memory == b->job->ids.memory && a->job->ids.offset == b->job->ids.offset &&
           a->job->rounding.scale == b->job->rounding.scale &&
           a->job->rounding.zero_point == b->job->rounding.zero_point &&
           are_equal(&a->launch.phases[PM_VK_LISTING], &b->launch.phases[PM_VK_LISTING]) &&
           are_equal(&a->launch.phases[PM_VK_PREPARING], &b->launch.phases[PM_VK_PREPARING]);
}

/* An earlier step, from `first` on, that has prepared the same activations. */
static const step *find_twin(const step *first, const step *own) {
    enum {
        REACH = 16
    }; /* products of one x come together, and a call may have thousands of jobs */
    for (const step *other = own; other > first && own - other < REACH; other--) {
        if (input_bytes(&other[-1]) && prepare_the_same(&other[-1], own)) return &other[-1];
    }
    return NULL;
}

/* Sets each step's wave, submission and places in scratch memory, and returns that memory's size.
 */
static uint64_t arrange(const pm_vk_device *device, pm_program *program) {
    uint64_t most = pm_min(device->base.limits.allocation, (uint64_t)1 << 30), used = 0, size = 0;
    double seconds = 0, longest = (double)device->base.limits.submit_microseconds * 1e-6;
    step *first = program->steps; /* whose scratch is still intact */
    for (step *own = first; own < program->steps + program->step_count; own++) {
        bool is_first = own == program->steps;
        own->starts_submission = is_first || seconds + own->job->estimated_seconds > longest;
        seconds = (own->starts_submission ? 0 : seconds) + own->job->estimated_seconds;
        program->submission_count += own->starts_submission;

        uint64_t prepared = input_bytes(own);
        uint64_t needed = prepared + own->launch.partial_bytes;
        bool afresh = is_first || own->job->call != first->job->call || used + needed > most ||
                      (own->job->waits && !find_twin(first, own));
        if (afresh) first = own, used = 0;
        own->starts_wave = afresh || own->job->waits || own->starts_submission;

        const step *twin = prepared ? find_twin(first, own) : NULL;
        own->prepares = prepared && !twin;
        own->prepared_at = twin ? twin->prepared_at : used;
        own->partials_at = used + (own->prepares ? prepared : 0);
        size = pm_max(size, own->partials_at + own->launch.partial_bytes);
        used = pm_round_up(own->partials_at + own->launch.partial_bytes, PM_VK_SCRATCH_ALIGNMENT);
    }
    return size;
}

static pm_status bind_step(pm_vk_device *device, Address scratch, step *own, pm_error *error) {
    if (own->job->kind == PM_JOB_ENGINE) return PM_OK;
    pm_vk_launch_bind(own->job, scratch + own->prepared_at, scratch + own->partials_at,
                      &own->launch);
    bool runs[PM_VK_PHASES] = {own->prepares && own->launch.list_bytes > 0,
                               own->prepares && own->launch.prepared_bytes > 0, true,
                               own->launch.partial_bytes > 0};
    const char *purposes[PM_VK_PHASES] = {"listing slots", "preparing x",
                                          own->job->route ? own->job->route->name : "moving rows",
                                          "adding sums"};
    for (pm_vk_phase phase = 0; phase < PM_VK_PHASES; phase++) {
        if (runs[phase])
            PM_TRY(pm_vk_pipeline_for(device, &own->launch.phases[phase].kernel, purposes[phase],
                                      &own->pipelines[phase], error));
    }
    return PM_OK;
}

static bool is_profiled(const pm_program *program) { return program->steps->job->measured_seconds; }

static uint32_t timestamp_count(const pm_program *program) {
    return WAVE_ENDS + (is_profiled(program) ? (uint32_t)program->step_count : 0);
}

static void write_timestamp(const pm_vk_device *device, VkCommandBuffer commands,
                            const pm_program *program, size_t index) {
    if (program->timestamps)
        device->vk.CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT,
                                     program->timestamps, (uint32_t)index);
}

static bool takes_part(const step *own, pm_vk_phase phase) {
    return own->job->kind == PM_JOB_ENGINE ? phase == PM_VK_MAIN
                                           : own->pipelines[phase] != VK_NULL_HANDLE;
}

static void encode_phase(const pm_vk_device *device, VkCommandBuffer commands, const step *own,
                         pm_vk_phase phase) {
    const pm_vk_dispatch *dispatch = &own->launch.phases[phase];
    if (own->job->kind == PM_JOB_ENGINE)
        own->job->engine.enqueue(own->job->engine.user, commands);
    else
        pm_vk_encode_dispatch(device, commands, own->pipelines[phase], &dispatch->arguments,
                              dispatch->grid);
}

/* `profiled` is the steps' program if each wave is to be timed, or else NULL. */
static void encode_steps(const pm_vk_device *device, VkCommandBuffer commands, const step *first,
                         const step *end, const pm_program *profiled) {
    bool is_ordered = true;
    pm_vk_full_barrier(device, commands);
    for (const step *wave = first, *next; wave < end; wave = next) {
        for (next = wave + 1; next < end && !next->starts_wave;) next++;
        for (pm_vk_phase phase = 0; phase < PM_VK_PHASES; phase++) {
            bool has_begun = false;
            for (const step *own = wave; own < next; own++) {
                if (!takes_part(own, phase)) continue;
                if (!has_begun && !is_ordered) pm_vk_compute_barrier(device, commands);
                has_begun = true;
                is_ordered = false;
                encode_phase(device, commands, own, phase);
            }
        }
        if (profiled)
            write_timestamp(device, commands, profiled,
                            WAVE_ENDS + (size_t)(wave - profiled->steps));
    }
    pm_vk_full_barrier(device, commands);
}

void pm_vk_enqueue(pm_device *base, const pm_program *program, void *command_buffer) {
    encode_steps((pm_vk_device *)base, command_buffer, program->steps,
                 program->steps + program->step_count, NULL);
}

static pm_status encode_submissions(pm_vk_device *device, pm_program *program, pm_error *error) {
    const step *first = program->steps, *end = first + program->step_count;
    for (size_t i = 0; i < program->submission_count; i++) {
        const step *next = first + 1;
        while (next < end && !next->starts_submission) next++;
        PM_TRY(pm_vk_create_commands(device, program->pool, &program->submissions[i], error));
        VkCommandBuffer commands = program->submissions[i];
        PM_TRY(pm_vk_begin(device, commands, error));
        if (program->timestamps && i == 0)
            device->vk.CmdResetQueryPool(commands, program->timestamps, 0,
                                         timestamp_count(program));
        if (i == 0) write_timestamp(device, commands, program, PROGRAM_START);
        encode_steps(device, commands, first, next, is_profiled(program) ? program : NULL);
        if (next == end) write_timestamp(device, commands, program, PROGRAM_END);
        PM_VK_TRY(device->vk.EndCommandBuffer(commands), "record commands");
        first = next;
    }
    return PM_OK;
}

static pm_status create_timestamps(pm_vk_device *device, pm_program *program, pm_error *error) {
    if (!device->physical.timestamp_bits) return PM_OK;
    VkQueryPoolCreateInfo info = {.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                  .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                  .queryCount = timestamp_count(program)};
    VkQueryPool pool;
    PM_VK_TRY(device->vk.CreateQueryPool(device->handle, &info, NULL, &pool), "create timestamps");
    program->timestamps = pool;
    return PM_OK;
}

static pm_status build(pm_vk_device *device, const pm_job *jobs, pm_program *program,
                       pm_error *error) {
    for (size_t i = 0; i < program->step_count; i++) {
        step *own = &program->steps[i];
        own->job = &jobs[i];
        program->expected_seconds += jobs[i].estimated_seconds;
        if (jobs[i].kind == PM_JOB_ENGINE) continue;
        const pm_vk_tile *tile = jobs[i].route ? jobs[i].route->parameters : NULL;
        const char *declined = pm_vk_launch_plan(device, tile, own->job, &own->launch);
        if (declined) return PM_FAIL(error, PM_ERROR_UNSUPPORTED, "on Vulkan, %s", declined);
    }
    uint64_t scratch_bytes = arrange(device, program);
    if (scratch_bytes)
        PM_TRY(pm_vk_memory_create(device, scratch_bytes, false, &program->scratch, error));
    for (size_t i = 0; i < program->step_count; i++)
        PM_TRY(bind_step(device, program->scratch.address, &program->steps[i], error));
    PM_TRY(pm_vk_create_pool(device, &program->pool, error));
    PM_TRY(pm_vk_create_fence(device, &program->fence, error));
    PM_TRY(create_timestamps(device, program, error));
    return encode_submissions(device, program, error);
}

pm_status pm_vk_compile(pm_device *base, const pm_job *jobs, size_t count, pm_program **compiled,
                        pm_error *error) {
    pm_program *program = calloc(1, sizeof *program);
    if (!program) return pm_vk_status(VK_ERROR_OUT_OF_HOST_MEMORY, "prepare a recording", error);
    program->steps = calloc(count, sizeof *program->steps);
    program->submissions = calloc(count, sizeof(VkCommandBuffer));
    program->jobs = calloc(count, sizeof *program->jobs);
    if (program->jobs)
        program->step_count = pm_vk_fold_rounding((pm_vk_device *)base, jobs, count, program->jobs);
    pm_status status =
        program->jobs && program->steps && program->submissions
            ? build((pm_vk_device *)base, program->jobs, program, error)
            : pm_vk_status(VK_ERROR_OUT_OF_HOST_MEMORY, "prepare a recording", error);
    if (status == PM_OK) *compiled = program;
    if (status != PM_OK) pm_vk_program_discard(base, program);
    return status;
}

pm_status pm_vk_program_submit(pm_device *base, pm_program *program, pm_error *error) {
    program->submitted_at = pm_now();
    return pm_vk_submit((pm_vk_device *)base, program->submissions, program->submission_count,
                        program->fence, error);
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

/* Jobs that ran together share their time as their estimates do. With no clock, all of them did. */
static pm_status measure_jobs(pm_vk_device *device, const pm_program *program, pm_error *error) {
    const step *end = program->steps + program->step_count;
    double before = 0, after = program->expected_seconds;
    for (const step *wave = program->steps, *next; wave < end; wave = next) {
        double estimated = wave->job->estimated_seconds;
        for (next = wave + 1; next < end && !(program->timestamps && next->starts_wave); next++)
            estimated += next->job->estimated_seconds;
        if (program->timestamps)
            PM_TRY(read_seconds(device, program, WAVE_ENDS + (size_t)(wave - program->steps),
                                &after, error));
        for (const step *own = wave; own < next; own++)
            *own->job->measured_seconds =
                (after - before) * own->job->estimated_seconds / estimated;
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
    if (is_profiled(program)) PM_TRY(measure_jobs(device, program, error));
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
    free(program->steps);
    free(program->jobs);
    free(program);
}
