#include "problem.h"

#include "basics.h"
#include "lists.h"

problem problem_completed(problem self) {
    for (size_t axis = 0; axis < 2; axis++) {
        self.batch[axis] = larger(self.batch[axis], 1);
        self.weight_batch[axis] = larger(self.weight_batch[axis], 1);
    }
    if (self.gate_format) self.gated = true;
    if (self.x_size == 0) self.x_size = 1;
    if (self.w_size == 0) self.w_size = 0.02;
    return self;
}

uint64_t problem_matrices(const problem *self) {
    return self->experts ? self->experts : self->weight_batch[0] * self->weight_batch[1];
}

double precision_tolerance(pm_precision precision) {
    if (precision == PM_PRECISION_F32) return 1e-5;
    return precision == PM_PRECISION_F16 ? 1e-3 : 1e-2;
}

double problem_tolerance(const problem *self, pm_precision precision) {
    if (self->gather) return 0;
    if (!self->outliers || precision != PM_PRECISION_INT8) return precision_tolerance(precision);
    /* Whoever keeps weights in plain floats expects no more than f16's error on real inputs. */
    return formats_hold("f32,f16,bf16", self->format) ? precision_tolerance(PM_PRECISION_F16)
                                                      : 2e-2;
}
