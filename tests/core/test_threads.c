/* The number of threads, the parallel-for, and handles shared among threads. */
#include "core/settings.h"
#include "scenario.h"

#include <ftw.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static void count_call(void *calls, size_t index) { ((atomic_int *)calls)[index]++; }

static void each_task_runs_once(void **state) {
    (void)state;
    enum { TASKS = 1000 };
    for (size_t threads = 1; threads <= 4; threads++) {
        static atomic_int calls[TASKS + 1];
        pm_parallel_for(&(pm_settings){.threads = threads}, TASKS, count_call, calls);
        for (size_t i = 0; i <= TASKS; i++) assert_int_equal(calls[i], i < TASKS ? threads : 0);
    }
}

static void run_backwards(void *tasks, size_t count, void (*task)(void *, size_t), void *argument) {
    *(size_t *)tasks += count;
    while (count-- > 0) task(argument, count);
}

static void the_callers_parallel_for_packs_and_multiplies(void **state) {
    fixture *f = *state;
    size_t tasks = 0;
    f->options.parallel_for = run_backwards;
    f->options.parallel_for_user = &tasks;
    staged run =
        scenario_stage(fixture_open(state, NULL), (scenario){"q4_0", .m = 200, .n = 8, .k = 512});
    size_t packing = tasks;
    ASSERT_OK(f, pm_multiply(f->context, &run.product, &f->error));
    scenario_verify(f, &run);
    assert_true(packing > 0 && tasks > packing);
}

/* An engine may write from within its pool, which need not be reentrant. */
static void transfers_leave_the_callers_parallel_for_alone(void **state) {
    enum { SIZE = 9 << 20 };
    fixture *f = *state;
    size_t tasks = 0;
    f->options.parallel_for = run_backwards;
    f->options.parallel_for_user = &tasks;
    uint8_t *bytes = fixture_alloc(fixture_open(state, NULL), SIZE);
    bytes[SIZE - 1] = 7;
    const uint8_t *back = fixture_read(f, fixture_buffer(f, bytes, SIZE));
    assert_int_equal(back[SIZE - 1], 7);
    assert_int_equal(tasks, 0);
}

static void the_default_follows_the_affinity_mask(void **state) {
    (void)state;
#ifdef __linux__
    cpu_set_t before, one;
    assert_int_equal(sched_getaffinity(0, sizeof before, &before), 0);
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    size_t cores = pm_usable_cores();
    sched_setaffinity(0, sizeof before, &before);
    assert_int_equal(cores, 1);
#else
    skip();
#endif
}

/* NULL `text` makes a folder. Returns the path, until the next call. */
static const char *put(const char *root, const char *name, const char *text) {
    static char path[256];
    snprintf(path, sizeof path, "%s/%s", root, name);
    if (!text) {
        assert_int_equal(mkdir(path, 0700), 0);
        return path;
    }
    FILE *file = fopen(path, "w");
    assert_true(file && fputs(text, file) >= 0 && fclose(file) == 0);
    return path;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static void the_tightest_quota_counts(void **state) {
    (void)state;
    char root[] = "/tmp/packmul-cgroup-XXXXXX";
    assert_non_null(mkdtemp(root));
    put(root, "pod", NULL);
    put(root, "pod/job", NULL);
    put(root, "cpu", NULL);
    put(root, "cpu/old", NULL);
    put(root, "cpu.max", "max 100000\n");
    put(root, "pod/cpu.max", "250000 100000\n");
    put(root, "pod/job/cpu.max", "800000 100000\n");
    put(root, "cpu/cpu.cfs_quota_us", "-1\n");
    put(root, "cpu/old/cpu.cfs_quota_us", "200000\n");
    put(root, "cpu/old/cpu.cfs_period_us", "50000\n");
    assert_int_equal(pm_cgroup_cores(put(root, "self", "0::/pod/job\n"), root), 3);
    assert_int_equal(pm_cgroup_cores(put(root, "self", "0::/\n"), root), SIZE_MAX);
    assert_int_equal(pm_cgroup_cores(put(root, "self", "5:io:/\n4:cpuacct,cpu:/old\n"), root), 4);
    assert_int_equal(pm_cgroup_cores(put(root, "self", "junk\n3:cpuset:/old\n"), root), SIZE_MAX);
    assert_int_equal(nftw(root, remove_entry, 4, FTW_DEPTH | FTW_PHYS), 0);
    assert_int_equal(pm_cgroup_cores(root, root), SIZE_MAX);
}

typedef struct worker {
    pthread_t thread;
    pm_context *context;
    staged run;
    pm_status status;
} worker;

static void *multiply_often(void *argument) {
    worker *self = argument;
    for (int i = 0; i < 20 && self->status == PM_OK; i++)
        self->status = pm_multiply(self->context, &self->run.product, NULL);
    return NULL;
}

static void threads_share_a_context_and_a_weight(void **state) {
    fixture *f = fixture_open(state, NULL);
    worker workers[4];
    for (size_t i = 0; i < PM_COUNT(workers); i++) {
        /* The same seed gives the same weight for every n. */
        workers[i] =
            (worker){.context = f->context,
                     .run = scenario_stage(f, (scenario){"q4_0", .m = 50, .n = 1 + i, .k = 64})};
        workers[i].run.product.weight = workers[0].run.product.weight;
    }
    for (worker *each = workers; each < workers + PM_COUNT(workers); each++)
        assert_int_equal(pthread_create(&each->thread, NULL, multiply_often, each), 0);
    for (size_t i = 0; i < PM_COUNT(workers); i++) pthread_join(workers[i].thread, NULL);
    for (size_t i = 0; i < PM_COUNT(workers); i++) {
        assert_int_equal(workers[i].status, PM_OK);
        scenario_verify(f, &workers[i].run);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_task_runs_once),
        ON_CPU(the_callers_parallel_for_packs_and_multiplies),
        ON_GPU(transfers_leave_the_callers_parallel_for_alone),
        cmocka_unit_test(the_default_follows_the_affinity_mask),
        cmocka_unit_test(the_tightest_quota_counts),
        ON_CPU(threads_share_a_context_and_a_weight),
        ON_GPU(threads_share_a_context_and_a_weight),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
