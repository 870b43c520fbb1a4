/* The cost model's latest choices. Estimating every route takes longer than a small product does,
 * and a model repeats a few jobs in all of its layers. */
#ifndef PM_PLAN_MEMO_H
#define PM_PLAN_MEMO_H

#include "plan/choose.h"
#include "plan/key.h"

#include <pthread.h>

enum { PM_MEMO_ENTRIES = 32, PM_MEMO_FACTS = 37 };

typedef struct pm_memo_entry {
    pm_plan_key key;
    uint64_t facts[PM_MEMO_FACTS];
    pm_choice choice;
} pm_memo_entry;

typedef struct pm_memo {
    pthread_mutex_t lock;
    pm_memo_entry entries[PM_MEMO_ENTRIES];
    size_t next; /* the oldest */
} pm_memo;

/* As pm_choose_route(), with no forced route. `key` names the job's format. */
pm_choice pm_memo_choose(pm_memo *memo, const pm_device *device, const pm_plan_key *key,
                         const pm_job *job, pm_request request);

#endif
