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

/* By the device's clock. Of two in the middle it takes the lower, as noise only adds time. */
static double seconds_of(const pm_timer *timer) {
    return pm_quartiles_of(timer->device, timer->samples).low_median;
}

static pm_status before_run(pm_track *track, pm_error *error) {
    if (track->cancelled(track->user))
        return PM_FAIL(error, PM_ERROR_CANCELLED, "tuning was cancelled");
    track->cold = track->cold || pm_now() - track->last_run > PAUSE_SECONDS;
    return PM_OK;
}

static pm_status run_on_track(const pm_timer *timer, double *seconds, pm_error *error) {
    pm_track *track = timer->user;
    PM_TRY(before_run(track, error));
    PM_TRY(pm_timer_submit(timer, seconds, error));
    track->last_run = pm_now();
    return PM_OK;
}

static pm_status record(const heat *self, const pm_route *route, pm_timer *timer, pm_error *error) {
    *timer = (pm_timer){.products = self->products, .run = run_on_track, .user = self->track};
    return pm_trial_record(self->trial, self->race->n, route, self->products, &timer->recording,
                           error);
}

/* As many products as fill a sample, and one on each copy of the weight if there is time. */
static pm_status size_samples(heat *self, double allowance, pm_error *error) {
    pm_timer timer;
    double room = allowance / USUAL_RUNS;
    self->products = 1;
    timer.failure.status = record(self, self->race->runners->route, &timer, &timer.failure);
    pm_timer_sample(&timer);
    if (timer.device[0] < room) pm_timer_sample(&timer);
    pm_recording_release(timer.recording);
    PM_TRY(pm_timer_status(&(pm_timer *){&timer}, 1, error));
    double seconds = timer.device[timer.samples - 1];
    double wanted = fmax(SAMPLE_SECONDS / seconds, (double)self->trial->copies);
    self->products = (size_t)fmax(1, fmin(fmin(wanted, room / seconds), PM_TRIAL_PRODUCTS));
    return PM_OK;
}

static pm_status qualify(const heat *self, pm_runner *runner, pm_error *error) {
    const pm_plan_key *key = &self->trial->form.key;
    uint64_t n = self->race->n;
    pm_timer *timer = &runner->timer;
    pm_trial_verdict verdict;
    PM_TRY(record(self, runner->route, timer, error));
    PM_TRY(before_run(self->track, error));
    if (self->track->cold && self->track->warmup_seconds > 0)
        pm_timer_warm_up(&timer, 1, self->track->warmup_seconds);
    PM_TRY(pm_timer_status(&timer, 1, error));
    self->track->cold = false;
    PM_TRY(pm_trial_verify(self->trial, n, runner->route, timer->recording, &verdict, error));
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
        pm_timer *timer = &runner->timer;
        pm_timer_sample(timer);
        PM_TRY(pm_timer_status(&timer, 1, error));
        runner->seconds = seconds_of(timer);
    }
    return PM_OK;
}

/* On fresh samples, since the least of many noisy times is too low. Each goes first in turn. */
static pm_status duel(pm_runner *sides[2], bool *won, pm_error *error) {
    pm_timer *timers[2] = {&sides[0]->timer, &sides[1]->timer};
    double ratios[PAIRS];
    size_t pairs = timers[0]->samples = timers[1]->samples = 0, wins = 0, clear_wins = 0;
    while (pairs < PAIRS && clear_wins < CLEAR_PAIRS && pairs - wins <= PAIRS - LEAST_WINS) {
        pm_timer_round(timers, 2, pairs);
        PM_TRY(pm_timer_status(timers, 2, error));
        ratios[pairs] = timers[0]->device[pairs] / timers[1]->device[pairs];
        wins += ratios[pairs] > 1;
        clear_wins += clear_wins == pairs && ratios[pairs] > CLEAR_GAIN;
        pairs++;
    }
    *won = clear_wins == CLEAR_PAIRS ||
           (wins >= LEAST_WINS && pm_quartiles_of(ratios, pairs).low_median > LEAST_GAIN);
    for (size_t side = 0; side < 2; side++) sides[side]->seconds = seconds_of(timers[side]);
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
        PM_TRY(duel(sides, &won, error));
    race->winner = won ? best : 0;
    return PM_OK;
}

pm_status pm_race_run(pm_race *race, const pm_trial *trial, pm_track *track, double allowance,
                      pm_error *error) {
    heat self = {.race = race, .trial = trial, .track = track};
    race->winner = race->count;
    pm_status status = hold(&self, allowance, error);
    for (size_t i = 0; i < race->count; i++) {
        pm_recording_release(race->runners[i].timer.recording);
        race->runners[i].timer.recording = NULL;
    }
    return status;
}
