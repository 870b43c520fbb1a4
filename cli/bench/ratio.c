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
