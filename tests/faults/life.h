/* A user's session in steps of one fallible call each, and a sweep that lives it once for each
 * place where a fault can strike. */
#ifndef PM_TESTS_FAULTS_LIFE_H
#define PM_TESTS_FAULTS_LIFE_H

#include "fault.h"
#include "heap.h"
#include "support/fixture.h"

enum { LIFE_M = 40, LIFE_N = 3, LIFE_K = 256 };

typedef struct life {
    /* Given */
    fixture *f;
    pm_context_options options;
    pm_context *lent; /* used in place of a context of its own, if it is not NULL */
    pm_vulkan_device shared;
    uint64_t product_flags;
    const char *route; /* of the gated product, or NULL */
    fixture_rows rows;
    float x[LIFE_N][LIFE_K];
    /* Made by the steps */
    pm_context *context;
    pm_file *file;
    pm_weight *weight;
    pm_buffer *input, *output;
    pm_recording *recording;
    pm_error error;
    int warnings;
    char warning[256]; /* the last one */
} life;

/* After a failure it can be called again. One that gets a wrong result fails the test. */
typedef pm_status (*step)(life *self);

/* On the fixture's device, with one thread and no cache. The fixture must be open, and owns it. */
life *life_make(fixture *f);
/* From now on its contexts open on the VkDevice of the fixture's, and so share its pipelines. */
life *life_share_device(life *self);
/* Releases what the steps have made. */
void life_end(life *self);
/* `steps` end with NULL. Returns the first failure. */
pm_status life_run(life *self, const step *steps);
/* Runs the steps, which must succeed, and ends. */
void life_live(life *self, const step *steps);

pm_status open_context(life *self);
pm_status create_weight(life *self);
pm_status rewrite_rows(life *self);
pm_status unpack_rows(life *self);
pm_status create_input(life *self);
pm_status write_input(life *self);
pm_status create_output(life *self);
pm_status clear_output(life *self);
pm_status multiply(life *self);
pm_status read_product(life *self);
pm_status create_recording(life *self);
pm_status record_plain_and_gated(life *self);
pm_status submit(life *self);
pm_status wait_for_recording(life *self);
pm_status read_gated(life *self);

#define OPERANDS create_weight, create_input, write_input, create_output, clear_output
#define ONE_PRODUCT open_context, OPERANDS, multiply, read_product
#define RECORDED_PRODUCTS                                                                          \
    create_recording, record_plain_and_gated, submit, wait_for_recording, read_product, read_gated

typedef struct sweep {
    const step *steps;
    fault fault; /* it moves on by one call with each life */
    heap_scope scope;
    pm_status statuses[2]; /* that a failed step may return */
    const char *words;     /* in its message */
    bool always_fails;     /* no fault may be got around */
} sweep;

/* A step that fails is tried again with no fault, or after a loss the whole life is, and it must
 * then end with right results and with nothing left behind. The fixture's own context must work
 * afterwards too. Returns how many steps failed. */
size_t life_sweep(life *self, sweep plan);

#endif
