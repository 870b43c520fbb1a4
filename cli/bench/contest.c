#include "contest.h"

#include "problem/basics.h"
#include "problem/workers.h"

#include <math.h>
#include <stdlib.h>

typedef struct contest {
    const bench_settings *settings;
    stock *weights;
    standings *result;
    size_t count; /* of entrants, with the peer */
    inputs data;
    reference expected;
    pm_buffer *y;
    /* A token's experts move on each time the copies come round again, or the cache would hold the
     * few that it uses. Both are [turns][n][slots]. */
    int32_t *ids;
    pm_buffer *id_buffer;
    peer_run peer;
} contest;

void stock_release(stock *self, const bench_settings *settings) {
    for (size_t i = 0; i < self->count; i++) resident_release(&self->copies[i]);
    peer_weights_release(&self->peer, settings->ggml);
    matrices_release(&self->host);
    self->count = 0;
}

static pm_status grow_stock(contest *self, size_t count, pm_error *error) {
    stock *weights = self->weights;
    for (; weights->count < count; weights->count++) {
        resident *copy = &weights->copies[weights->count];
        pm_status status =
            resident_make(copy, self->settings->context, &self->data.task, &weights->host, error);
        if (status == PM_OK) continue;
        resident_release(copy);
        return status;
    }
    return PM_OK;
}

static pm_status make_ids(contest *self, pm_error *error) {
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

static pm_status count_work(contest *self, pm_error *error) {
    const problem *task = &self->data.task;
    uint64_t lines = array_lines(&self->data.y), count = problem_matrices(task), used = 0;
    bool *seen = calloc(count, sizeof *seen);
    if (!seen) return OUT_OF_MEMORY(error);
    for (uint64_t line = 0; line < lines; line++) seen[inputs_matrix(&self->data, line)] = true;
    for (uint64_t i = 0; i < count; i++) used += seen[i];
    free(seen);
    uint64_t bytes = matrices_bytes(&self->weights->host);
    self->result->weight_bytes = (double)bytes * (double)used / (double)count;
    self->result->operations = 2 * (double)lines * (double)task->m * (double)task->k;
    self->result->wanted_copies = smaller(divide_up(METHOD_BYTES, bytes), METHOD_PRODUCTS);
    return PM_OK;
}

static pm_status make_host_weights(const bench_settings *settings, const bench_case *item,
                                   const problem *task, matrices *host, pm_error *error) {
    if (!item->tensor) return matrices_make(host, task, settings->threads, error);
    return matrices_of_tensor(host, settings->model, item->tensor_index, error);
}

static pm_status set_up(contest *self, const bench_case *item, pm_error *error) {
    const bench_settings *settings = self->settings;
    matrices *host = &self->weights->host;
    problem task = case_problem(item);
    if (!self->weights->count) {
        matrices_release(host);
        PASS_ON(make_host_weights(settings, item, &task, host, error));
    }
    PASS_ON(inputs_make(&self->data, &task, settings->threads, error));
    PASS_ON(inputs_upload(&self->data, settings->context, error));
    PASS_ON(grow_stock(self, 1, error));
    PASS_ON(pm_buffer_create(settings->context, self->data.y.size, &self->y, error));
    if (task.experts) PASS_ON(make_ids(self, error));
    self->result->copies = 1;
    return count_work(self, error);
}

static pm_product product_at(const contest *self, size_t index) {
    uint64_t copies = self->result->copies;
    pm_product product =
        inputs_product(&self->data, &self->weights->copies[index % copies], NULL, self->y);
    product.precision = self->settings->precision;
    product.flags = self->settings->flags;
    uint64_t turn_bytes = array_lines(&self->data.y) * sizeof *self->ids;
    if (self->ids) product.experts = (pm_indices){self->id_buffer, index / copies * turn_bytes, 0};
    return product;
}

static pm_status submit_and_wait(entrant *self, double *device_seconds, pm_error *error) {
    PASS_ON(pm_recording_submit(self->state, error));
    return pm_recording_wait(self->state, device_seconds, error);
}

static pm_status enter(contest *self, pm_error *error) {
    const bench_settings *settings = self->settings;
    standings *result = self->result;
    size_t chosen, count = pm_route_count(settings->context);
    pm_product product = product_at(self, 0);
    PASS_ON(pm_route_choose(settings->context, &product, &chosen, error));
    result->entrants = calloc(count + 1, sizeof *result->entrants);
    if (!result->entrants) return OUT_OF_MEMORY(error);
    for (size_t i = 0; i < count; i++) {
        pm_route_info route = PM_INIT(pm_route_info);
        PASS_ON(pm_route_describe(settings->context, i, &product, &route, error));
        if (route.declined || route.precision > settings->precision) continue;
        if (settings->routes ? list_matches(settings->routes, route.name) : i == chosen)
            result->entrants[result->routes++] = (entrant){
                .run = submit_and_wait, .route = route, .chosen = i == chosen, .products = 1};
    }
    self->count = result->routes;
    if (!settings->ggml || !result->routes) return PM_OK;
    self->peer = (peer_run){.library = settings->ggml, .data = &self->data};
    result->peer = &result->entrants[self->count];
    result->entrants[self->count++] =
        (entrant){.run = peer_compute, .state = &self->peer, .is_peer = true, .products = 1};
    return PM_OK;
}

static pm_status record_ours(const contest *self, entrant *ours, pm_error *error) {
    pm_recording *recording;
    pm_recording_release(ours->state);
    pm_status status = pm_recording_create(self->settings->context, &recording, error);
    ours->state = recording;
    for (size_t i = 0; status == PM_OK && i < ours->products; i++) {
        pm_product product = product_at(self, i);
        if (self->settings->routes) product.route = ours->route.name;
        status = pm_record_product(recording, &product, error);
    }
    return status == PM_OK ? pm_recording_prepare(recording, error) : status;
}

static pm_status record_peer(contest *self, const entrant *peer, pm_error *error) {
    stock *weights = self->weights;
    PASS_ON(peer_weights_grow(&weights->peer, self->settings->ggml, &self->data.task,
                              &weights->host, self->result->copies, error));
    return peer_build(&self->peer, &weights->peer, self->result->copies, self->ids, peer->products,
                      error);
}

static void record_entrant(void *argument, size_t index) {
    contest *self = argument;
    entrant *each = &self->result->entrants[index];
    if (!verdict_passed(&each->outcome)) return;
    pm_error error;
    if ((each->is_peer ? record_peer(self, each, &error) : record_ours(self, each, &error)) !=
        PM_OK)
        each->outcome = verdict_of_error(&error);
}

static void verify(contest *self, entrant *each) {
    const array *y = &self->data.y;
    pm_error error;
    if (!each->is_peer && pm_buffer_write(self->y, 0, y->bytes, y->size, &error) != PM_OK)
        each->outcome = verdict_of_error(&error);
    timing_first_run(each);
    if (!verdict_passed(&each->outcome)) return;
    each->outcome = each->is_peer ? peer_verdict(&self->peer, &self->expected)
                                  : verdict_of_buffer(y, &self->expected, self->y,
                                                      precision_tolerance(each->route.precision));
}

static int compare_entrants(const void *a, const void *b) {
    double left = fmin(entrant_seconds(a), INFINITY), right = fmin(entrant_seconds(b), INFINITY);
    return (left > right) - (left < right);
}

static pm_status hold(contest *self, pm_error *error) {
    const bench_settings *settings = self->settings;
    standings *result = self->result;
    entrant *all = result->entrants;
    PASS_ON(reference_make(&self->expected, &self->data, &self->weights->host, NULL,
                           REFERENCE_BUDGET, settings->threads, error));
    workers_run(settings->threads, self->count, record_entrant, self);
    for (size_t i = 0; i < self->count; i++) verify(self, &all[i]);

    timing_plan(all, self->count, settings->seconds);
    for (size_t i = 0; i < self->count; i++)
        if (verdict_passed(&all[i].outcome))
            result->copies =
                larger(result->copies, smaller(all[i].products, result->wanted_copies));
    PASS_ON(grow_stock(self, result->copies, error));
    workers_run(settings->threads, self->count, record_entrant, self);
    timing_measure(all, self->count, settings->warmup);
    qsort(all, result->routes, sizeof *all, compare_entrants);
    return PM_OK;
}

pm_status contest_run(const bench_settings *settings, const bench_case *item, stock *weights,
                      standings *result, pm_error *error) {
    *result = (standings){0};
    contest self = {.settings = settings, .weights = weights, .result = result};
    pm_status status = set_up(&self, item, error);
    if (status == PM_OK) status = enter(&self, error);
    if (status == PM_OK && self.count) status = hold(&self, error);
    for (size_t i = 0; i < result->routes; i++) pm_recording_release(result->entrants[i].state);
    peer_release(&self.peer);
    pm_buffer_release(self.y);
    pm_buffer_release(self.id_buffer);
    free(self.ids);
    reference_release(&self.expected);
    inputs_release(&self.data);
    return status;
}
