/* A trial: operands of one shape on the device, with the right answer, for checking and timing.
 *
 * A few random rows and tokens repeat with odd periods. So a weight of any size costs little to
 * make, and every element of y has a known value. */
#ifndef PM_RUNTIME_TRIAL_H
#define PM_RUNTIME_TRIAL_H

#include "runtime/weight.h"

enum { PM_TRIAL_PRODUCTS = 64 }; /* the most in one recording */

typedef struct pm_trial_form {
    pm_plan_key key;
    uint64_t most_n;
    pm_dtype x, y;
    uint64_t cold_bytes; /* the weight is copied until the copies fill this, to defeat caches */
} pm_trial_form;

typedef struct pm_trial {
    pm_context *context;
    pm_trial_form form;
    size_t copies;
    pm_weight *weights[PM_TRIAL_PRODUCTS];
    pm_view unpacked[PM_TRIAL_PRODUCTS];
    pm_buffer *x, *y, *ids;
    uint64_t rows;    /* the period of the weight's rows */
    double *expected; /* [period of tokens][rows] */
    double *sizes;    /* [rows]: the size of a typical element of y */
} pm_trial;

typedef struct pm_trial_verdict {
    bool right;
    double error;   /* relative L2 */
    double seconds; /* of the run */
} pm_trial_verdict;

/* Close it even after a failure. */
pm_status pm_trial_open(pm_context *context, const pm_trial_form *form, pm_trial *trial,
                        pm_error *error);
void pm_trial_close(pm_trial *trial);

/* Untuned and with no route. Each `turn` takes another copy, or other experts. */
pm_product pm_trial_product(const pm_trial *trial, uint64_t n, size_t turn);
/* A prepared recording of `products` in a row. It may be called by many threads at once. */
pm_status pm_trial_record(const pm_trial *trial, uint64_t n, const pm_route *route, size_t products,
                          pm_recording **recording, pm_error *error);
pm_status pm_trial_run(pm_recording *recording, double *seconds, pm_error *error);
/* Runs such a recording and judges its output: all of it, or several stretches of a large one. */
pm_status pm_trial_verify(const pm_trial *trial, uint64_t n, const pm_route *route,
                          pm_recording *recording, pm_trial_verdict *verdict, pm_error *error);

#endif
