/* A recording's life: preparing, submitting and waiting. */
#include "core/recording.h"

#include <stdlib.h>

pm_status pm_recording_create(pm_context *context, pm_recording **recording, pm_error *error) {
    PM_REQUIRE(recording, error);
    *recording = NULL;
    PM_REQUIRE(context, error);
    PM_TRY(pm_context_check(context, error));
    pm_recording *made = calloc(1, sizeof *made);
    if (!made) return PM_NO_MEMORY(error, "a recording");
    made->context = pm_retain(context);
    pm_job_list_init(&made->list);
    made->list.profile = context->profile;
    *recording = made;
    return PM_OK;
}

pm_status pm_recording_settle(pm_recording *recording, pm_error *error) {
    if (!recording->running) return PM_OK;
    recording->running = false;
    pm_device *device = recording->context->device;
    PM_TRY(pm_context_note(recording->context, device->backend->wait(device, recording->program,
                                                                     &recording->seconds, error)));
    if (recording->list.profile)
        pm_profile_add(recording->list.profile, recording->placed, recording->list.count);
    return PM_OK;
}

void pm_recording_discard_program(pm_recording *recording) {
    pm_device *device = recording->context->device;
    if (recording->program) device->backend->discard(device, recording->program);
    recording->program = NULL;
    free(recording->placed);
    recording->placed = NULL;
}

static pm_status allocate_temporaries(pm_recording *recording, pm_error *error) {
    for (size_t i = 0; i < PM_TEMPORARIES; i++) {
        uint64_t need = recording->list.temporaries[i].stand_in.size;
        if (need <= recording->temporary_bytes[i]) continue;
        pm_memory_free(recording->context, recording->temporaries[i]);
        recording->temporaries[i] = NULL;
        recording->temporary_bytes[i] = 0;
        PM_TRY(pm_memory_allocate(recording->context, need, &recording->temporaries[i], error));
        recording->temporary_bytes[i] = need;
    }
    return PM_OK;
}

static pm_job place_job(const pm_recording *recording, pm_job job) {
    pm_memory **operands[] = {&job.w.memory,    &job.x.memory,     &job.y.memory,
                              &job.bias.memory, &job.extra.memory, &job.ids.memory};
    for (size_t i = 0; i < PM_TEMPORARIES; i++) {
        for (size_t j = 0; j < PM_COUNT(operands) && recording->temporaries[i]; j++) {
            if (*operands[j] == &recording->list.temporaries[i].stand_in)
                *operands[j] = recording->temporaries[i];
        }
    }
    return job;
}

pm_status pm_recording_prepare(pm_recording *recording, pm_error *error) {
    PM_REQUIRE(recording, error);
    PM_TRY(pm_context_check(recording->context, error));
    const pm_job_list *list = &recording->list;
    if (recording->program || list->count == 0) return PM_OK;
    PM_TRY(allocate_temporaries(recording, error));
    pm_job *placed = malloc(list->count * sizeof *placed);
    if (!placed) return PM_NO_MEMORY(error, "a recording's jobs");
    for (size_t i = 0; i < list->count; i++) {
        placed[i] = place_job(recording, list->jobs[i]);
        if (list->profile) placed[i].measured_seconds = &placed[i].profile.seconds;
    }

    pm_device *device = recording->context->device;
    pm_program *program;
    pm_status status = device->backend->compile(device, placed, list->count, &program, error);
    if (status != PM_OK) {
        free(placed);
        return pm_context_note(recording->context, status);
    }
    recording->placed = placed;
    recording->program = program;
    return PM_OK;
}

pm_status pm_recording_submit(pm_recording *recording, pm_error *error) {
    PM_REQUIRE(recording, error);
    PM_TRY(pm_recording_settle(recording, error));
    PM_TRY(pm_recording_prepare(recording, error));
    recording->seconds = 0;
    if (!recording->program) return PM_OK;
    pm_device *device = recording->context->device;
    PM_TRY(pm_context_note(recording->context,
                           device->backend->submit(device, recording->program, error)));
    recording->running = true;
    return PM_OK;
}

pm_status pm_recording_wait(pm_recording *recording, double *seconds, pm_error *error) {
    PM_REQUIRE(recording, error);
    PM_TRY(pm_recording_settle(recording, error));
    PM_TRY(pm_context_check(recording->context, error));
    if (seconds) *seconds = recording->seconds;
    return PM_OK;
}

/* Its arrays and temporaries stay, for what is recorded next. */
static void empty(pm_recording *recording) {
    pm_recording_discard_program(recording);
    while (recording->held_count > 0) pm_release(recording->held[--recording->held_count]);
    recording->list.count = 0;
    for (size_t i = 0; i < PM_TEMPORARIES; i++) recording->list.temporaries[i].stand_in.size = 0;
    recording->seconds = 0;
}

pm_status pm_recording_reset(pm_recording *recording, pm_error *error) {
    PM_REQUIRE(recording, error);
    PM_TRY(pm_recording_settle(recording, error));
    empty(recording);
    return PM_OK;
}

void pm_recording_release(pm_recording *recording) {
    if (!recording) return;
    pm_error error;
    if (pm_recording_settle(recording, &error) != PM_OK)
        pm_log(&recording->context->settings.log, PM_LOG_WARNING,
               "a recording failed before it was released: %s", error.message);
    empty(recording);
    for (size_t i = 0; i < PM_TEMPORARIES; i++)
        pm_memory_free(recording->context, recording->temporaries[i]);
    pm_release(recording->context);
    free(recording->list.jobs);
    free((void *)recording->held);
    free(recording);
}

pm_status pm_multiply(pm_context *context, const pm_product *product, pm_error *error) {
    pm_recording *recording;
    PM_TRY(pm_recording_create(context, &recording, error));
    pm_status status = pm_record_product(recording, product, error);
    if (status == PM_OK) status = pm_recording_submit(recording, error);
    if (status == PM_OK) status = pm_recording_wait(recording, NULL, error);
    pm_recording_release(recording);
    return status;
}
