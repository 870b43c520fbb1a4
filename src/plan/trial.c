/* Running a trial's products, and judging their output. */
#include "plan/trial.h"

#include "core/numbers.h"
#include "core/recording.h"

#include <math.h>
#include <stdlib.h>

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
    (*recording)->list.profile = NULL;
    (*recording)->quiet = true;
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
            matrix = (pm_trial_first_expert(trial, 0, token) + line % key->batch) % key->matrices;
        }
        const double *expected = &trial->expected[token % PM_TRIAL_TOKENS * trial->rows];
        uint64_t own = pm_trial_row(trial, matrix, row);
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
