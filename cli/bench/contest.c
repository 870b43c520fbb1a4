#include "contest.h"

#include "problem/basics.h"
#include "problem/workers.h"

#include <math.h>
#include <stdlib.h>

typedef struct contest {
    arena field;
    standings *result;
    size_t count; /* of entrants, with the peer */
    peer_run peer;
} contest;

/* Under a time limit, one run of a slow route could use it all up. */
static bool takes_too_long(const bench_settings *settings, const pm_route_info *route,
                           const pm_route_info *best) {
    return route->estimated_seconds > settings->case_seconds / 4 &&
           route->estimated_seconds > HOPELESS_RATIO * best->estimated_seconds;
}

static pm_status enter_routes(standings *result, const bench_settings *settings,
                              const pm_product *product, pm_error *error) {
    size_t chosen, untuned;
    pm_route_info best = PM_INIT(pm_route_info);
    pm_product plain = *product;
    plain.flags |= PM_PRODUCT_UNTUNED;
    PASS_ON(pm_route_choose(settings->context, product, &chosen, error));
    untuned = chosen;
    if (settings->routes) PASS_ON(pm_route_choose(settings->context, &plain, &untuned, error));
    PASS_ON(pm_route_describe(settings->context, chosen, product, &best, error));
    for (size_t i = 0; i < pm_route_count(settings->context); i++) {
        pm_route_info route = PM_INIT(pm_route_info);
        PASS_ON(pm_route_describe(settings->context, i, product, &route, error));
        if (route.declined || route.precision > settings->precision) continue;
        if (!(settings->routes ? list_matches(settings->routes, route.name) : i == chosen))
            continue;
        if (takes_too_long(settings, &route, &best))
            result->skipped_routes++;
        else
            result->entrants[result->routes++] = (entrant){.run = arena_submit,
                                                           .route = route,
                                                           .chosen = i == chosen,
                                                           .chosen_untuned = i == untuned,
                                                           .products = 1};
    }
    return PM_OK;
}

static pm_status enter(contest *self, pm_error *error) {
    const bench_settings *settings = self->field.settings;
    standings *result = self->result;
    pm_product product = arena_product(&self->field, 0);
    result->entrants = calloc(pm_route_count(settings->context) + 1, sizeof *result->entrants);
    if (!result->entrants) return OUT_OF_MEMORY(error);
    PASS_ON(enter_routes(result, settings, &product, error));
    self->count = result->routes;
    if (!settings->ggml || !result->routes) return PM_OK;
    self->peer = (peer_run){.library = settings->ggml, .data = &self->field.data};
    result->peer = &result->entrants[self->count];
    result->entrants[self->count++] =
        (entrant){.run = peer_compute, .state = &self->peer, .is_peer = true, .products = 1};
    return PM_OK;
}

static pm_status record_ours(const contest *self, entrant *ours, pm_error *error) {
    pm_recording *recording;
    pm_recording_release(ours->state);
    pm_status status = pm_recording_create(self->field.settings->context, &recording, error);
    ours->state = recording;
    for (size_t i = 0; status == PM_OK && i < ours->products; i++) {
        pm_product product = arena_product(&self->field, i);
        if (self->field.settings->routes) product.route = ours->route.name;
        status = pm_record_product(recording, &product, error);
    }
    return status == PM_OK ? pm_recording_prepare(recording, error) : status;
}

static pm_status record_peer(contest *self, const entrant *peer, pm_error *error) {
    stock *weights = self->field.weights;
    PASS_ON(peer_weights_grow(&weights->peer, self->field.settings->ggml, &self->field.data.task,
                              &weights->host, self->field.usage.copies, error));
    return peer_build(&self->peer, &weights->peer, self->field.usage.copies, self->field.ids,
                      peer->products, error);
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
    if (!each->is_peer) {
        arena_verify(&self->field, each);
        return;
    }
    timing_first_run(each);
    if (verdict_passed(&each->outcome))
        each->outcome = peer_verdict(&self->peer, &self->field.expected);
}

static int compare_entrants(const void *a, const void *b) {
    double left = fmin(entrant_seconds(a), INFINITY), right = fmin(entrant_seconds(b), INFINITY);
    return (left > right) - (left < right);
}

static pm_status hold(contest *self, pm_error *error) {
    const bench_settings *settings = self->field.settings;
    standings *result = self->result;
    entrant *all = result->entrants;
    PASS_ON(arena_expect(&self->field, error));
    workers_run(self->count, record_entrant, self);
    for (size_t i = 0; i < self->count; i++) verify(self, &all[i]);

    timing_plan(all, self->count, settings_row_seconds(settings, self->count));
    uint64_t copies = 1;
    for (size_t i = 0; i < self->count; i++)
        if (verdict_passed(&all[i].outcome))
            copies = larger(copies, smaller(all[i].products, self->field.usage.wanted_copies));
    PASS_ON(arena_grow(&self->field, copies, error));
    workers_run(self->count, record_entrant, self);
    timing_measure(all, self->count, settings_warmup(settings));
    qsort(all, result->routes, sizeof *all, compare_entrants);
    return PM_OK;
}

pm_status contest_run(const bench_settings *settings, const bench_case *item, stock *weights,
                      standings *result, pm_error *error) {
    *result = (standings){0};
    contest self = {.result = result};
    pm_status status = arena_open(&self.field, settings, item, weights, error);
    if (status == PM_OK) status = enter(&self, error);
    if (status == PM_OK && self.count) status = hold(&self, error);
    for (size_t i = 0; i < result->routes; i++) pm_recording_release(result->entrants[i].state);
    peer_release(&self.peer);
    result->usage = self.field.usage;
    arena_close(&self.field);
    return status;
}
