#include "stage.h"

#include "base/report.h"
#include "problem/problem.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_REPEATS = 100 };
static const double REPEAT_SECONDS = 0.5;

/* Enough for every element of the built-in cases. */
#define CHECK_BUDGET (8 * REFERENCE_BUDGET)

static pm_status make_weight(matrices *host, resident *weight, pm_context *context, problem task,
                             uint64_t number, pm_error *error) {
    task.seed = random_stream(task.seed, number);
    if (!host->source.data) PASS_ON(matrices_make(host, &task, error));
    return resident_make(weight, context, &task, host, error);
}

static pm_status add_part(stage *self, const problem *task, pm_error *error) {
    pm_context *context = self->item->context;
    size_t index = self->count++;
    company others = index ? self->item->origin->others : ALONE;
    part *added = &self->parts[index];
    added->weight_owner = others == BETWEEN_SMALL ? &self->parts[0] : added;
    if (added->weight_owner == added)
        PASS_ON(make_weight(&added->host, &added->weight, context, *task, index, error));
    if (task->gated)
        PASS_ON(make_weight(&added->gate_host, &added->gate, context, *task, MOST_PARTS + index,
                            error));
    PASS_ON(inputs_make(&added->data, task, error));
    if (others == AFTER_NAN) memset(added->data.x.bytes, 0xff, added->data.x.size);
    PASS_ON(inputs_upload(&added->data, context, error));
    if (others == AFTER_NAN) return PM_OK;
    return reference_make(&added->expected, &added->data, &added->weight_owner->host,
                          &added->gate_host, CHECK_BUDGET, error);
}

static pm_status add_company(stage *self, problem task, pm_error *error) {
    switch (self->item->origin->others) {
    case ALONE: return PM_OK;
    case AFTER_NAN:
        task.n += 64;
        task.k *= 4;
        return add_part(self, &task, error);
    case BETWEEN_SMALL:
        task.n = 1;
        PASS_ON(add_part(self, &task, error));
        task.seed++;
        return add_part(self, &task, error);
    case WITH_SIBLINGS:
        /* The same seed gives them the same x. As in many models, the last has another format. */
        task.m = task.m / 3 + 1;
        PASS_ON(add_part(self, &task, error));
        task.format = "q6_K";
        return add_part(self, &task, error);
    }
    return PM_OK;
}

pm_status stage_make(stage *self, const trial *item, const pm_file *model, pm_error *error) {
    *self = (stage){.item = item};
    problem task = item->task;
    task.format = item->format.name;
    if (item->tensor)
        PASS_ON(matrices_of_tensor(&self->parts[0].host, model, item->tensor_index, error));
    PASS_ON(add_part(self, &task, error));
    PASS_ON(add_company(self, task, error));
    pm_buffer *y;
    PASS_ON(pm_buffer_create(item->context, self->parts[0].data.y.size, &y, error));
    self->spare_y[0] = y;
    return PM_OK;
}

void stage_release(stage *self) {
    for (part *each = self->parts; each < self->parts + self->count; each++) {
        inputs_release(&each->data);
        matrices_release(&each->host);
        matrices_release(&each->gate_host);
        resident_release(&each->weight);
        resident_release(&each->gate);
        reference_release(&each->expected);
    }
    for (size_t i = 0; i < MOST_PARTS; i++) pm_buffer_release(self->spare_y[i]);
}

static pm_product product_of(const stage *self, size_t index, pm_buffer *y) {
    const part *each = &self->parts[index];
    pm_product product = inputs_product(&each->data, &each->weight_owner->weight, &each->gate, y);
    if (self->item->origin->others == WITH_SIBLINGS) product.x = self->parts[0].data.x.view;
    return product;
}

static pm_status list_routes(const trial *item, const pm_product *product, const char *patterns,
                             pm_route_info *routes, size_t room, size_t *count, pm_error *error) {
    *count = 0;
    for (size_t i = 0; i < pm_route_count(item->context) && *count < room; i++) {
        pm_route_info route = PM_INIT(pm_route_info);
        PASS_ON(pm_route_describe(item->context, i, product, &route, error));
        if (!route.declined && list_matches(patterns, route.name)) routes[(*count)++] = route;
    }
    return PM_OK;
}

pm_status stage_routes(const stage *self, pm_route_info *routes, size_t *count, pm_error *error) {
    if (self->item->task.gather) {
        routes[0] = (pm_route_info){.name = "gather", .family = "gather"};
        routes[0].precision = PM_PRECISION_F32;
        *count = 1;
        return PM_OK;
    }
    pm_product product = product_of(self, 0, self->spare_y[0]);
    PASS_ON(list_routes(self->item, &product, self->item->routes, routes, SIZE_MAX, count, error));
    if (*count || self->item->routes) return PM_OK;
    return REFUSE(error, PM_ERROR_UNSUPPORTED, "every route declines it");
}

/* One run's own objects. */
typedef struct run {
    stage *from;
    const pm_route_info *route;
    pm_recording *recording;
    pm_buffer *y[MOST_PARTS];
    pm_product products[MOST_PARTS];
    double preparing; /* seconds */
} run;

static pm_status poison(const run *self, size_t index, pm_error *error) {
    const array *y = &self->from->parts[index].data.y;
    return pm_buffer_write(self->y[index], 0, y->bytes, y->size, error);
}

/* Company that the route declines is left to the planner, at the route's precision. */
static pm_status set_up(run *self, pm_error *error) {
    const trial *item = self->from->item;
    for (size_t i = 0; i < self->from->count; i++) {
        size_t applies = 1;
        self->y[i] = atomic_exchange(&self->from->spare_y[i], NULL);
        if (!self->y[i])
            PASS_ON(pm_buffer_create(item->context, self->from->parts[i].data.y.size, &self->y[i],
                                     error));
        PASS_ON(poison(self, i, error));
        pm_product *product = &self->products[i];
        *product = product_of(self->from, i, self->y[i]);
        product->precision = self->route->precision;
        if (i > 0)
            PASS_ON(list_routes(item, product, self->route->name, &(pm_route_info){0}, 1, &applies,
                                error));
        if (applies) product->route = self->route->name;
    }
    return pm_recording_create(item->context, &self->recording, error);
}

static pm_status submit(run *self, pm_error *error) {
    double start = seconds_now();
    PASS_ON(pm_recording_prepare(self->recording, error));
    self->preparing += seconds_now() - start;
    PASS_ON(pm_recording_submit(self->recording, error));
    return pm_recording_wait(self->recording, NULL, error);
}

static pm_status record(run *self, pm_error *error) {
    const pm_product *products = self->products;
    const part *main = &self->from->parts[0];
    if (main->data.task.gather) {
        pm_gather gather = inputs_gather(&main->data, &main->weight, self->y[0]);
        return pm_record_gather(self->recording, &gather, error);
    }
    switch (self->from->item->origin->others) {
    case ALONE: break;
    case AFTER_NAN: PASS_ON(pm_record_product(self->recording, &products[1], error)); break;
    case BETWEEN_SMALL:
        PASS_ON(pm_record_product(self->recording, &products[1], error));
        PASS_ON(submit(self, error));
        PASS_ON(pm_record_product(self->recording, &products[0], error));
        PASS_ON(submit(self, error));
        return pm_record_product(self->recording, &products[2], error);
    case WITH_SIBLINGS:
        return pm_record_products(self->recording,
                                  (const pm_product *[]){products, products + 1, products + 2},
                                  MOST_PARTS, error);
    }
    return pm_record_product(self->recording, &products[0], error);
}

static pm_status compare_repeats(run *self, unsigned char *first, unsigned char *again, size_t size,
                                 pm_error *error) {
    PASS_ON(pm_buffer_read(self->y[0], 0, first, size, error));
    double end = seconds_now() + REPEAT_SECONDS;
    for (int number = 2; number == 2 || (number <= MOST_REPEATS && seconds_now() < end); number++) {
        PASS_ON(poison(self, 0, error));
        PASS_ON(submit(self, error));
        PASS_ON(pm_buffer_read(self->y[0], 0, again, size, error));
        if (memcmp(first, again, size) != 0)
            return REFUSE(error, PM_ERROR_DRIVER, "run %d gave other bits than the first", number);
    }
    return PM_OK;
}

static pm_status repeat(run *self, pm_error *error) {
    size_t size = self->from->parts[0].data.y.size;
    unsigned char *bytes = calloc(2, size);
    if (!bytes) return OUT_OF_MEMORY(error);
    pm_status status = compare_repeats(self, bytes, bytes + size, size, error);
    free(bytes);
    return status;
}

static verdict judge(const run *self) {
    double tolerance = problem_tolerance(&self->from->parts[0].data.task, self->route->precision);
    verdict worst = {0};
    for (size_t i = 0; i < self->from->count && verdict_passed(&worst); i++) {
        const part *each = &self->from->parts[i];
        if (!each->expected.elements) continue;
        verdict found = verdict_of_buffer(&each->data.y, &each->expected, self->y[i], tolerance);
        size_t used = strlen(found.fault);
        if (used && i > 0)
            snprintf(found.fault + used, sizeof found.fault - used, ", in companion %zu", i);
        if (used || found.error > worst.error) worst = found;
    }
    return worst;
}

verdict stage_run(stage *self, const pm_route_info *route, double *preparing) {
    pm_error error;
    run attempt = {.from = self, .route = route};
    pm_status status = set_up(&attempt, &error);
    if (status == PM_OK) status = record(&attempt, &error);
    if (status == PM_OK) status = submit(&attempt, &error);
    verdict result = status == PM_OK ? judge(&attempt) : verdict_of_error(&error);
    if (verdict_passed(&result) && self->item->origin->repeated &&
        repeat(&attempt, &error) != PM_OK)
        result = verdict_of_error(&error);
    pm_recording_release(attempt.recording);
    for (size_t i = 0; i < MOST_PARTS; i++)
        pm_buffer_release(atomic_exchange(&self->spare_y[i], attempt.y[i]));
    if (preparing) *preparing = attempt.preparing;
    return result;
}
