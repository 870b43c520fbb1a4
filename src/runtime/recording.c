#include "runtime/recording.h"

#include "core/numbers.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* ---- Preparing, submitting and waiting ---- */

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

/* Waits for the last submission, if that has not been done. */
static pm_status settle(pm_recording *recording, pm_error *error) {
    if (!recording->running) return PM_OK;
    recording->running = false;
    pm_device *device = recording->context->device;
    PM_TRY(pm_context_note(recording->context, device->backend->wait(device, recording->program,
                                                                     &recording->seconds, error)));
    if (recording->list.profile)
        pm_profile_add(recording->list.profile, recording->placed, recording->list.count);
    return PM_OK;
}

/* For a recording that is not running. */
static void discard_program(pm_recording *recording) {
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
    PM_TRY(settle(recording, error));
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
    PM_TRY(settle(recording, error));
    PM_TRY(pm_context_check(recording->context, error));
    if (seconds) *seconds = recording->seconds;
    return PM_OK;
}

/* Its arrays and temporaries stay, for what is recorded next. */
static void empty(pm_recording *recording) {
    discard_program(recording);
    while (recording->held_count > 0) pm_release(recording->held[--recording->held_count]);
    recording->list.count = 0;
    for (size_t i = 0; i < PM_TEMPORARIES; i++) recording->list.temporaries[i].stand_in.size = 0;
    recording->seconds = 0;
}

pm_status pm_recording_reset(pm_recording *recording, pm_error *error) {
    PM_REQUIRE(recording, error);
    PM_TRY(settle(recording, error));
    empty(recording);
    return PM_OK;
}

void pm_recording_release(pm_recording *recording) {
    if (!recording) return;
    pm_error error;
    if (settle(recording, &error) != PM_OK)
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

/* ---- Adding to a recording: all of a call, or nothing ---- */

enum { HANDLES_OF_A_PRODUCT = 9 };

/* What a failed call must put back. */
typedef struct mark {
    size_t job_count;
    uint64_t needs[PM_TEMPORARIES];
} mark;

static pm_status reserve_handles(pm_recording *recording, size_t more, pm_error *error) {
    if (recording->held_capacity - recording->held_count >= more) return PM_OK;
    size_t capacity = 2 * recording->held_capacity + more;
    void **held = (void **)realloc((void *)recording->held, capacity * sizeof *held);
    if (!held) return PM_NO_MEMORY(error, "a recording");
    recording->held = held;
    recording->held_capacity = capacity;
    return PM_OK;
}

static pm_status begin(pm_recording *recording, size_t operations, mark *before, pm_error *error) {
    PM_TRY(settle(recording, error));
    PM_TRY(pm_context_check(recording->context, error));
    before->job_count = recording->list.count;
    for (size_t i = 0; i < PM_TEMPORARIES; i++)
        before->needs[i] = recording->list.temporaries[i].stand_in.size;
    return reserve_handles(recording, operations * HANDLES_OF_A_PRODUCT, error);
}

static pm_status end(pm_recording *recording, const mark *before, pm_status status) {
    if (status == PM_OK) {
        if (recording->list.count > before->job_count) discard_program(recording);
        return PM_OK;
    }
    recording->list.count = before->job_count;
    for (size_t i = 0; i < PM_TEMPORARIES; i++)
        recording->list.temporaries[i].stand_in.size = before->needs[i];
    return status;
}

static void hold(pm_recording *recording, const void *const handles[HANDLES_OF_A_PRODUCT]) {
    for (size_t i = 0; i < HANDLES_OF_A_PRODUCT; i++) {
        if (handles[i]) recording->held[recording->held_count++] = pm_retain(handles[i]);
    }
}

static void hold_product(pm_recording *recording, const pm_product *product) {
    const void *handles[HANDLES_OF_A_PRODUCT] = {
        product->weight,          product->gate,           product->x.buffer,
        product->y.buffer,        product->bias.buffer,    product->gate_bias.buffer,
        product->residual.buffer, product->experts.buffer, product->unpacked.buffer};
    hold(recording, handles);
}

static void log_route(const pm_context *context, const pm_checked *checked,
                      const pm_summary *summary) {
    const pm_product *product = &checked->product;
    if (!summary->costliest.route) return;
    pm_log(&context->settings.log, PM_LOG_DEBUG,
           "%s m=%" PRIu64 " n=%" PRIu64 " k=%" PRIu64 " batch=%" PRIu64 "x%" PRIu64
           ": route %s, %zu job%s, estimated %.1f us",
           product->weight ? product->weight->shape.format.name : "unpacked", checked->m,
           product->n, checked->k, product->batch[0], product->batch[1],
           summary->costliest.route->name, summary->job_count, summary->job_count == 1 ? "" : "s",
           summary->seconds * 1e6);
}

/* Says which of several products failed. */
static pm_status blame(size_t index, size_t count, pm_status status, pm_error *error) {
    if (status != PM_OK && error && count > 1)
        pm_set_error(error, status, "products[%zu]: %s", index, error->message);
    return status;
}

static pm_status check_one(const pm_context *context, const pm_product *product,
                           pm_checked *checked, pm_error *error) {
    PM_TRY(pm_product_check(context, product, checked, error));
    const char *name = checked->product.route;
    return name ? pm_find_route(context->device, name, &checked->route, error) : PM_OK;
}

static pm_status lower_all(pm_recording *recording, const pm_checked *checked, size_t count,
                           pm_error *error) {
    pm_lowering lowering = pm_lowering_start(recording->context, &recording->list, false);
    for (size_t i = 0; i < count; i++) {
        PM_TRY(blame(i, count, pm_lower_product(&lowering, &checked[i], error), error));
        if (!recording->quiet) log_route(recording->context, &checked[i], &lowering.summary);
    }
    return PM_OK;
}

static pm_status record_all(pm_recording *recording, const pm_product *const *products,
                            pm_checked *checked, size_t count, pm_error *error) {
    for (size_t i = 0; i < count; i++)
        PM_TRY(
            blame(i, count, check_one(recording->context, products[i], &checked[i], error), error));
    PM_TRY(pm_products_check_independent(checked, count, error));
    mark before;
    PM_TRY(begin(recording, count, &before, error));
    PM_TRY(end(recording, &before, lower_all(recording, checked, count, error)));
    for (size_t i = 0; i < count; i++) hold_product(recording, &checked[i].product);
    return PM_OK;
}

pm_status pm_record_product(pm_recording *recording, const pm_product *product, pm_error *error) {
    PM_REQUIRE(recording, error);
    pm_checked checked;
    return record_all(recording, &product, &checked, 1, error);
}

pm_status pm_record_products(pm_recording *recording, const pm_product *const *products,
                             size_t count, pm_error *error) {
    PM_REQUIRE(recording, error);
    if (count == 0) return PM_OK;
    PM_REQUIRE(products, error);
    PM_TRY(pm_size_check("count", count, 0, error));
    pm_checked *checked = calloc(count, sizeof *checked);
    if (!checked) return PM_NO_MEMORY(error, "the list of products");
    pm_status status = record_all(recording, products, checked, count, error);
    free(checked);
    return status;
}

pm_status pm_record_gather(pm_recording *recording, const pm_gather *gather, pm_error *error) {
    PM_REQUIRE(recording, error);
    pm_gather ours;
    PM_TRY(pm_gather_check(recording->context, gather, &ours, error));
    mark before;
    PM_TRY(begin(recording, 1, &before, error));
    pm_lowering lowering = pm_lowering_start(recording->context, &recording->list, false);
    PM_TRY(end(recording, &before, pm_lower_gather(&lowering, &ours, error)));
    const void *handles[HANDLES_OF_A_PRODUCT] = {ours.weight, ours.ids.buffer, ours.y.buffer};
    hold(recording, handles);
    return PM_OK;
}

static pm_profile_entry profile_entry(pm_profile *profile, const char *name) {
    if (!profile || !name) return (pm_profile_entry){0};
    pm_plan_key key = {0};
    snprintf(key.format, sizeof key.format, "%s", name);
    return (pm_profile_entry){.row = pm_profile_row_for(profile, &key, 0, "(the engine's)"),
                              .products = 1};
}

pm_status pm_record_engine_work(pm_recording *recording, void (*enqueue)(void *user, void *queue),
                                void *user, const char *name, double seconds, pm_error *error) {
    PM_TRY(settle(recording, error));
    pm_job_list *list = &recording->list;
    pm_job job = {.kind = PM_JOB_ENGINE,
                  .waits = true,
                  .call = ++list->call,
                  .estimated_seconds = seconds + recording->context->device->rates.pass_seconds,
                  .profile = profile_entry(list->profile, name),
                  .engine = {enqueue, user}};
    PM_TRY(pm_job_list_append(list, &job, error));
    discard_program(recording);
    return PM_OK;
}
