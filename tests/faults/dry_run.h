/* A GPU that counts the work that it is given, and compiles and runs none of it. So products can be
 * of a model's size. Routes must be forced, since none would pass the self-check. */
#ifndef PM_TESTS_FAULTS_DRY_RUN_H
#define PM_TESTS_FAULTS_DRY_RUN_H

#include "driver.h"

enum { MOST_SUBMISSIONS = 256 };

typedef struct dry_counts {
    uint64_t threads, dispatches, allocated_bytes;
    uint64_t widest_grid, widest_workgroup;
    uint64_t full_subgroup_threads; /* the bits of every workgroup size that asked for them */
    size_t command_buffers, submissions;
    uint64_t threads_in[MOST_SUBMISSIONS]; /* each command buffer */
} dry_counts;

extern dry_counts dry;
extern const driver_override DRY_RUN[];

#endif
