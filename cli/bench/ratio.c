
#include "ratio.h"

#include <math.h>

/* Under half of the last digit that is printed. */
static const double NEGLIGIBLE = 1.005;

uint64_t pairs_products(double seconds, double round) {
    return (uint64_t)fmax(1, fmin(seconds / MOST_PAIRS / round, METHOD_PRODUCTS));
}

void pairs_measure(pm_timer *const *timers, size_t count, double seconds, double round) {
    size_t rounds =
        (size_t)fmax(LEAST_PAIRS, fmin(seconds / round, MOST_PAIRS)) / LEAST_PAIRS * LEAST_PAIRS;
    for (size_t i = 0; i < count; i++) timers[i]->samples = 0;
    for (size_t i = 0; i < rounds; i++) pm_timer_round(timers, count, i);
}

ratio ratio_between(const pm_timer *above, const pm_timer *below) {
    double values[MOST_PAIRS] = {0};
    for (size_t i = 0; i < above->samples; i++) values[i] = above->wall[i] / below->wall[i];
    return ratio_of(values, above->samples);
}

ratio ratio_of(double *values, size_t count) {
    pm_sort_doubles(values, count);
    /* The number of values below the true median is binomial. Each tail may have 2.5%. */
    double chance = ldexp(1, -(int)count), tail = chance;
    size_t outside = 0;
    for (;; outside++) {
        chance *= (double)(count - outside) / (double)(outside + 1);
        tail += chance;
        if (tail > 0.025) break;
    }
    return (ratio){pm_quartiles_of(values, count).median, values[outside],
                   values[count - 1 - outside]};
}

ratio_verdict ratio_judge(ratio measured, ratio control) {
    double bias = fmax(control.median, 1 / control.median);
    double noise = fmax(fmax(control.high, 1 / control.low), NEGLIGIBLE);
    if (measured.low > bias && measured.median > noise) return RATIO_ABOVE;
    return measured.high < 1 / bias && measured.median < 1 / noise ? RATIO_BELOW : RATIO_SAME;
}

void ratio_put(json_writer *json, const char *key, ratio value) {
    if (isnan(value.median)) {
        json_put_null(json, key);
        return;
    }
    json_begin_object(json, key);
    json_put_number(json, "median", value.median);
    json_put_number(json, "low", value.low);
    json_put_number(json, "high", value.high);
    json_end_object(json);
}

void ratio_print(ratio value) {
    char text[96];
    snprintf(text, sizeof text, "%.3f (%.3f-%.3f)", value.median, value.low, value.high);
    printf(" %-22s", isnan(value.median) ? "-" : text);
}

void ratio_summary_add(ratio_summary *self, double value) {
    if (!(value > 0)) return;
    self->least = fmin(self->least, value);
    self->greatest = fmax(self->greatest, value);
    self->logarithms += log(value);
    self->mean = exp(self->logarithms / (double)++self->count);
}
