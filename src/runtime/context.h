/* An open device, and the calls into its back end that notice when it is lost. */
#ifndef PM_RUNTIME_CONTEXT_H
#define PM_RUNTIME_CONTEXT_H

#include "core/handle.h"
#include "plan/planner.h"
#include "plan/profile.h"

/* The bindings of the workspace, which are the scratch memory and then lowering's temporaries, come
 * before those of the placeholders. */
enum {
    PM_TEMPORARIES = 10,
    PM_BINDING_TEMPORARIES = PM_BINDING_SCRATCH + 1,
    PM_BINDING_PLACEHOLDERS = PM_BINDING_TEMPORARIES + PM_TEMPORARIES,
    PM_BINDINGS = PM_BINDING_PLACEHOLDERS + PM_MAX_PLACEHOLDERS
};

struct pm_context {
    pm_handle handle;
    pm_settings settings;
    pm_device *device;
    pm_planner planner;
    pm_profile *profile; /* NULL unless $PACKMUL_PROFILE asks for one */
    atomic_bool lost;
    pm_memory placeholders[PM_MAX_PLACEHOLDERS]; /* their stand-ins */
    _Atomic(pm_memory *) spare_scratch;          /* of a released recording, or NULL */
    /* For staging weights, or NULL. It belongs to the thread that has set the flag. */
    unsigned char *pinned;
    atomic_bool is_pinned_in_use;
};

/* Fails once the device is lost, so that no further work reaches its driver. */
pm_status pm_context_check(const pm_context *context, pm_error *error);
/* Passes a back end's status on, and remembers a loss. */
pm_status pm_context_note(pm_context *context, pm_status status);

/* Refuses what is made of several allocations that could never all fit. */
pm_status pm_context_check_room(const pm_context *context, uint64_t size, pm_error *error);

pm_status pm_memory_allocate(pm_context *context, uint64_t size, pm_memory **memory,
                             pm_error *error);
/* `memory` may be NULL. */
void pm_memory_free(pm_context *context, pm_memory *memory);
/* NULL `data` writes zeros. */
pm_status pm_memory_write(pm_context *context, pm_memory *memory, uint64_t offset, const void *data,
                          uint64_t size, pm_error *error);
pm_status pm_memory_read(pm_context *context, const pm_memory *memory, uint64_t offset, void *data,
                         uint64_t size, pm_error *error);

#endif
