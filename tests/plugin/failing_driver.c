/* A Vulkan driver that is the one it is linked with, until $PACKMUL_TEST_FAIL names a failure. */
#include "wrapping_driver.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum { OUT_OF_DEVICE_MEMORY = -2, DEVICE_LOST = -4 };

static bool fails_with(const char *failure) {
    const char *wanted = getenv("PACKMUL_TEST_FAIL");
    return wanted && strcmp(wanted, failure) == 0;
}

static int (*real_submit)(void *, unsigned, const void *, void *);
static int submit(void *queue, unsigned count, const void *submissions, void *fence) {
    return fails_with("lost") ? DEVICE_LOST : real_submit(queue, count, submissions, fence);
}

static int (*real_allocate)(void *, const void *, const void *, void *);
static int allocate(void *device, const void *info, const void *callbacks, void *memory) {
    return fails_with("memory") ? OUT_OF_DEVICE_MEMORY
                                : real_allocate(device, info, callbacks, memory);
}

static void *replace(const char *name, void *real) {
    if (strcmp(name, "vkQueueSubmit") == 0) return real_submit = real, (void *)submit;
    if (strcmp(name, "vkAllocateMemory") == 0) return real_allocate = real, (void *)allocate;
    return real;
}
