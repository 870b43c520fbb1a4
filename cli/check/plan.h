/* Turns the options into trials, and decides which routes each one forces. */
#ifndef CLI_CHECK_PLAN_H
#define CLI_CHECK_PLAN_H

#include "base/lists.h"
#include "suite.h"

/* Of the routes that apply. */
typedef enum reach { REACH_FASTEST, REACH_ONE, REACH_FAMILIES, REACH_ALL } reach;

/* One case with one format and one n. */
typedef struct trial {
    const check_case *origin;
    pm_format_info format;
    problem task;       /* its format is NULL, as trials move in memory */
    const char *tensor; /* its name, if the weight is a model's */
    size_t tensor_index;
    const char *routes; /* patterns, or NULL */
    reach routes_reached;
    uint64_t rotation; /* makes different trials pick different routes */
    size_t number;     /* its place in the plan, which is not the order of running */
    pm_context *context;
} trial;

typedef struct plan {
    trial *trials; /* malloc'd */
    size_t count;
} plan;

/* NULL and 0 stand for options that were not given. */
typedef struct plan_request {
    depth level;
    const char *routes, *formats, *cases, *tokens, *tensors;
    bool all_tensors;
} plan_request;

/* Both return an exit status. The caller gives each trial its context. */
int plan_suite(plan *self, const plan_request *request);
int plan_model(plan *self, const plan_request *request, const pm_file *file);

/* Moves the routes to force to the front of those that apply, and returns how many they are. */
size_t plan_routes(const trial *item, pm_route_info *routes, size_t count);

#endif
