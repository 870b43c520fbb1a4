/* Chooses how the helpers' copies are done, from the times of earlier ones. What is fastest depends
 * on the host, and on what else runs there. Times are in seconds. */
#ifndef PLUGIN_COPY_POLICY_H
#define PLUGIN_COPY_POLICY_H

#include "basics.h"

/* What shared copies have cost the threads that asked for them. */
typedef struct copy_cost {
    uint64_t bytes;
    uint64_t own_bytes; /* that no helper took */
    double own_seconds; /* for those bytes */
    double overhead;    /* of waking the helpers and waiting for them */
} copy_cost;

/* It starts as zeros. */
typedef struct copy_policy {
    bool is_streaming;  /* whether stores bypass the caches */
    double alone_until; /* Until then, no helper is asked. */

    struct {
        uint64_t number, bytes;
        double seconds, counted_until, cost_before_trial;
    } sample;
    copy_cost recent;
    double backoff; /* how long the caller last worked alone, or 0 if sharing has paid since */
} copy_policy;

/* Call this when a shared copy starts while no other is under way. */
void policy_resume(copy_policy *self, double now);
/* Call this when a shared copy has ended. It may change the two choices. */
void policy_count(copy_policy *self, const copy_cost *copy, bool was_streaming, double now);

#endif
