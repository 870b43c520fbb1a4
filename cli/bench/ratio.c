#include "ratio.h"

#include "timing.h"

#include <math.h>

/* Under half of the last digit that is printed. */
static const double NEGLIGIBLE = 1.005;

ratio ratio_of(double *values, size_t count) {
    double median = sorted_median(values, count);
    /* The number of values below the true median is binomial. Each tail may have 2.5%. */
    double chance = ldexp(1, -(int)count), tail = chance;
    size_t outside = 0;
    for (;; outside++) {
        chance *= (double)(count - outside) / (double)(outside + 1);
        tail += chance;
        if (tail > 0.025) break;
    }
    return (ratio){median, values[outside], values[count - 1 - outside]};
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
    self->least = self->count++ ? fmin(self->least, value) : value;
    self->greatest = fmax(self->greatest, value);
    self->logarithms += log(value);
}

double ratio_summary_mean(const ratio_summary *self) {
    return self->count ? exp(self->logarithms / (double)self->count) : NAN;
}

double ratio_summary_least(const ratio_summary *self) { return self->count ? self->least : NAN; }

double ratio_summary_greatest(const ratio_summary *self) {
    return self->count ? self->greatest : NAN;
}
