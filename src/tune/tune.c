/* Tuning: for each shape, compile all candidates, then race them at each n from the smallest. */
#include "tune/race.h"

#include "core/clock.h"
#include "core/numbers.h"
#include "runtime/product.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* ---- A shape to tune, with the n to measure it at ---- */

typedef struct tune_point {
    uint64_t n;
    pm_interval covers; /* the n that take its winner */
} tune_point;

typedef struct tune_task {
    pm_plan_key key;
    tune_point *points; /* malloc'd, by rising n */
    size_t count;
} tune_task;

/* Where tiles change. An n between two steps takes the upper one's route, and so is no slower. */
static const uint64_t STEPS[] = {1,  2,  3,  4,   6,   8,   12,  16,  24,   32,
                                 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048};
/* The steps end where x and y would be larger, as they are for a vocabulary's logits. */
static const double MOST_STEP_BYTES = 320 << 20;
/* Beyond any device, and far from overflowing. */
static const double MOST_BYTES = 0x1p48;

static double operand_bytes(const pm_plan_key *key, uint64_t n) {
    return sizeof(float) * (double)n * (double)key->batch * (double)(key->m + key->k);
}

static pm_status read_key(const pm_tune_shape *shape, pm_plan_key *key, pm_error *error) {
    pm_weight_desc desc = {sizeof desc, .format = shape->format, .m = shape->m, .k = shape->k,
                           .count = shape->count};
    pm_shape checked;
    PM_TRY(pm_shape_read(&desc, &checked, error));
    if ((unsigned)shape->precision > PM_PRECISION_INT8)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "precision is %d; it must be a pm_precision",
                       (int)shape->precision);
    if (shape->unpacked && (shape->slots || !pm_scheme_is_dense(&checked.format.scheme)))
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "an unpacked weight is of f32, f16 or bf16, and has no experts");
    PM_TRY(pm_size_check("slots", shape->slots, 0, error));
    *key = (pm_plan_key){.m = checked.m,
                         .k = checked.k,
                         .matrices = checked.count,
                         .batch = shape->slots ? shape->slots : checked.count,
                         .kind = shape->slots      ? PM_PLAN_EXPERTS
                                 : shape->unpacked ? PM_PLAN_UNPACKED
                                                   : PM_PLAN_PACKED,
                         .precision = shape->precision ? shape->precision : PM_PRECISION_INT8};
    snprintf(key->format, sizeof key->format, "%s", checked.format.name);
    return PM_OK;
}

static int compare_points(const void *a, const void *b) {
    uint64_t left = ((const tune_point *)a)->n, right = ((const tune_point *)b)->n;
    return (left > right) - (left < right);
}

/* Drops repeats. Each point covers the n down to the step or the point below it. */
static void set_intervals(tune_task *task) {
    size_t kept = 0;
    uint64_t below = 0;
    qsort(task->points, task->count, sizeof *task->points, compare_points);
    for (size_t i = 0; i < task->count; i++) {
        uint64_t n = task->points[i].n;
        if (n == below) continue;
        for (size_t step = 0; step < PM_COUNT(STEPS) && STEPS[step] < n; step++)
            below = pm_max(below, STEPS[step]);
        task->points[kept++] = (tune_point){n, {below + 1, n}};
        below = n;
    }
    task->count = kept;
}

/* Free task->points even after a failure. */
static pm_status read_task(const pm_tune_shape *theirs, tune_task *task, pm_error *error) {
    pm_tune_shape shape;
    *task = (tune_task){.points = NULL};
    PM_TRY(PM_READ_STRUCT(pm_tune_shape, &shape, theirs, error));
    PM_TRY(read_key(&shape, &task->key, error));
    if (!shape.tokens != !shape.token_count)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "set both of tokens and token_count, or neither");
    const uint64_t *tokens = shape.tokens ? shape.tokens : STEPS;
    size_t count = shape.tokens ? shape.token_count : PM_COUNT(STEPS);
    while (!shape.tokens && count > 1 &&
           operand_bytes(&task->key, STEPS[count - 1]) > MOST_STEP_BYTES)
        count--;
    task->points = calloc(count, sizeof *task->points);
    if (!task->points) return PM_NO_MEMORY(error, "a shape to tune");
    for (; task->count < count; task->count++) {
        uint64_t n = task->points[task->count].n = tokens[task->count];
        PM_TRY(pm_size_check("each of tokens", n, 1, error));
        if (operand_bytes(&task->key, n) > MOST_BYTES)
            return PM_FAIL(error, PM_ERROR_DEVICE_MEMORY,
                           "no device has the memory for x and y of %" PRIu64 " tokens", n);
    }
    set_intervals(task);
    /* From some hundred tokens on, more of them only add tiles. */
    tune_point *last = &task->points[task->count - 1];
    if (!shape.tokens && last->n >= 256) last->covers.last = UINT64_MAX;
    return PM_OK;
}

/* ---- Tuning ---- */

static const double USUAL_SECONDS = 30;

typedef struct tuner {
    pm_context *context;
    pm_tune_options options;
    pm_track track;
    double seconds_left;
    uint64_t done, total; /* points */
    pthread_t caller;
    atomic_bool cancelled;

    const tune_task *task; /* the shape in hand */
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
    const tune_task *task = self->task;
    pm_trial_form form = {.key = task->key,
                          .most_n = task->points[task->count - 1].n,
                          .cold_bytes = PM_TIMER_COLD_BYTES};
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
    self->track.warmup_seconds = fmin(PM_TIMER_WARMUP_SECONDS, seconds / 4);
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
    if (status == PM_OK) status = pm_planner_adopt(&self->context->planner, &plans, error);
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

static pm_status tune_all(tuner *self, const pm_tune_shape *const *shapes, tune_task *tasks,
                          size_t count, pm_error *error) {
    for (size_t i = 0; i < count; i++) {
        pm_status status = read_task(shapes[i], &tasks[i], error);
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
    tune_task *tasks = calloc(count, sizeof *tasks);
    if (!tasks) return PM_NO_MEMORY(error, "tuning");
    pm_status status = tune_all(&self, shapes, tasks, count, error);
    for (size_t i = 0; i < count; i++) free(tasks[i].points);
    free(tasks);
    return status;
}
