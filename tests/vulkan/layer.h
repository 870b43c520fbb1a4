/* One small product, the same in every test so that they share their pipelines. */
#ifndef PM_TESTS_VULKAN_LAYER_H
#define PM_TESTS_VULKAN_LAYER_H

#include "support/fixture.h"

enum { LAYER_M = 45, LAYER_N = 3, LAYER_K = 256 };
enum { X_BYTES = sizeof(float[LAYER_N][LAYER_K]), Y_BYTES = sizeof(float[LAYER_N][LAYER_M]) };

typedef struct layer {
    fixture_rows rows;
    float *x;
    pm_product product; /* at f32 precision, with buffers of its own */
} layer;

/* `options` may be NULL. */
layer layer_make(fixture *f, const pm_weight_options *options);
/* Changes the host's copy only. */
void layer_draw_x(layer *self, uint64_t seed);
/* Against float64, at the product's precision. */
void assert_layer_output(const layer *self, const void *y);
/* Multiplies on a poisoned y, and checks it. */
void assert_layer_multiplies(fixture *f, const layer *self);
/* Forces the first route of the family that applies, at its precision. False if there is none. */
bool layer_use_family(fixture *f, layer *self, const char *family);

#endif
