#include "layer.h"

#include "problem/problem.h"

#include <math.h>
#include <string.h>

void layer_draw_x(layer *self, uint64_t seed) {
    for (size_t i = 0; i < X_BYTES / sizeof(float); i++)
        self->x[i] = (float)fixture_random(&seed, 2001) / 1000 - 1;
}

layer layer_make(fixture *f, const pm_weight_options *options) {
    layer self = {fixture_random_rows(f, "q4_0", LAYER_M, LAYER_K, 1, 1), fixture_alloc(f, X_BYTES),
                  PM_INIT(pm_product)};
    layer_draw_x(&self, 1);
    self.product.weight = fixture_weight(f, &self.rows.desc, &self.rows.source, options);
    self.product.x.buffer = fixture_buffer(f, self.x, X_BYTES);
    self.product.y.buffer = fixture_buffer(f, NULL, Y_BYTES);
    self.product.n = LAYER_N;
    self.product.precision = PM_PRECISION_F32;
    return self;
}

void assert_layer_output(const layer *self, const void *y) {
    const float *actual = y;
    double wrong = 0, whole = 0;
    for (size_t i = 0; i < Y_BYTES / sizeof(float); i++) {
        const float *x = self->x + i / LAYER_M * LAYER_K;
        const float *w = self->rows.values + i % LAYER_M * LAYER_K;
        double exact = 0;
        for (size_t c = 0; c < LAYER_K; c++) exact += (double)x[c] * w[c];
        wrong += (actual[i] - exact) * (actual[i] - exact);
        whole += exact * exact;
    }
    double error = sqrt(wrong / whole);
    if (!(error < precision_tolerance(self->product.precision)))
        fail_msg("the relative error is %g", error);
}

void assert_layer_multiplies(fixture *f, const layer *self) {
    const pm_view *y = &self->product.y;
    void *poison = memset(fixture_alloc(f, Y_BYTES), 0xff, Y_BYTES);
    ASSERT_OK(f, pm_buffer_write(y->buffer, y->offset, poison, Y_BYTES, &f->error));
    ASSERT_OK(f, pm_multiply(f->context, &self->product, &f->error));
    assert_layer_output(self, (char *)fixture_read(f, y->buffer) + y->offset);
}

bool layer_use_family(fixture *f, layer *self, const char *family) {
    pm_product product = self->product;
    product.route = NULL;
    product.precision = PM_PRECISION_INT8;
    for (size_t i = 0; i < pm_route_count(f->context); i++) {
        pm_route_info route = PM_INIT(pm_route_info);
        ASSERT_OK(f, pm_route_describe(f->context, i, &product, &route, &f->error));
        if (route.declined || strcmp(route.family, family) != 0) continue;
        self->product.route = route.name;
        self->product.precision = route.precision;
        return true;
    }
    return false;
}
