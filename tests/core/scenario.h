/* Builds a product of any form with random data, and checks its result against a float64 loop.
 * Every byte between and around the rows is a NaN, and those around y must stay so. */
#ifndef PM_TESTS_CORE_SCENARIO_H
#define PM_TESTS_CORE_SCENARIO_H

#include "spy.h"

/* How an operand lies in its buffer. Zero is dense f32. */
typedef struct placement {
    pm_dtype type;
    /* Its axes from the inside out: 'r' for rows, '0' and '1' for the batches. One that is left out
     * has a stride of 0. NULL is "r01". */
    const char *order;
    uint64_t lead, gap; /* elements before the first row, and after each row */
} placement;

typedef enum bias_form { NO_BIAS, ONE_BIAS, BIAS_PER_MATRIX } bias_form;
typedef enum residual_form { NO_RESIDUAL, RESIDUAL_APART, RESIDUAL_IN_Y } residual_form;

typedef struct scenario {
    const char *format; /* NULL: unpacked, placed as `w` says */
    const char *gate_format;
    uint64_t m, n, k;
    uint64_t batch[2], weight_batch[2]; /* 0 means 1 */
    uint64_t experts;                   /* if not 0, batch[0] is the number of slots */
    bool has_matrix_scales;             /* of a packed weight, and of the gate too */
    placement w, x, y, residual_place, bias_place, ids_place;
    bias_form bias; /* of the gate too */
    residual_form residual;
    pm_input_rounding rounding; /* needs an x of f32 or f16, and a k of at least 2 */
    pm_precision precision;     /* 0 means f32 here */
    uint64_t seed;
} scenario;

/* An operand, and the host's copy of its whole buffer. */
typedef struct operand {
    pm_view view;
    void *host;
    uint64_t elements;
} operand;

typedef struct staged {
    scenario plan;
    pm_product product;
    const float *weights, *gate_weights;
    operand w, x, y, residual, bias, gate_bias, ids;
    operand exact_x; /* after its rounding */
} staged;

staged scenario_stage(fixture *f, scenario plan);
void scenario_verify(fixture *f, const staged *run);
/* Stages, multiplies and verifies. */
void scenario_check(fixture *f, scenario plan);

/* Any form, of sizes that suit allocations from 8 KiB up. */
scenario scenario_random(uint64_t seed);

#endif
