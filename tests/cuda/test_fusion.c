/* Products that share x, and a gate with its up, in one launch. With PACKMUL_TEST_GPU=cuda these
 * run on the real card. */
#include "support/fixture.h"

#include "backends/cuda/launch.h"
#include "runtime/recording.h"

#include <math.h>

enum { K = 1024, EXPERTS = 3, MOST_TOKENS = 70, MOST_PRODUCTS = 5 };
static const uint64_t TOKENS[] = {1, 9, MOST_TOKENS};

/* Products on one x. Each token of one with experts has one slot. */
typedef struct layer {
    fixture *f;
    uint64_t n, matrices;
    float *x;
    int32_t ids[MOST_TOKENS];
    pm_product shared, products[MOST_PRODUCTS];
    fixture_rows rows[MOST_PRODUCTS];
    size_t count;
} layer;

static layer start_layer(fixture *f, uint64_t n, bool has_experts) {
    layer made = {f, n, has_experts ? EXPERTS : 1, .shared = PM_INIT(pm_product)};
    made.x = fixture_random_rows(f, "f32", MOST_TOKENS, K, 1, 1).values;
    made.shared.x.buffer = fixture_buffer(f, made.x, n * K * sizeof(float));
    made.shared.n = n;
    for (size_t i = 0; i < n; i++) made.ids[i] = (int32_t)((i + 1) % made.matrices);
    if (has_experts) made.shared.experts.buffer = fixture_buffer(f, made.ids, sizeof made.ids);
    return made;
}

static pm_product *add_product(layer *self, const char *format, uint64_t m) {
    fixture_rows *rows = &self->rows[self->count];
    pm_product *product = &self->products[self->count++];
    *rows = fixture_random_rows(self->f, format, m, K, self->matrices, 1 + self->count);
    *product = self->shared;
    product->weight = fixture_weight(self->f, &rows->desc, &rows->source, NULL);
    product->y.buffer = fixture_buffer(self->f, NULL, self->n * m * sizeof(float));
    return product;
}

/* Runs some of the products as one call, and returns how many kernels multiplied. */
static size_t run_products(const layer *self, size_t first, size_t count) {
    fixture *f = self->f;
    const pm_product *products[MOST_PRODUCTS];
    for (size_t i = 0; i < count; i++) products[i] = &self->products[first + i];
    pm_recording *recording = fixture_recording(f);
    ASSERT_OK(f, pm_record_products(recording, products, count, &f->error));
    fixture_run(f, recording);
    const pm_job_list *list = &recording->operations.list;
    pm_gpu_schedule schedule;
    ASSERT_OK(f, pm_gpu_schedule_create(f->context->device, &pm_cuda_launcher, list->jobs,
                                        list->count, &schedule, &f->error));
    size_t launches = 0;
    for (size_t i = 0; i < schedule.dispatch_count; i++)
        launches += schedule.dispatches[i].phase == PM_PHASE_MAIN;
    pm_gpu_schedule_free(&schedule);
    return launches;
}

static double exact(const layer *self, size_t index, uint64_t token, uint64_t row) {
    const fixture_rows *rows = &self->rows[index];
    const float *w = rows->values + ((uint64_t)self->ids[token] * rows->desc.m + row) * K;
    double sum = 0;
    for (size_t i = 0; i < K; i++) sum += (double)w[i] * self->x[token * K + i];
    return sum;
}

/* A gate's rows are those of the next product. The bound is that of the default precision. */
static void assert_right(const layer *self, size_t index) {
    const float *y = fixture_read(self->f, self->products[index].y.buffer);
    uint64_t m = self->rows[index].desc.m;
    double errors = 0, sizes = 0;
    for (uint64_t i = 0; i < self->n * m; i++) {
        double wanted = exact(self, index, i / m, i % m);
        if (self->products[index].gate) {
            double gate = exact(self, index + 1, i / m, i % m);
            wanted *= gate / (1 + exp(-gate));
        }
        errors += (y[i] - wanted) * (y[i] - wanted), sizes += wanted * wanted;
    }
    assert_true(sqrt(errors / sizes) < 1e-2);
}

static void products_on_one_x_take_one_launch(void **state) {
    for (size_t i = 0; i < 2 * PM_COUNT(TOKENS); i++) {
        layer qkv = start_layer(fixture_open(state, NULL), TOKENS[i / 2], i % 2);
        add_product(&qkv, "q4_K", 136);
        add_product(&qkv, "q4_K", 35);
        add_product(&qkv, "q4_K", 16);
        assert_int_equal(run_products(&qkv, 0, qkv.count), 1);
        for (size_t j = 0; j < qkv.count; j++) assert_right(&qkv, j);
    }
}

static void a_gate_and_its_up_take_one_launch(void **state) {
    for (size_t i = 0; i < 2 * PM_COUNT(TOKENS); i++) {
        layer mlp = start_layer(fixture_open(state, NULL), TOKENS[i / 2], i % 2);
        pm_product *up = add_product(&mlp, "q4_K", 83);
        up->gate = add_product(&mlp, "q4_K", 83)->weight;
        assert_int_equal(run_products(&mlp, 0, 1), 1);
        assert_right(&mlp, 0);
    }
}

static void unlike_products_and_a_fifth_get_their_own(void **state) {
    for (size_t unlike = 0; unlike < 4; unlike++) {
        layer all = start_layer(fixture_open(state, NULL), 2, false);
        for (size_t i = 0; i < (unlike == 0 ? 4 : 1); i++) add_product(&all, "q4_K", 32);
        pm_product *last = add_product(&all, unlike == 1 ? "q6_K" : "q4_K", 32);
        if (unlike == 2) last->precision = PM_PRECISION_F32;
        if (unlike == 3) last->x.buffer = fixture_buffer(all.f, all.x, sizeof(float) * 2 * K);
        assert_int_equal(run_products(&all, 0, all.count), 2);
        for (size_t i = 0; i < all.count; i++) assert_right(&all, i);
    }
}

static void a_shared_launch_keeps_the_bits_of_batch_invariance(void **state) {
    layer pair = start_layer(fixture_open(state, NULL), 9, false);
    pair.shared.flags = PM_PRODUCT_BATCH_INVARIANT;
    add_product(&pair, "q4_K", 48);
    pm_product *second = add_product(&pair, "q4_K", 48);
    assert_int_equal(run_products(&pair, 0, 2), 1);
    const float *together = fixture_read(pair.f, second->y.buffer);
    second->y.buffer = fixture_buffer(pair.f, NULL, pair.n * 48 * sizeof(float));
    run_products(&pair, 1, 1);
    assert_memory_equal(fixture_read(pair.f, second->y.buffer), together,
                        pair.n * 48 * sizeof(float));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_CUDA(products_on_one_x_take_one_launch),
        ON_CUDA(a_gate_and_its_up_take_one_launch),
        ON_CUDA(unlike_products_and_a_fifth_get_their_own),
        ON_CUDA(a_shared_launch_keeps_the_bits_of_batch_invariance),
    };
    if (strcmp(fixture_gpu(), "cuda") != 0) fixture_emulate_cuda();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
