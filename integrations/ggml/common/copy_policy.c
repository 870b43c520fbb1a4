#include "copy_policy.h"

/* The kind of stores also changes how fast the card fetches the bytes. So a sample counts the short
 * pauses in which the caller waits for the card, but not the long ones between prompts. */
void policy_resume(copy_policy *self, double now) {
    const double longest_pause = 2e-3;
    if (self->sample.counted_until < now - longest_pause)
        self->sample.counted_until = now - longest_pause;
}

/* Streaming stores are much faster on some hosts, and slower on those whose caches keep the pinned
 * memory. So copies are timed in samples of equal bytes. Now and then one sample tries the kind not
 * in use, which stays if it beats the sample before. */
static void judge_stores(copy_policy *self, uint64_t bytes, double seconds) {
    enum { SAMPLE_BYTES = 512 << 20, SAMPLES_BETWEEN_TRIALS = 32 };
    self->sample.bytes += bytes;
    self->sample.seconds += seconds;
    if (self->sample.bytes < SAMPLE_BYTES) return;
    double cost = self->sample.seconds / (double)self->sample.bytes;
    uint64_t ended = self->sample.number++ % SAMPLES_BETWEEN_TRIALS;
    bool trial_starts = ended == 0;
    bool trial_has_lost = ended == 1 && cost > self->sample.cost_before_trial;
    if (trial_starts) self->sample.cost_before_trial = cost;
    if (trial_starts || trial_has_lost) self->is_streaming = !self->is_streaming;
    self->sample.bytes = 0, self->sample.seconds = 0;
}

/* When every core has other work, a helper often loses its core in the middle of a piece, and the
 * caller waits for a whole time slice. If that costs more than the helpers save, the caller works
 * alone for a while, and for longer each time that sharing loses again. */
static void judge_sharing(copy_policy *self, const copy_cost *copy, double now) {
    const double window = 10e-3, longest_backoff = 1;
    copy_cost *sum = &self->recent;
    sum->bytes += copy->bytes, sum->own_bytes += copy->own_bytes;
    sum->own_seconds += copy->own_seconds, sum->overhead += copy->overhead;
    if (sum->own_seconds + sum->overhead < window) return;
    /* The helpers have saved the time that their bytes would take at the caller's own speed. */
    double helpers_bytes = (double)(sum->bytes - sum->own_bytes);
    if (sum->overhead * (double)sum->own_bytes > sum->own_seconds * helpers_bytes) {
        double longer = 4 * self->backoff + window;
        self->backoff = longer < longest_backoff ? longer : longest_backoff;
        self->alone_until = now + self->backoff;
    } else {
        self->backoff = 0;
    }
    *sum = (copy_cost){0};
}

void policy_count(copy_policy *self, const copy_cost *copy, bool was_streaming, double now) {
    double elapsed = now - self->sample.counted_until;
    self->sample.counted_until = now;
    if (was_streaming == self->is_streaming) judge_stores(self, copy->bytes, elapsed);
    judge_sharing(self, copy, now);
}
