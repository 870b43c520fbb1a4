/* A problem's weights: in their source format on the host, and resident on a device. */
#ifndef CLI_PROBLEM_MATRICES_H
#define CLI_PROBLEM_MATRICES_H

#include "problem.h"

typedef struct matrices {
    pm_weight_desc desc;
    pm_source source;
    void *owned;
    float *scales;   /* of the matrices, if they are owned too */
    uint32_t *order; /* of their columns, likewise */
} matrices;

/* Like the other `make` functions, it leaves something to release even when it fails. */
pm_status matrices_make(matrices *self, const problem *task, pm_error *error);
/* It points into the file. */
pm_status matrices_of_tensor(matrices *self, const pm_file *file, size_t index, pm_error *error);
uint64_t matrices_bytes(const matrices *self);
void matrices_release(matrices *self);

/* One of the two is set. */
typedef struct resident {
    pm_weight *packed;
    pm_view unpacked;
} resident;

pm_status resident_make(resident *self, pm_context *context, const problem *task,
                        const matrices *host, pm_error *error);
void resident_release(resident *self);

#endif
