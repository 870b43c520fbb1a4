#include "arena.h"

#include "problem/basics.h"
#include "progress.h"

#include <stdlib.h>

void stock_release(stock *self, const bench_settings *settings) {
    for (size_t i = 0; i < self->count; i++) resident_release(&self->copies[i]);
    peer_weights_release(&self->peer, settings->ggml);
    matrices_release(&self->host);
    self->count = 0;
}

pm_status arena_grow(arena *self, size_t count, pm_error *error) {
    stock *weights = self->weights;
    for (; weights->count < count; weights->count++) {
        resident *copy = &weights->copies[weights->count];
        double start = seconds_now();
        pm_status status =
            resident_make(copy, self->settings->context, &self->data.task, &weights->host, error);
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
    PASS_ON(pm_buffer_create(self->settings->context, size, &self->id_buffer, error));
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
    self->usage.wanted_copies = smaller(divide_up(METHOD_BYTES, bytes), METHOD_PRODUCTS);
    return PM_OK;
}

static pm_status make_host_weights(const bench_settings *settings, const bench_case *item,
                                   const problem *task, matrices *host, pm_error *error) {
    if (!item->tensor) return matrices_make(host, task, error);
    PASS_ON(matrices_of_tensor(host, settings->model, item->tensor_index, error));
    /* ggml's product knows no side scales, so both sides of a comparison do without them. */
    if (settings->ggml) host->desc.matrix_scales = NULL;
    return PM_OK;
}

pm_status arena_open(arena *self, const bench_settings *settings, const bench_case *item,
                     stock *weights, pm_error *error) {
    *self = (arena){.settings = settings, .weights = weights};
    matrices *host = &self->weights->host;
    problem task = case_problem(item);
    if (!self->weights->count) {
        matrices_release(host);
        PASS_ON(make_host_weights(settings, item, &task, host, error));
    }
    PASS_ON(inputs_make(&self->data, &task, error));
    PASS_ON(inputs_upload(&self->data, settings->context, error));
    PASS_ON(arena_grow(self, 1, error));
    PASS_ON(pm_buffer_create(settings->context, self->data.y.size, &self->y, error));
    if (task.experts) PASS_ON(make_ids(self, error));
    return count_work(self, error);
}

pm_product arena_product(const arena *self, size_t index) {
    uint64_t copies = self->usage.copies;
    pm_product product =
        inputs_product(&self->data, &self->weights->copies[index % copies], NULL, self->y);
    product.precision = self->settings->precision;
    product.flags = self->settings->flags;
    uint64_t turn_bytes = array_lines(&self->data.y) * sizeof *self->ids;
    if (self->ids) product.experts = (pm_indices){self->id_buffer, index / copies * turn_bytes, 0};
    return product;
}

pm_status arena_submit(entrant *self, double *device_seconds, pm_error *error) {
    PASS_ON(pm_recording_submit(self->state, error));
    return pm_recording_wait(self->state, device_seconds, error);
}

pm_status arena_expect(arena *self, pm_error *error) {
    return reference_make(&self->expected, &self->data, &self->weights->host, NULL,
                          REFERENCE_BUDGET, error);
}

void arena_verify(arena *self, entrant *ours) {
    const array *y = &self->data.y;
    pm_error error;
    if (pm_buffer_write(self->y, 0, y->bytes, y->size, &error) != PM_OK)
        ours->outcome = verdict_of_error(&error);
    timing_first_run(ours);
    if (verdict_passed(&ours->outcome))
        ours->outcome =
            verdict_of_buffer(y, &self->expected, self->y,
                              problem_tolerance(&self->data.task, ours->route.precision));
}

void arena_close(arena *self) {
    pm_buffer_release(self->y);
    pm_buffer_release(self->id_buffer);
    free(self->ids);
    reference_release(&self->expected);
    inputs_release(&self->data);
}
