/* Quantizes a small matrix, packs it on the best device, and multiplies two tokens by it. */
#include <packmul.h>

#include <stdio.h>

enum { M = 4, N = 2, K = 64, Q8_0_BYTES = M * K / 32 * 34 };

typedef struct handles {
    pm_context *context;
    pm_weight *weight;
    pm_buffer *x, *y;
} handles;

static bool make_weight(handles *own, const float *values, pm_error *error) {
    pm_weight_desc desc = PM_INIT(pm_weight_desc);
    desc.format = "q8_0";
    desc.m = M;
    desc.k = K;

    /* A real model's blocks come from pm_weight_load(), or from the engine's own loader. */
    unsigned char blocks[Q8_0_BYTES];
    pm_target target = PM_INIT(pm_target);
    target.data = blocks;
    target.data_size = sizeof blocks;
    if (pm_quantize(&desc, values, &target, error)) return false;

    pm_source source = PM_INIT(pm_source);
    source.data = blocks;
    source.data_size = sizeof blocks;
    return pm_weight_create(own->context, &desc, &source, NULL, &own->weight, error) == PM_OK;
}

static bool multiply(handles *own, const float *x, float *y, pm_error *error) {
    size_t x_bytes = sizeof(float[N][K]), y_bytes = sizeof(float[N][M]);
    if (pm_buffer_create(own->context, x_bytes, &own->x, error)) return false;
    if (pm_buffer_create(own->context, y_bytes, &own->y, error)) return false;
    if (pm_buffer_write(own->x, 0, x, x_bytes, error)) return false;

    pm_product product = PM_INIT(pm_product);
    product.weight = own->weight;
    product.x.buffer = own->x;
    product.y.buffer = own->y;
    product.n = N;
    if (pm_multiply(own->context, &product, error)) return false;
    return pm_buffer_read(own->y, 0, y, y_bytes, error) == PM_OK;
}

static void print_beside_floats(const float *w, const float *x, const float *y) {
    for (int token = 0; token < N; token++) {
        for (int row = 0; row < M; row++) {
            double plain = 0;
            for (int i = 0; i < K; i++) plain += x[token * K + i] * w[row * K + i];
            printf("y[%d][%d] = %8.3f   from float weights: %8.3f\n", token, row,
                   y[token * M + row], plain);
        }
    }
}

int main(void) {
    float w[M * K], x[N * K], y[N * M];
    for (int i = 0; i < M * K; i++) w[i] = (float)(i % 13 - 6) / 4;
    for (int i = 0; i < N * K; i++) x[i] = (float)(i % 13 - 5) / 2;

    handles own = {0};
    pm_error error;
    bool done = pm_context_open(NULL, &own.context, &error) == PM_OK &&
                make_weight(&own, w, &error) && multiply(&own, x, y, &error);
    if (done)
        print_beside_floats(w, x, y);
    else
        fprintf(stderr, "%s: %s\n", pm_status_name(error.status), error.message);

    pm_buffer_release(own.x);
    pm_buffer_release(own.y);
    pm_weight_release(own.weight);
    pm_context_release(own.context);
    return done ? 0 : 1;
}
