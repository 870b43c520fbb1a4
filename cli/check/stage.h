/* A trial's data on the device, and one run of it by one route. */
#ifndef CLI_CHECK_STAGE_H
#define CLI_CHECK_STAGE_H

#include "plan.h"
#include "problem/verdict.h"

enum { MOST_PARTS = 3 };

/* One product or gather. */
typedef struct part {
    inputs data;
    matrices host, gate_host;
    resident weight, gate;
    const struct part *weight_owner; /* itself, or the part whose weight it shares */
    reference expected;              /* empty if its output does not matter */
} part;

/* Part 0 is the trial's own problem; the others are its company. */
typedef struct stage {
    const trial *item;
    part parts[MOST_PARTS];
    size_t count;
    /* A run borrows these for its outputs unless another run has them, as allocating is slow on a
     * GPU. Before the first run, that of part 0 serves to describe it. */
    _Atomic(pm_buffer *) spare_y[MOST_PARTS];
} stage;

/* `model` may be NULL. It leaves something to release even when it fails. */
pm_status stage_make(stage *self, const trial *item, const pm_file *model, pm_error *error);
void stage_release(stage *self);

/* Lists the routes that apply and that the trial's patterns match. A gather has one, "gather".
 * `routes` has room for all of the context's. */
pm_status stage_routes(const stage *self, pm_route_info *routes, size_t *count, pm_error *error);
/* Many threads may run routes on one stage. Unless it is NULL, `preparing` gets the seconds that
 * went into preparing recordings, which is where kernels are compiled. */
verdict stage_run(stage *self, const pm_route_info *route, double *preparing);

#endif
