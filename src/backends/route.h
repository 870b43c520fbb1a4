/* Routes are data: one list for each open device drives dispatch, tests and benchmarks. */
#ifndef PM_BACKENDS_ROUTE_H
#define PM_BACKENDS_ROUTE_H

#include "packmul.h"

typedef struct pm_device pm_device;
typedef struct pm_job pm_job;
typedef struct pm_route pm_route;

/* What a route would do for one product. A lane operation is one instruction of one thread. */
typedef struct pm_work {
    double memory_bytes; /* that come from or go to main memory */
    double cache_bytes;  /* that all workgroups load together, from memory or the shared cache */
    double local_bytes;  /* that lanes read from their core's own cache or shared memory */
    double lane_ops;     /* outside the matrix units */
    double matrix_flops; /* with padding */
    double workgroups;   /* or tasks, on a CPU */
    double resident;     /* workgroups that one core holds at a time */
    double round_trips;  /* loads that one workgroup waits for, one after another */
    double serial_ops;   /* instructions that one thread of it runs, one after another */
    double passes;       /* dispatches, each with its barrier */
    double side_bytes;   /* moved by the passes that prepare x and reduce partial sums */
    uint64_t scratch_bytes;
} pm_work;

/* How fast a whole device does each kind of work. Rates are per second. */
typedef struct pm_rates {
    double cores;
    double memory_bytes, cache_bytes, lane_ops, matrix_flops;
    double round_trip_seconds, pass_seconds;
    double local_bytes, serial_op_seconds; /* 0: never the limit */
    /* How well the limits hide each other: their times add as a norm of this order. 1 is a plain
     * sum, and 0 stands for the greatest alone. */
    double overlap;
} pm_rates;

enum { PM_ROUTE_ALIGNMENT = 64 };

struct pm_route {
    char name[48];
    const char *family;
    pm_precision precision; /* the strictest that it meets */
    /* Routes with the same value give a token the same bits whatever n, its position and its
     * neighbours are, also when a job is cut. 0: no such promise. Some route that has a value must
     * apply to every product, and of each value one should apply to every n. */
    uint64_t summation;
    /* Returns why the route cannot compute the product, as a static string; or else NULL, and fills
     * `work`. It looks at shapes, strides and types, and at offsets modulo PM_ROUTE_ALIGNMENT. A
     * job's memory may be a stand-in for scratch that is not allocated yet. */
    const char *(*assess)(const pm_device *device, const pm_route *route, const pm_job *job,
                          pm_work *work);
    const void *parameters; /* the back end's own */
};

/* The cost model. It holds no measurements: the planner corrects its estimates with the table of
 * the device's architecture, if there is one. */
double pm_estimate_seconds(const pm_rates *rates, const pm_work *work);

#endif
