/* The plug-in's choices for its copies into pinned memory, on simulated hosts and their clock. */
#include "common/copy_policy.h"
#include "support/fixture.h"

enum { COPY_BYTES = 4 << 20, THREADS = 8 };

typedef struct host {
    double plain, streaming; /* bytes a second, for one thread */
    double stall;            /* seconds that the caller waits for each shared copy's last piece */
} host;

typedef struct simulation {
    copy_policy policy;
    double now;
} simulation;

/* Gives the bytes a second. */
static double copy_for(simulation *self, host on, double seconds) {
    double start = self->now, bytes = 0;
    while (self->now < start + seconds) {
        bool is_streaming = self->policy.is_streaming;
        double alone = COPY_BYTES / (is_streaming ? on.streaming : on.plain);
        bytes += COPY_BYTES;
        if (self->now < self->policy.alone_until) {
            self->now += alone;
            continue;
        }
        policy_resume(&self->policy, self->now);
        copy_cost cost = {COPY_BYTES, COPY_BYTES / THREADS, alone / THREADS, on.stall};
        self->now += cost.own_seconds + cost.overhead;
        policy_count(&self->policy, &cost, is_streaming, self->now);
    }
    return bytes / (self->now - start);
}

static const host idle = {5e9, 5e9, 0}, busy = {5e9, 5e9, 4e-3};

static void the_faster_stores_are_followed(void **state) {
    (void)state;
    const host hosts[] = {{3e9, 5e9, 0}, {5e9, 3e9, 0}, {3e9, 5e9, 0}};
    simulation run = {0};
    for (size_t i = 0; i < COUNT(hosts); i++)
        assert_true(copy_for(&run, hosts[i], 20) > 0.95 * THREADS * 5e9);
}

static void a_pause_between_prompts_is_not_blamed_on_the_stores(void **state) {
    (void)state;
    simulation run = {0};
    const host on = {2e9, 5e9, 0};
    for (int i = 0; i < 1000 && !run.policy.is_streaming; i++) copy_for(&run, on, 1e-4);
    /* The pause falls into the first trial of the faster kind. */
    run.now += 1;
    assert_true(copy_for(&run, on, 0.3) > 0.95 * THREADS * 5e9);
}

/* Sharing would take five times as long. */
static void a_busy_host_is_as_fast_as_one_thread(void **state) {
    (void)state;
    simulation run = {0};
    assert_true(copy_for(&run, busy, 10) > 0.97 * 5e9);
}

static void the_helpers_return_a_second_after_the_other_work_ends(void **state) {
    (void)state;
    simulation run = {0};
    copy_for(&run, busy, 60);
    copy_for(&run, idle, 1);
    assert_true(copy_for(&run, idle, 1) > 0.99 * THREADS * 5e9);
}

static void rare_stalls_cost_little(void **state) {
    (void)state;
    simulation run = {0};
    for (int i = 0; i < 10; i++) {
        copy_for(&run, (host){5e9, 5e9, 0.1}, 0.1);
        assert_true(copy_for(&run, idle, 1) > 0.98 * THREADS * 5e9);
    }
}

/* The waits are as long as on the busy host, but the caller would have to read the disk too. */
static void a_slow_disk_keeps_the_helpers(void **state) {
    (void)state;
    simulation run = {0};
    assert_true(copy_for(&run, (host){2e8, 2e8, busy.stall}, 10) > 3 * 2e8);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_faster_stores_are_followed),
        cmocka_unit_test(a_pause_between_prompts_is_not_blamed_on_the_stores),
        cmocka_unit_test(a_busy_host_is_as_fast_as_one_thread),
        cmocka_unit_test(the_helpers_return_a_second_after_the_other_work_ends),
        cmocka_unit_test(rare_stalls_cost_little),
        cmocka_unit_test(a_slow_disk_keeps_the_helpers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
