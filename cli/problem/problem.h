/* Describes any product, or a gather, and the data to try it on. Zero is every field's default. */
#ifndef CLI_PROBLEM_PROBLEM_H
#define CLI_PROBLEM_PROBLEM_H

#include "array.h"

typedef enum x_pattern {
    X_NORMAL,      /* with a deviation of x_size */
    X_POSITIVE,    /* the magnitudes of those */
    X_CONSTANT,    /* all x_size */
    X_CANCELLING,  /* x_size, and its negative in the second half */
    X_OUTLIER,     /* normal, with one element of x_size in every other token */
    X_SWEEP,       /* each token of another size, from 1e-6 to 1e4 */
    X_ZERO,        /* all zero */
    X_ZERO_BLOCKS, /* zero tokens, and zero blocks in normal tokens */
    X_TINY_BLOCKS  /* the same with values whose reciprocals overflow */
} x_pattern;

/* Channels of x that are 20 to 1000 times the rest, and vary by up to 30% between tokens. */
typedef enum outlier_pattern {
    OUTLIERS_NONE,
    OUTLIERS_SCATTERED, /* about 0.6% of the channels and at least one, as in a real model */
    OUTLIERS_CLUSTERED, /* up to six in a block of 32 or of 256 */
    OUTLIERS_VARYING,   /* each token has some of those, or none */
    OUTLIERS_LAST,      /* three among the last 32 channels */
    OUTLIERS_MASSIVE    /* four of 20,000 times the rest, which f16 still holds */
} outlier_pattern;

typedef enum weight_pattern {
    W_RANDOM,      /* with a root mean square of w_size */
    W_ZERO_BLOCKS, /* with stretches of zero bytes, scales included */
    W_CONSTANT     /* all w_size, for the few formats and values that matrices.c knows */
} weight_pattern;

typedef enum id_pattern {
    IDS_RANDOM,
    IDS_CONSECUTIVE, /* from a random start for each token */
    IDS_REPEATED,    /* consecutive, but a token's last slot repeats its first */
    IDS_SAME,        /* all name the last matrix */
    IDS_SOME_INVALID,
    IDS_ALL_SKIPPED
} id_pattern;

typedef enum bias_kind { BIAS_NONE, BIAS_SHARED, BIAS_PER_MATRIX } bias_kind;
typedef enum residual_kind { RESIDUAL_NONE, RESIDUAL_APART, RESIDUAL_IN_PLACE } residual_kind;

typedef struct problem {
    const char *format;
    const char *gate_format; /* NULL: that of the weight, if `gated` is set */
    uint64_t m, n, k;
    uint64_t batch[2], weight_batch[2]; /* 0 means 1 */
    uint64_t experts;                   /* matrices that ids choose from, for batch[0] slots */
    bool gather;                        /* of n rows, in place of a product */
    bool unpacked;                      /* W is plain floats of the format, laid out as `w` */
    bool fenced;                        /* packed W lies between 0xff bytes, in shared storage */
    bool gated;                         /* its bias is of the same kind as the weight's */
    pm_glu glu;
    float glu_limit, glu_alpha;
    bias_kind bias;
    residual_kind residual;
    bool has_matrix_scales; /* of the weight, and of the gate too */
    bool has_column_order;  /* likewise, with another for each matrix */
    layout x, y, w, ids, bias_layout, residual_layout;
    pm_precision precision;

    pm_input_rounding rounding;
    float input_scale;
    int32_t input_zero_point;

    uint64_t seed;
    x_pattern x_values;
    weight_pattern w_values;
    outlier_pattern outliers;
    bool matched; /* the weights of outlier channels are small, so the others carry the result */
    id_pattern id_values;
    double x_size; /* 0 means 1 */
    double w_size; /* 0 means 0.02 */
} problem;

/* The same with the defaults written out, which the other functions expect. */
problem problem_completed(problem self);
uint64_t problem_matrices(const problem *self);
/* The relative L2 error that a precision promises to stay under. */
double precision_tolerance(pm_precision precision);
/* The same for this problem: a gather is exact, and int8 has other promises for x with outliers. */
double problem_tolerance(const problem *self, pm_precision precision);

/* How many times the others a channel of x is, or 0 if it is no outlier. It does not depend on the
 * seed, since x and each of the weights that it meets have seeds of their own. */
double problem_outlier_size(const problem *task, uint64_t column);
/* Puts the outliers into one line of k ordinary values. */
void problem_insert_outliers(const problem *task, uint64_t line, uint64_t stream, float *values);

/* A stream of its own for each `part` of the data that `seed` stands for. */
uint64_t random_stream(uint64_t seed, uint64_t part);
uint64_t random_next(uint64_t *stream);
/* Bell-shaped, with mean 0 and variance 1. */
float random_normal(uint64_t *stream);

#endif
