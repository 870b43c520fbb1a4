/* The named temporary file, which is used where a file system has no nameless ones. */
#include <fcntl.h>
#undef O_TMPFILE
#include "../../cli/base/output.c" /* NOLINT(bugprone-suspicious-include) */

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <cmocka.h>

static char folder[32], target[64];

static int make_folder(void **state) {
    (void)state;
    snprintf(folder, sizeof folder, "/tmp/packmul-XXXXXX");
    if (!mkdtemp(folder)) return 1;
    snprintf(target, sizeof target, "%s/y.npy", folder);
    return 0;
}

/* Fails if anything was left behind. */
static int remove_folder(void **state) {
    (void)state;
    return rmdir(folder);
}

static void renaming_leaves_only_the_target(void **state) {
    (void)state;
    int descriptor = temporary_create(target, 0600);
    assert_int_equal(write(descriptor, "abc", 3), 3);
    struct stat file;
    assert_int_not_equal(stat(target, &file), 0);
    assert_true(temporary_rename(descriptor, target));
    temporary_remove();
    close(descriptor);
    assert_int_equal(stat(target, &file), 0);
    assert_int_equal(file.st_size, 3);
    unlink(target);
}

static void removing_leaves_nothing(void **state) {
    (void)state;
    assert_int_equal(close(temporary_create(target, 0600)), 0);
    assert_int_equal(access(temporary_path, F_OK), 0);
    temporary_remove();
}

static void a_signal_leaves_nothing(void **state) {
    (void)state;
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        pid_t child = fork();
        assert_true(child >= 0);
        if (child == 0) {
            signal(numbers[i], SIG_DFL);
            if (temporary_create(target, 0600) >= 0) raise(numbers[i]);
            _exit(1);
        }
        int status;
        assert_int_equal(waitpid(child, &status, 0), child);
        assert_true(WIFSIGNALED(status) && WTERMSIG(status) == numbers[i]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(renaming_leaves_only_the_target, make_folder,
                                        remove_folder),
        cmocka_unit_test_setup_teardown(removing_leaves_nothing, make_folder, remove_folder),
        cmocka_unit_test_setup_teardown(a_signal_leaves_nothing, make_folder, remove_folder),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
