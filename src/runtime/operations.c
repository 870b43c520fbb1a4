#include "runtime/operations.h"

#include <inttypes.h>
#include <stdlib.h>

void pm_operations_init(pm_operations *operations, pm_context *context) {
    *operations = (pm_operations){.context = pm_retain(context)};
    pm_job_list_init(&operations->list);
}

/* ---- Adding: all of a call, or nothing ---- */

enum { HANDLES_OF_A_PRODUCT = 9 };

/* What a failed call must put back. */
typedef struct mark {
    size_t job_count;
    uint64_t needs[PM_TEMPORARIES];
} mark;

/* It also makes room for the handles of `count` operations. */
static pm_status begin(pm_operations *operations, size_t count, mark *before, pm_error *error) {
    PM_TRY(pm_context_check(operations->context, error));
    before->job_count = operations->list.count;
    for (size_t i = 0; i < PM_TEMPORARIES; i++)
        before->needs[i] = operations->list.temporaries[i].stand_in.size;
    size_t more = count * HANDLES_OF_A_PRODUCT;
    if (operations->held_capacity - operations->held_count >= more) return PM_OK;
    size_t capacity = 2 * operations->held_capacity + more;
    void **held = (void **)realloc((void *)operations->held, capacity * sizeof *held);
    if (!held) return PM_NO_MEMORY(error, "the list of weights and buffers");
    operations->held = held;
    operations->held_capacity = capacity;
    return PM_OK;
}

static void roll_back(pm_job_list *list, const mark *before) {
    list->count = before->job_count;
    for (size_t i = 0; i < PM_TEMPORARIES; i++)
        list->temporaries[i].stand_in.size = before->needs[i];
}

static void hold(pm_operations *operations, const void *const handles[HANDLES_OF_A_PRODUCT]) {
    for (size_t i = 0; i < HANDLES_OF_A_PRODUCT; i++) {
        if (handles[i]) operations->held[operations->held_count++] = pm_retain(handles[i]);
    }
}

static void hold_product(pm_operations *operations, const pm_product *product) {
    const void *handles[HANDLES_OF_A_PRODUCT] = {
        product->weight,          product->gate,           product->x.buffer,
        product->y.buffer,        product->bias.buffer,    product->gate_bias.buffer,
        product->residual.buffer, product->experts.buffer, product->unpacked.buffer};
    hold(operations, handles);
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

pm_status pm_operations_add_products(pm_operations *operations, const pm_checked *checked,
                                     size_t count, pm_error *error) {
    mark before;
    PM_TRY(begin(operations, count, &before, error));
    pm_lowering lowering = pm_lowering_start(operations->context, &operations->list, false);
    for (size_t i = 0; i < count; i++) {
        pm_status status = pm_lower_product(&lowering, &checked[i], error);
        if (status != PM_OK) {
            roll_back(&operations->list, &before);
            return pm_blame_product(i, count, status, error);
        }
        if (!operations->quiet) log_route(operations->context, &checked[i], &lowering.summary);
    }
    for (size_t i = 0; i < count; i++) hold_product(operations, &checked[i].product);
    return PM_OK;
}

pm_status pm_operations_add_gather(pm_operations *operations, const pm_gather *checked,
                                   pm_error *error) {
    mark before;
    PM_TRY(begin(operations, 1, &before, error));
    pm_lowering lowering = pm_lowering_start(operations->context, &operations->list, false);
    pm_status status = pm_lower_gather(&lowering, checked, error);
    const void *handles[HANDLES_OF_A_PRODUCT] = {checked->weight, checked->ids.buffer,
                                                 checked->y.buffer};
    if (status == PM_OK)
        hold(operations, handles);
    else
        roll_back(&operations->list, &before);
    return status;
}

/* ---- The program ---- */

pm_status pm_operations_compile(pm_operations *operations, pm_error *error) {
    pm_job_list *list = &operations->list;
    if (operations->program || list->count == 0) return PM_OK;
    pm_job *jobs = malloc(list->count * sizeof *jobs);
    if (!jobs) return PM_NO_MEMORY(error, "the list of jobs");
    for (size_t i = 0; i < list->count; i++) {
        jobs[i] = list->jobs[i];
        if (list->profile) jobs[i].measured_seconds = &jobs[i].profile.seconds;
    }
    pm_device *device = operations->context->device;
    pm_program *program;
    pm_status status = device->backend->compile(device, jobs, list->count, &program, error);
    if (status != PM_OK) {
        free(jobs);
        return pm_context_note(operations->context, status);
    }
    operations->compiled = jobs;
    operations->program = program;
    return PM_OK;
}

uint64_t pm_operations_need(const pm_operations *operations, size_t binding) {
    if (!operations->program) return 0;
    if (binding == PM_BINDING_SCRATCH) return operations->program->scratch_bytes;
    return operations->list.temporaries[binding - PM_BINDING_TEMPORARIES].stand_in.size;
}

pm_status pm_operations_enqueue(const pm_operations *operations, const pm_location *bindings,
                                void *queue, pm_error *error) {
    if (!operations->program) return PM_OK;
    pm_device *device = operations->context->device;
    return pm_context_note(
        operations->context,
        device->backend->enqueue(device, operations->program, bindings, queue, error));
}

void pm_operations_discard_program(pm_operations *operations) {
    pm_device *device = operations->context->device;
    if (operations->program) device->backend->discard(device, operations->program);
    operations->program = NULL;
    free(operations->compiled);
    operations->compiled = NULL;
}

void pm_operations_clear(pm_operations *operations) {
    pm_operations_discard_program(operations);
    while (operations->held_count > 0) pm_release(operations->held[--operations->held_count]);
    roll_back(&operations->list, &(mark){0});
}

void pm_operations_destroy(pm_operations *operations) {
    pm_operations_clear(operations);
    pm_release(operations->context);
    free(operations->list.jobs);
    free((void *)operations->held);
}
