/* The public view of routes and plans. Answers come from lowering the product without keeping its
 * jobs, so they are always those of recording it. */
#include "runtime/lower.h"

#include <stdlib.h>

size_t pm_route_count(const pm_context *context) {
    return context ? context->device->route_count : 0;
}

static pm_status rehearse(const pm_context *context, const pm_checked *checked, pm_summary *summary,
                          pm_error *error) {
    pm_job_list list;
    pm_job_list_init(&list);
    pm_lowering lowering = pm_lowering_start(context, &list, true);
    pm_status status = pm_lower_product(&lowering, checked, error);
    *summary = lowering.summary;
    return status;
}

static pm_status assess(const pm_context *context, const pm_route *route, const pm_product *product,
                        pm_route_info *info, pm_error *error) {
    pm_checked checked;
    PM_TRY(pm_product_check(context, product, &checked, error));
    checked.route = route;
    pm_summary summary;
    pm_error reason;
    pm_status status = rehearse(context, &checked, &summary, &reason);
    if (status != PM_OK && !summary.costliest.declined)
        return PM_FAIL(error, status, "%s", reason.message);
    info->declined = summary.costliest.declined;
    info->estimated_seconds = summary.seconds;
    info->modelled_seconds = summary.modelled_seconds;
    info->scratch_bytes = summary.scratch_bytes;
    return PM_OK;
}

pm_status pm_route_describe(const pm_context *context, size_t index, const pm_product *product,
                            pm_route_info *info, pm_error *error) {
    PM_REQUIRE(context, error);
    const pm_device *device = context->device;
    if (index >= device->route_count)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "index is %zu; %s has %zu routes", index,
                       device->description.id, device->route_count);
    const pm_route *route = &device->routes[index];
    pm_route_info ours = {.name = route->name,
                          .family = route->family,
                          .precision = route->precision,
                          .miscomputes =
                              pm_family_miscomputes(&context->planner.trust, route->family)};
    if (product) PM_TRY(assess(context, route, product, &ours, error));
    return PM_WRITE_STRUCT(pm_route_info, info, &ours, error);
}

/* A product of no tokens uses no route, so any that meets every precision will do. */
static const pm_route *strictest_route(const pm_device *device) {
    const pm_route *route = device->routes;
    while (route->precision != PM_PRECISION_F32) route++;
    return route;
}

pm_status pm_route_explain(const pm_context *context, const pm_product *product,
                           pm_route_choice *choice, pm_error *error) {
    PM_REQUIRE(context, error);
    const pm_device *device = context->device;
    pm_checked checked;
    PM_TRY(pm_products_check(context, &product, 1, &checked, error));
    pm_summary summary;
    PM_TRY(rehearse(context, &checked, &summary, error));
    const pm_route *route = checked.route ? checked.route : summary.costliest.route;
    pm_route_choice ours = {
        .index = (size_t)((route ? route : strictest_route(device)) - device->routes),
        .jobs = summary.job_count,
        .first_n = summary.costliest.planned.first,
        .last_n = summary.costliest.planned.last,
        .basis = checked.route ? PM_BASIS_FORCED : summary.costliest.basis};
    return PM_WRITE_STRUCT(pm_route_choice, choice, &ours, error);
}

pm_status pm_route_choose(const pm_context *context, const pm_product *product, size_t *index,
                          pm_error *error) {
    PM_REQUIRE(context, error);
    PM_REQUIRE(index, error);
    pm_route_choice choice = PM_INIT(pm_route_choice);
    PM_TRY(pm_route_explain(context, product, &choice, error));
    *index = choice.index;
    return PM_OK;
}

pm_status pm_plans_export(const pm_context *context, char **text, pm_error *error) {
    PM_REQUIRE(text, error);
    *text = NULL;
    PM_REQUIRE(context, error);
    pm_planner *planner = (pm_planner *)&context->planner;
    pthread_mutex_lock(&planner->lock);
    pm_status status =
        pm_document_update(context->device, NULL, &(pm_news){.plans = planner->tuned}, text, error);
    pthread_mutex_unlock(&planner->lock);
    return status;
}

void pm_text_release(char *text) { free(text); }

pm_status pm_plans_import(pm_context *context, const char *text, uint64_t flags, size_t *count,
                          pm_error *error) {
    PM_REQUIRE(context, error);
    PM_REQUIRE(text, error);
    PM_TRY(pm_flags_check(flags, PM_IMPORT_ANY_DEVICE, "pm_import_flag", error));
    pm_error reason;
    pm_status status = pm_document_check(text, &reason);
    if (status != PM_OK) return PM_FAIL(error, status, "cannot import plans: %s", reason.message);

    pm_plan_list plans = {0};
    pm_reading reading = {.reach = flags & PM_IMPORT_ANY_DEVICE ? PM_REACH_ANY : PM_REACH_DEVICE,
                          .plans = &plans};
    status = pm_document_read(context->device, text, &reading, error);
    if (status == PM_OK && plans.count == 0)
        status = PM_FAIL(error, PM_ERROR_NOT_FOUND,
                         "there is no plan for %s: %zu are for other devices, %zu for routes that "
                         "it lacks, and %zu are damaged",
                         context->device->description.name, reading.foreign_plans,
                         reading.unknown_routes, reading.damaged_lines);
    if (status == PM_OK) status = pm_planner_adopt(&context->planner, &plans, error);
    free(plans.plans);
    PM_TRY(status);
    if (reading.unknown_routes || reading.damaged_lines)
        pm_log(&context->settings.log, PM_LOG_WARNING,
               "passing over %zu plans for routes that this device lacks, and %zu damaged ones",
               reading.unknown_routes, reading.damaged_lines);
    if (count) *count = plans.count;
    return PM_OK;
}
