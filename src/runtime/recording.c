#include "runtime/recording.h"

#include "core/clock.h"
#include "core/numbers.h"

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
    pm_operations_init(&made->operations, context);
    made->operations.list.profile = context->profile;
    *recording = made;
    return PM_OK;
}

/* Waits for the last submission, if that has not been done. */
static pm_status settle(pm_recording *recording, pm_error *error) {
    if (!recording->running) return PM_OK;
    recording->running = false;
    pm_context *context = recording->operations.context;
    pm_device *device = context->device;
    if (recording->replay)
        PM_TRY(pm_context_note(
            context, device->backend->wait(device, recording->replay, &recording->seconds, error)));
    const pm_job_list *list = &recording->operations.list;
    if (list->profile) pm_profile_add(list->profile, recording->operations.compiled, list->count);
    return PM_OK;
}

/* For a recording that is not running. Its workspace stays, for what is prepared next. */
static void unprepare(pm_recording *recording) {
    pm_device *device = recording->operations.context->device;
    if (recording->replay) device->backend->discard_replay(device, recording->replay);
    recording->replay = NULL;
    recording->prepared = false;
    pm_operations_discard_program(&recording->operations);
}

/* `*used` counts the bytes of the lent buffer that earlier bindings have taken. */
static pm_status provide(pm_recording *recording, size_t binding, uint64_t *used, pm_error *error) {
    enum { ALIGNMENT = 256 }; /* a cache line of any GPU */
    pm_context *context = recording->operations.context;
    uint64_t need = pm_operations_need(&recording->operations, binding);
    if (need == 0) return PM_OK;
    if (recording->lent && *used + need <= recording->lent->size) {
        recording->bindings[binding] = (pm_location){recording->lent->pieces[0], *used};
        *used = pm_round_up(*used + need, ALIGNMENT);
        return PM_OK;
    }
    pm_memory **memory = &recording->allocations[binding];
    if (!*memory && binding == PM_BINDING_SCRATCH)
        *memory = atomic_exchange(&context->spare_scratch, NULL);
    if (!*memory || (*memory)->size < need) {
        pm_memory_free(context, *memory);
        *memory = NULL;
        PM_TRY(pm_memory_allocate(context, need, memory, error));
    }
    recording->bindings[binding] = (pm_location){*memory, 0};
    return PM_OK;
}

/* The CPU must fault in new pages, and CUDA waits for the whole card to free memory, so there the
 * next recording gets the scratch memory. */
static void release_workspace(pm_recording *recording) {
    enum { LARGEST_KEPT = 64 << 20 };
    pm_context *context = recording->operations.context;
    pm_memory **scratch = &recording->allocations[PM_BINDING_SCRATCH];
    if (*scratch && (*scratch)->size <= LARGEST_KEPT && context->device->backend->keeps_scratch)
        *scratch = atomic_exchange(&context->spare_scratch, *scratch);
    for (size_t i = PM_BINDING_SCRATCH; i < PM_BINDING_PLACEHOLDERS; i++)
        pm_memory_free(context, recording->allocations[i]);
    pm_buffer_release(recording->lent);
}

pm_status pm_recording_prepare(pm_recording *recording, pm_error *error) {
    PM_REQUIRE(recording, error);
    pm_operations *operations = &recording->operations;
    PM_TRY(pm_context_check(operations->context, error));
    if (recording->prepared || operations->list.count == 0) return PM_OK;
    PM_TRY(pm_operations_compile(operations, error));
    uint64_t used = 0;
    for (size_t i = PM_BINDING_SCRATCH; i < PM_BINDING_PLACEHOLDERS; i++)
        PM_TRY(provide(recording, i, &used, error));
    pm_device *device = operations->context->device;
    pm_replay *replay = NULL;
    if (device->backend->capture)
        PM_TRY(pm_context_note(operations->context,
                               device->backend->capture(device, operations->program,
                                                        recording->bindings, &replay, error)));
    recording->replay = replay;
    recording->prepared = true;
    return PM_OK;
}

pm_status pm_recording_lend_workspace(pm_recording *recording, pm_buffer *buffer, pm_error *error) {
    PM_REQUIRE(recording, error);
    if (buffer) {
        PM_TRY(pm_buffer_check_real(buffer, "buffer", error));
        if (buffer->context != recording->operations.context)
            return PM_FAIL(error, PM_ERROR_ARGUMENT, "buffer belongs to another context");
        if (buffer->piece_count > 1 || buffer->address % PM_WORKSPACE_ALIGNMENT != 0)
            return PM_FAIL(
                error, PM_ERROR_ARGUMENT,
                "a workspace must lie in one allocation, and start at a multiple of %d bytes",
                PM_WORKSPACE_ALIGNMENT);
    }
    PM_TRY(settle(recording, error));
    unprepare(recording);
    pm_buffer *before = recording->lent;
    recording->lent = buffer ? pm_retain(buffer) : NULL;
    pm_buffer_release(before);
    return PM_OK;
}

uint64_t pm_recording_workspace(const pm_recording *recording) {
    uint64_t bytes = 0;
    for (size_t i = PM_BINDING_SCRATCH; i < PM_BINDING_PLACEHOLDERS && recording; i++)
        bytes += recording->allocations[i] ? recording->allocations[i]->size : 0;
    return bytes;
}

pm_status pm_recording_submit(pm_recording *recording, pm_error *error) {
    PM_REQUIRE(recording, error);
    PM_TRY(settle(recording, error));
    PM_TRY(pm_recording_prepare(recording, error));
    recording->seconds = 0;
    if (!recording->prepared) return PM_OK;
    pm_context *context = recording->operations.context;
    pm_device *device = context->device;
    if (recording->replay) {
        PM_TRY(pm_context_note(context, device->backend->submit(device, recording->replay, error)));
    } else {
        double start = pm_now();
        PM_TRY(pm_operations_enqueue(&recording->operations, recording->bindings, NULL, error));
        recording->seconds = pm_now() - start;
    }
    recording->running = true;
    return PM_OK;
}

pm_status pm_recording_wait(pm_recording *recording, double *seconds, pm_error *error) {
    PM_REQUIRE(recording, error);
    PM_TRY(settle(recording, error));
    PM_TRY(pm_context_check(recording->operations.context, error));
    if (seconds) *seconds = recording->seconds;
    return PM_OK;
}

pm_status pm_recording_reset(pm_recording *recording, pm_error *error) {
    PM_REQUIRE(recording, error);
    PM_TRY(settle(recording, error));
    unprepare(recording);
    pm_operations_clear(&recording->operations);
    recording->seconds = 0;
    return PM_OK;
}

void pm_recording_release(pm_recording *recording) {
    if (!recording) return;
    pm_error error;
    if (settle(recording, &error) != PM_OK)
        pm_log(&recording->operations.context->settings.log, PM_LOG_WARNING,
               "a recording failed before it was released: %s", error.message);
    unprepare(recording);
    release_workspace(recording);
    pm_operations_destroy(&recording->operations);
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

/* ---- Adding to a recording ---- */

static pm_status refuse_placeholders(const pm_accesses *accesses, pm_error *error) {
    const pm_footprint *view = &accesses->output;
    for (size_t i = 0; i < accesses->input_count && !view->binding; i++)
        view = &accesses->inputs[i];
    if (!view->binding) return PM_OK;
    return PM_FAIL(error, PM_ERROR_ARGUMENT,
                   "%s.buffer is a placeholder, which only a prepared product can use", view->name);
}

static pm_status record_all(pm_recording *recording, const pm_product *const *products,
                            pm_checked *checked, size_t count, pm_error *error) {
    pm_operations *operations = &recording->operations;
    PM_TRY(pm_products_check(operations->context, products, count, checked, error));
    for (size_t i = 0; i < count; i++)
        PM_TRY(pm_blame_product(i, count, refuse_placeholders(&checked[i].accesses, error), error));
    PM_TRY(settle(recording, error));
    size_t before = operations->list.count;
    PM_TRY(pm_operations_add_products(operations, checked, count, error));
    if (operations->list.count > before) unprepare(recording);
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
    pm_operations *operations = &recording->operations;
    pm_gather checked;
    pm_accesses accesses;
    PM_TRY(pm_gather_check(operations->context, gather, &checked, &accesses, error));
    PM_TRY(refuse_placeholders(&accesses, error));
    PM_TRY(settle(recording, error));
    PM_TRY(pm_operations_add_gather(operations, &checked, error));
    if (checked.n > 0) unprepare(recording);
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
                                void *user, const char *name, double seconds, bool is_independent,
                                pm_error *error) {
    PM_TRY(settle(recording, error));
    pm_job_list *list = &recording->operations.list;
    bool waits =
        !is_independent || !list->count || list->jobs[list->count - 1].kind != PM_JOB_ENGINE;
    /* The scheduler starts a wave with each call, so independent work counts as the same one. */
    list->call += waits;
    pm_job job = {.kind = PM_JOB_ENGINE,
                  .waits = waits,
                  .call = list->call,
                  .estimated_seconds =
                      seconds + recording->operations.context->device->rates.pass_seconds,
                  .profile = profile_entry(list->profile, name),
                  .engine = {enqueue, user}};
    PM_TRY(pm_job_list_append(list, &job, error));
    unprepare(recording);
    return PM_OK;
}
