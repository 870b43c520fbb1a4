#include "plan/memo.h"

#define OPERAND_FACTS(operand)                                                                     \
    (operand).memory ? 1 + (operand).offset % PM_ROUTE_ALIGNMENT : 0, (operand).row_stride,        \
        (operand).batch_stride, (operand).type

/* All that a choice depends on. Findings are only ever added, so their count stands for them. */
static pm_memo_entry describe(const pm_plan_key *key, const pm_job *job, pm_request request) {
    /* clang-format off */
    return (pm_memo_entry){*key, .facts = {
        job->m, job->n, job->k, job->batch, job->repeat, job->epilogue, job->x_rounded,
        job->w.offset % PM_ROUTE_ALIGNMENT, job->w.matrix_bytes, job->w.row_bytes, job->w.count,
        job->w.packed, job->w.scheme.code,
        OPERAND_FACTS(job->x), OPERAND_FACTS(job->y), OPERAND_FACTS(job->bias),
        OPERAND_FACTS(job->extra), OPERAND_FACTS(job->ids),
        request.precision, request.scratch_bytes, request.summation,
        request.trust ? atomic_load(&request.trust->count) : 0}};
    /* clang-format on */
}

static bool recall(pm_memo *memo, pm_memo_entry *wanted) {
    bool found = false;
    pthread_mutex_lock(&memo->lock);
    for (size_t i = 0; i < PM_MEMO_ENTRIES && !found; i++) {
        const pm_memo_entry *entry = &memo->entries[i];
        found = memcmp(entry->facts, wanted->facts, sizeof entry->facts) == 0 &&
                pm_plan_keys_equal(&entry->key, &wanted->key);
        if (found) wanted->choice = entry->choice;
    }
    pthread_mutex_unlock(&memo->lock);
    return found;
}

pm_choice pm_memo_choose(pm_memo *memo, const pm_device *device, const pm_plan_key *key,
                         const pm_job *job, pm_request request) {
    pm_memo_entry entry = describe(key, job, request);
    if (recall(memo, &entry)) return entry.choice;
    entry.choice = pm_choose_route(device, job, request);
    pthread_mutex_lock(&memo->lock);
    memo->entries[memo->next] = entry;
    memo->next = (memo->next + 1) % PM_MEMO_ENTRIES;
    pthread_mutex_unlock(&memo->lock);
    return entry.choice;
}
