#include "plan/route.h"

#include <math.h>

double pm_estimate_seconds(const pm_rates *rates, const pm_work *work) {
    /* The busiest core sets the time, so work that does not fill every core costs more. */
    double per_core = ceil(work->workgroups / rates->cores);
    double imbalance = per_core * rates->cores / work->workgroups;
    double memory = work->memory_bytes / rates->memory_bytes;
    double cache = work->cache_bytes / rates->cache_bytes * imbalance;
    double lanes = work->lane_ops / rates->lane_ops * imbalance;
    double matrix = work->matrix_flops > 0 ? work->matrix_flops / rates->matrix_flops : 0;
    double waiting =
        ceil(per_core / work->resident) * work->round_trips * rates->round_trip_seconds;
    return work->passes * rates->pass_seconds + work->side_bytes / rates->memory_bytes +
           fmax(fmax(memory, cache), fmax(lanes + matrix * imbalance, waiting));
}
