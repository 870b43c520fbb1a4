#include "runtime/fusion.h"

static bool are_equal(const pm_operand *a, const pm_operand *b) {
    return a->memory == b->memory && a->offset == b->offset && a->row_stride == b->row_stride &&
           a->batch_stride == b->batch_stride && a->type == b->type;
}

static bool can_join(const pm_fusion *fusion, const pm_plan_query *query, const pm_job *job,
                     pm_request request) {
    const pm_job *first = fusion->jobs;
    if (fusion->count == 0 || fusion->count == PM_MOST_FUSED || pm_job_is_gated(first))
        return false;
    bool is_alike =
        job->call == first->call && job->w.packed && first->w.packed &&
        strcmp(query->key.format, fusion->queries->key.format) == 0 && job->n == first->n &&
        job->k == first->k && job->batch == first->batch && job->repeat == first->repeat &&
        job->w.count == first->w.count && are_equal(&job->x, &first->x) &&
        are_equal(&job->ids, &first->ids) && request.precision == fusion->request.precision &&
        request.forced == fusion->request.forced && request.summation == fusion->request.summation;
    if (!is_alike) return false;
    if (job->epilogue == PM_EPILOGUE_GLU)
        return fusion->count == 1 && first->epilogue == PM_EPILOGUE_NONE && job->m == first->m &&
               are_equal(&job->extra, &first->y);
    return !job->waits && job->y.type == first->y.type && job->epilogue == first->epilogue &&
           (job->epilogue == PM_EPILOGUE_NONE || job->extra.type == first->extra.type);
}

/* Each job gets the part of the time that its rows are. */
static void adopt(pm_fusion *fusion, const pm_choice *joint) {
    double rows = (double)pm_job_rows(fusion->jobs);
    for (size_t i = 0; i < fusion->count; i++) {
        pm_job *job = &fusion->jobs[i];
        job->route = joint->route;
        job->estimated_seconds = joint->seconds * (double)job->m / rows;
        job->waits = job->waits && i == 0;
    }
    fusion->seconds = joint->seconds;
    fusion->modelled_seconds = joint->modelled_seconds;
}

pm_status pm_fusion_add(pm_fusion *fusion, pm_planner *planner, const pm_plan_query *query,
                        const pm_job *job, pm_request request, pm_choice *choice, pm_error *error) {
    /* A plan, and a weight's one order of summation, hold in a shared launch too. */
    if (choice->basis == PM_BASIS_PLAN) request.forced = choice->route;
    if (query->flags & PM_PRODUCT_BATCH_INVARIANT) request.summation = choice->route->summation;
    if (can_join(fusion, query, job, request)) {
        fusion->queries[fusion->count] = *query;
        fusion->jobs[fusion->count] = *job;
        fusion->jobs->fused = fusion->count++;
        pm_plan_query by_estimate = {query->key, query->n, PM_PRODUCT_UNTUNED};
        pm_choice joint;
        PM_TRY(pm_plan_job(planner, &by_estimate, fusion->jobs, request, &joint, error));
        double longest = (double)planner->device->limits.submit_microseconds * 1e-6;
        if (!joint.declined && joint.seconds <= fusion->seconds + choice->seconds &&
            joint.seconds <= longest) {
            choice->route = joint.route;
            choice->seconds = joint.seconds - fusion->seconds;
            choice->modelled_seconds = joint.modelled_seconds - fusion->modelled_seconds;
            choice->scratch_bytes = joint.scratch_bytes;
            adopt(fusion, &joint);
            return PM_OK;
        }
    }
    fusion->jobs[0] = *job;
    fusion->queries[0] = *query;
    fusion->count = 1;
    fusion->request = request;
    fusion->seconds = choice->seconds;
    fusion->modelled_seconds = choice->modelled_seconds;
    return PM_OK;
}
