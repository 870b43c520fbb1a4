#include "life.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { Y_COUNT = LIFE_N * LIFE_M, Y_BYTES = sizeof(float[Y_COUNT]) };

static void receive_log(void *user, pm_log_level level, const char *message) {
    life *self = user;
    if (level == PM_LOG_ERROR) self->f->options.log(self->f, level, message);
    if (level != PM_LOG_WARNING) return;
    self->warnings++;
    snprintf(self->warning, sizeof self->warning, "%s", message);
}

life *life_make(fixture *f) {
    life *self = fixture_alloc(f, sizeof *self);
    self->f = f;
    self->options = f->options;
    self->options.log = receive_log;
    self->options.log_user = self;
    self->options.threads = 1;
    self->options.cache = "";
    self->rows = fixture_random_rows(f, "q8_0", LIFE_M, LIFE_K, 1, 1);
    uint64_t seed = 1;
    for (size_t i = 0; i < LIFE_N * LIFE_K; i++)
        self->x[i / LIFE_K][i % LIFE_K] = (float)fixture_random(&seed, 2001) / 1000 - 1;
    return self;
}

life *life_share_device(life *self) {
    self->shared = (pm_vulkan_device)PM_INIT(pm_vulkan_device);
    ASSERT_OK(self->f, pm_vulkan_get_device(self->f->context, &self->shared, &self->f->error));
    self->options.vulkan = &self->shared;
    return self;
}

void life_end(life *self) {
    if (self->context != self->lent) pm_context_release(self->context);
    pm_file_release(self->file);
    pm_weight_release(self->weight);
    pm_buffer_release(self->input);
    pm_buffer_release(self->output);
    pm_recording_release(self->recording);
    memset((void *)&self->context, 0, sizeof *self - offsetof(life, context));
}

pm_status life_run(life *self, const step *steps) {
    pm_status status = PM_OK;
    while (*steps && status == PM_OK) status = (*steps++)(self);
    return status;
}

void life_live(life *self, const step *steps) {
    if (life_run(self, steps) != PM_OK) fail_msg("%s", self->error.message);
    life_end(self);
}

pm_status open_context(life *self) {
    self->context = self->lent;
    return self->lent ? PM_OK : pm_context_open(&self->options, &self->context, &self->error);
}

pm_status create_weight(life *self) {
    return pm_weight_create(self->context, &self->rows.desc, &self->rows.source, NULL,
                            &self->weight, &self->error);
}

/* Both ends lie inside bands, which are read back first. */
pm_status rewrite_rows(life *self) {
    enum { FIRST = 3, COUNT = 20 };
    pm_source rows = self->rows.source;
    size_t row_bytes = rows.data_size / LIFE_M;
    rows.data = (const char *)rows.data + FIRST * row_bytes;
    rows.data_size = COUNT * row_bytes;
    return pm_weight_write(self->weight, FIRST, COUNT, &rows, &self->error);
}

pm_status unpack_rows(life *self) {
    float values[LIFE_M * LIFE_K];
    pm_status status = pm_weight_unpack(self->weight, 0, LIFE_M, values, &self->error);
    if (status == PM_OK) assert_memory_equal(values, self->rows.values, sizeof values);
    return status;
}

pm_status create_input(life *self) {
    return pm_buffer_create(self->context, sizeof self->x, &self->input, &self->error);
}

pm_status write_input(life *self) {
    return pm_buffer_write(self->input, 0, self->x, sizeof self->x, &self->error);
}

/* The plain product, and then the gated one. */
pm_status create_output(life *self) {
    return pm_buffer_create(self->context, 2 * Y_BYTES, &self->output, &self->error);
}

/* New memory may hold an earlier life's results. */
pm_status clear_output(life *self) {
    static const char zeros[2 * Y_BYTES];
    return pm_buffer_write(self->output, 0, zeros, sizeof zeros, &self->error);
}

static pm_product plain_product(const life *self) {
    return (pm_product){sizeof(pm_product),
                        .weight = self->weight,
                        .x.buffer = self->input,
                        .y.buffer = self->output,
                        .n = LIFE_N,
                        .precision = PM_PRECISION_F32,
                        .flags = self->product_flags};
}

pm_status multiply(life *self) {
    pm_product product = plain_product(self);
    return pm_multiply(self->context, &product, &self->error);
}

pm_status create_recording(life *self) {
    return pm_recording_create(self->context, &self->recording, &self->error);
}

pm_status record_plain_and_gated(life *self) {
    pm_product plain = plain_product(self), gated = plain;
    gated.gate = self->weight;
    gated.y.offset = Y_BYTES;
    gated.route = self->route;
    return pm_record_products(self->recording, (const pm_product *[]){&plain, &gated}, 2,
                              &self->error);
}

pm_status submit(life *self) { return pm_recording_submit(self->recording, &self->error); }

pm_status wait_for_recording(life *self) {
    return pm_recording_wait(self->recording, NULL, &self->error);
}

static pm_status read_and_judge(life *self, bool gated) {
    float y[Y_COUNT];
    pm_status status = pm_buffer_read(self->output, gated * Y_BYTES, y, sizeof y, &self->error);
    if (status != PM_OK) return status;
    double wrong = 0, whole = 0;
    for (size_t i = 0; i < Y_COUNT; i++) {
        const float *x = self->x[i / LIFE_M], *w = self->rows.values + i % LIFE_M * LIFE_K;
        double exact = 0;
        for (size_t c = 0; c < LIFE_K; c++) exact += (double)x[c] * w[c];
        if (gated) exact *= exact / (1 + exp(-exact));
        wrong += (y[i] - exact) * (y[i] - exact);
        whole += exact * exact;
    }
    if (!(sqrt(wrong / whole) < 1e-5)) fail_msg("the relative error is %g", sqrt(wrong / whole));
    return PM_OK;
}

pm_status read_product(life *self) { return read_and_judge(self, false); }

pm_status read_gated(life *self) { return read_and_judge(self, true); }
