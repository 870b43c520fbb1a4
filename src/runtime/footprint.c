#include "runtime/footprint.h"

#include "core/numbers.h"

/* Nested views, however they interleave, take a few steps an axis. */
enum { MOST_STEPS = 1 << 20 };

/* The sums of c[i] * stride[i], for c[i] from 0 to most[i], with strides in falling order. */
typedef struct sums {
    uint64_t stride[2 * PM_FOOTPRINT_AXES], most[2 * PM_FOOTPRINT_AXES];
    size_t count;
    uint64_t steps;
} sums;

static void add_term(sums *terms, uint64_t stride, uint64_t most) {
    if (stride == 0 || most == 0) return;
    size_t at = 0;
    while (at < terms->count && terms->stride[at] > stride) at++;
    if (at < terms->count && terms->stride[at] == stride) {
        terms->most[at] += most;
        return;
    }
    for (size_t i = terms->count++; i > at; i--) {
        terms->stride[i] = terms->stride[i - 1];
        terms->most[i] = terms->most[i - 1];
    }
    terms->stride[at] = stride;
    terms->most[at] = most;
}

/* Whether the terms from `first` on, whose largest sum is `reach`, have one from low to high. */
static bool has_sum(sums *terms, size_t first, uint64_t reach, uint64_t low, uint64_t high) {
    if (low == 0) return true;
    if (first == terms->count) return false;
    uint64_t stride = terms->stride[first], rest = reach - stride * terms->most[first];
    uint64_t last = pm_min(terms->most[first], high / stride);
    for (uint64_t c = low > rest ? pm_divide_up(low - rest, stride) : 0; c <= last; c++) {
        uint64_t taken = c * stride;
        if (++terms->steps > MOST_STEPS ||
            has_sum(terms, first + 1, rest, low - pm_min(low, taken), high - taken))
            return true;
    }
    return false;
}

/* From the first run's start to the last one's. */
static uint64_t span(const pm_footprint *footprint) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < PM_FOOTPRINT_AXES; i++)
        bytes += (footprint->counts[i] - 1) * footprint->strides[i];
    return bytes;
}

uint64_t pm_footprint_bytes(const pm_footprint *footprint) {
    return span(footprint) + footprint->run;
}

bool pm_footprints_overlap(const pm_footprint *a, const pm_footprint *b) {
    if (!a->name || !b->name || a->space != b->space) return false;
    uint64_t a_end = a->start + pm_footprint_bytes(a), b_end = b->start + pm_footprint_bytes(b);
    if (a_end <= b->start || b_end <= a->start) return false;
    /* With a's runs counted up from its first and b's down from its last, two of them meet if the
     * steps of both together cover the distance between those, give or take the runs' lengths. */
    sums terms = {0};
    for (size_t i = 0; i < PM_FOOTPRINT_AXES; i++) {
        add_term(&terms, a->strides[i], a->counts[i] - 1);
        add_term(&terms, b->strides[i], b->counts[i] - 1);
    }
    uint64_t high = b_end - 1 - a->start, slack = a->run - 1 + b->run - 1;
    return has_sum(&terms, 0, span(a) + span(b), high - pm_min(high, slack), high);
}

/* Two runs differ along some last axis, and can both be moved until one has index 0 there. */
bool pm_footprint_overlaps_itself(const pm_footprint *footprint) {
    pm_footprint first = *footprint;
    for (size_t axis = PM_FOOTPRINT_AXES; axis-- > 0;) {
        if (first.counts[axis] == 1) continue;
        pm_footprint others = first;
        others.start += others.strides[axis];
        others.counts[axis]--;
        first.counts[axis] = 1;
        if (pm_footprints_overlap(&first, &others)) return true;
    }
    return false;
}

bool pm_footprints_equal(const pm_footprint *a, const pm_footprint *b) {
    for (size_t i = 0; i < PM_FOOTPRINT_AXES; i++) {
        if (a->counts[i] != b->counts[i] || (a->counts[i] > 1 && a->strides[i] != b->strides[i]))
            return false;
    }
    return a->space == b->space && a->start == b->start && a->run == b->run;
}
