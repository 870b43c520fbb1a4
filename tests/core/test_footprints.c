/* The overlap tests, against marking every byte. */
#include "runtime/footprint.h"
#include "support/fixture.h"

enum { BYTES = 1024, TRIALS = 20000 };

static pm_footprint random_footprint(uint64_t *seed) {
    pm_footprint made = {.name = "view"};
    made.start = fixture_random(seed, 100);
    made.run = 1 + fixture_random(seed, 6);
    for (size_t axis = 0; axis < PM_FOOTPRINT_AXES; axis++) {
        made.counts[axis] = 1 + fixture_random(seed, 4);
        made.strides[axis] = fixture_random(seed, 16) * (1 + fixture_random(seed, 5));
    }
    return made;
}

static void mark(const pm_footprint *view, uint8_t *marks) {
    const uint64_t *counts = view->counts, *strides = view->strides;
    for (uint64_t i = 0; i < counts[0] * counts[1] * counts[2]; i++) {
        uint64_t start = view->start + i % counts[0] * strides[0] +
                         i / counts[0] % counts[1] * strides[1] +
                         i / counts[0] / counts[1] * strides[2];
        for (uint64_t at = start; at < start + view->run; at++) marks[at]++;
    }
}

static void small_views_are_judged_exactly(void **state) {
    (void)state;
    size_t pairs = 0, selves = 0;
    for (uint64_t seed = 1, trial = 0; trial < TRIALS; trial++) {
        pm_footprint a = random_footprint(&seed), b = random_footprint(&seed);
        uint8_t in_a[BYTES] = {0}, in_b[BYTES] = {0};
        mark(&a, in_a);
        mark(&b, in_b);
        bool shared = false, twice = false;
        for (size_t at = 0; at < BYTES; at++) {
            shared |= in_a[at] && in_b[at];
            twice |= in_a[at] > 1;
        }
        assert_int_equal(pm_footprints_overlap(&a, &b), shared);
        assert_int_equal(pm_footprint_overlaps_itself(&a), twice);
        pairs += shared;
        selves += twice;
    }
    assert_in_range(pairs, TRIALS / 10, TRIALS * 9 / 10);
    assert_in_range(selves, TRIALS / 10, TRIALS * 9 / 10);
}

static void huge_interleaved_views_are_told_apart(void **state) {
    (void)state;
    const uint64_t rows = INT32_MAX, row = 6144;
    pm_footprint q = {"q", NULL, 0, 4096, {rows, 1000, 1}, {row, row * rows, 0}, 0}, k = q;
    k.start = 4096;
    k.run = 1024;
    assert_false(pm_footprints_overlap(&q, &k));
    assert_false(pm_footprint_overlaps_itself(&q));
    k.start--;
    assert_true(pm_footprints_overlap(&q, &k));
    k.space = &k;
    assert_false(pm_footprints_overlap(&q, &k));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(small_views_are_judged_exactly),
        cmocka_unit_test(huge_interleaved_views_are_told_apart),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
