/* What the CPU promises of whole products beyond their accuracy, which `packmul check` covers. */
#include "backends/backend.h"
#include "backends/cpu/schedule.h"
#include "support/fixture.h"

#include <math.h>
#include <string.h>

enum { M = 83, N = 135, K = 768, EXPERTS = 3, SLOTS = 2, OUTPUTS = SLOTS * N * M };

static pm_product make_product(fixture *f, const char *format, float *x) {
    uint64_t seed = 1;
    int32_t ids[N * SLOTS];
    for (size_t i = 0; i < N * K; i++) x[i] = (float)fixture_random(&seed, 2001) / 999 - 1;
    for (size_t i = 0; i < N * K / 128; i++) x[fixture_random(&seed, N * K)] *= 100; /* outliers */
    for (size_t i = 0; i < N * SLOTS; i++) ids[i] = (int32_t)fixture_random(&seed, EXPERTS);
    fixture_rows rows = fixture_random_rows(f, format, M, K, EXPERTS, seed);
    pm_product product = {sizeof product, .n = N, .batch = {SLOTS}};
    product.weight = fixture_weight(f, &rows.desc, &rows.source, NULL);
    product.experts.buffer = fixture_buffer(f, ids, sizeof ids);
    product.x.buffer = fixture_buffer(f, x, sizeof(float) * N * K);
    product.y = (pm_view){.buffer = fixture_buffer(f, NULL, sizeof(float) * OUTPUTS),
                          .row_stride = SLOTS * M,
                          .batch_stride = {M}};
    return product;
}

static const float *multiply(fixture *f, const pm_product *product) {
    ASSERT_OK(f, pm_multiply(f->context, product, &f->error));
    return fixture_read(f, product->y.buffer);
}

static void assert_same_bits(void **state, const char *format, const char *const routes[3]) {
    static float x[N * K], first[OUTPUTS];
    for (size_t i = 0; i < 3; i++) {
        ((fixture *)*state)->options.threads = 1 + 2 * i;
        fixture *f = fixture_open(state, NULL);
        pm_product product = make_product(f, format, x);
        product.route = routes[i];
        product.n = i == 2 ? 7 : N;
        const float *y = multiply(f, &product);
        if (i == 0) memcpy(first, y, sizeof first);
        assert_memory_equal(y, first, product.n * SLOTS * M * sizeof(float));
    }
}

static void bits_depend_on_neither_route_nor_threads_nor_n(void **state) {
    const char *const integers[] = {"vector_int8", "blocked_int8", "tiled_int8"};
    const char *const formats[] = {"q4_K", "q6_K", "q8_0", "q5_1", "iq4_xs"};
    for (size_t i = 0; i < PM_COUNT(formats); i++) assert_same_bits(state, formats[i], integers);
    assert_same_bits(state, "f16", (const char *const[]){"vector_f32", "blocked_f32", "tiled_f32"});
}

/* Few rows are where routes that sum in different orders come closest in time. */
static void multiply_few_rows(fixture *f, const char *format, uint64_t flags, float *results) {
    static const uint64_t rows[] = {1, 3, 20, M}, tokens[] = {1, 2, 8, 40};
    static float x[N * K];
    pm_buffer *input = make_product(f, format, x).x.buffer;
    for (size_t i = 0; i < PM_COUNT(rows) * PM_COUNT(tokens); i++) {
        uint64_t m = rows[i / PM_COUNT(tokens)], n = tokens[i % PM_COUNT(tokens)];
        fixture_rows made = fixture_random_rows(f, format, m, K, 1, 1);
        pm_product product = {sizeof product, .x.buffer = input, .n = n, .flags = flags};
        product.weight = fixture_weight(f, &made.desc, &made.source, NULL);
        product.y.buffer = fixture_buffer(f, NULL, sizeof(float) * n * m);
        memcpy(results, multiply(f, &product), sizeof(float) * n * m);
        results += n * m;
    }
}

static void the_planners_choice_gives_the_same_bits_on_any_threads(void **state) {
    static float first[OUTPUTS], other[OUTPUTS];
    const char *const formats[] = {"f32", "f16", "q8_0"};
    const uint64_t threads[] = {1, 2, 9};
    for (size_t i = 0; i < 2 * PM_COUNT(formats); i++) {
        for (size_t t = 0; t < PM_COUNT(threads); t++) {
            ((fixture *)*state)->options.threads = threads[t];
            multiply_few_rows(fixture_open(state, NULL), formats[i / 2],
                              i % 2 ? PM_PRODUCT_BATCH_INVARIANT : 0, t ? other : first);
            if (t) assert_memory_equal(other, first, sizeof first);
        }
    }
}

static void a_token_that_is_not_finite_spoils_itself_alone(void **state) {
    static float x[N * K];
    fixture *f = fixture_open(state, NULL);
    const char *const formats[] = {"q4_K", "q8_0", "f16"};
    for (size_t i = 0; i < PM_COUNT(formats); i++) {
        pm_product product = make_product(f, formats[i], x);
        x[K + 300] = NAN;
        x[2 * K + 5] = INFINITY;
        ASSERT_OK(f, pm_buffer_write(product.x.buffer, 0, x, sizeof x, &f->error));
        const float *y = multiply(f, &product);
        for (size_t j = 0; j < OUTPUTS; j++) {
            size_t token = j / (SLOTS * M);
            assert_int_equal(!isfinite(y[j]), token == 1 || token == 2);
        }
    }
}

static void the_portable_kernels_serve_when_all_is_disabled(void **state) {
    static float x[N * K];
    ((fixture *)*state)->options.disable = "avx2,dotprod";
    fixture *f = fixture_open(state, NULL);
    pm_device_info info = PM_INIT(pm_device_info);
    ASSERT_OK(f, pm_context_device(f->context, &info, &f->error));
    assert_string_equal(info.features, "");
    pm_product product = make_product(f, "q6_K", x);
    const float *y = multiply(f, &product);
    product.route = "reference";
    const float *want = multiply(f, &product);
    double error = 0, size = 0;
    for (size_t i = 0; i < OUTPUTS; i++) {
        error += pow((double)y[i] - want[i], 2);
        size += pow((double)want[i], 2);
    }
    assert_true(error > 0 && sqrt(error / size) < 1e-2);
}

typedef struct relay {
    size_t stage, count;
    atomic_size_t sum, faults;
} relay;

/* Each stage must have run each of its tasks once by now. */
static size_t next_leg(void *argument) {
    relay *race = argument;
    race->faults += race->sum != race->count * (race->count + 1) / 2;
    race->sum = 0;
    race->count = ++race->stage < 2000 ? 1 + race->stage * 7 % 11 : 0;
    return race->count;
}

static void run_leg(void *argument, size_t index) { ((relay *)argument)->sum += index + 1; }

static void stages_never_overlap(void **state) {
    (void)state;
    for (size_t threads = 1; threads <= 5; threads++) {
        relay race = {0};
        pm_parallel_stages(&(pm_settings){.threads = threads},
                           &(pm_stages){next_leg, run_leg, &race});
        assert_int_equal(race.stage, 2000);
        assert_int_equal(race.faults, 0);
    }
}

static void assert_schedule(size_t units, size_t threads, size_t least, size_t most) {
    pm_schedule schedule = pm_schedule_make(units, threads, least, most);
    assert_int_equal(pm_schedule_start(&schedule, 0), 0);
    assert_int_equal(pm_schedule_start(&schedule, schedule.tasks), units);
    for (size_t task = 0; task < schedule.tasks; task++) {
        size_t size = pm_schedule_start(&schedule, task + 1) - pm_schedule_start(&schedule, task);
        assert_in_range(size, 1, task + threads >= schedule.tasks || least > most ? least : most);
    }
}

static void tasks_cover_all_work_and_end_small(void **state) {
    (void)state;
    for (size_t units = 1; units < 200; units++)
        for (size_t threads = 1; threads <= 5; threads++)
            for (size_t most = 0; most < 40; most += 3)
                assert_schedule(units, threads, 1 + units % 3, most);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_CPU(bits_depend_on_neither_route_nor_threads_nor_n),
        ON_CPU(the_planners_choice_gives_the_same_bits_on_any_threads),
        ON_CPU(a_token_that_is_not_finite_spoils_itself_alone),
        ON_CPU(the_portable_kernels_serve_when_all_is_disabled),
        cmocka_unit_test(stages_never_overlap),
        cmocka_unit_test(tasks_cover_all_work_and_end_small)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
