#include "support/fixture.h"

#include "formats/format.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct fixture_possession {
    struct fixture_possession *next;
    void *memory;
    void (*release)(void *memory);
    pm_buffer *buffer;
    pm_weight *weight;
    pm_recording *recording;
} possession;

static possession *new_possession(fixture *f) {
    possession *item = calloc(1, sizeof *item);
    if (!item) abort();
    item->next = f->possessions;
    f->possessions = item;
    return item;
}

void fixture_clear(fixture *f) {
    while (f->possessions) {
        possession *item = f->possessions;
        f->possessions = item->next;
        pm_recording_release(item->recording);
        pm_weight_release(item->weight);
        pm_buffer_release(item->buffer);
        if (item->release) item->release(item->memory);
        free(item->memory);
        free(item);
    }
}

/* It may run on any thread, from which cmocka cannot fail a test. */
static void receive_log(void *user, pm_log_level level, const char *message) {
    fixture *f = user;
    if (level <= PM_LOG_WARNING) fprintf(stderr, "packmul: %s\n", message);
    if (level == PM_LOG_ERROR) f->logged_errors++;
    if (level == PM_LOG_DEBUG && pthread_equal(pthread_self(), f->thread))
        snprintf(f->debug_message, sizeof f->debug_message, "%s", message);
}

char *fixture_gpu(void) {
    char *name = getenv("PACKMUL_TEST_GPU");
    return name ? name : "vulkan";
}

/* The loader gives a library that is loaded already to whoever asks for it by name. */
void fixture_emulate_cuda(void) {
    const char *const libraries[] = {"driver/libcuda.so.1", "nvrtc/libnvrtc.so.13"};
    const char *build = getenv("PACKMUL_BUILD_DIR");
    for (size_t i = 0; i < sizeof libraries / sizeof *libraries && build; i++) {
        char path[4096];
        snprintf(path, sizeof path, "%s/tests/cuda/%s", build, libraries[i]);
        if (!dlopen(path, RTLD_NOW)) print_message("%s\n", dlerror());
    }
    unsetenv("PACKMUL_NVRTC");
}

/* A pattern such as "* on the GPU" picks some of a program's tests, or leaves them out. */
__attribute__((constructor)) static void filter_tests(void) {
    cmocka_set_test_filter(getenv("PACKMUL_TEST_FILTER"));
    cmocka_set_skip_filter(getenv("PACKMUL_TEST_LEAVE_OUT"));
}

int fixture_setup(void **state) {
    fixture *f = calloc(1, sizeof *f);
    if (!f) return -1;
    f->options = (pm_context_options){
        .struct_size = sizeof f->options, .device = *state, .log = receive_log, .log_user = f};
    f->thread = pthread_self();
    *state = f;
    return 0;
}

static void close_context(fixture *f) {
    fixture_clear(f);
    pm_context_release(f->context);
    f->context = NULL;
}

int fixture_teardown(void **state) {
    fixture *f = *state;
    close_context(f);
    int errors = f->logged_errors;
    free(f);
    if (errors) print_error("the library logged %d errors\n", errors);
    return errors ? -1 : 0;
}

fixture *fixture_open(void **state, const char *limits) {
    fixture *f = *state;
    close_context(f);
    f->options.limits = limits;
    pm_status status = pm_context_open(&f->options, &f->context, &f->error);
    if (status == PM_ERROR_NO_DEVICE && !getenv("PACKMUL_TEST_REQUIRE_VULKAN")) {
        print_message("%s\n", f->error.message);
        skip();
    }
    ASSERT_OK(f, status);
    if (f->opened) f->opened(f->context);
    return f;
}

void fixture_expect(fixture *f, pm_status actual, pm_status expected, const char *words,
                    const char *file, int line) {
    pm_error error = f->error;
    f->error = (pm_error){0};
    if (actual == expected &&
        (actual == PM_OK || (error.status == actual && strstr(error.message, words))))
        return;
    print_error("expected %s \"%s\", got %s \"%s\"\n", pm_status_name(expected), words,
                pm_status_name(actual), actual == PM_OK ? "" : error.message);
    _fail(file, line);
    abort(); /* not reached, which cmocka does not declare */
}

void *fixture_alloc(fixture *f, size_t size) {
    void *memory = new_possession(f)->memory = calloc(size ? size : 1, 1);
    if (!memory) abort();
    return memory;
}

void *fixture_object(fixture *f, size_t size, void (*release)(void *object)) {
    void *object = fixture_alloc(f, size);
    f->possessions->release = release;
    return object;
}

pm_buffer *fixture_buffer(fixture *f, const void *data, size_t size) {
    possession *item = new_possession(f);
    ASSERT_OK(f, pm_buffer_create(f->context, size, &item->buffer, &f->error));
    if (data) ASSERT_OK(f, pm_buffer_write(item->buffer, 0, data, size, &f->error));
    return item->buffer;
}

void *fixture_read(fixture *f, const pm_buffer *buffer) {
    void *bytes = fixture_alloc(f, pm_buffer_size(buffer));
    ASSERT_OK(f, pm_buffer_read(buffer, 0, bytes, pm_buffer_size(buffer), &f->error));
    return bytes;
}

pm_recording *fixture_recording(fixture *f) {
    possession *item = new_possession(f);
    ASSERT_OK(f, pm_recording_create(f->context, &item->recording, &f->error));
    return item->recording;
}

void fixture_run(fixture *f, pm_recording *recording) {
    ASSERT_OK(f, pm_recording_submit(recording, &f->error));
    ASSERT_OK(f, pm_recording_wait(recording, NULL, &f->error));
}

fixture_rows fixture_random_rows(fixture *f, const char *format, uint64_t m, uint64_t k,
                                 uint64_t count, uint64_t seed) {
    fixture_rows rows = {
        .desc = {sizeof rows.desc, .format = format, .m = m, .k = k, .count = count},
        .target = PM_INIT(pm_target)};
    pm_target *target = &rows.target;
    ASSERT_OK(f, pm_source_sizes(&rows.desc, target, &f->error));
    target->data = fixture_alloc(f, target->data_size);
    if (target->scales_size) target->scales = fixture_alloc(f, target->scales_size);
    if (target->offsets_size) target->offsets = fixture_alloc(f, target->offsets_size);
    ASSERT_OK(f, pm_randomize(&rows.desc, seed, 0.1, target, &f->error));
    rows.source = pm_target_as_source(target);
    rows.values = fixture_alloc(f, count * m * k * sizeof(float));
    ASSERT_OK(f, pm_dequantize(&rows.desc, &rows.source, 0, count * m, rows.values, &f->error));
    return rows;
}

pm_weight *fixture_weight(fixture *f, const pm_weight_desc *desc, const pm_source *source,
                          const pm_weight_options *options) {
    possession *item = new_possession(f);
    ASSERT_OK(f, pm_weight_create(f->context, desc, source, options, &item->weight, &f->error));
    return item->weight;
}

/* Knuth's MMIX generator, whose high bits are the good ones. */
uint64_t fixture_random(uint64_t *seed, uint64_t bound) {
    *seed = *seed * 6364136223846793005u + 1442695040888963407u;
    return (*seed >> 32) % bound;
}
