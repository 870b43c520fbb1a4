#include "copy_policy.h"

/* The stores also change how fast the card fetches the bytes, so a short pause counts as well. */
void policy_resume(copy_policy *self, double now) {
    const double longest_pause = 2e-3;
    if (self->stint.counted_until < now - longest_pause)
        self->stint.counted_until = now - longest_pause;
}

/* Streaming stores are much faster on some hosts, and slower on those whose caches keep the pinned
 * memory. So copies are timed in stints of equal bytes. Now and then one stint tries the kind not
 * in use, which stays if it beats the stint before. */
static void judge_stores(copy_policy *self, uint64_t bytes, double seconds) {
    enum { STINT_BYTES = 512 << 20, STINTS_BETWEEN_TRIALS = 32 };
    self->stint.bytes += bytes;
    self->stint.seconds += seconds;
    if (self->stint.bytes < STINT_BYTES) return;
    double cost = self->stint.seconds / (double)self->stint.bytes;
    uint64_t ended = self->stint.number++ % STINTS_BETWEEN_TRIALS;
    bool trial_starts = ended == 0;
    bool trial_has_lost = ended == 1 && cost > self->stint.cost_before_trial;
    if (trial_starts) self->stint.cost_before_trial = cost;
    if (trial_starts || trial_has_lost) self->is_streaming = !self->is_streaming;
    self->stint.bytes = 0, self->stint.seconds = 0;
}

/* When every core has other work, a helper often loses its core in the middle of a piece, and the
 * caller waits for a whole time slice. If that costs more than the helpers save, the caller works
 * alone for a while, and for longer each time that sharing loses again. */
static void judge_sharing(copy_policy *self, const copy_cost *copy, double now) {
    const double window = 10e-3, most_time_alone = 1;
    copy_cost *sum = &self->recent;
    sum->bytes += copy->bytes, sum->own_bytes += copy->own_bytes;
    sum->own_seconds += copy->own_seconds, sum->overhead += copy->overhead;
    if (sum->own_seconds + sum->overhead < window) return;
    /* The helpers' bytes would have taken the caller as long as its own. */
    double helped = (double)(sum->bytes - sum->own_bytes);
    bool has_lost = sum->overhead * (double)sum->own_bytes > sum->own_seconds * helped;
    double longer = 4 * self->time_alone + window;
    self->time_alone = !has_lost ? 0 : longer < most_time_alone ? longer : most_time_alone;
    if (has_lost) self->alone_until = now + self->time_alone;
    *sum = (copy_cost){0};
}

void policy_count(copy_policy *self, const copy_cost *copy, bool was_streaming, double now) {
    double elapsed = now - self->stint.counted_until;
    self->stint.counted_until = now;
    if (was_streaming == self->is_streaming) judge_stores(self, copy->bytes, elapsed);
    judge_sharing(self, copy, now);
}
