#include "activations.h"

#include "basics.h"
#include "outliers.h"

#include <math.h>

static void scale_range(float *values, uint64_t begin, uint64_t end, double factor) {
    for (uint64_t i = begin; i < end; i++) values[i] = (float)(values[i] * factor);
}

/* Scales the whole token, or one block of 32 or of 256, or nothing, by turns. */
static void scale_blocks(const problem *task, uint64_t line, double factor, float *values) {
    const uint64_t lengths[] = {task->k, 32, 256, 0};
    uint64_t length = lengths[line % COUNT_OF(lengths)];
    if (!length) return;
    uint64_t blocks = larger(divide_up(task->k, length), 1);
    uint64_t begin = line / COUNT_OF(lengths) % blocks * length;
    scale_range(values, begin, smaller(begin + length, task->k), factor);
}

/* Values that lie well between two rounding ties, where any arithmetic rounds them alike. The first
 * and last span exactly 255 steps, which fixes a token's own scale and zero point. */
static void make_for_rounding(const problem *task, uint64_t line, uint64_t stream, float *values) {
    bool own = task->rounding == PM_INPUT_INT8_PER_TOKEN;
    double scale = own ? task->x_size / (double)(20 + line % 23) : task->input_scale;
    /* With any other scale, a 16-bit x could carry a value across a tie. */
    if (own && task->x.type != PM_F32) scale = exp2(round(log2(scale)));
    double zero_point = own ? (double)(line * 37 % 101) - 50 : task->input_zero_point;
    double lowest = -128 - zero_point, highest = 127 - zero_point;
    for (uint64_t i = 0; i < task->k; i++) {
        double step = round(60.0 * random_normal(&stream));
        if (own) step = fmin(fmax(step, lowest + 1), highest - 1);
        values[i] = (float)(scale * (step + (double)(random_next(&stream) % 513) / 1024 - 0.25));
    }
    if (!own) return;
    values[0] = (float)(scale * (lowest + 0.125));
    values[task->k - 1] = (float)(scale * (highest + 0.125));
    if (line % 5 == 4) scale_range(values, 0, task->k, 0);
}

void activations_make(const problem *task, uint64_t line, uint64_t stream, float *values) {
    uint64_t k = task->k;
    if (!k) return;
    if (task->rounding != PM_INPUT_AS_IS) {
        make_for_rounding(task, line, stream, values);
        return;
    }
    float size = task->x_values == X_OUTLIER ? 1 : (float)task->x_size;
    for (uint64_t i = 0; i < k; i++) values[i] = size * random_normal(&stream);
    switch (task->x_values) {
    case X_NORMAL: break;
    case X_POSITIVE:
        for (uint64_t i = 0; i < k; i++) values[i] = fabsf(values[i]);
        break;
    case X_CONSTANT:
    case X_CANCELLING:
        for (uint64_t i = 0; i < k; i++) values[i] = size;
        if (task->x_values == X_CANCELLING) scale_range(values, k / 2, k, -1);
        break;
    case X_OUTLIER:
        if (line % 2 == 0)
            values[random_next(&stream) % k] = (float)(line % 4 ? -task->x_size : task->x_size);
        break;
    case X_SWEEP: scale_range(values, 0, k, pow(10, (double)(line * 7 % 11) - 6)); break;
    case X_ZERO: scale_range(values, 0, k, 0); break;
    case X_ZERO_BLOCKS: scale_blocks(task, line, 0, values); break;
    case X_TINY_BLOCKS: scale_blocks(task, line, line % 3 == 2 ? 1e-42 : 2e-38, values); break;
    }
    outliers_insert(task, line, stream, values);
}

void activations_round(const problem *task, float *values) {
    if (task->rounding == PM_INPUT_AS_IS) return;
    double scale = task->input_scale, zero_point = task->input_zero_point;
    if (task->rounding == PM_INPUT_INT8_PER_TOKEN) {
        double least = 0, most = 0;
        for (uint64_t i = 0; i < task->k; i++) {
            least = fmin(least, values[i]);
            most = fmax(most, values[i]);
        }
        if (least == most) return;
        scale = (most - least) / 255;
        zero_point = round(-128 - least / scale);
    }
    for (uint64_t i = 0; i < task->k; i++) {
        double code = fmin(fmax(round(values[i] / scale) + zero_point, -128), 127);
        values[i] = (float)(scale * (code - zero_point));
    }
}
