#include "runtime/self_check.h"

#include "core/numbers.h"
#include "runtime/trial.h"

#include <inttypes.h>
#include <stdio.h>

/* Enough for several bands, several tiles of tokens, and an edge of each. */
enum { FEW_ROWS = 64, FEW_TOKENS = 19, FEW_MATRICES = 3, LONG_K = 16384 };

/* At most about `bound`, with the same remainders by the powers of two up to `period`. */
static uint64_t shorten(uint64_t length, uint64_t bound, uint64_t period) {
    return length <= bound ? length : bound - period + length % period;
}

/* It is like the job in all that kernels are specialized on, so that they share a pipeline. */
static pm_trial_form miniature(const pm_plan_key *key, const pm_job *job) {
    pm_trial_form form = {
        .key = *key, .most_n = pm_min(job->n, FEW_TOKENS), .x = job->x.type, .y = job->y.type};
    pm_format format;
    bool whole_blocks = pm_format_parse(key->format, &format, NULL) == PM_OK &&
                        shorten(key->k, LONG_K, LONG_K / 2) % format.k_multiple == 0;
    if (whole_blocks) form.key.k = shorten(key->k, LONG_K, LONG_K / 2);
    form.key.m = shorten(job->m, FEW_ROWS, PM_TILE_ROWS);
    /* The verdict holds for all later products, so a thin one must not leave most lanes untried. */
    if (form.key.m < FEW_ROWS / 2) form.key.m += FEW_ROWS;
    form.key.batch = pm_min(job->batch, FEW_MATRICES);
    form.key.matrices = key->kind == PM_PLAN_EXPERTS ? FEW_MATRICES : form.key.batch;
    return form;
}

static pm_status run_trial(pm_context *context, const pm_trial_form *form, const pm_route *route,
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

pm_status pm_self_check(void *user, const pm_plan_key *key, const pm_job *job,
                        const pm_route *route, pm_finding *finding, pm_error *error) {
    pm_trial_form form = miniature(key, job);
    return run_trial(user, &form, route, finding, error);
}

/* ---- Every route at once ---- */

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

/* The routes take turns with the kinds of weight, so that each way of decoding runs too. */
static pm_status try_in_turn(pm_context *context, size_t index, pm_finding *finding,
                             pm_error *error) {
    static const char *const formats[] = {"q4_K",  "q6_K", "iq4_xs", "q8_0",
                                          "mxfp4", "q2_K", "q5_1"};
    const pm_route *route = &context->device->routes[index];
    bool has_experts = index % 3 == 1;
    pm_trial_form form = form_for(route, formats[index % PM_COUNT(formats)], has_experts);
    pm_status status = run_trial(context, &form, route, finding, error);
    if (status != PM_ERROR_UNSUPPORTED) return status;
    form = form_for(route, "f16", has_experts);
    return run_trial(context, &form, route, finding, error);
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
        pm_cache_save(&context->planner.cache, &(pm_news){.finding = &finding});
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
    if (is_settled) pm_cache_save(&context->planner.cache, &(pm_news){.finding = &done});
    return fault->status;
}
