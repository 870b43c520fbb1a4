#include "tune/race.h"

#include "core/clock.h"
#include "core/numbers.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

/* ---- Which routes are worth timing ---- */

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

/* ---- Timing them ---- */

/* A sample this long hides the clock's grain and a submission's start. */
static const double SAMPLE_SECONDS = 1.5e-3;
/* After this long without work, a GPU may have lowered its clocks. */
static const double PAUSE_SECONDS = 0.1;
/* How far behind the leader a runner may be and still take part in each round. The run that is
 * verified comes before the first, and may have been slow to start. */
static const double CUTOFFS[PM_RACE_ROUNDS] = {4, 1.5, 1.2, 1.1, 1.1};
/* A duel is won by this ratio and by 8 pairs of 9, which chance does once in 50 times; or by the
 * clear ratio in each of the first 5. */
static const double LEAST_GAIN = 1.015, CLEAR_GAIN = 1.1;
enum { PAIRS = 9, LEAST_WINS = 8, CLEAR_PAIRS = 5, LEAST_RUNNERS = 3, USUAL_RUNS = 100 };

typedef struct heat {
    pm_race *race;
    const pm_trial *trial;
    pm_track *track;
    size_t products; /* in a sample */
} heat;

void pm_race_enter(pm_race *race, const pm_route *route, double estimate) {
    for (size_t i = 0; i < race->count; i++) {
        if (race->runners[i].route == route) return;
    }
    if (race->count < PM_MOST_RUNNERS)
        race->runners[race->count++] =
            (pm_runner){.route = route, .estimate = estimate, .seconds = NAN};
}

static int compare_doubles(const void *a, const void *b) {
    double left = *(const double *)a, right = *(const double *)b;
    return (left > right) - (left < right);
}

/* It sorts the values. Of two in the middle it takes the lower, as noise only adds time. */
static double median(double *values, size_t count) {
    qsort(values, count, sizeof *values, compare_doubles);
    return values[(count - 1) / 2];
}

static pm_status before_run(pm_track *track, pm_error *error) {
    if (track->cancelled(track->user))
        return PM_FAIL(error, PM_ERROR_CANCELLED, "tuning was cancelled");
    track->cold = track->cold || pm_now() - track->last_run > PAUSE_SECONDS;
    return PM_OK;
}

static pm_status run(const heat *self, pm_recording *recording, double *seconds, pm_error *error) {
    PM_TRY(before_run(self->track, error));
    PM_TRY(pm_trial_run(recording, seconds, error));
    self->track->last_run = pm_now();
    *seconds /= (double)self->products;
    return PM_OK;
}

static pm_status warm_up(const heat *self, pm_recording *recording, pm_error *error) {
    PM_TRY(before_run(self->track, error));
    double end = pm_now() + self->track->warmup_seconds, seconds;
    while (self->track->cold && pm_now() < end) PM_TRY(run(self, recording, &seconds, error));
    self->track->cold = false;
    return PM_OK;
}

/* As many products as fill a sample, and one on each copy of the weight if there is time. */
static pm_status size_samples(heat *self, double allowance, pm_error *error) {
    const pm_runner *first = self->race->runners;
    pm_recording *recording;
    double seconds = 0, room = allowance / USUAL_RUNS;
    self->products = 1;
    pm_status status =
        pm_trial_record(self->trial, self->race->n, first->route, 1, &recording, error);
    if (status == PM_OK) status = run(self, recording, &seconds, error);
    if (status == PM_OK && seconds < room) status = run(self, recording, &seconds, error);
    pm_recording_release(recording);
    double wanted = fmax(SAMPLE_SECONDS / seconds, (double)self->trial->copies);
    self->products = (size_t)fmax(1, fmin(fmin(wanted, room / seconds), PM_TRIAL_PRODUCTS));
    return status;
}

static pm_status qualify(const heat *self, pm_runner *runner, pm_error *error) {
    const pm_plan_key *key = &self->trial->form.key;
    uint64_t n = self->race->n;
    pm_trial_verdict verdict;
    PM_TRY(
        pm_trial_record(self->trial, n, runner->route, self->products, &runner->recording, error));
    PM_TRY(warm_up(self, runner->recording, error));
    PM_TRY(pm_trial_verify(self->trial, n, runner->route, runner->recording, &verdict, error));
    self->track->last_run = pm_now();
    if (verdict.right)
        runner->seconds = verdict.seconds / (double)self->products;
    else
        pm_log(&self->trial->context->settings.log, PM_LOG_WARNING,
               "route %s is wrong for %s m=%" PRIu64 " n=%" PRIu64 " k=%" PRIu64
               ", with a relative error of %.2g, and is passed over",
               runner->route->name, key->format, key->m, n, key->k, verdict.error);
    return PM_OK;
}

/* A route that cannot be compiled, or finds no memory, is just not a candidate. */
static pm_status qualify_all(const heat *self, double deadline, pm_error *error) {
    pm_race *race = self->race;
    for (size_t i = 0, right = 0; i < race->count; i++) {
        if (right >= LEAST_RUNNERS && pm_now() > deadline) break;
        pm_error reason;
        pm_status status = qualify(self, &race->runners[i], &reason);
        if (status == PM_ERROR_CANCELLED || status == PM_ERROR_DEVICE_LOST)
            return PM_FAIL(error, status, "%s", reason.message);
        if (status != PM_OK)
            pm_log(&self->trial->context->settings.log, PM_LOG_WARNING,
                   "route %s is passed over: %s", race->runners[i].route->name, reason.message);
        right += !isnan(race->runners[i].seconds);
    }
    return PM_OK;
}

static size_t leader(const pm_race *race) {
    size_t best = race->count;
    for (size_t i = 0; i < race->count; i++) {
        double to_beat = best < race->count ? race->runners[best].seconds : INFINITY;
        if (race->runners[i].seconds < to_beat) best = i;
    }
    return best;
}

static pm_status run_round(const heat *self, double cutoff, pm_error *error) {
    pm_race *race = self->race;
    double slowest = cutoff * race->runners[leader(race)].seconds;
    for (pm_runner *runner = race->runners; runner < race->runners + race->count; runner++) {
        if (!(runner->seconds <= slowest)) continue;
        PM_TRY(run(self, runner->recording, &runner->samples[runner->sample_count++], error));
        runner->seconds = median(runner->samples, runner->sample_count);
    }
    return PM_OK;
}

/* On fresh samples, since the least of many noisy times is too low. Each goes first in turn. */
static pm_status duel(const heat *self, pm_runner *sides[2], bool *won, pm_error *error) {
    double times[2][PAIRS], ratios[PAIRS];
    size_t pairs = 0, wins = 0, clear_wins = 0;
    while (pairs < PAIRS && clear_wins < CLEAR_PAIRS && pairs - wins <= PAIRS - LEAST_WINS) {
        for (size_t turn = 0; turn < 2; turn++) {
            size_t side = (turn + pairs) % 2;
            PM_TRY(run(self, sides[side]->recording, &times[side][pairs], error));
        }
        ratios[pairs] = times[0][pairs] / times[1][pairs];
        wins += ratios[pairs] > 1;
        clear_wins += clear_wins == pairs && ratios[pairs] > CLEAR_GAIN;
        pairs++;
    }
    *won = clear_wins == CLEAR_PAIRS || (wins >= LEAST_WINS && median(ratios, pairs) > LEAST_GAIN);
    for (size_t side = 0; side < 2; side++) sides[side]->seconds = median(times[side], pairs);
    return PM_OK;
}

static pm_status hold(heat *self, double allowance, pm_error *error) {
    pm_race *race = self->race;
    double start = pm_now();
    PM_TRY(size_samples(self, allowance, error));
    /* The rounds and the duel take about as long again. */
    double extra = self->track->cold ? self->track->warmup_seconds : 0;
    PM_TRY(qualify_all(self, start + extra + allowance / 2, error));
    if (leader(race) == race->count) return PM_OK;
    for (size_t round = 0; round < PM_RACE_ROUNDS; round++) {
        if (round > 0 && pm_now() > start + extra + allowance) break;
        PM_TRY(run_round(self, CUTOFFS[round], error));
    }
    size_t best = leader(race);
    pm_runner *sides[2] = {&race->runners[0], &race->runners[best]};
    bool won = isnan(sides[0]->seconds);
    if (!won && sides[0]->seconds > sides[1]->seconds * sqrt(LEAST_GAIN))
        PM_TRY(duel(self, sides, &won, error));
    race->winner = won ? best : 0;
    return PM_OK;
}

pm_status pm_race_run(pm_race *race, const pm_trial *trial, pm_track *track, double allowance,
                      pm_error *error) {
    heat self = {.race = race, .trial = trial, .track = track};
    race->winner = race->count;
    pm_status status = hold(&self, allowance, error);
    for (size_t i = 0; i < race->count; i++) {
        pm_recording_release(race->runners[i].recording);
        race->runners[i].recording = NULL;
    }
    return status;
}
