/* A back end that has never run on its hardware tries every route before any is used. The routes
 * take turns with the kinds of weight, so that each way of decoding runs too. */
#include "plan/cache.h"
#include "plan/trial.h"

#include <stdio.h>

/* Saved among the families' findings once every route has been tried. */
static const char EVERY_ROUTE[] = "every_route";

/* Past the edge of a tile along each axis. */
static pm_trial_form form_for(const pm_route *route, const char *format, bool has_experts) {
    pm_trial_form form = {.key = {.m = 70,
                                  .k = 768,
                                  .matrices = has_experts ? 3 : 1,
                                  .batch = has_experts ? 2 : 1,
                                  .kind = has_experts ? PM_PLAN_EXPERTS : PM_PLAN_PACKED,
                                  .precision = route->precision},
                          .most_n = 19};
    snprintf(form.key.format, sizeof form.key.format, "%s", format);
    return form;
}

static pm_status try_in_turn(pm_context *context, size_t index, pm_finding *finding,
                             pm_error *error) {
    static const char *const formats[] = {"q4_K",  "q6_K", "iq4_xs", "q8_0",
                                          "mxfp4", "q2_K", "q5_1"};
    const pm_route *route = &context->device->routes[index];
    bool has_experts = index % 3 == 1;
    pm_trial_form form = form_for(route, formats[index % PM_COUNT(formats)], has_experts);
    pm_status status = pm_self_check_route(context, &form, route, finding, error);
    if (status != PM_ERROR_UNSUPPORTED) return status;
    form = form_for(route, "f16", has_experts);
    return pm_self_check_route(context, &form, route, finding, error);
}

static void describe_wrong(const pm_finding *finding, pm_error *fault) {
    if (fault->status == PM_OK)
        pm_set_error(fault, PM_ERROR_DRIVER, "a wrong answer: %s", finding->evidence);
}

/* Returns whether the result will hold for later contexts. A failure of the driver may pass, so it
 * counts against the family for this context only. */
static bool vet_route(pm_context *context, size_t index, pm_error *fault) {
    const pm_route *route = &context->device->routes[index];
    pm_finding finding = {.wrong = false};
    snprintf(finding.family, sizeof finding.family, "%s", route->family);
    pm_error reason;
    pm_status status = try_in_turn(context, index, &finding, &reason);
    if (status == PM_ERROR_DRIVER || status == PM_ERROR_DEVICE_LOST) {
        finding.wrong = true;
        if (fault->status == PM_OK)
            pm_set_error(fault, status, "route %s: %s", route->name, reason.message);
    } else if (finding.wrong) {
        describe_wrong(&finding, fault);
        pm_cache_save(context, &(pm_news){.finding = &finding});
    }
    if (finding.wrong) pm_trust_add(&context->planner.trust, &finding);
    return status == PM_OK;
}

pm_status pm_vet_routes(pm_context *context, pm_error *fault) {
    pm_trust *trust = &context->planner.trust;
    *fault = (pm_error){PM_OK, ""};
    for (size_t i = 0; i < atomic_load(&trust->count); i++) {
        if (trust->findings[i].wrong) describe_wrong(&trust->findings[i], fault);
    }
    if (pm_trust_find(trust, EVERY_ROUTE)) return fault->status;

    bool is_settled = true;
    for (size_t i = 0; i < context->device->route_count; i++)
        is_settled &= vet_route(context, i, fault);
    pm_finding done = {.wrong = false};
    snprintf(done.family, sizeof done.family, "%s", EVERY_ROUTE);
    if (is_settled) pm_cache_save(context, &(pm_news){.finding = &done});
    return fault->status;
}
