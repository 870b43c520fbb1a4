#include "problem.h"

#include "base/lists.h"
#include "base/report.h"

#include <math.h>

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

/* Steele, Lea and Flood's SplitMix64. */
uint64_t random_next(uint64_t *stream) {
    uint64_t bits = *stream += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

uint64_t random_stream(uint64_t seed, uint64_t part) {
    uint64_t stream = random_next(&seed) ^ part;
    return random_next(&stream);
}

float random_normal(uint64_t *stream) {
    /* The sum of four uniform numbers from 0 to 65535 has a deviation of 65536 / sqrt(3). */
    uint64_t bits = random_next(stream);
    uint64_t sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
    return ((float)(int32_t)sum - 131070.0f) * (1.7320508f / 65536.0f);
}

/* The share and the sizes are about those in the inputs of GPT-2's linears. */
static const double SHARE = 0.006, SMALLEST = 20, LARGEST = 1000, VARIATION = 0.3;

typedef struct channel {
    int64_t column; /* a negative one counts from the end */
    double size;    /* as a multiple of the ordinary elements' deviation; 0 ends a list */
} channel;

/* clang-format off */
static const channel CLUSTERED[] = {
    /* Six in one block of 32, where the largest hide the smallest from a test by the mean. */
    {33, 1000}, {34, -400}, {40, 150}, {47, -60}, {55, 30}, {63, -20},
    /* Six all over one block of 256. */
    {256, -25}, {291, 800}, {350, -45}, {417, 300}, {418, -100}, {511, 70},
    /* Three of about one size in a block of 32. */
    {645, 200}, {646, 240}, {668, -170}, {0, 0}};
static const channel LAST[] = {{-1, 500}, {-7, -40}, {-30, 150}, {0, 0}};
static const channel MASSIVE[] = {{5, 20000}, {22, -20000}, {300, 20000}, {-2, -20000}, {0, 0}};
/* clang-format on */

/* From 0 to 1. */
static double fraction(uint64_t bits) { return (double)(bits >> 11) * 0x1p-53; }

static double listed_size(const channel *list, uint64_t k, uint64_t column) {
    for (; list->size != 0; list++)
        if (list->column + (list->column < 0 ? (int64_t)k : 0) == (int64_t)column)
            return list->size;
    return 0;
}

static double scattered_size(uint64_t k, uint64_t column) {
    uint64_t stream = k << 32 | column;
    if (fraction(random_next(&stream)) >= SHARE && column != k / 3) return 0;
    double size = SMALLEST * pow(LARGEST / SMALLEST, fraction(random_next(&stream)));
    return random_next(&stream) % 2 ? size : -size;
}

double problem_outlier_size(const problem *task, uint64_t column) {
    switch (task->outliers) {
    case OUTLIERS_NONE: break;
    case OUTLIERS_SCATTERED: return scattered_size(task->k, column);
    case OUTLIERS_CLUSTERED:
    case OUTLIERS_VARYING: return listed_size(CLUSTERED, task->k, column);
    case OUTLIERS_LAST: return listed_size(LAST, task->k, column);
    case OUTLIERS_MASSIVE: return listed_size(MASSIVE, task->k, column);
    }
    return 0;
}

void problem_insert_outliers(const problem *task, uint64_t line, uint64_t stream, float *values) {
    bool varies = task->outliers == OUTLIERS_VARYING;
    if (task->outliers == OUTLIERS_NONE || (varies && line % 4 == 1)) return;
    for (uint64_t column = 0; column < task->k; column++) {
        double size = problem_outlier_size(task, column);
        if (size == 0 || (varies && random_next(&stream) % 2)) continue;
        if (varies && random_next(&stream) % 2) size = -size;
        size *= 1 + VARIATION * (2 * fraction(random_next(&stream)) - 1);
        values[column] = (float)(size * task->x_size);
    }
}
