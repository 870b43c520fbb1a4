/* Each call of the emulated CUDA driver, and each host allocation beside it, fails in turn. The
 * emulator ends the process if anything is left in a context that is destroyed. */
#include "life.h"
#include "process.h"

#include "backends/cuda/driver.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { UNKNOWN_ERROR = 999 };

static void set_emulator(const char *name, size_t value) {
    char text[24];
    snprintf(text, sizeof text, "%zu", value);
    setenv(name, text, true);
}

/* With 0, none does. */
static void fail_call(size_t number) { set_emulator("PACKMUL_EMULATOR_FAIL_CALL", number); }

/* A short recording is launched directly at first, and then as a graph. */
static pm_status run_again(life *self) {
    pm_status status = clear_output(self);
    if (status == PM_OK) status = submit(self);
    return status == PM_OK ? wait_for_recording(self) : status;
}

static const step LIFE[] = {open_context,
                            OPERANDS,
                            rewrite_rows,
                            create_recording,
                            record_plain_and_gated,
                            submit,
                            wait_for_recording,
                            read_gated,
                            run_again,
                            read_product,
                            read_gated,
                            NULL};

/* A self-check that the driver refuses is only logged. */
static bool was_logged;

static void watch_log(void *user, pm_log_level level, const char *message) {
    (void)user, (void)level;
    was_logged |= strstr(message, "self-check") && strstr(message, "(error 999)");
}

/* Returns whether the error was told. The life must then go on, unless its device is lost. */
static bool live_with_error(life *self, size_t number, pm_status expected) {
    bool failed = false;
    was_logged = false;
    fail_call(number);
    for (const step *next = LIFE; *next; next++) {
        pm_status status = (*next)(self);
        if (status == PM_OK) continue;
        fail_call(0);
        /* A driver that does not start is a missing one. */
        bool is_missing = strstr(self->error.message, "does not start");
        if (failed || status != (is_missing ? PM_ERROR_NO_DEVICE : expected))
            fail_msg("call %zu: %s, \"%s\"", number, pm_status_name(status), self->error.message);
        failed = true;
        if (status == PM_ERROR_DEVICE_LOST) {
            if (self->context) assert_int_equal((*next)(self), PM_ERROR_DEVICE_LOST);
            break;
        }
        next--;
    }
    life_end(self);
    return failed || was_logged;
}

static void sweep_driver(void **state, int error, pm_status expected) {
    fixture *f = fixture_open(state, NULL);
    pm_cu_driver driver;
    ASSERT_OK(f, pm_cu_driver_open(&driver, &f->error));
    life *self = life_make(f);
    self->options.log = watch_log;
    pm_context_release(f->context);
    f->context = NULL;
    set_emulator("PACKMUL_EMULATOR_FAIL_ERROR", (size_t)error);
    set_emulator("PACKMUL_EMULATOR_STICKY", expected == PM_ERROR_DEVICE_LOST);
    size_t number = 1;
    while (live_with_error(self, number, expected)) number++;
    /* The last life had no fault only because it ended before that call. */
    assert_int_equal(driver.Init(0), error);
    fail_call(0);
    print_message("%zu calls\n", number - 1);
}

static void running_out_of_memory(void **state) {
    sweep_driver(state, PM_CUDA_ERROR_OUT_OF_MEMORY, PM_ERROR_DEVICE_MEMORY);
}

static void a_sticky_error(void **state) {
    sweep_driver(state, PM_CUDA_ERROR_ILLEGAL_ADDRESS, PM_ERROR_DEVICE_LOST);
}

static void any_other_error_in_a_profile(void **state) {
    setenv("PACKMUL_PROFILE", "1", true);
    sweep_driver(state, UNKNOWN_ERROR, PM_ERROR_DRIVER);
}

static void host_memory(void **state) {
    sweep plan = {LIFE, {.site = HEAP_FAULT}, HEAP_OWN_CODE, {PM_ERROR_HOST_MEMORY}, "memory",
                  true};
    assert_true(life_sweep(life_make(fixture_open(state, NULL)), plan) > 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {ON_CUDA(running_out_of_memory), ON_CUDA(a_sticky_error),
                                       ON_CUDA(host_memory), ON_CUDA(any_other_error_in_a_profile)};
    fixture_emulate_cuda();
    return cmocka_run_group_tests(tests, scratch_setup, scratch_teardown);
}
