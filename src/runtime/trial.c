#include "runtime/trial.h"

#include "core/numbers.h"
#include "runtime/recording.h"

#include <math.h>
#include <stdlib.h>

/* ---- Making the operands ---- */

enum { PERIOD_TOKENS = 7, PERIOD_BANDS = 17, STAGED_BYTES = 4 << 20 };
static const double WEIGHT_SIZE = 0.02;

/* The host's side of a trial, while it is being made. */
typedef struct pattern {
    pm_weight_desc desc;
    pm_target source;
    float *values, *x;
    unsigned char *bands; /* packed */
    uint64_t band_bytes;
} pattern;

/* SplitMix64's finalizer. */
static uint64_t scramble(uint64_t value) {
    value = (value + 0x9e3779b97f4a7c15) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}

/* The expert in a token's first slot. The other slots take those that follow.
 *
 * Each turn draws anew, since a tile that just holds one draw's experts may need another wave of
 * workgroups for the next. The first token instead moves on each time that the copies come round,
 * which keeps its experts cold. */
static uint64_t trial_first_expert(const pm_trial *trial, uint64_t turn, uint64_t token) {
    uint64_t draw = scramble(token ? turn << 32 | token : 0) % trial->form.key.matrices;
    return (draw + turn / trial->copies * trial->form.key.batch) % trial->form.key.matrices;
}

/* Which of the trial's rows this one is. */
static uint64_t trial_row(const pm_trial *trial, uint64_t matrix, uint64_t row) {
    const pm_plan_key *key = &trial->form.key;
    uint64_t height = key->kind == PM_PLAN_UNPACKED ? key->m : pm_round_up(key->m, PM_TILE_ROWS);
    return (matrix * height + row) % trial->rows;
}

typedef struct cycle {
    const void *bytes;
    uint64_t period, phase;
} cycle;

/* Writes the cycle's bytes over and over, in a few large transfers. */
static pm_status write_cycle(pm_buffer *buffer, uint64_t offset, uint64_t size, cycle from,
                             pm_error *error) {
    uint64_t staged = pm_min(size, pm_round_up(STAGED_BYTES, from.period));
    unsigned char *stage = malloc(staged);
    if (!stage) return PM_NO_MEMORY(error, "a trial");
    for (uint64_t done = 0, length; done < staged; done += length) {
        uint64_t place = (from.phase + done) % from.period;
        length = pm_min(from.period - place, staged - done);
        memcpy(stage + done, (const unsigned char *)from.bytes + place, length);
    }
    pm_status status = PM_OK;
    for (uint64_t done = 0; done < size && status == PM_OK; done += staged)
        status = pm_buffer_write(buffer, offset + done, stage, pm_min(staged, size - done), error);
    free(stage);
    return status;
}

static pm_status make_rows(pm_trial *trial, pattern *host, pm_error *error) {
    const pm_plan_key *key = &trial->form.key;
    uint64_t bands = pm_min(key->matrices * pm_divide_up(key->m, PM_TILE_ROWS), PERIOD_BANDS);
    trial->rows = bands * PM_TILE_ROWS;
    host->desc = (pm_weight_desc){
        .struct_size = sizeof host->desc, .format = key->format, .m = trial->rows, .k = key->k};
    pm_target *target = &host->source;
    PM_TRY(pm_source_sizes(&host->desc, target, error));
    if (!target->data_size) return PM_FAIL(error, PM_ERROR_ARGUMENT, "a trial has no weights");
    target->data = malloc(target->data_size + target->scales_size + target->offsets_size);
    host->values = malloc(trial->rows * key->k * sizeof *host->values);
    if (!target->data || !host->values) return PM_NO_MEMORY(error, "a trial");
    char *end = (char *)target->data + target->data_size;
    target->scales = target->scales_size ? end : NULL;
    target->offsets = target->offsets_size ? end + target->scales_size : NULL;
    PM_TRY(pm_randomize(&host->desc, 1, WEIGHT_SIZE, target, error));
    pm_source source = pm_target_as_source(target);
    return pm_dequantize(&host->desc, &source, 0, trial->rows, host->values, error);
}

static pm_status make_x(pm_trial *trial, pattern *host, pm_error *error) {
    const pm_trial_form *form = &trial->form;
    uint64_t count = PERIOD_TOKENS * form->key.k, size = pm_dtype_size(form->x);
    uint64_t lines = form->most_n * (form->key.kind == PM_PLAN_EXPERTS ? 1 : form->key.batch);
    PM_TRY(pm_buffer_create(trial->context, lines * form->key.k * size, &trial->x, error));
    host->x = malloc(count * (sizeof *host->x + size));
    if (!host->x) return PM_NO_MEMORY(error, "a trial");
    void *narrow = host->x + count;
    for (uint64_t i = 0; i < count; i++) {
        pm_store_float(form->x, narrow, i, (float)(scramble(i) >> 40) * 0x1p-23f - 1);
        host->x[i] = pm_load_float(form->x, narrow, i);
    }
    return write_cycle(trial->x, 0, trial->x->size, (cycle){narrow, count * size, 0}, error);
}

static pm_status make_expected(pm_trial *trial, const pattern *host, pm_error *error) {
    uint64_t k = trial->form.key.k;
    trial->expected = calloc((PERIOD_TOKENS + 1) * trial->rows, sizeof *trial->expected);
    if (!trial->expected) return PM_NO_MEMORY(error, "a trial");
    trial->sizes = trial->expected + PERIOD_TOKENS * trial->rows;
    for (uint64_t row = 0; row < trial->rows; row++) {
        double sums[PERIOD_TOKENS] = {0}, squares = 0;
        for (uint64_t i = 0; i < k; i++) {
            double weight = host->values[row * k + i];
            squares += weight * weight;
            for (size_t t = 0; t < PERIOD_TOKENS; t++) sums[t] += weight * host->x[t * k + i];
        }
        for (size_t t = 0; t < PERIOD_TOKENS; t++) trial->expected[t * trial->rows + row] = sums[t];
        /* x is uniform from -1 to 1. A short row may be all zeros. */
        trial->sizes[row] = fmax(sqrt(squares / 3), WEIGHT_SIZE);
    }
    return PM_OK;
}

static pm_status pack_rows(pm_trial *trial, pattern *host, pm_error *error) {
    pm_weight *weight;
    pm_source source = pm_target_as_source(&host->source);
    PM_TRY(pm_weight_create(trial->context, &host->desc, &source, NULL, &weight, error));
    host->band_bytes = weight->band_bytes;
    host->bands = malloc(weight->bytes);
    pm_status status = host->bands ? PM_OK : PM_NO_MEMORY(error, "a trial");
    for (size_t i = 0; i < weight->part_count && status == PM_OK; i++) {
        const pm_part *part = &weight->parts[i];
        status = pm_memory_read(trial->context, part->memory, part->offset,
                                host->bands + part->first_row / PM_TILE_ROWS * host->band_bytes,
                                part->bands * host->band_bytes, error);
    }
    pm_weight_release(weight);
    return status;
}

static pm_status fill_part(pm_trial *trial, const pattern *host, pm_part part, pm_error *error) {
    pm_buffer window = {.context = trial->context,
                        .size = part.memory->size,
                        .piece_bytes = part.memory->size,
                        .piece_count = 1,
                        .pieces = &part.memory};
    /* In a weight of one part, each matrix goes on where the one before it ends. */
    uint64_t matrices = trial->form.key.matrices,
             runs = part.rows < trial->form.key.m ? matrices : 1;
    uint64_t size = matrices / runs * part.bands * host->band_bytes;
    for (uint64_t run = 0; run < runs; run++) {
        uint64_t band = trial_row(trial, run, part.first_row) / PM_TILE_ROWS;
        cycle from = {host->bands, trial->rows / PM_TILE_ROWS * host->band_bytes,
                      band * host->band_bytes};
        PM_TRY(write_cycle(&window, part.offset + run * size, size, from, error));
    }
    return PM_OK;
}

static pm_status add_packed(pm_trial *trial, const pattern *host, uint64_t *bytes,
                            pm_error *error) {
    pm_weight_desc desc = host->desc;
    desc.m = trial->form.key.m;
    desc.count = trial->form.key.matrices;
    pm_weight **weight = &trial->weights[trial->copies];
    PM_TRY(pm_weight_create(trial->context, &desc, NULL, NULL, weight, error));
    *bytes += (*weight)->bytes;
    for (size_t i = 0; i < (*weight)->part_count; i++)
        PM_TRY(fill_part(trial, host, (*weight)->parts[i], error));
    return PM_OK;
}

static pm_status add_unpacked(pm_trial *trial, const pattern *host, uint64_t *bytes,
                              pm_error *error) {
    const pm_plan_key *key = &trial->form.key;
    uint64_t period = host->source.data_size, row_bytes = period / trial->rows;
    pm_view *view = &trial->unpacked[trial->copies];
    view->type = row_bytes == 4 * key->k           ? PM_F32
                 : strcmp(key->format, "f16") == 0 ? PM_F16
                                                   : PM_BF16;
    view->batch_stride[0] = key->m * key->k;
    PM_TRY(
        pm_buffer_create(trial->context, key->matrices * key->m * row_bytes, &view->buffer, error));
    *bytes += view->buffer->size;
    return write_cycle(view->buffer, 0, view->buffer->size, (cycle){host->source.data, period, 0},
                       error);
}

/* Copies that do not fit are done without. */
static pm_status make_copies(pm_trial *trial, pattern *host, pm_error *error) {
    bool packed = trial->form.key.kind != PM_PLAN_UNPACKED;
    if (packed) PM_TRY(pack_rows(trial, host, error));
    uint64_t bytes = 0;
    do {
        pm_status status = (packed ? add_packed : add_unpacked)(trial, host, &bytes, error);
        if (status == PM_ERROR_DEVICE_MEMORY && trial->copies > 0) break;
        PM_TRY(status);
    } while (++trial->copies < PM_TRIAL_PRODUCTS && bytes < trial->form.cold_bytes);
    return PM_OK;
}

/* [turns][most_n][slots] */
static pm_status make_ids(pm_trial *trial, pm_error *error) {
    uint64_t slots = trial->form.key.batch, lines = trial->form.most_n * slots;
    uint64_t count = PM_TRIAL_PRODUCTS * lines;
    PM_TRY(pm_buffer_create(trial->context, count * sizeof(int32_t), &trial->ids, error));
    int32_t *ids = malloc(count * sizeof *ids);
    if (!ids) return PM_NO_MEMORY(error, "a trial");
    for (uint64_t i = 0; i < count; i++) {
        uint64_t id = trial_first_expert(trial, i / lines, i % lines / slots) + i % slots;
        ids[i] = (int32_t)(id % trial->form.key.matrices);
    }
    pm_status status = pm_buffer_write(trial->ids, 0, ids, count * sizeof *ids, error);
    free(ids);
    return status;
}

static pm_status make_all(pm_trial *trial, pattern *host, pm_error *error) {
    const pm_trial_form *form = &trial->form;
    uint64_t y_bytes = form->most_n * form->key.batch * form->key.m * pm_dtype_size(form->y);
    PM_TRY(pm_buffer_create(trial->context, y_bytes, &trial->y, error));
    PM_TRY(make_rows(trial, host, error));
    PM_TRY(make_x(trial, host, error));
    PM_TRY(make_expected(trial, host, error));
    PM_TRY(make_copies(trial, host, error));
    return form->key.kind == PM_PLAN_EXPERTS ? make_ids(trial, error) : PM_OK;
}

pm_status pm_trial_open(pm_context *context, const pm_trial_form *form, pm_trial *trial,
                        pm_error *error) {
    *trial = (pm_trial){.context = context, .form = *form};
    pattern host = {.source = PM_INIT(pm_target)};
    pm_status status = make_all(trial, &host, error);
    free(host.source.data);
    free(host.values);
    free(host.x);
    free(host.bands);
    return status;
}

void pm_trial_close(pm_trial *trial) {
    for (size_t i = 0; i < PM_TRIAL_PRODUCTS; i++) {
        pm_weight_release(trial->weights[i]);
        pm_buffer_release(trial->unpacked[i].buffer);
    }
    pm_buffer_release(trial->x);
    pm_buffer_release(trial->y);
    pm_buffer_release(trial->ids);
    free(trial->expected);
}

/* ---- Running products, and judging their output ---- */

enum { STRETCHES = 4, STRETCH = 16384 };
/* One element may be off by this many times the tolerance of all together. */
static const double OUTLIER = 8;

pm_product pm_trial_product(const pm_trial *trial, uint64_t n, size_t turn) {
    const pm_trial_form *form = &trial->form;
    const pm_plan_key *key = &form->key;
    pm_product product = {
        .struct_size = sizeof product,
        .weight = trial->weights[turn % trial->copies],
        .unpacked = trial->unpacked[turn % trial->copies],
        .x = {.buffer = trial->x, .batch_stride = {n * key->k}, .type = form->x},
        .y = {.buffer = trial->y, .batch_stride = {n * key->m}, .type = form->y},
        .n = n,
        .batch = {key->batch},
        .precision = key->precision,
        .flags = PM_PRODUCT_UNTUNED,
    };
    if (key->kind == PM_PLAN_UNPACKED) {
        product.unpacked_m = key->m;
        product.unpacked_k = key->k;
        product.weight_batch[0] = key->matrices;
    } else if (key->kind == PM_PLAN_EXPERTS) {
        uint64_t turn_bytes = form->most_n * key->batch * sizeof(int32_t);
        product.experts = (pm_indices){trial->ids, turn * turn_bytes, 0};
        product.x.batch_stride[0] = 0;
        product.y.row_stride = key->batch * key->m;
        product.y.batch_stride[0] = key->m;
    }
    return product;
}

pm_status pm_trial_record(const pm_trial *trial, uint64_t n, const pm_route *route, size_t products,
                          pm_recording **recording, pm_error *error) {
    PM_TRY(pm_recording_create(trial->context, recording, error));
    (*recording)->operations.list.profile = NULL;
    (*recording)->operations.quiet = true;
    /* Turn 0 comes last, and so leaves its output. */
    for (size_t turn = products; turn-- > 0;) {
        pm_product product = pm_trial_product(trial, n, turn);
        product.route = route->name;
        PM_TRY(pm_record_product(*recording, &product, error));
    }
    return pm_recording_prepare(*recording, error);
}

pm_status pm_trial_run(pm_recording *recording, double *seconds, pm_error *error) {
    PM_TRY(pm_recording_submit(recording, error));
    return pm_recording_wait(recording, seconds, error);
}

typedef struct judgement {
    const pm_trial *trial;
    uint64_t n;
    uint64_t stretches, length; /* in elements */
    void *bytes;
    double squares, largest; /* of the relative errors */
} judgement;

static uint64_t stretch_start(const judgement *self, uint64_t index) {
    const pm_plan_key *key = &self->trial->form.key;
    uint64_t last_start = self->n * key->batch * key->m - self->length;
    return index == 0 ? 0 : last_start * index / (self->stretches - 1);
}

static void judge_stretch(judgement *self, uint64_t start) {
    const pm_trial *trial = self->trial;
    const pm_plan_key *key = &trial->form.key;
    for (uint64_t i = 0; key->m && i < self->length;) {
        uint64_t line = (start + i) / key->m, row = (start + i) % key->m;
        uint64_t token = line, matrix = line / self->n;
        if (key->kind == PM_PLAN_EXPERTS) {
            token = line / key->batch;
            matrix = (trial_first_expert(trial, 0, token) + line % key->batch) % key->matrices;
        }
        const double *expected = &trial->expected[token % PERIOD_TOKENS * trial->rows];
        uint64_t own = trial_row(trial, matrix, row);
        for (; row < key->m && i < self->length; row++, i++) {
            double found = pm_load_float(trial->form.y, self->bytes, i);
            double error = fabs(found - expected[own]) / trial->sizes[own];
            self->squares += error * error;
            if (error > self->largest) self->largest = error;
            if (++own == trial->rows) own = 0;
        }
    }
}

static pm_status run_and_judge(judgement *self, pm_recording *recording, double *seconds,
                               pm_error *error) {
    pm_buffer *y = self->trial->y;
    size_t size = pm_dtype_size(self->trial->form.y), bytes = self->length * size;
    memset(self->bytes, 0xff, bytes); /* NaN in every type */
    for (uint64_t i = 0; i < self->stretches; i++)
        PM_TRY(pm_buffer_write(y, stretch_start(self, i) * size, self->bytes, bytes, error));
    PM_TRY(pm_trial_run(recording, seconds, error));
    for (uint64_t i = 0; i < self->stretches; i++) {
        PM_TRY(pm_buffer_read(y, stretch_start(self, i) * size, self->bytes, bytes, error));
        judge_stretch(self, stretch_start(self, i));
    }
    return PM_OK;
}

/* Twice what the precision promises, as y may be a single element, and the rounding of y. */
static double tolerance(pm_precision precision, pm_dtype y) {
    double promised = precision == PM_PRECISION_F32   ? 1e-5
                      : precision == PM_PRECISION_F16 ? 1e-3
                                                      : 1e-2;
    return 2 * promised + (y == PM_F32 ? 0 : y == PM_F16 ? 0x1p-9 : 0x1p-6);
}

pm_status pm_trial_verify(const pm_trial *trial, uint64_t n, const pm_route *route,
                          pm_recording *recording, pm_trial_verdict *verdict, pm_error *error) {
    uint64_t elements = n * trial->form.key.batch * trial->form.key.m;
    bool whole = elements <= (uint64_t)STRETCHES * STRETCH;
    judgement self = {.trial = trial,
                      .n = n,
                      .stretches = whole ? 1 : STRETCHES,
                      .length = whole ? elements : STRETCH};
    self.bytes = malloc(self.length * sizeof(float));
    if (!self.bytes) return PM_NO_MEMORY(error, "a trial");
    pm_status status = run_and_judge(&self, recording, &verdict->seconds, error);
    free(self.bytes);
    double allowed = tolerance(route->precision, trial->form.y);
    verdict->error = sqrt(self.squares / (double)(self.stretches * self.length));
    verdict->right = verdict->error <= allowed && self.largest <= OUTLIER * allowed;
    return status;
}
