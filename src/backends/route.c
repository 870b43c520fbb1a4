#include "backends/route.h"

#include <math.h>

static double per_rate(double amount, double rate) { return rate > 0 ? amount / rate : 0; }

double pm_estimate_seconds(const pm_rates *rates, const pm_work *work) {
    /* The busiest core sets the time, so work that does not fill every core costs more. */
    double per_core = ceil(work->workgroups / rates->cores);
    double imbalance = per_core * rates->cores / work->workgroups;
    double waves = fmax(1, per_core / work->resident);
    double limits[] = {work->memory_bytes / rates->memory_bytes,
                       imbalance * work->cache_bytes / rates->cache_bytes,
                       imbalance * per_rate(work->local_bytes, rates->local_bytes),
                       imbalance * (work->lane_ops / rates->lane_ops +
                                    per_rate(work->matrix_flops, rates->matrix_flops)),
                       (waves + ceil(waves)) / 2 *
                           (work->round_trips * rates->round_trip_seconds +
                            work->serial_ops * rates->serial_op_seconds)};
    double greatest = 0, sum = 0;
    for (size_t i = 0; i < sizeof limits / sizeof *limits; i++) {
        greatest = fmax(greatest, limits[i]);
        if (rates->overlap > 0) sum += pow(limits[i], rates->overlap);
    }
    double busy = rates->overlap > 0 ? pow(sum, 1 / rates->overlap) : greatest;
    return work->passes * rates->pass_seconds + work->side_bytes / rates->memory_bytes + busy;
}
