#include "plan/choose.h"

#include <stdio.h>
#include <string.h>

static pm_choice try_route(const pm_device *device, const pm_route *route, const pm_job *job,
                           pm_request request) {
    pm_choice choice = {.route = route};
    pm_work work = {0};
    if (route->precision > request.precision)
        choice.declined = "it is less precise than the product asks for";
    else if (request.summation && route->summation != request.summation)
        choice.declined = "it sums in another order than this weight's batch-invariant routes";
    else if (request.trust && pm_family_miscomputes(request.trust, route->family))
        choice.declined = "its family failed the self-check";
    else
        choice.declined = route->assess(device, route, job, &work);
    if (!choice.declined && work.scratch_bytes > request.scratch_bytes)
        choice.declined = "its scratch memory would not fit in one allocation";
    if (choice.declined) return choice;
    choice.seconds = pm_estimate_seconds(&device->rates, &work);
    choice.scratch_bytes = work.scratch_bytes;
    return choice;
}

pm_choice pm_choose_route(const pm_device *device, const pm_job *job, pm_request request) {
    if (request.forced) return try_route(device, request.forced, job, request);
    pm_choice best = {.declined = "no route applies"};
    for (size_t i = 0; i < device->route_count; i++) {
        pm_choice choice = try_route(device, &device->routes[i], job, request);
        if (!choice.declined && (best.declined || choice.seconds < best.seconds)) best = choice;
    }
    return best;
}

static void list_routes(const pm_device *device, char *list, size_t size) {
    size_t used = 0, longest = sizeof device->routes->name + sizeof ", , ...";
    list[0] = '\0';
    for (size_t i = 0; i < device->route_count; i++) {
        bool full = size - used < longest;
        used += (size_t)snprintf(list + used, size - used, "%s%s", i ? ", " : "",
                                 full ? "..." : device->routes[i].name);
        if (full) return;
    }
}

pm_status pm_find_route(const pm_device *device, const char *name, const pm_route **route,
                        pm_error *error) {
    for (size_t i = 0; i < device->route_count; i++) {
        *route = &device->routes[i];
        if (strcmp((*route)->name, name) == 0) return PM_OK;
    }
    char list[800];
    list_routes(device, list, sizeof list);
    return PM_FAIL(error, PM_ERROR_NOT_FOUND, "%s has no route \"%.64s\"; it has %s",
                   device->description.id, name, list);
}
