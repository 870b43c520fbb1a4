/* Exporting and importing plans. */
#include "plan/document.h"

#include <stdlib.h>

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
    if (status == PM_OK) status = pm_planner_adopt(context, &plans, error);
    free(plans.plans);
    PM_TRY(status);
    if (reading.unknown_routes || reading.damaged_lines)
        pm_log(&context->settings.log, PM_LOG_WARNING,
               "passing over %zu plans for routes that this device lacks, and %zu damaged ones",
               reading.unknown_routes, reading.damaged_lines);
    if (count) *count = plans.count;
    return PM_OK;
}
