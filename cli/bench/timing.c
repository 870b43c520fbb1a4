#include "timing.h"

#include "problem/basics.h"
#include "progress.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* In a first run of ours that is longer than this, start-up plays no part. The peer's includes
 * compiling its kernels. */
static const double LONG_RUN = 60;

static bool is_running(const entrant *self) { return verdict_passed(&self->outcome); }

bool timing_run(entrant *self, double *wall, double *device) {
    if (!is_running(self)) return false;
    pm_error error;
    double start = seconds_now();
    if (self->run(self, device, &error) != PM_OK) {
        self->outcome = verdict_of_error(&error);
        return false;
    }
    *wall = (seconds_now() - start) / (double)self->products;
    *device /= (double)self->products;
    return true;
}

static void take_sample(entrant *self) {
    if (timing_run(self, &self->wall[self->samples], &self->device[self->samples])) self->samples++;
}

static void run_untimed(entrant *self) {
    double wall, device;
    timing_run(self, &wall, &device);
}

void timing_first_run(entrant *self) {
    self->products = 1;
    take_sample(self);
    self->rough = self->wall[0];
}

/* The first run may have compiled, or faulted pages in, so it takes another to see the pace. */
static void refine_rough(entrant *self, double seconds) {
    if (!self->is_peer && self->rough > fmax(seconds, LONG_RUN)) return;
    for (int round = 0; round < 2; round++) {
        self->samples = 0;
        take_sample(self);
        double taken = self->device[0] > 0 ? self->device[0] : self->wall[0];
        self->rough = fmin(self->rough, taken);
        if (self->rough * METHOD_PRODUCTS > seconds) break;
    }
}

static uint64_t how_many(double seconds, double each, uint64_t most) {
    return (uint64_t)fmax(1, fmin(seconds / each, (double)most));
}

/* Our fastest entrant, or NULL. */
static entrant *leader(entrant *all, size_t count, double (*pace)(const entrant *)) {
    entrant *best = NULL;
    for (entrant *each = all; each < all + count; each++)
        if (is_running(each) && !each->is_peer && (!best || pace(each) < pace(best))) best = each;
    return best;
}

static double rough_seconds(const entrant *self) { return self->rough; }

void timing_plan(entrant *all, size_t count, double seconds) {
    for (size_t i = 0; i < count; i++) refine_rough(&all[i], seconds);
    const entrant *best = leader(all, count, rough_seconds);
    for (entrant *each = all; each < all + count; each++) {
        double sample_seconds = seconds / METHOD_SAMPLES;
        /* Rough times are noisy, so only routes well past the ratio have their sample shortened. */
        double far_behind = best ? 2 * HOPELESS_RATIO * best->rough : INFINITY;
        each->hopeless = !each->is_peer && each->rough > far_behind;
        if (each->hopeless) sample_seconds = fmin(sample_seconds, far_behind * METHOD_PRODUCTS);
        each->products = how_many(sample_seconds, each->rough, METHOD_PRODUCTS);
        each->wanted_samples =
            each->products > 1 ? METHOD_SAMPLES : how_many(seconds, each->rough, METHOD_SAMPLES);
        /* With time for one product only, the one that has just run is the sample. */
        if (each->wanted_samples > 1) each->samples = 0;
    }
}

static void warm_up(entrant *all, size_t count, double seconds) {
    const entrant *best = leader(all, count, rough_seconds);
    double end = seconds_now() + seconds;
    /* A recording's first submission may cost more than the rest. */
    for (entrant *each = all; each < all + count; each++)
        if (each->products > 1 && !each->hopeless) run_untimed(each);
    for (bool ran = true; ran && seconds_now() < end;) {
        ran = false;
        for (entrant *each = all; each < all + count; each++) {
            if (!is_running(each) || each->rough > seconds || (each != best && !each->is_peer))
                continue;
            run_untimed(each);
            ran = true;
        }
    }
}

/* Changing from one Vulkan device to another costs about 200 microseconds, which would land in the
 * next sample. Against a long sample that is nothing. */
static void take_turn(entrant *self, const entrant *previous) {
    const double LONG_SAMPLE = 0.2;
    bool changes_side = !previous || previous->is_peer != self->is_peer;
    if (changes_side && self->rough * (double)self->products < LONG_SAMPLE) run_untimed(self);
    take_sample(self);
}

void timing_measure(entrant *all, size_t count, double warmup) {
    warm_up(all, count, warmup);
    const entrant *previous = NULL;
    for (uint64_t round = 0; round < METHOD_SAMPLES; round++) {
        for (entrant *each = all; each < all + count; each++) {
            if (each->samples != round || round >= each->wanted_samples ||
                (round > 0 && each->hopeless))
                continue;
            take_turn(each, previous);
            previous = each;
        }
        const entrant *best = round == 0 ? leader(all, count, entrant_seconds) : NULL;
        for (entrant *each = all; best && each < all + count; each++)
            each->hopeless =
                !each->is_peer && entrant_seconds(each) > HOPELESS_RATIO * entrant_seconds(best);
    }
}

static int compare_numbers(const void *a, const void *b) {
    double left = *(const double *)a, right = *(const double *)b;
    return (left > right) - (left < right);
}

double sorted_median(double *values, size_t count) {
    qsort(values, count, sizeof *values, compare_numbers);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

typedef struct quartiles {
    double low, median, high;
} quartiles;

static quartiles quartiles_of(const entrant *self, const double *values) {
    size_t count = self->samples;
    if (!is_running(self) || !count) return (quartiles){NAN, NAN, NAN};
    double sorted[METHOD_SAMPLES];
    memcpy(sorted, values, count * sizeof *values);
    double median = sorted_median(sorted, count);
    return (quartiles){sorted[count / 4], median, sorted[count - 1 - count / 4]};
}

double entrant_seconds(const entrant *self) { return quartiles_of(self, self->wall).median; }

double entrant_low_seconds(const entrant *self) { return quartiles_of(self, self->wall).low; }

double entrant_high_seconds(const entrant *self) { return quartiles_of(self, self->wall).high; }

double entrant_device_seconds(const entrant *self) {
    return quartiles_of(self, self->device).median;
}
