#include "outliers.h"

#include "basics.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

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

/* 0 for an ordinary channel. It does not depend on the seed, since x and each of the weights that
 * it meets have seeds of their own. */
static double channel_size(const problem *task, uint64_t column) {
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

void outliers_insert(const problem *task, uint64_t line, uint64_t stream, float *values) {
    bool varies = task->outliers == OUTLIERS_VARYING;
    if (task->outliers == OUTLIERS_NONE || (varies && line % 4 == 1)) return;
    for (uint64_t column = 0; column < task->k; column++) {
        double size = channel_size(task, column);
        if (size == 0 || (varies && random_next(&stream) % 2)) continue;
        if (varies && random_next(&stream) % 2) size = -size;
        size *= 1 + VARIATION * (2 * fraction(random_next(&stream)) - 1);
        values[column] = (float)(size * task->x_size);
    }
}

enum { K_BLOCK = 256 };

static void set_bits(unsigned char *byte, size_t shift, unsigned mask, unsigned value) {
    *byte = (unsigned char)((*byte & ~(mask << shift)) | value << shift);
}

/* A weight of ggml's block_q4_K is d * scale * code - dmin * min. With dmin = 8 d and each min
 * equal to its scale, the code 8 is zero. */
static void zero_q4_k(unsigned char *block, size_t column) {
    unsigned char *scales = block + 4, *codes = block + 16;
    float d = 0;
    pm_convert(PM_F16, block, PM_F32, &d, 1, NULL);
    float dmin = 8 * d;
    pm_convert(PM_F32, &dmin, PM_F16, block + 2, 1, NULL);
    memcpy(scales + 4, scales, 4);
    for (size_t i = 8; i < 12; i++) set_bits(&scales[i], 4, 15, scales[i] & 15);
    set_bits(&codes[column / 64 * 32 + column % 32], column / 32 % 2 * 4, 15, 8);
}

/* In ggml's block_q6_K the code 32 is zero. Its low four bits and its high two lie apart. */
static void zero_q6_k(unsigned char *block, size_t column) {
    size_t half = column / 128, quarter = column % 128 / 32;
    set_bits(&block[half * 64 + column % 64], quarter / 2 * 4, 15, 0);
    set_bits(&block[128 + half * 32 + column % 32], quarter * 2, 3, 2);
}

static void zero_columns(const problem *task, matrices *weights,
                         void (*zero)(unsigned char *block, size_t column)) {
    uint64_t rows = task->m * problem_matrices(task), blocks = task->k / K_BLOCK;
    size_t block_bytes = weights->source.data_size / rows / blocks;
    unsigned char *data = weights->owned;
    for (uint64_t column = 0; column < task->k; column++) {
        if (channel_size(task, column) == 0) continue;
        for (uint64_t row = 0; row < rows; row++)
            zero(data + (row * blocks + column / K_BLOCK) * block_bytes, column % K_BLOCK);
    }
}

static pm_status shrink_columns(const problem *task, matrices *weights, float *values,
                                pm_error *error) {
    uint64_t rows = task->m * problem_matrices(task);
    const pm_source *source = &weights->source;
    PASS_ON(pm_dequantize(&weights->desc, source, 0, rows, values, error));
    for (uint64_t column = 0; column < task->k; column++) {
        double size = channel_size(task, column);
        for (uint64_t row = 0; size != 0 && row < rows; row++)
            values[row * task->k + column] /= (float)size;
    }
    const pm_target target = {.struct_size = sizeof target,
                              .data = (void *)source->data,
                              .scales = (void *)source->scales,
                              .offsets = (void *)source->offsets,
                              .data_size = source->data_size,
                              .scales_size = source->scales_size,
                              .offsets_size = source->offsets_size};
    pm_status status = pm_quantize(&weights->desc, values, &target, error);
    return status == PM_ERROR_UNSUPPORTED ? PM_OK : status;
}

pm_status outliers_match_weights(const problem *task, matrices *weights, pm_error *error) {
    bool is_q4_k = strcmp(task->format, "q4_K") == 0;
    if (is_q4_k || strcmp(task->format, "q6_K") == 0) {
        zero_columns(task, weights, is_q4_k ? zero_q4_k : zero_q6_k);
        return PM_OK;
    }
    float *values = calloc(task->m * problem_matrices(task), task->k * sizeof *values);
    if (!values) return OUT_OF_MEMORY(error);
    pm_status status = shrink_columns(task, weights, values, error);
    free(values);
    return status;
}
