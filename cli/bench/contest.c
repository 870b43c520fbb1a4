#include "contest.h"

#include "base/report.h"
#include "base/workers.h"

#include <math.h>
#include <stdlib.h>

/* ---- How often, for how long and in what order the entrants run ---- */

/* In a first run of ours that is longer than this, start-up plays no part. The peer's includes
 * compiling its kernels. */
static const double LONG_RUN = 60;

/* The first run may have compiled, or faulted pages in, so it takes another to see the pace. */
static void refine_rough(entrant *self, double seconds) {
    if (!self->is_peer && self->rough > fmax(seconds, LONG_RUN)) return;
    self->rough = fmin(self->rough, entrant_pace(self));
    if (self->rough * METHOD_PRODUCTS <= seconds)
        self->rough = fmin(self->rough, entrant_pace(self));
}

static uint64_t how_many(double seconds, double each, uint64_t most) {
    return (uint64_t)fmax(1, fmin(seconds / each, (double)most));
}

static double rough_seconds(const entrant *self) { return self->rough; }

static double median_seconds(const entrant *self) { return entrant_times(self).median; }

/* Our fastest entrant, or NULL. */
static entrant *leader(entrant *all, size_t count, double (*pace)(const entrant *)) {
    entrant *best = NULL;
    for (entrant *each = all; each < all + count; each++)
        if (!each->is_peer && !entrant_fault(each) && (!best || pace(each) < pace(best)))
            best = each;
    return best;
}

void contest_plan(entrant *all, size_t count, double seconds) {
    for (size_t i = 0; i < count; i++) refine_rough(&all[i], seconds);
    const entrant *best = leader(all, count, rough_seconds);
    for (entrant *each = all; each < all + count; each++) {
        double sample_seconds = seconds / METHOD_SAMPLES;
        /* Rough times are noisy, so only routes well past the ratio have their sample shortened. */
        double far_behind = best ? 2 * HOPELESS_RATIO * best->rough : INFINITY;
        each->hopeless = !each->is_peer && each->rough > far_behind;
        if (each->hopeless) sample_seconds = fmin(sample_seconds, far_behind * METHOD_PRODUCTS);
        each->timer.products = how_many(sample_seconds, each->rough, METHOD_PRODUCTS);
        each->wanted_samples = each->timer.products > 1
                                   ? METHOD_SAMPLES
                                   : how_many(seconds, each->rough, METHOD_SAMPLES);
        /* With time for one product only, the one that has just run is the sample. */
        if (each->wanted_samples > 1) each->timer.samples = 0;
    }
}

static void warm_up(entrant *all, size_t count, double seconds) {
    const entrant *best = leader(all, count, rough_seconds);
    double end = seconds_now() + seconds;
    pm_timer *sides[2];
    size_t side_count = 0;
    for (entrant *each = all; each < all + count; each++) {
        /* A recording's first submission may cost more than the rest. */
        if (each->timer.products > 1 && !each->hopeless)
            pm_timer_warm_up(&(pm_timer *){&each->timer}, 1, 0);
        if ((each == best || each->is_peer) && each->rough <= seconds)
            sides[side_count++] = &each->timer;
    }
    if (seconds_now() < end) pm_timer_warm_up(sides, side_count, end - seconds_now());
}

void contest_measure(entrant *all, size_t count, double warmup) {
    /* Changing from one Vulkan device to another costs about 200 microseconds, which would land in
     * the next sample. Against a long sample that is nothing. */
    const double long_sample = 0.2;
    const entrant *previous = NULL;
    warm_up(all, count, warmup);
    for (size_t round = 0; round < METHOD_SAMPLES; round++) {
        for (entrant *each = all; each < all + count; each++) {
            if (each->timer.samples != round || round >= each->wanted_samples ||
                (round > 0 && each->hopeless))
                continue;
            each->timer.leads_in = (!previous || previous->is_peer != each->is_peer) &&
                                   each->rough * (double)each->timer.products < long_sample;
            pm_timer_sample(&each->timer);
            previous = each;
        }
        const entrant *best = round == 0 ? leader(all, count, median_seconds) : NULL;
        for (entrant *each = all; best && each < all + count; each++)
            each->hopeless =
                !each->is_peer && median_seconds(each) > HOPELESS_RATIO * median_seconds(best);
    }
}

/* ---- One case ---- */

typedef struct contest {
    arena field;
    standings *result;
    size_t count; /* of entrants, with the peer */
    peer_run peer;
} contest;

/* Under a time limit, one run of a slow route could use it all up. */
static bool takes_too_long(const session *on, const pm_route_info *route,
                           const pm_route_info *best) {
    return route->estimated_seconds > on->case_seconds / 4 &&
           route->estimated_seconds > HOPELESS_RATIO * best->estimated_seconds;
}

static pm_status enter_routes(standings *result, const arena *field, pm_error *error) {
    const session *on = field->on;
    size_t chosen, untuned;
    pm_route_info best = PM_INIT(pm_route_info);
    entrant added = entrant_make(on);
    pm_product product = arena_product(field, &added.how, 0), plain = product;
    plain.flags |= PM_PRODUCT_UNTUNED;
    PASS_ON(pm_route_choose(on->context, &product, &chosen, error));
    untuned = chosen;
    if (on->routes) PASS_ON(pm_route_choose(on->context, &plain, &untuned, error));
    PASS_ON(pm_route_describe(on->context, chosen, &product, &best, error));
    for (size_t i = 0; i < pm_route_count(on->context); i++) {
        added.route = (pm_route_info)PM_INIT(pm_route_info);
        PASS_ON(pm_route_describe(on->context, i, &product, &added.route, error));
        if (added.route.declined || added.route.precision > on->precision) continue;
        if (!(on->routes ? list_matches(on->routes, added.route.name) : i == chosen)) continue;
        added.how.route = on->routes ? added.route.name : NULL;
        added.chosen = i == chosen;
        added.chosen_untuned = i == untuned;
        if (takes_too_long(on, &added.route, &best))
            result->skipped_routes++;
        else
            result->entrants[result->routes++] = added;
    }
    return PM_OK;
}

static pm_status record_peer(contest *self, uint64_t products, pm_error *error) {
    const arena *field = &self->field;
    stock *weights = field->weights;
    PASS_ON(peer_weights_grow(&weights->peer, field->on->ggml, &field->data.task, &weights->host,
                              field->usage.copies, error));
    return peer_build(&self->peer, &weights->peer, field->usage.copies, field->ids, products,
                      error);
}

static void record_entrant(void *argument, size_t index) {
    contest *self = argument;
    entrant *each = &self->result->entrants[index];
    pm_error *failure = &each->timer.failure;
    if (!each->is_peer)
        arena_record(&self->field, each);
    else if (!entrant_fault(each))
        failure->status = record_peer(self, each->timer.products, failure);
}

static int fastest_first(const void *a, const void *b) {
    double left = fmin(median_seconds(a), INFINITY), right = fmin(median_seconds(b), INFINITY);
    return (left > right) - (left < right);
}

static pm_status hold(contest *self, pm_error *error) {
    const session *on = self->field.on;
    standings *result = self->result;
    entrant *all = result->entrants = calloc(pm_route_count(on->context) + 1, sizeof *all);
    if (!all) return OUT_OF_MEMORY(error);
    PASS_ON(enter_routes(result, &self->field, error));
    self->count = result->routes;
    if (!self->count) return PM_OK;
    if (on->ggml) {
        self->peer = (peer_run){.library = on->ggml, .data = &self->field.data};
        result->peer = &all[self->count];
        all[self->count++] =
            (entrant){.timer = {.products = 1, .run = peer_compute, .user = &self->peer},
                      .error = NAN,
                      .is_peer = true};
    }
    /* Recording compiles the kernels, so all routes do it at once, and before any is timed. */
    workers_run(self->count, record_entrant, self);
    for (size_t i = 0; i < self->count; i++) arena_verify(&self->field, &all[i]);

    contest_plan(all, self->count, session_row_seconds(on, self->count));
    uint64_t products = 1;
    for (size_t i = 0; i < self->count; i++)
        if (!entrant_fault(&all[i])) products = larger(products, all[i].timer.products);
    PASS_ON(arena_grow(&self->field, products, error));
    workers_run(self->count, record_entrant, self);
    contest_measure(all, self->count, session_warmup(on));
    qsort(all, result->routes, sizeof *all, fastest_first);
    return PM_OK;
}

pm_status contest_run(session *on, const bench_case *item, standings *result, pm_error *error) {
    *result = (standings){0};
    contest self = {.result = result};
    pm_status status = arena_open(&self.field, on, on->context, item, error);
    if (status == PM_OK) status = hold(&self, error);
    for (size_t i = 0; i < result->routes; i++)
        pm_recording_release(result->entrants[i].timer.recording);
    peer_release(&self.peer);
    result->usage = self.field.usage;
    arena_close(&self.field);
    return status;
}
