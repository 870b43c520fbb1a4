#include "inputs.h"

#include "base/report.h"
#include "base/workers.h"
#include "problem.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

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

/* One line of k values. */
static void make_x(const problem *task, uint64_t line, uint64_t stream, float *values) {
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
    problem_insert_outliers(task, line, stream, values);
}

void inputs_round(const problem *task, float *values) {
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

enum { PART_X = -1, PART_IDS = -2, PART_BIAS = -3, PART_GATE_BIAS = -4, PART_RESIDUAL = -5 };
enum { CHUNK_ELEMENTS = 1 << 16 };

typedef struct filler {
    array *target;
    const problem *task;
    int part;
    uint64_t chunk_lines;
} filler;

/* Smaller than the product, which they must not drown, yet too large to go missing unseen. */
static void make_addend(const problem *task, uint64_t stream, float *values) {
    double size = 0.5 * task->w_size * task->x_size * sqrt((double)task->k);
    for (uint64_t i = 0; i < task->m; i++) values[i] = (float)size * random_normal(&stream);
}

static pm_status fill_chunk(void *argument, size_t chunk, pm_error *error) {
    filler *work = argument;
    array *target = work->target;
    float *values = malloc(target->columns * sizeof *values);
    if (!values) return OUT_OF_MEMORY(error);
    uint64_t seed = random_stream(work->task->seed, (uint64_t)work->part);
    uint64_t end = smaller((chunk + 1) * work->chunk_lines, array_lines(target));
    for (uint64_t line = chunk * work->chunk_lines; line < end; line++) {
        if (array_repeats(target, line)) continue;
        if (work->part == PART_X)
            make_x(work->task, line, random_stream(seed, line), values);
        else
            make_addend(work->task, random_stream(seed, line), values);
        array_put(target, line, values);
    }
    free(values);
    return PM_OK;
}

static pm_status fill(array *target, const problem *task, int part, pm_error *error) {
    filler work = {.target = target,
                   .task = task,
                   .part = part,
                   .chunk_lines = divide_up(CHUNK_ELEMENTS, target->columns)};
    return workers_try(divide_up(array_lines(target), work.chunk_lines), fill_chunk, &work, error);
}

static int32_t make_id(const problem *task, uint64_t slot, uint64_t start, uint64_t *stream) {
    uint64_t count = problem_matrices(task) * (task->gather ? task->m : 1);
    const int32_t invalid[] = {-1, (int32_t)count, -1, INT32_MAX, -2, INT32_MIN, 1 << 16};
    uint64_t draw = random_next(stream);
    switch (task->id_values) {
    case IDS_REPEATED: return (int32_t)((start + (slot + 1 < task->batch[0] ? slot : 0)) % count);
    case IDS_CONSECUTIVE: return (int32_t)((start + slot) % count);
    case IDS_SAME: return (int32_t)count - 1;
    case IDS_ALL_SKIPPED: return -1;
    case IDS_SOME_INVALID:
        if (draw >> 62 == 0) return invalid[draw % COUNT_OF(invalid)];
        break;
    case IDS_RANDOM: break;
    }
    return (int32_t)(draw % count);
}

static pm_status make_ids(array *ids, const problem *task, pm_error *error) {
    *ids = task->gather ? (array){.columns = task->n, .rows = 1, .batch = {1, 1}}
                        : (array){.columns = task->batch[0], .rows = task->n, .batch = {1, 1}};
    PASS_ON(array_allocate(ids, &task->ids, POISON_INPUT, error));
    uint64_t stream = random_stream(task->seed, (uint64_t)PART_IDS);
    for (uint64_t row = 0; row < ids->rows; row++) {
        uint64_t start = random_next(&stream) >> 32;
        for (uint64_t slot = 0; slot < ids->columns; slot++) {
            int32_t id = make_id(task, slot, start, &stream);
            memcpy(ids->bytes + array_place(ids, row) + slot * sizeof id, &id, sizeof id);
        }
    }
    return PM_OK;
}

static pm_status make_bias(array *bias, const problem *task, int part, pm_error *error) {
    uint64_t rows = task->bias == BIAS_PER_MATRIX ? problem_matrices(task) : 1;
    *bias = (array){.columns = task->m, .rows = rows, .batch = {1, 1}};
    PASS_ON(array_allocate(bias, &task->bias_layout, POISON_INPUT, error));
    if (task->bias == BIAS_SHARED) bias->view.row_stride = 0;
    return fill(bias, task, part, error);
}

pm_status inputs_make(inputs *self, const problem *task, pm_error *error) {
    *self = (inputs){.task = *task};
    array tokens = {.rows = task->n, .batch = {task->batch[0], task->batch[1]}};
    self->x = self->y = self->residual = tokens;
    self->x.columns = task->k;
    self->y.columns = self->residual.columns = task->gather ? task->k : task->m;
    PASS_ON(array_allocate(&self->y, &task->y, POISON_OUTPUT, error));
    if (task->experts || task->gather) PASS_ON(make_ids(&self->ids, task, error));
    if (task->gather) return PM_OK;

    PASS_ON(array_allocate(&self->x, &task->x, POISON_INPUT, error));
    PASS_ON(fill(&self->x, task, PART_X, error));
    if (task->bias) PASS_ON(make_bias(&self->bias, task, PART_BIAS, error));
    if (task->bias && task->gated)
        PASS_ON(make_bias(&self->gate_bias, task, PART_GATE_BIAS, error));
    if (task->residual == RESIDUAL_IN_PLACE) return fill(&self->y, task, PART_RESIDUAL, error);
    if (task->residual == RESIDUAL_NONE) return PM_OK;
    PASS_ON(array_allocate(&self->residual, &task->residual_layout, POISON_INPUT, error));
    return fill(&self->residual, task, PART_RESIDUAL, error);
}

pm_status inputs_upload(inputs *self, pm_context *context, pm_error *error) {
    array *all[] = {&self->x, &self->ids, &self->bias, &self->gate_bias, &self->residual};
    for (size_t i = 0; i < COUNT_OF(all); i++) PASS_ON(array_upload(all[i], context, error));
    return PM_OK;
}

void inputs_release(inputs *self) {
    array *all[] = {&self->x, &self->ids, &self->bias, &self->gate_bias, &self->residual, &self->y};
    for (size_t i = 0; i < COUNT_OF(all); i++) array_release(all[i]);
}

int32_t inputs_id(const inputs *self, uint64_t line) {
    int32_t id;
    uint64_t token = line % self->task.n, slot = line / self->task.n;
    size_t place = self->task.gather ? array_place(&self->ids, 0) + token * sizeof id
                                     : array_place(&self->ids, token) + slot * sizeof id;
    memcpy(&id, self->ids.bytes + place, sizeof id);
    return id;
}

int64_t inputs_matrix(const inputs *self, uint64_t line) {
    const problem *task = &self->task;
    if (task->experts) {
        int32_t id = inputs_id(self, line);
        return id >= 0 && (uint64_t)id < task->experts ? id : -1;
    }
    uint64_t batch = line / task->n;
    uint64_t inner = batch % task->batch[0] / (task->batch[0] / task->weight_batch[0]);
    uint64_t outer = batch / task->batch[0] / (task->batch[1] / task->weight_batch[1]);
    return (int64_t)(outer * task->weight_batch[0] + inner);
}

static pm_indices indices_of(const array *ids) {
    return (pm_indices){ids->view.buffer, ids->view.offset, ids->view.row_stride};
}

pm_product inputs_product(const inputs *self, const resident *weight, const resident *gate,
                          pm_buffer *y) {
    const problem *task = &self->task;
    pm_product product = PM_INIT(pm_product);
    product.weight = weight->packed;
    product.x = self->x.view;
    product.y = self->y.view;
    product.y.buffer = y;
    product.n = task->n;
    product.precision = task->precision;
    product.bias = self->bias.view;
    product.residual = task->residual == RESIDUAL_IN_PLACE ? product.y : self->residual.view;
    product.batch[0] = task->batch[0];
    product.experts = indices_of(&self->ids);
    if (!task->experts) {
        product.batch[1] = task->batch[1];
        memcpy(product.weight_batch, task->weight_batch, sizeof product.weight_batch);
    }
    if (task->unpacked) {
        product.unpacked = weight->unpacked;
        product.unpacked_m = task->m;
        product.unpacked_k = task->k;
    }
    if (task->gated) product.gate = gate->packed;
    product.gate_bias = self->gate_bias.view;
    product.glu = task->glu;
    product.glu_limit = task->glu_limit;
    product.glu_alpha = task->glu_alpha;
    product.input_rounding = task->rounding;
    if (task->rounding == PM_INPUT_INT8_STATIC) {
        product.input_scale = task->input_scale;
        product.input_zero_point = task->input_zero_point;
    }
    return product;
}

pm_gather inputs_gather(const inputs *self, const resident *weight, pm_buffer *y) {
    pm_gather gather = PM_INIT(pm_gather);
    gather.weight = weight->packed;
    gather.ids = (pm_indices){self->ids.view.buffer, self->ids.view.offset, 0};
    gather.y = self->y.view;
    gather.y.buffer = y;
    gather.n = self->task.n;
    return gather;
}
