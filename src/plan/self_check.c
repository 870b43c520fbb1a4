/* The self-check: a family of routes proves itself on a small product before its first use. That
 * product is like the real one in all that kernels are specialized on, so they share a pipeline. */
#include "plan/cache.h"
#include "plan/trial.h"

#include "core/numbers.h"

#include <inttypes.h>
#include <stdio.h>

/* Enough for several bands, several tiles of tokens, and an edge of each. */
enum { FEW_ROWS = 64, FEW_TOKENS = 19, FEW_MATRICES = 3, LONG_K = 16384 };

/* At most about `bound`, with the same remainders by the powers of two up to `period`. */
static uint64_t shorten(uint64_t length, uint64_t bound, uint64_t period) {
    return length <= bound ? length : bound - period + length % period;
}

static pm_trial_form miniature(const pm_plan_key *key, const pm_job *job) {
    pm_trial_form form = {
        .key = *key, .most_n = pm_min(job->n, FEW_TOKENS), .x = job->x.type, .y = job->y.type};
    pm_format format;
    bool whole_blocks = pm_format_parse(key->format, &format, NULL) == PM_OK &&
                        shorten(key->k, LONG_K, LONG_K / 2) % format.k_multiple == 0;
    if (whole_blocks) form.key.k = shorten(key->k, LONG_K, LONG_K / 2);
    form.key.m = shorten(job->m, FEW_ROWS, PM_TILE_ROWS);
    form.key.batch = pm_min(job->batch, FEW_MATRICES);
    form.key.matrices = key->kind == PM_PLAN_EXPERTS ? FEW_MATRICES : form.key.batch;
    return form;
}

pm_status pm_self_check_route(pm_context *context, const pm_trial_form *form, const pm_route *route,
                              pm_finding *finding, pm_error *error) {
    pm_trial trial;
    pm_recording *recording = NULL;
    pm_trial_verdict verdict;
    pm_status status = pm_trial_open(context, form, &trial, error);
    if (status == PM_OK)
        status = pm_trial_record(&trial, form->most_n, route, 1, &recording, error);
    if (status == PM_OK)
        status = pm_trial_verify(&trial, form->most_n, route, recording, &verdict, error);
    pm_recording_release(recording);
    pm_trial_close(&trial);
    PM_TRY(status);
    finding->wrong = !verdict.right;
    if (finding->wrong)
        snprintf(finding->evidence, sizeof finding->evidence,
                 "route=%s format=%s m=%" PRIu64 " n=%" PRIu64 " k=%" PRIu64 " error=%.2g",
                 route->name, form->key.format, form->key.m, form->most_n, form->key.k,
                 verdict.error);
    return PM_OK;
}

static pm_status check_family(pm_context *context, const pm_plan_key *key, const pm_job *job,
                              const pm_route *route, pm_error *error) {
    pm_trial_form form = miniature(key, job);
    pm_finding finding = {.wrong = false};
    snprintf(finding.family, sizeof finding.family, "%s", route->family);
    pm_error reason;
    pm_status status = pm_self_check_route(context, &form, route, &finding, &reason);
    /* Memory may be back for the next call, which must not find the family trusted unseen. */
    if (status == PM_ERROR_DEVICE_LOST || status == PM_ERROR_HOST_MEMORY ||
        status == PM_ERROR_DEVICE_MEMORY)
        return PM_FAIL(error, status, "%s", reason.message);
    /* A check that could not run is no evidence. The next context tries again. */
    pm_log(&context->settings.log, PM_LOG_INFO, "self-check of %s: %s", route->name,
           status != PM_OK ? reason.message
           : finding.wrong ? "wrong"
                           : "right");
    pm_trust_add(&context->planner.trust, &finding);
    if (status == PM_OK) pm_cache_save(context, &(pm_news){.finding = &finding});
    pm_self_check_warn(context, route->family);
    return PM_OK;
}

pm_status pm_self_check(pm_context *context, const pm_plan_key *key, const pm_job *job,
                        const pm_route *route, pm_error *error) {
    pm_planner *planner = &context->planner;
    bool has_driver = context->device->description.kind != PM_DEVICE_CPU;
    if (!has_driver || pm_trust_find(&planner->trust, route->family)) return PM_OK;
    pthread_mutex_lock(&planner->check_lock);
    pm_status status = PM_OK;
    if (!pm_trust_find(&planner->trust, route->family))
        status = check_family(context, key, job, route, error);
    pthread_mutex_unlock(&planner->check_lock);
    return status;
}

void pm_self_check_warn(pm_context *context, const char *family) {
    pm_trust *trust = &context->planner.trust;
    const pm_finding *finding = pm_trust_find(trust, family);
    if (!finding || !finding->wrong ||
        atomic_exchange(&trust->told[finding - trust->findings], true))
        return;
    const pm_description *device = &context->device->description;
    pm_log(&context->settings.log, PM_LOG_WARNING,
           "the driver miscomputes the %s routes, so they run only if forced. PACKMUL_DISABLE with "
           "one of the features may bring them back. For a bug report: packmul %s; %s; driver %s; "
           "subgroups of %u; features %s; %s",
           family, pm_version(), device->name, device->driver, device->subgroup_size,
           device->features[0] ? device->features : "none", finding->evidence);
}
