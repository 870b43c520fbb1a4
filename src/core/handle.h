/* Reference counts, by which handles may be released in any order. */
#ifndef PM_CORE_HANDLE_H
#define PM_CORE_HANDLE_H

#include "core/error.h"

#include <stdatomic.h>

/* The first member of a context, a buffer and a weight. */
typedef struct pm_handle {
    atomic_size_t references;
    void (*destroy)(void *object);
} pm_handle;

static inline void pm_handle_init(pm_handle *handle, void (*destroy)(void *object)) {
    atomic_init(&handle->references, 1);
    handle->destroy = destroy;
}

/* The count is no part of an object's value, so a const object may be kept too. */
static inline void *pm_retain(const void *object) {
    pm_handle *handle = (pm_handle *)object;
    atomic_fetch_add_explicit(&handle->references, 1, memory_order_relaxed);
    return handle;
}

static inline void pm_release(void *object) {
    pm_handle *handle = object;
    if (handle && atomic_fetch_sub_explicit(&handle->references, 1, memory_order_acq_rel) == 1)
        handle->destroy(object);
}

#define PM_REQUIRE(pointer, error)                                                                 \
    do {                                                                                           \
        if (!(pointer)) return PM_FAIL(error, PM_ERROR_ARGUMENT, "%s is NULL", #pointer);          \
    } while (0)

#define PM_NO_MEMORY(error, what)                                                                  \
    PM_FAIL(error, PM_ERROR_HOST_MEMORY, "no host memory for %s", what)

#endif
