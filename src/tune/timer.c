#include "timer.h"

#include "../core/clock.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

pm_status pm_timer_submit(const pm_timer *self, double *device_seconds, pm_error *error) {
    pm_status status = pm_recording_submit(self->recording, error);
    return status == PM_OK ? pm_recording_wait(self->recording, device_seconds, error) : status;
}

static bool run(pm_timer *self, double *device_seconds) {
    if (self->failure.status == PM_OK)
        self->failure.status =
            (self->run ? self->run : pm_timer_submit)(self, device_seconds, &self->failure);
    return self->failure.status == PM_OK;
}

void pm_timer_warm_up(pm_timer *const *timers, size_t count, double seconds) {
    double end = pm_now() + seconds, unused;
    bool ran;
    do {
        ran = false;
        for (size_t i = 0; i < count; i++) ran |= run(timers[i], &unused);
    } while (ran && pm_now() < end);
}

void pm_timer_sample(pm_timer *self) {
    double device = NAN;
    if (self->leads_in) run(self, &device);
    double start = pm_now();
    if (!run(self, &device)) return;
    self->wall[self->samples] = (pm_now() - start) / (double)self->products;
    self->device[self->samples++] = device / (double)self->products;
}

void pm_timer_round(pm_timer *const *timers, size_t count, size_t round) {
    for (size_t turn = 0; turn < count; turn++)
        pm_timer_sample(timers[(round + (round / count % 2 ? count - turn : turn)) % count]);
}

pm_status pm_timer_status(pm_timer *const *timers, size_t count, pm_error *error) {
    for (size_t i = 0; i < count; i++) {
        if (timers[i]->failure.status == PM_OK) continue;
        if (error) *error = timers[i]->failure;
        return timers[i]->failure.status;
    }
    return PM_OK;
}

static int compare_doubles(const void *a, const void *b) {
    double left = *(const double *)a, right = *(const double *)b;
    return (left > right) - (left < right);
}

void pm_sort_doubles(double *values, size_t count) {
    qsort(values, count, sizeof *values, compare_doubles);
}

pm_quartiles pm_quartiles_of(const double *values, size_t count) {
    if (!count) return (pm_quartiles){NAN, NAN, NAN, NAN};
    double sorted[PM_TIMER_MOST_SAMPLES];
    memcpy(sorted, values, count * sizeof *values);
    pm_sort_doubles(sorted, count);
    double low_median = sorted[(count - 1) / 2];
    return (pm_quartiles){sorted[count / 4], (low_median + sorted[count / 2]) / 2,
                          sorted[count - 1 - count / 4], low_median};
}
