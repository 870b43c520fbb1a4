#include "driver.h"
#include "life.h"
#include "process.h"

#include <string.h>

static void check_failure(const life *self, const sweep *plan, pm_status status) {
    const pm_error *error = &self->error;
    bool is_allowed = status == plan->statuses[0] || status == plan->statuses[1];
    if (fault_victim() && is_allowed && error->status == status &&
        strstr(error->message, plan->words))
        return;
    fail_msg("with a fault in call %zu, %s: %s, \"%s\"", plan->fault.calls_before, fault_victim(),
             pm_status_name(status), error->message);
}

/* The device comes back, and the context that lost it must still not use it. */
static void start_again(life *self, const sweep *plan, step failed) {
    driver.lost = NULL;
    if (self->context) assert_int_equal(failed(self), PM_ERROR_DEVICE_LOST);
    life_end(self);
    life_live(self, plan->steps);
}

/* Returns whether a step failed. */
static bool live_with_fault(life *self, const sweep *plan) {
    bool failed = false;
    fault_plan(plan->fault);
    for (const step *next = plan->steps; *next; next++) {
        pm_status status = (*next)(self);
        if (fault_victim()) fault_end();
        if (status == PM_OK) continue;
        check_failure(self, plan, status);
        failed = true;
        if (status == PM_ERROR_DEVICE_LOST) {
            start_again(self, plan, *next);
            break;
        }
        if ((*next)(self) != PM_OK)
            fail_msg("after a fault in %s: %s", fault_victim(), self->error.message);
    }
    life_end(self);
    fault_end();
    return failed;
}

size_t life_sweep(life *self, sweep plan) {
    life *bystander = life_make(self->f);
    bystander->lent = self->f->context;
    assert_int_equal(life_run(bystander, (step[]){ONE_PRODUCT, NULL}), PM_OK);
    life_live(self, plan.steps); /* for what is loaded or compiled once */

    size_t descriptors = count_descriptors(), failures = 0;
    long handles = driver.handles;
    for (;; plan.fault.calls_before++) {
        heap_watch(plan.scope);
        failures += live_with_fault(self, &plan);
        size_t bytes = heap_live_bytes();
        heap_watch(HEAP_UNWATCHED);
        if (bytes || driver.handles != handles || driver.early_releases)
            fail_msg("a fault in call %zu, %s, leaks %zu bytes and %ld handles, and frees %zu that "
                     "are in use",
                     plan.fault.calls_before, fault_victim(), bytes, driver.handles - handles,
                     driver.early_releases);
        if (!fault_victim()) break;
    }
    if (plan.always_fails) assert_int_equal(failures, plan.fault.calls_before);
    assert_int_equal(count_descriptors(), descriptors);
    life_live(bystander, (step[]){clear_output, multiply, read_product, NULL});
    print_message("%zu faults, of which %zu failed a call\n", plan.fault.calls_before, failures);
    return failures;
}
