/* A mock GPU over the CPU back end. Its memory is hidden from the core and starts as NaNs, it holds
 * the core to the back end's contract, runs independent jobs backwards, and fails on request. */
#ifndef PM_TESTS_CORE_SPY_H
#define PM_TESTS_CORE_SPY_H

#include "runtime/context.h"
#include "support/fixture.h"

typedef struct spy_state {
    const pm_job *jobs; /* of the last program, while that lives */
    size_t job_count;
    size_t compiles, submits, waits;
    size_t live_allocations;
    uint64_t live_bytes, largest_transfer;
    /* Unless it is PM_OK, `failure` is what the call after `calls_to_failure` more returns. */
    pm_status failure;
    size_t calls_to_failure;
    size_t calls; /* that could have failed */
} spy_state;

extern spy_state spy;

int spy_setup(void **state);
/* Fails if any memory is still allocated. */
int spy_teardown(void **state);

#define ON_SPY(test)                                                                               \
    { #test " on a mock GPU", test, spy_setup, spy_teardown, "cpu" }
#define ON_EVERY_DEVICE(test) ON_CPU(test), ON_SPY(test), ON_GPU(test)

#endif
