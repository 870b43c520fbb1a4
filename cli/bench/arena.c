#include "arena.h"

#include "base/report.h"

#include <math.h>
#include <stdlib.h>

pm_status arena_grow(arena *self, uint64_t products, pm_error *error) {
    size_t count = smaller(products, self->usage.wanted_copies);
    stock *weights = self->weights;
    for (; weights->count < count; weights->count++) {
        resident *copy = &weights->copies[weights->count];
        double start = seconds_now();
        pm_status status =
            resident_make(copy, self->context, &self->data.task, &weights->host, error);
        self->packing_seconds = seconds_now() - start;
        if (status == PM_OK) continue;
        resident_release(copy);
        return status;
    }
    self->usage.copies = count;
    return PM_OK;
}

static pm_status make_ids(arena *self, pm_error *error) {
    const problem *task = &self->data.task;
    uint64_t slots = task->batch[0], lines = task->n * slots;
    size_t size = METHOD_PRODUCTS * lines * sizeof *self->ids;
    self->ids = malloc(size);
    if (!self->ids) return OUT_OF_MEMORY(error);
    for (uint64_t i = 0; i < METHOD_PRODUCTS * lines; i++) {
        uint64_t first = (uint64_t)inputs_id(&self->data, i % slots * task->n + i % lines / slots);
        self->ids[i] = (int32_t)((first + i / lines * slots) % task->experts);
    }
    PASS_ON(pm_buffer_create(self->context, size, &self->id_buffer, error));
    return pm_buffer_write(self->id_buffer, 0, self->ids, size, error);
}

static pm_status count_work(arena *self, pm_error *error) {
    const problem *task = &self->data.task;
    uint64_t lines = array_lines(&self->data.y), count = problem_matrices(task), used = 0;
    bool *seen = calloc(count, sizeof *seen);
    if (!seen) return OUT_OF_MEMORY(error);
    for (uint64_t line = 0; line < lines; line++) seen[inputs_matrix(&self->data, line)] = true;
    for (uint64_t i = 0; i < count; i++) used += seen[i];
    free(seen);
    uint64_t bytes = matrices_bytes(&self->weights->host);
    self->usage.weight_bytes = (double)bytes * (double)used / (double)count;
    self->usage.operations = 2 * (double)lines * (double)task->m * (double)task->k;
    self->usage.wanted_copies = smaller(divide_up(PM_TIMER_COLD_BYTES, bytes), METHOD_PRODUCTS);
    return PM_OK;
}

static pm_status make_host_weights(const session *on, const bench_case *item, const problem *task,
                                   matrices *host, pm_error *error) {
    matrices_release(host);
    if (!item->tensor) return matrices_make(host, task, error);
    PASS_ON(matrices_of_tensor(host, on->model, item->tensor_index, error));
    /* ggml's product knows no side scales, so both sides of a comparison do without them. */
    if (on->ggml) host->desc.matrix_scales = NULL;
    return PM_OK;
}

pm_status arena_open(arena *self, session *on, pm_context *context, const bench_case *item,
                     pm_error *error) {
    *self = (arena){.on = on, .context = context, .weights = session_stock(on, context, item)};
    if (!self->weights) return OUT_OF_MEMORY(error);
    problem task = case_problem(item);
    if (!self->weights->count)
        PASS_ON(make_host_weights(on, item, &task, &self->weights->host, error));
    PASS_ON(inputs_make(&self->data, &task, error));
    PASS_ON(inputs_upload(&self->data, context, error));
    PASS_ON(count_work(self, error));
    PASS_ON(arena_grow(self, 1, error));
    if (task.experts) PASS_ON(make_ids(self, error));
    return pm_buffer_create(context, self->data.y.size, &self->y, error);
}

pm_product arena_product(const arena *self, const way *how, size_t index) {
    uint64_t copies = self->usage.copies;
    pm_product product =
        inputs_product(&self->data, &self->weights->copies[index % copies], NULL, self->y);
    product.precision = how->precision;
    product.flags = how->flags;
    product.route = how->route;
    uint64_t turn_bytes = array_lines(&self->data.y) * sizeof *self->ids;
    if (self->ids) product.experts = (pm_indices){self->id_buffer, index / copies * turn_bytes, 0};
    return product;
}

/* The call that starts at token `first` of `tokens`. x and y are f32. */
static pm_product call_at(const arena *self, const way *how, size_t index, uint64_t first,
                          uint64_t tokens) {
    pm_product product = arena_product(self, how, index);
    if (how->chunk) product.n = smaller(how->chunk, tokens - first);
    product.x.offset += first * product.x.row_stride * sizeof(float);
    product.y.offset += first * product.y.row_stride * sizeof(float);
    if (self->ids) product.experts.offset += first * product.batch[0] * sizeof *self->ids;
    return product;
}

static pm_status record(const arena *self, entrant *ours, pm_error *error) {
    const way *how = &ours->how;
    uint64_t tokens = how->tokens ? how->tokens : self->data.task.n;
    pm_product first = call_at(self, how, 0, 0, tokens);
    if (!ours->route.name) {
        size_t index;
        PASS_ON(pm_route_choose(self->context, &first, &index, error));
        ours->route = route_at(self->context, index);
        /* A last, shorter chunk may take another route. */
        if (how->chunk) ours->route.precision = how->precision;
    }
    pm_recording_release(ours->timer.recording);
    PASS_ON(pm_recording_create(self->context, &ours->timer.recording, error));
    for (size_t i = 0; i < ours->timer.products; i++) {
        for (uint64_t token = 0; token < tokens; token += first.n) {
            pm_product call = call_at(self, how, i, token, tokens);
            PASS_ON(pm_record_product(ours->timer.recording, &call, error));
        }
    }
    return pm_recording_prepare(ours->timer.recording, error);
}

void arena_record(const arena *self, entrant *ours) {
    pm_error *failure = &ours->timer.failure;
    if (!entrant_fault(ours)) failure->status = record(self, ours, failure);
}

/* The reference is computed only once some output needs it. */
static pm_status make_ready(arena *self, pm_error *error) {
    if (!self->has_expected) {
        reference_release(&self->expected);
        PASS_ON(reference_make(&self->expected, &self->data, &self->weights->host, NULL,
                               REFERENCE_BUDGET, error));
    }
    self->has_expected = true;
    return pm_buffer_write(self->y, 0, self->data.y.bytes, self->data.y.size, error);
}

void arena_verify(arena *self, entrant *each) {
    pm_error *failure = &each->timer.failure;
    if (!entrant_fault(each)) failure->status = make_ready(self, failure);
    pm_timer_sample(&each->timer);
    if (entrant_fault(each)) return;
    double tolerance = problem_tolerance(&self->data.task, each->route.precision);
    verdict found = each->is_peer
                        ? peer_verdict(each->timer.user, &self->expected)
                        : verdict_of_buffer(&self->data.y, &self->expected, self->y, tolerance);
    each->rough = each->timer.wall[0];
    each->error = found.error;
    if (!verdict_passed(&found)) error_print(failure, PM_ERROR_DRIVER, "%s", found.fault);
}

entrant entrant_make(const session *on) {
    return (entrant){
        .timer.products = 1, .how = {.precision = on->precision, .flags = on->flags}, .error = NAN};
}

double entrant_pace(entrant *self) {
    self->timer.samples = 0;
    pm_timer_sample(&self->timer);
    if (entrant_fault(self)) return NAN;
    return self->timer.device[0] > 0 ? self->timer.device[0] : self->timer.wall[0];
}

const char *entrant_fault(const entrant *self) {
    return self->timer.failure.status == PM_OK ? NULL : self->timer.failure.message;
}

pm_quartiles entrant_times(const entrant *self) {
    return pm_quartiles_of(self->timer.wall, entrant_fault(self) ? 0 : self->timer.samples);
}

void arena_close(arena *self) {
    pm_buffer_release(self->y);
    pm_buffer_release(self->id_buffer);
    free(self->ids);
    reference_release(&self->expected);
    inputs_release(&self->data);
}
