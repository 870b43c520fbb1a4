/* Metal's failures become the library's statuses, and leave nothing behind. */
#include "support/fixture.h"

#include <dlfcn.h>
#include <stdlib.h>

enum { SIZE = 32 };

/* The emulator's kernels need ASan's runtime. */
static fixture *open_emulated(void **state, const char *limits) {
#if defined(EMULATOR) && defined(__SANITIZE_ADDRESS__)
    if (!__builtin_cpu_supports("avx2")) skip();
    assert_non_null(dlopen(EMULATOR, RTLD_NOW | RTLD_GLOBAL));
#else
    skip();
#endif
    unsetenv("PACKMUL_EMULATOR_COMMAND_ERROR");
    return fixture_open(state, limits);
}

static pm_product small_product(fixture *f) {
    fixture_rows rows = fixture_random_rows(f, "q4_0", SIZE, SIZE, 1, 1);
    return (pm_product){.struct_size = sizeof(pm_product),
                        .weight = fixture_weight(f, &rows.desc, &rows.source, NULL),
                        .x.buffer = fixture_buffer(f, rows.values, SIZE * sizeof(float)),
                        .y.buffer = fixture_buffer(f, NULL, SIZE * sizeof(float)),
                        .n = 1,
                        .route = "vector_r16_t1_w128"};
}

static void each_error_of_a_command_buffer_has_its_status(void **state) {
    static const struct {
        const char *code; /* MTLCommandBufferError */
        pm_status status;
    } errors[] = {{"1", PM_ERROR_DRIVER},      {"2", PM_ERROR_DEVICE_LOST},
                  {"3", PM_ERROR_DEVICE_LOST}, {"4", PM_ERROR_DEVICE_LOST},
                  {"7", PM_ERROR_DRIVER},      {"8", PM_ERROR_DEVICE_MEMORY},
                  {"11", PM_ERROR_DEVICE_LOST}};
    for (size_t i = 0; i < sizeof errors / sizeof *errors; i++) {
        fixture *f = open_emulated(state, NULL);
        pm_product product = small_product(f);
        setenv("PACKMUL_EMULATOR_COMMAND_ERROR", errors[i].code, 1);
        ASSERT_FAILS(f, pm_multiply(f->context, &product, &f->error), errors[i].status,
                     "Metal could not run a command buffer: Execution was aborted");
        unsetenv("PACKMUL_EMULATOR_COMMAND_ERROR");
        assert_int_equal(pm_multiply(f->context, &product, NULL),
                         errors[i].status == PM_ERROR_DEVICE_LOST ? PM_ERROR_DEVICE_LOST : PM_OK);
    }
}

static void a_refused_buffer_is_out_of_device_memory(void **state) {
    fixture *f = open_emulated(state, NULL);
    pm_buffer *buffer;
    setenv("PACKMUL_EMULATOR_MEMORY", "1000", 1);
    pm_status status = pm_buffer_create(f->context, 4096, &buffer, &f->error);
    unsetenv("PACKMUL_EMULATOR_MEMORY");
    ASSERT_FAILS(f, status, PM_ERROR_DEVICE_MEMORY, "Metal could not allocate");
}

/* The third command buffer is refused, which only the second recording gets as far as. */
static void a_recording_is_one_command_buffer_unless_it_is_long(void **state) {
    const char *const limits[] = {NULL, "submit=1"};
    for (size_t i = 0; i < 2; i++) {
        fixture *f = open_emulated(state, limits[i]);
        pm_product product = small_product(f);
        pm_recording *recording = fixture_recording(f);
        for (size_t j = 0; j < 100; j++)
            ASSERT_OK(f, pm_record_product(recording, &product, &f->error));
        setenv("PACKMUL_EMULATOR_REFUSED_COMMANDS", "3", 1);
        pm_status status = pm_recording_submit(recording, &f->error);
        unsetenv("PACKMUL_EMULATOR_REFUSED_COMMANDS");
        if (limits[i])
            ASSERT_FAILS(f, status, PM_ERROR_DRIVER, "could not create a command buffer");
        else
            ASSERT_OK(f, status);
        fixture_run(f, recording);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_DEVICE(each_error_of_a_command_buffer_has_its_status, "metal"),
        ON_DEVICE(a_refused_buffer_is_out_of_device_memory, "metal"),
        ON_DEVICE(a_recording_is_one_command_buffer_unless_it_is_long, "metal"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
