/* Batch invariance: which order of summation is picked, and the bits on real devices. */
#include "mock.h"

enum { INVARIANT = PM_PRODUCT_BATCH_INVARIANT };

static void one_order_serves_every_n_whatever_the_plans(void **state) {
    mock.routes[PLAIN].actual = (mock_cost){1, 0};
    fixture *f = mock_open(state);
    ASSERT_OK(f, mock_tune(f, mock_shape(&(uint64_t){1}, 1), NULL));
    /* The matrix route is 2.8 times behind at one token, and the vector ones 17 times at 2048. */
    for (uint64_t n = 1; n <= 256; n *= 4) {
        pm_route_choice choice = mock_choice(f, n, INVARIANT);
        assert_int_equal(choice.index, MATRIX);
        assert_int_equal(choice.basis, PM_BASIS_INVARIANT);
    }
    pm_product product = mock_product(f, 1);
    product.flags = INVARIANT;
    product.route = "vector";
    ASSERT_FAILS(f, pm_multiply(f->context, &product, &f->error), PM_ERROR_UNSUPPORTED,
                 "another order");
}

static void the_fastest_route_of_the_order_runs(void **state) {
    mock.routes[MATRIX].estimate.fixed = 1000;
    fixture *f = mock_open(state);
    assert_int_equal(mock_choice(f, 1, INVARIANT).index, VECTOR);
    assert_int_equal(mock_choice(f, 4000, INVARIANT).index, WIDE_VECTOR);
}

static void a_product_that_the_order_declines_is_cut(void **state) {
    mock.routes[MATRIX].most_n = 2048;
    pm_route_choice choice = mock_choice(mock_open(state), 3000, INVARIANT);
    assert_int_equal(choice.index, MATRIX);
    assert_int_equal(choice.jobs, 2);
}

enum { M = 256, K = 4096, EXPERTS = 3 };

typedef struct subject {
    fixture *f;
    pm_weight *weight;
    uint64_t m, k;
    bool experts;
    pm_buffer *unpacked; /* of f16, in place of the weight */
} subject;

/* One value in 128 is an outlier, which kernels treat apart from the others. */
static void fill(float *values, uint64_t count, uint64_t seed, float size) {
    for (uint64_t i = 0; i < count; i++) {
        values[i] = size * ((float)fixture_random(&seed, 1 << 20) * 0x1p-19f - 1);
        if (fixture_random(&seed, 128) == 0) values[i] *= 100;
    }
}

static bool is_watched(uint64_t line, uint64_t lines) {
    return line == 0 || line == lines / 2 || line == lines - 1;
}

/* The same token first, in the middle and last, among far larger ones. */
static const float *multiply(const subject *self, uint64_t n, uint64_t batch) {
    fixture *f = self->f;
    uint64_t lines = n * batch;
    float *x = fixture_alloc(f, lines * self->k * sizeof *x);
    int32_t *ids = fixture_alloc(f, lines * sizeof *ids);
    for (uint64_t line = 0; line < lines; line++) {
        bool watched = is_watched(line, lines);
        fill(x + line * self->k, self->k, watched ? 1 : line + 2, watched ? 1 : 3e4f);
        ids[line] = watched ? 1 : (int32_t)(line % EXPERTS);
    }
    pm_product product = PM_INIT(pm_product);
    product.weight = self->weight;
    if (self->unpacked) {
        product.unpacked = (pm_view){.buffer = self->unpacked, .type = PM_F16};
        product.unpacked_m = self->m;
        product.unpacked_k = self->k;
    }
    product.x = (pm_view){.buffer = fixture_buffer(f, x, lines * self->k * sizeof *x),
                          .batch_stride = {n * self->k}};
    product.y = (pm_view){.buffer = fixture_buffer(f, NULL, lines * self->m * sizeof *x),
                          .batch_stride = {n * self->m}};
    product.n = n;
    product.batch[0] = batch;
    product.flags = INVARIANT;
    if (self->experts) product.experts.buffer = fixture_buffer(f, ids, lines * sizeof *ids);
    ASSERT_OK(f, pm_multiply(f->context, &product, &f->error));
    return fixture_read(f, product.y.buffer);
}

static void assert_same_bits(const subject *self, const float *alone, uint64_t n, uint64_t batch) {
    const float *y = multiply(self, n, batch);
    for (uint64_t line = 0; line < n * batch; line++) {
        if (is_watched(line, n * batch))
            assert_memory_equal(y + line * self->m, alone, self->m * sizeof *y);
    }
}

static subject make_subject(fixture *f, uint64_t m, uint64_t k, bool experts) {
    fixture_rows rows = fixture_random_rows(f, "q4_K", m, k, experts ? EXPERTS : 1, 5);
    return (subject){f, fixture_weight(f, &rows.desc, &rows.source, NULL), m, k, experts, NULL};
}

static void a_token_keeps_its_bits(void **state) {
    static const uint64_t tokens[] = {2, 8, 9, 32, 512};
    subject dense = make_subject(fixture_open(state, NULL), M, K, false);
    float alone[M];
    memcpy(alone, multiply(&dense, 1, 1), sizeof alone);
    assert_true(alone[0] != 0 && alone[0] != alone[M - 1]);
    for (size_t i = 0; i < PM_COUNT(tokens); i++) assert_same_bits(&dense, alone, tokens[i], 1);
    assert_same_bits(&dense, alone, 3, 5);

    /* The weight is now in three parts, and x in two allocations. */
    dense = make_subject(fixture_open(state, "allocation=262144"), M, K, false);
    assert_same_bits(&dense, alone, 20, 1);
}

static void a_token_keeps_its_bits_among_experts(void **state) {
    subject experts = make_subject(fixture_open(state, NULL), 32, 512, true);
    const float *alone = multiply(&experts, 1, 1);
    assert_same_bits(&experts, alone, 9, 1);
    assert_same_bits(&experts, alone, 100, 1);
}

static void a_token_keeps_its_bits_in_attention(void **state) {
    fixture *f = fixture_open(state, NULL);
    fixture_rows keys = fixture_random_rows(f, "f16", 80, 128, 1, 5);
    subject head = {f, .m = 80, .k = 128,
                    .unpacked = fixture_buffer(f, keys.source.data, (size_t)2 * 80 * 128)};
    const float *alone = multiply(&head, 1, 1);
    assert_true(alone[0] != 0);
    assert_same_bits(&head, alone, 9, 4);
    assert_same_bits(&head, alone, 300, 1);
}

/* NULL if the route declines. */
static const void *forced_result(fixture *f, pm_product product, const char *route) {
    product.route = route;
    pm_status status = pm_multiply(f->context, &product, &f->error);
    if (status == PM_ERROR_UNSUPPORTED) return NULL;
    ASSERT_OK(f, status);
    return fixture_read(f, product.y.buffer);
}

/* Returns how many routes had an earlier one to agree with. */
static size_t compare_routes(fixture *f, const char *format, uint64_t k) {
    const uint64_t m = 48, n = 10;
    fixture_rows rows = fixture_random_rows(f, format, m, k, 1, 5);
    float *x = fixture_alloc(f, n * k * sizeof *x);
    for (uint64_t t = 0; t < n; t++) fill(x + t * k, k, t + 1, t == 3 ? 3e5f : 1);
    pm_product product = PM_INIT(pm_product);
    product.weight = fixture_weight(f, &rows.desc, &rows.source, NULL);
    product.x.buffer = fixture_buffer(f, x, n * k * sizeof *x);
    product.y.buffer = fixture_buffer(f, NULL, n * m * sizeof *x);
    product.n = n;

    const pm_device *device = f->context->device;
    const void **results = (const void **)fixture_alloc(f, device->route_count * sizeof *results);
    size_t compared = 0;
    for (size_t i = 0; i < device->route_count; i++) {
        const pm_route *route = &device->routes[i];
        size_t relatives = 0, first = 0;
        for (size_t j = 0; j < device->route_count; j++)
            relatives += device->routes[j].summation == route->summation;
        results[i] =
            route->summation && relatives > 1 ? forced_result(f, product, route->name) : NULL;
        if (!results[i]) continue;
        while (!results[first] || device->routes[first].summation != route->summation) first++;
        if (memcmp(results[i], results[first], n * m * sizeof *x) != 0)
            fail_msg("%s and %s differ for %s", route->name, device->routes[first].name, format);
        compared += first < i;
    }
    return compared;
}

/* One token is too large for f16. The long k gives the chains unequal numbers of hauls. */
static void routes_of_one_order_give_the_same_bits(void **state) {
    fixture *f = fixture_open(state, NULL);
    size_t compared = compare_routes(f, "q4_K", 9472) + compare_routes(f, "f16", 112);
    if (compared == 0) skip();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_MOCK(one_order_serves_every_n_whatever_the_plans),
        ON_MOCK(the_fastest_route_of_the_order_runs),
        ON_MOCK(a_product_that_the_order_declines_is_cut),
        ON_CPU(routes_of_one_order_give_the_same_bits),
        ON_GPU(routes_of_one_order_give_the_same_bits),
        ON_CPU(a_token_keeps_its_bits),
        ON_GPU(a_token_keeps_its_bits),
        ON_CPU(a_token_keeps_its_bits_in_attention),
        ON_GPU(a_token_keeps_its_bits_in_attention),
        ON_CPU(a_token_keeps_its_bits_among_experts),
        ON_GPU(a_token_keeps_its_bits_among_experts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
