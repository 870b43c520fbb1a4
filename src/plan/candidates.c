#include "plan/candidates.h"

#include <math.h>
#include <stdlib.h>

/* By estimate: the first few always run, and more while they are within reach of the best. */
enum { FAVOURITES = 4, MOST_BY_ESTIMATE = 16 };
static const double REACH = 3, HOPELESS = 4;

/* NaN for a route that does not apply. */
static double estimate(const pm_trial *trial, uint64_t n, const pm_route *route) {
    pm_product product = pm_trial_product(trial, n, 0);
    pm_route_info info = PM_INIT(pm_route_info);
    size_t index = (size_t)(route - trial->context->device->routes);
    bool applies = pm_route_describe(trial->context, index, &product, &info, NULL) == PM_OK &&
                   !info.declined && !info.miscomputes;
    return applies ? info.estimated_seconds : NAN;
}

void pm_candidates_invite(pm_race *race, const pm_trial *trial, const pm_route *route) {
    double seconds = estimate(trial, race->n, route);
    if (!isnan(seconds)) pm_race_enter(race, route, seconds);
}

static int compare_estimates(const void *a, const void *b) {
    const pm_runner *left = a, *right = b;
    if (left->estimate != right->estimate) return left->estimate < right->estimate ? -1 : 1;
    return (left->route > right->route) - (left->route < right->route);
}

static bool same_family(const pm_runner *a, const pm_runner *b) {
    return strcmp(a->route->family, b->route->family) == 0;
}

static void enter_ranked(pm_race *race, const pm_runner *ranked, size_t count) {
    for (size_t i = 0; i < count; i++) {
        size_t first = 0;
        while (!same_family(&ranked[first], &ranked[i])) first++;
        if (i < FAVOURITES || first == i) pm_race_enter(race, ranked[i].route, ranked[i].estimate);
    }
    for (size_t i = 0; i < count && i < MOST_BY_ESTIMATE; i++) {
        if (ranked[i].estimate <= REACH * ranked[0].estimate)
            pm_race_enter(race, ranked[i].route, ranked[i].estimate);
    }
}

pm_status pm_candidates_enter(pm_race *race, const pm_trial *trial, pm_error *error) {
    const pm_device *device = trial->context->device;
    pm_product product = pm_trial_product(trial, race->n, 0);
    size_t chosen, count = 0;
    PM_TRY(pm_route_choose(trial->context, &product, &chosen, error));
    pm_race_enter(race, &device->routes[chosen], estimate(trial, race->n, &device->routes[chosen]));
    pm_runner *ranked = calloc(device->route_count, sizeof *ranked);
    if (!ranked) return PM_NO_MEMORY(error, "the candidates");
    for (size_t i = 0; i < device->route_count; i++) {
        ranked[count].route = &device->routes[i];
        ranked[count].estimate = estimate(trial, race->n, &device->routes[i]);
        count += !isnan(ranked[count].estimate);
    }
    qsort(ranked, count, sizeof *ranked, compare_estimates);
    enter_ranked(race, ranked, count);
    free(ranked);
    return PM_OK;
}

/* Going by the last race in which its family ran. */
static bool is_hopeless(const pm_race *race, size_t count, const pm_runner *runner) {
    for (size_t back = 1; back <= count; back++) {
        const pm_race *earlier = race - back;
        const pm_runner *best = NULL;
        for (size_t i = 0; i < earlier->count && earlier->winner < earlier->count; i++) {
            const pm_runner *other = &earlier->runners[i];
            if (same_family(other, runner) && other->seconds < (best ? best->seconds : INFINITY))
                best = other;
        }
        if (!best) continue;
        double behind = best->seconds / earlier->runners[earlier->winner].seconds;
        double expected_then = best->estimate / earlier->runners[0].estimate;
        double expected_now = runner->estimate / race->runners[0].estimate;
        return behind > HOPELESS && behind * expected_now / expected_then > HOPELESS;
    }
    return false;
}

void pm_candidates_revise(pm_race *race, size_t count, const pm_trial *trial) {
    if (count == 0) return;
    const pm_race *last = race - 1;
    pm_race revised = {.n = race->n, .runners = {race->runners[0]}, .count = 1};
    if (last->winner < last->count)
        pm_candidates_invite(&revised, trial, last->runners[last->winner].route);
    for (const pm_runner *runner = race->runners; runner < race->runners + race->count; runner++) {
        if (!is_hopeless(race, count, runner))
            pm_race_enter(&revised, runner->route, runner->estimate);
    }
    *race = revised;
}
