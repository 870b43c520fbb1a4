/* What y should be, in float64, from the weights' exact values. */
#ifndef CLI_PROBLEM_REFERENCE_H
#define CLI_PROBLEM_REFERENCE_H

#include "inputs.h"

typedef struct expectation {
    double value;
    /* Errors are measured against the product alone, so that a bias or a residual hides none. */
    double size;
    /* The size to expect from the operands' sizes, |w| |x| / sqrt(k), had nothing cancelled by
     * chance. With weights that match x's outliers, it is the norm of the terms w[i] x[i]. */
    double predicted;
    /* What f32 itself may lose: numbers below its normal range, and the rounding of an addition. */
    double slack;
} expectation;

/* Holds the elements whose line plus column is a multiple of `stride`. These diagonals cross every
 * line, and every column too unless the lines are fewer than the stride. */
typedef struct reference {
    uint64_t stride, per_line;
    expectation *elements;
    expectation *gates; /* NULL, or the gate's product for each element */
    pm_glu glu;
    double glu_limit, glu_alpha; /* with their defaults filled in */
} reference;

/* About this many multiplications are a fraction of a second for one core. */
#define REFERENCE_BUDGET (UINT64_C(1) << 28)

/* Samples as sparsely as it takes to stay near `budget` multiplications. `gate` may be NULL. */
pm_status reference_make(reference *self, const inputs *data, const matrices *weight,
                         const matrices *gate, uint64_t budget, pm_error *error);
void reference_release(reference *self);

static inline uint64_t reference_first_column(const reference *self, uint64_t line) {
    return (self->stride - line % self->stride) % self->stride;
}

/* How far one element may be off, in tolerances. */
#define ELEMENT_TOLERANCES 5

/* For an output that is to be right within `tolerance`, which decides how far a gate may stray. */
expectation reference_at(const reference *self, uint64_t line, uint64_t column, double tolerance);

#endif
