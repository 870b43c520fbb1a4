/* What `packmul run` was asked for, and what it holds while it works. Each step returns an exit
 * status, having reported any failure. */
#ifndef CLI_RUN_JOB_H
#define CLI_RUN_JOB_H

#include "npy.h"
#include "output.h"
#include "shared.h"

typedef struct run_request {
    const char *model, *tensor, *input, *output, *route, *bias, *bias_tensor;
    uint64_t matrix;
    bool matrix_given;
    shared_options shared;
} run_request;

typedef struct run_job {
    run_request request;
    pm_error error;

    pm_file *file;
    pm_weight_desc desc; /* of the one matrix that is used */
    pm_source source;
    uint64_t stack_count;
    npy_reader input;
    float *bias; /* [m], or NULL */
    output_file output;

    pm_context *context;
    pm_device_info device;
    pm_weight *weight;
    pm_product product; /* of one piece of the input */
    pm_recording *recording;
    float *staging; /* a piece of x, then of y */

    const char *route;
    uint64_t resident_bytes, pieces;
    double pack_seconds, seconds;
} run_job;

#define TRY_CALL(job, call) TRY(checked(call, &(job)->error))

/* Finds the tensor, x and the bias, and checks that they fit together. It needs no device. */
int run_open_operands(run_job *job);
/* Packs the weight, and writes all of y to the output. */
int run_multiply(run_job *job);

#endif
