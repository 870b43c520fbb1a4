/* Tuning: for each shape, compile all candidates, then race them at each n from the smallest. */
#include "plan/candidates.h"
#include "plan/tune_shape.h"

#include "core/clock.h"
#include "core/views.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

static const double USUAL_SECONDS = 30, WARMUP_SECONDS = 0.4;
enum { COLD_BYTES = 256 << 20 };

typedef struct tuner {
    pm_context *context;
    pm_tune_options options;
    pm_track track;
    double seconds_left;
    uint64_t done, total; /* points */
    pthread_t caller;
    atomic_bool cancelled;

    const pm_tune_task *task; /* the shape in hand */
    pm_trial trial;
    pm_race *races;
    size_t finished; /* of them */
} tuner;

/* Any thread may ask, but only the caller's asks the callback. */
static bool is_cancelled(void *user) {
    tuner *self = user;
    pm_progress_fn progress = self->options.progress;
    if (progress && !atomic_load(&self->cancelled) && pthread_equal(pthread_self(), self->caller) &&
        !progress(self->options.progress_user, self->done + self->finished, self->total))
        atomic_store(&self->cancelled, true);
    return atomic_load(&self->cancelled);
}

/* A task for each route, since a route's products mostly share their pipelines. A failure shows
 * again when the route races. */
static void compile_route(void *user, size_t index) {
    tuner *self = user;
    const pm_route *route = &self->context->device->routes[index];
    for (const pm_race *race = self->races; race < self->races + self->task->count; race++) {
        for (size_t i = 0; i < race->count; i++) {
            if (race->runners[i].route != route || is_cancelled(self)) continue;
            pm_recording *recording;
            (void)pm_trial_record(&self->trial, race->n, route, 1, &recording, NULL);
            pm_recording_release(recording);
        }
    }
}

static pm_status prepare(tuner *self, pm_error *error) {
    const pm_tune_task *task = self->task;
    pm_trial_form form = {
        .key = task->key, .most_n = task->points[task->count - 1].n, .cold_bytes = COLD_BYTES};
    PM_TRY(pm_trial_open(self->context, &form, &self->trial, error));
    self->races = calloc(task->count, sizeof *self->races);
    if (!self->races) return PM_NO_MEMORY(error, "tuning");
    for (size_t i = 0; i < task->count; i++) {
        self->races[i].n = task->points[i].n;
        PM_TRY(pm_candidates_enter(&self->races[i], &self->trial, error));
    }
    pm_parallel_for(&self->context->settings, self->context->device->route_count, compile_route,
                    self);
    return PM_OK;
}

static const pm_runner *winner_of(const pm_race *race) {
    return race->winner < race->count ? &race->runners[race->winner] : NULL;
}

/* Where fewer tokens came out slower than more, the route of the more gets its chance. */
static pm_status level_cliff(tuner *self, pm_race *race, double allowance, pm_error *error) {
    const pm_runner *own = winner_of(race), *above = winner_of(race + 1);
    if (!own || !above || own->route == above->route || own->seconds <= above->seconds)
        return PM_OK;
    pm_race rematch = {.n = race->n};
    pm_race_enter(&rematch, own->route, own->estimate);
    pm_candidates_invite(&rematch, &self->trial, above->route);
    if (rematch.count < 2) return PM_OK;
    PM_TRY(pm_race_run(&rematch, &self->trial, &self->track, allowance, error));
    if (rematch.winner != 1) return PM_OK;
    size_t place = 0;
    while (place < race->count && race->runners[place].route != above->route) place++;
    if (place == PM_MOST_RUNNERS) place--;
    race->count += place == race->count;
    race->runners[race->winner = place] = rematch.runners[1];
    return PM_OK;
}

static pm_status run_races(tuner *self, double seconds, pm_error *error) {
    size_t count = self->task->count;
    double end = pm_now() + seconds, last_took = 0;
    self->track.warmup_seconds = fmin(WARMUP_SECONDS, seconds / 4);
    /* A race that overran says that the next, on more tokens, would too. */
    while (self->finished < count && (self->finished == 0 || pm_now() + last_took / 2 < end)) {
        pm_race *race = &self->races[self->finished];
        double start = pm_now();
        pm_candidates_revise(race, self->finished, &self->trial);
        PM_TRY(pm_race_run(race, &self->trial, &self->track,
                           (end - start) / (double)(count - self->finished), error));
        last_took = pm_now() - start;
        self->finished++;
    }
    if (self->finished < count) {
        const pm_plan_key *key = &self->task->key;
        pm_log(&self->context->settings.log, PM_LOG_WARNING,
               "%s m=%" PRIu64 " k=%" PRIu64 ": the time ran out, so n above %" PRIu64
               " was not tuned",
               key->format, key->m, key->k, self->races[self->finished - 1].n);
    }
    for (size_t i = self->finished - 1; i-- > 0;)
        PM_TRY(level_cliff(self, &self->races[i], seconds / (double)count, error));
    return PM_OK;
}

static void report(const tuner *self, size_t shape, const pm_race *race, const pm_plan *plan) {
    pm_tune_result result = {.struct_size = sizeof result,
                             .shape = shape,
                             .n = race->n,
                             .first_n = plan->n.first,
                             .last_n = plan->n.last,
                             .route = plan->route->name,
                             .default_route = race->runners[0].route->name,
                             .seconds = plan->seconds,
                             .default_seconds = plan->default_seconds};
    for (size_t i = 0; i < race->count; i++) result.candidates += !isnan(race->runners[i].seconds);
    if (self->options.report) self->options.report(self->options.report_user, &result);
}

static pm_status keep_winners(tuner *self, size_t shape, pm_error *error) {
    pm_plan_list plans = {0};
    pm_status status = PM_OK;
    for (size_t i = 0; i < self->finished && status == PM_OK; i++) {
        const pm_race *race = &self->races[i];
        const pm_runner *winner = winner_of(race);
        if (!winner) continue;
        pm_plan plan = {self->task->key, self->task->points[i].covers, winner->route,
                        winner->seconds, race->runners[0].seconds};
        status = pm_plan_list_add(&plans, &plan, error);
        report(self, shape, race, &plan);
    }
    if (status == PM_OK) status = pm_planner_adopt(self->context, &plans, error);
    free(plans.plans);
    return status;
}

static pm_status tune_shape(tuner *self, size_t shape, pm_error *error) {
    pm_status status = prepare(self, error);
    double start = pm_now(), share = (double)self->task->count / (double)(self->total - self->done);
    if (status == PM_OK) status = run_races(self, fmax(self->seconds_left, 0) * share, error);
    self->seconds_left -= pm_now() - start;
    const pm_plan_key *key = &self->task->key;
    if (status != PM_OK && error)
        pm_set_error(error, status, "%s m=%" PRIu64 " k=%" PRIu64 ": %s", key->format, key->m,
                     key->k, error->message);
    pm_status kept = keep_winners(self, shape, status == PM_OK ? error : NULL);
    pm_trial_close(&self->trial);
    free(self->races);
    self->races = NULL;
    self->finished = 0;
    self->done += self->task->count;
    return status == PM_OK ? kept : status;
}

static pm_status tune_all(tuner *self, const pm_tune_shape *const *shapes, pm_tune_task *tasks,
                          size_t count, pm_error *error) {
    for (size_t i = 0; i < count; i++) {
        pm_status status = pm_tune_task_read(shapes[i], &tasks[i], error);
        if (status != PM_OK && error)
            pm_set_error(error, status, "shapes[%zu]: %s", i, error->message);
        PM_TRY(status);
        self->total += tasks[i].count;
    }
    for (size_t i = 0; i < count; i++) {
        self->task = &tasks[i];
        PM_TRY(tune_shape(self, i, error));
    }
    is_cancelled(self); /* shows that all is done */
    return PM_OK;
}

pm_status pm_tune(pm_context *context, const pm_tune_shape *const *shapes, size_t count,
                  const pm_tune_options *options, pm_error *error) {
    PM_REQUIRE(context, error);
    tuner self = {.context = context, .caller = pthread_self()};
    if (options) PM_TRY(PM_READ_STRUCT(pm_tune_options, &self.options, options, error));
    if (!(self.options.seconds >= 0) || isinf(self.options.seconds))
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "seconds is %g; it must be finite and not negative", self.options.seconds);
    if (count == 0) return PM_OK;
    PM_REQUIRE(shapes, error);
    PM_TRY(pm_size_check("count", count, 0, error));
    self.seconds_left = self.options.seconds > 0 ? self.options.seconds : USUAL_SECONDS;
    self.track = (pm_track){.cancelled = is_cancelled, .user = &self};
    pm_tune_task *tasks = calloc(count, sizeof *tasks);
    if (!tasks) return PM_NO_MEMORY(error, "tuning");
    pm_status status = tune_all(&self, shapes, tasks, count, error);
    for (size_t i = 0; i < count; i++) free(tasks[i].points);
    free(tasks);
    return status;
}
