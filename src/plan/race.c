#include "plan/race.h"

#include "core/clock.h"
#include "core/numbers.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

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
