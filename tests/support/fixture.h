/* A cmocka fixture with an open device. It owns the handles made through it, and fails a test
 * during which the library logged an error, such as a message of the validation layer.
 *
 *     static void multiplies(void **state) { fixture *f = fixture_open(state, NULL); ... }
 *     const struct CMUnitTest tests[] = {ON_CPU(multiplies), ON_GPU(multiplies)};
 */
#ifndef PM_TESTS_SUPPORT_FIXTURE_H
#define PM_TESTS_SUPPORT_FIXTURE_H

#include "packmul.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>

#include <cmocka.h>

typedef struct fixture {
    pm_context_options options; /* may be changed before fixture_open() */
    pm_context *context;
    pm_error error;
    void (*opened)(pm_context *context); /* called for each context that it opens, or NULL */
    atomic_int logged_errors;
    pthread_t thread;
    char debug_message[256]; /* the last one that the test's own thread caused */
    struct fixture_possession *possessions;
} fixture;

int fixture_setup(void **state);
int fixture_teardown(void **state);

#define ON_DEVICE(test, device)                                                                    \
    { #test " on " device, test, fixture_setup, fixture_teardown, device }
#define ON_CPU(test) ON_DEVICE(test, "cpu")
#define ON_VULKAN(test) ON_DEVICE(test, "vulkan")
#define ON_CUDA(test) ON_DEVICE(test, "cuda")
/* For a test that holds for any GPU: $PACKMUL_TEST_GPU, or else Vulkan. */
#define ON_GPU(test)                                                                               \
    { #test " on the GPU", test, fixture_setup, fixture_teardown, fixture_gpu() }
char *fixture_gpu(void);
/* From now on "cuda" is the emulator's card, if this system can run the emulator. */
void fixture_emulate_cuda(void);

/* Opens the test's device with these limits, or NULL, after releasing all from an earlier call.
 * With no such device the test is skipped, or fails if $PACKMUL_TEST_REQUIRE_VULKAN is set. */
fixture *fixture_open(void **state, const char *limits);
/* Releases what the fixture owns, except for the context. */
void fixture_clear(fixture *f);

/* Both take a call whose last argument is &f->error. */
#define ASSERT_OK(f, call) fixture_expect(f, call, PM_OK, "", __FILE__, __LINE__)
#define ASSERT_FAILS(f, call, status, words)                                                       \
    fixture_expect(f, call, status, words, __FILE__, __LINE__)
void fixture_expect(fixture *f, pm_status actual, pm_status expected, const char *words,
                    const char *file, int line);

/* Zeroed. */
void *fixture_alloc(fixture *f, size_t size);
/* The same, and the fixture calls `release` on it before freeing it. */
void *fixture_object(fixture *f, size_t size, void (*release)(void *object));
/* `data` may be NULL. */
pm_buffer *fixture_buffer(fixture *f, const void *data, size_t size);
/* All of a buffer's bytes. */
void *fixture_read(fixture *f, const pm_buffer *buffer);
pm_recording *fixture_recording(fixture *f);
/* Submits and waits. */
void fixture_run(fixture *f, pm_recording *recording);

/* Random rows in their source format, and their values as [count * m][k]. */
typedef struct fixture_rows {
    pm_weight_desc desc;
    pm_target target;
    pm_source source; /* the same arrays */
    float *values;
} fixture_rows;

fixture_rows fixture_random_rows(fixture *f, const char *format, uint64_t m, uint64_t k,
                                 uint64_t count, uint64_t seed);
pm_weight *fixture_weight(fixture *f, const pm_weight_desc *desc, const pm_source *source,
                          const pm_weight_options *options);

/* The next number from 0 to bound - 1 of a seeded sequence. */
uint64_t fixture_random(uint64_t *seed, uint64_t bound);

#endif
