/* A full disk, and a kill, at each step of saving plans. tests/cli has the command's outputs. */
#include "disk.h"
#include "life.h"
#include "plans.h"
#include "process.h"

#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { OLD = 5, NEW = 7, STEPS_OF_SAVING = 3 };
enum { CACHE_FILES = 2 }; /* the plans and their lock */

static scratch_path cache;
static const char *text;

static pm_status import_text(life *self) {
    return pm_plans_import(self->context, text, PM_IMPORT_ANY_DEVICE, NULL, &self->error);
}

static const step IMPORT[] = {open_context, import_text, NULL};

static life *life_with_old_plans(void **state) {
    life *self = life_make(fixture_open(state, NULL));
    cache = scratch("cache");
    remove_tree(cache.text);
    self->options.cache = cache.text;
    text = plans_text(self->f, 1, OLD);
    life_live(self, IMPORT);
    text = plans_text(self->f, 100, NEW);
    return self;
}

static void assert_next_save_works(life *self) {
    life_live(self, IMPORT);
    assert_int_equal(count_saved_plans(&self->options), OLD + NEW);
    assert_int_equal(count_entries(cache.text), CACHE_FILES);
}

/* The context uses the new plans all the same. */
static void assert_only_warned(life *self, const char *cause) {
    assert_int_equal(self->warnings, 1);
    assert_non_null(strstr(self->warning, cache.text));
    assert_non_null(strstr(self->warning, cause));
    char *in_use;
    assert_int_equal(pm_plans_export(self->context, &in_use, NULL), PM_OK);
    assert_int_equal(count_plans(in_use), OLD + NEW);
    pm_text_release(in_use);
    life_end(self);
    assert_int_equal(count_saved_plans(&self->options), OLD);
    assert_int_equal(count_entries(cache.text), CACHE_FILES);
}

static void a_full_disk_keeps_the_old_plans(void **state) {
    life *self = life_with_old_plans(state);
    size_t descriptors = count_descriptors();
    for (size_t i = 0; i < STEPS_OF_SAVING; i++) {
        fault_plan((fault){DISK_FAULT, i, true});
        pm_status status = life_run(self, IMPORT);
        fault_end();
        assert_int_equal(status, PM_OK);
        assert_only_warned(self, "No space left on device");
    }
    assert_int_equal(count_descriptors(), descriptors);
    assert_next_save_works(self);
}

static void a_limit_on_file_sizes_raises_no_signal(void **state) {
    life *self = life_with_old_plans(state);
    struct rlimit usual;
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &usual), 0);
    signal(SIGXFSZ, SIG_DFL);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){100, usual.rlim_max}), 0);
    pm_status status = life_run(self, IMPORT);
    setrlimit(RLIMIT_FSIZE, &usual);
    assert_int_equal(status, PM_OK);
    assert_only_warned(self, "File too large");
}

static void a_kill_keeps_the_old_plans(void **state) {
    life *self = life_with_old_plans(state);
    for (size_t i = 0; i < STEPS_OF_SAVING; i++) {
        pid_t child = fork();
        if (child == 0) {
            disk_faults_kill = true;
            fault_plan((fault){DISK_FAULT, i, false});
            _exit(life_run(self, IMPORT));
        }
        int ending;
        assert_int_equal(waitpid(child, &ending, 0), child);
        assert_true(WIFSIGNALED(ending) && WTERMSIG(ending) == SIGKILL);
        assert_int_equal(count_saved_plans(&self->options), OLD);
        assert_int_equal(self->warnings, 0);
    }
    assert_next_save_works(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_CPU(a_full_disk_keeps_the_old_plans),
        ON_CPU(a_limit_on_file_sizes_raises_no_signal),
        ON_CPU(a_kill_keeps_the_old_plans),
    };
    return cmocka_run_group_tests(tests, scratch_setup, scratch_teardown);
}
