#include "matrices.h"

#include "base/report.h"
#include "base/workers.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { CHUNK_ROWS = 256 };

/* Blocks whose weights are all `value`: the head, and then `fill` to the block's end. */
static const struct {
    const char *format;
    double value;
    size_t size, head_size;
    unsigned char fill, head[16];
} CONSTANT_BLOCKS[] = {
    {"f16", 1, 2, 2, 0, {0x00, 0x3c}},
    {"q4_0", 1, 18, 2, 0x99, {0x00, 0x3c}},
    {"q4_K", 1, 144, 16, 0x11, {0x00, 0x3c, 0, 0, 1, 1, 1, 1, 0, 0, 0, 0, 1, 1, 1, 1}},
    {"q8_0", 1, 34, 2, 0x01, {0x00, 0x3c}},
    {"q8_0", 127, 34, 2, 0x7f, {0x00, 0x3c}},
    {"q8_0", -128, 34, 2, 0x80, {0x00, 0x3c}},
};

static pm_status fill_constant(const problem *task, const pm_target *target, pm_error *error) {
    for (size_t i = 0; i < COUNT_OF(CONSTANT_BLOCKS); i++) {
        if (strcasecmp(CONSTANT_BLOCKS[i].format, task->format) != 0 ||
            CONSTANT_BLOCKS[i].value != task->w_size)
            continue;
        memset(target->data, CONSTANT_BLOCKS[i].fill, target->data_size);
        for (size_t at = 0; at < target->data_size; at += CONSTANT_BLOCKS[i].size)
            memcpy((char *)target->data + at, CONSTANT_BLOCKS[i].head,
                   CONSTANT_BLOCKS[i].head_size);
        return PM_OK;
    }
    return REFUSE(error, PM_ERROR_UNSUPPORTED, "cannot make %s weights that are all %g",
                  task->format, task->w_size);
}

typedef struct randomizer {
    const problem *task;
    const pm_weight_desc *desc;
    const pm_target *target;
} randomizer;

static pm_status randomize_chunk(void *argument, size_t chunk, pm_error *error) {
    randomizer *work = argument;
    uint64_t rows = work->desc->m * work->desc->count, first = chunk * CHUNK_ROWS;
    size_t row_bytes = work->target->data_size / rows;
    pm_weight_desc desc = *work->desc;
    desc.count = 1;
    desc.m = smaller(CHUNK_ROWS, rows - first);
    pm_target part = *work->target;
    part.data = (char *)part.data + first * row_bytes;
    part.data_size = desc.m * row_bytes;
    uint64_t seed = random_stream(work->task->seed, chunk);
    return pm_randomize(&desc, seed, work->task->w_size, &part, error);
}

static pm_status fill_random(const problem *task, const pm_weight_desc *desc,
                             const pm_target *target, pm_error *error) {
    /* Separate scales need not be stored row by row, so such formats cannot be cut into chunks. */
    if (target->scales_size) return pm_randomize(desc, task->seed, task->w_size, target, error);
    randomizer work = {.task = task, .desc = desc, .target = target};
    return workers_try(divide_up(desc->m * desc->count, CHUNK_ROWS), randomize_chunk, &work, error);
}

/* Zero bytes are valid in every format. Stretches of whole words cut no float in two. They are from
 * a fraction of a row to more than one long, and start anywhere in a block. */
static void zero_stretches(void *bytes, size_t size, uint64_t rows, uint64_t stream) {
    size_t words = size / 4, longest = 2 * divide_up(words, rows) + 1;
    for (size_t at = 0; at < words;) {
        size_t length = smaller(random_next(&stream) % longest, words - at);
        memset((char *)bytes + at * 4, 0, length * 4);
        at += length + 1 + random_next(&stream) % (2 * longest);
    }
}

static pm_status make_scales(matrices *self, uint64_t stream, pm_error *error) {
    self->desc.matrix_scales = self->scales = calloc(self->desc.count, sizeof *self->scales);
    if (!self->scales) return OUT_OF_MEMORY(error);
    for (uint64_t i = 0; i < self->desc.count; i++)
        self->scales[i] =
            (0.3f + (float)(random_next(&stream) % 1000) / 500) * (i % 3 == 1 ? -1.0f : 1.0f);
    return PM_OK;
}

static pm_status make_order(matrices *self, uint64_t stream, pm_error *error) {
    uint64_t k = self->desc.k;
    self->desc.column_order = self->order = calloc(self->desc.count * k, sizeof *self->order);
    if (!self->order) return OUT_OF_MEMORY(error);
    for (uint32_t *order = self->order; order < self->order + self->desc.count * k; order += k) {
        for (uint32_t column = 0; column < k; column++) {
            uint64_t place = random_next(&stream) % (column + 1);
            order[column] = order[place];
            order[place] = column;
        }
    }
    return PM_OK;
}

/* Along an axis with a stride of 0, all matrices are the first. */
static void repeat_matrices(const problem *task, char *bytes, size_t size) {
    uint64_t count = problem_matrices(task), inner = task->weight_batch[0];
    for (uint64_t i = 0; i < count; i++) {
        uint64_t first = (strchr(task->w.order, '0') ? i % inner : 0) +
                         (strchr(task->w.order, '1') ? i - i % inner : 0);
        memmove(bytes + i * (size / count), bytes + first * (size / count), size / count);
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
        if (problem_outlier_size(task, column) == 0) continue;
        for (uint64_t row = 0; row < rows; row++)
            zero(data + (row * blocks + column / K_BLOCK) * block_bytes, column % K_BLOCK);
    }
}

static pm_status shrink_columns(const problem *task, matrices *weights, const pm_target *target,
                                float *values, pm_error *error) {
    uint64_t rows = task->m * problem_matrices(task);
    PASS_ON(pm_dequantize(&weights->desc, &weights->source, 0, rows, values, error));
    for (uint64_t column = 0; column < task->k; column++) {
        double size = problem_outlier_size(task, column);
        for (uint64_t row = 0; size != 0 && row < rows; row++)
            values[row * task->k + column] /= (float)size;
    }
    pm_status status = pm_quantize(&weights->desc, values, target, error);
    return status == PM_ERROR_UNSUPPORTED ? PM_OK : status;
}

/* Makes the weights of each outlier channel as much smaller as the channel is larger, or zero where
 * the format's steps are too coarse for that. It can do so for q4_K, q6_K and the formats of
 * pm_quantize(), and leaves the weights of other formats as they are. */
static pm_status match_outliers(const problem *task, matrices *weights, const pm_target *target,
                                pm_error *error) {
    bool is_q4_k = strcmp(task->format, "q4_K") == 0;
    if (is_q4_k || strcmp(task->format, "q6_K") == 0) {
        zero_columns(task, weights, is_q4_k ? zero_q4_k : zero_q6_k);
        return PM_OK;
    }
    float *values = calloc(task->m * problem_matrices(task), task->k * sizeof *values);
    if (!values) return OUT_OF_MEMORY(error);
    pm_status status = shrink_columns(task, weights, target, values, error);
    free(values);
    return status;
}

pm_status matrices_make(matrices *self, const problem *task, pm_error *error) {
    *self = (matrices){.desc = PM_INIT(pm_weight_desc), .source = PM_INIT(pm_source)};
    self->desc.format = task->format;
    self->desc.m = task->m;
    self->desc.k = task->k;
    self->desc.count = problem_matrices(task);
    pm_target target = PM_INIT(pm_target);
    PASS_ON(pm_source_sizes(&self->desc, &target, error));
    char *bytes = self->owned = malloc(target.data_size + target.scales_size + target.offsets_size);
    if (!bytes) return OUT_OF_MEMORY(error);
    self->source.data = target.data = bytes;
    if (target.scales_size) self->source.scales = target.scales = bytes + target.data_size;
    if (target.offsets_size)
        self->source.offsets = target.offsets = bytes + target.data_size + target.scales_size;
    self->source.data_size = target.data_size;
    self->source.scales_size = target.scales_size;
    self->source.offsets_size = target.offsets_size;

    if (task->has_matrix_scales) PASS_ON(make_scales(self, task->seed, error));
    if (task->has_column_order) PASS_ON(make_order(self, task->seed, error));
    if (task->w_values == W_CONSTANT) return fill_constant(task, &target, error);
    PASS_ON(fill_random(task, &self->desc, &target, error));
    if (task->matched) PASS_ON(match_outliers(task, self, &target, error));
    if (task->unpacked && task->w.order) repeat_matrices(task, bytes, target.data_size);
    if (task->w_values != W_ZERO_BLOCKS) return PM_OK;
    uint64_t rows = task->m * self->desc.count;
    if (!target.scales_size) zero_stretches(target.data, target.data_size, rows, task->seed);
    zero_stretches(target.scales, target.scales_size, rows, task->seed);
    zero_stretches(target.offsets, target.offsets_size, rows, task->seed);
    return PM_OK;
}

pm_status matrices_of_tensor(matrices *self, const pm_file *file, size_t index, pm_error *error) {
    *self = (matrices){.desc = PM_INIT(pm_weight_desc), .source = PM_INIT(pm_source)};
    return pm_file_source(file, index, &self->desc, &self->source, error);
}

uint64_t matrices_bytes(const matrices *self) {
    return self->source.data_size + self->source.scales_size + self->source.offsets_size;
}

void matrices_release(matrices *self) {
    free(self->owned);
    free(self->scales);
    free(self->order);
    *self = (matrices){0};
}

static pm_status upload_unpacked(resident *self, pm_context *context, const problem *task,
                                 const matrices *host, pm_error *error) {
    layout shape = task->w;
    shape.type = strcasecmp(task->format, "f32") == 0   ? PM_F32
                 : strcasecmp(task->format, "f16") == 0 ? PM_F16
                                                        : PM_BF16;
    array rows = {.columns = task->k,
                  .rows = task->m,
                  .batch = {task->weight_batch[0], task->weight_batch[1]}};
    size_t row_bytes = task->k * element_size(shape.type);
    if (row_bytes * array_lines(&rows) != matrices_bytes(host))
        return REFUSE(error, PM_ERROR_ARGUMENT, "an unpacked operand is f32, f16 or bf16, not %s",
                      task->format);
    PASS_ON(array_allocate(&rows, &shape, POISON_INPUT, error));
    for (uint64_t line = 0; line < array_lines(&rows); line++)
        memcpy(rows.bytes + array_place(&rows, line),
               (const char *)host->source.data + line * row_bytes, row_bytes);
    pm_status status = array_upload(&rows, context, error);
    self->unpacked = rows.view;
    free(rows.bytes);
    return status;
}

static pm_status pack_fenced(resident *self, pm_context *context, const matrices *host,
                             pm_error *error) {
    uint64_t size;
    PASS_ON(pm_weight_size(context, &host->desc, &size, error));
    array fence = {.columns = divide_up(size, 4), .rows = 1, .batch = {1, 1}};
    PASS_ON(array_allocate(&fence, &(layout){0}, POISON_INPUT, error));
    pm_status status = array_upload(&fence, context, error);
    pm_weight_options options = PM_INIT(pm_weight_options);
    options.storage = fence.view.buffer;
    options.storage_offset = fence.view.offset;
    if (status == PM_OK)
        status =
            pm_weight_create(context, &host->desc, &host->source, &options, &self->packed, error);
    array_release(&fence);
    return status;
}

pm_status resident_make(resident *self, pm_context *context, const problem *task,
                        const matrices *host, pm_error *error) {
    *self = (resident){0};
    if (task->unpacked) return upload_unpacked(self, context, task, host, error);
    if (task->fenced) return pack_fenced(self, context, host, error);
    return pm_weight_create(context, &host->desc, &host->source, NULL, &self->packed, error);
}

void resident_release(resident *self) {
    pm_weight_release(self->packed);
    pm_buffer_release(self->unpacked.buffer);
    *self = (resident){0};
}
