/* Kernels that round x themselves give the bits that they give for a rounded copy. Only an f32 x is
 * rounded that way, so the same values in bf16 make the copy. */
#include "backends/vulkan/device.h"
#include "runtime/context.h"
#include "support/fixture.h"

#include <string.h>

/* More columns than the first vector tile takes in a round, so that it finds the range in parts. */
enum { M = 32, K = 4608 };

static PFN_vkCmdDispatch real_dispatch;
static unsigned dispatches;

static void count_dispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
    dispatches++;
    real_dispatch(commands, x, y, z);
}

static const char *first_of_family(const fixture *f, const char *family) {
    const pm_device *device = f->context->device;
    for (size_t i = 0; i < device->route_count; i++) {
        if (strcmp(device->routes[i].family, family) == 0) return device->routes[i].name;
    }
    return NULL;
}

/* Between -8 and 4, with each token's extremes in other places. */
static pm_view make_x(fixture *f, uint64_t n, pm_dtype type) {
    float *wide = fixture_alloc(f, n * K * sizeof *wide);
    uint16_t *narrow = fixture_alloc(f, n * K * sizeof *narrow);
    uint64_t seed = 7;
    for (uint64_t i = 0; i < n * K; i++) {
        wide[i] = ((float)fixture_random(&seed, 256) - 128) / (float)(64 << i % 5);
        uint64_t token = i / K, column = i % K;
        if (column == K - 1 - token) wide[i] = -8 + (float)token / 4;
        if (column == K / 8 + token) wide[i] = 4;
        uint32_t bits;
        memcpy(&bits, &wide[i], sizeof bits);
        narrow[i] = (uint16_t)(bits >> 16);
    }
    pm_buffer *buffer = type == PM_F32 ? fixture_buffer(f, wide, n * K * sizeof *wide)
                                       : fixture_buffer(f, narrow, n * K * sizeof *narrow);
    return (pm_view){.buffer = buffer, .type = type};
}

static const float *multiply(fixture *f, pm_product product, pm_dtype type) {
    product.x = make_x(f, product.n, type);
    product.y.buffer = fixture_buffer(f, NULL, product.n * M * sizeof(float));
    dispatches = 0;
    ASSERT_OK(f, pm_multiply(f->context, &product, &f->error));
    return fixture_read(f, product.y.buffer);
}

static pm_product plain_product(fixture *f, const char *family, uint64_t n) {
    fixture_rows rows = fixture_random_rows(f, "q8_0", M, K, 1, 5);
    pm_product product = PM_INIT(pm_product);
    product.weight = fixture_weight(f, &rows.desc, &rows.source, NULL);
    product.n = n;
    product.route = first_of_family(f, family);
    pm_feature needed = strcmp(family, "vector_i8") ? PM_FEATURE_MATRIX : PM_FEATURE_INTEGER_DOT;
    if (!pm_vk_has((pm_vk_device *)f->context->device, needed)) skip();
    assert_non_null(product.route);
    return product;
}

static void compare_with_a_copy(fixture *f, const char *family, uint64_t n) {
    pm_vk_device *device = (pm_vk_device *)f->context->device;
    real_dispatch = device->vk.CmdDispatch;
    device->vk.CmdDispatch = count_dispatch;
    pm_product product = plain_product(f, family, n);
    size_t bytes = n * M * sizeof(float);
    const float *unrounded = multiply(f, product, PM_F32);
    unsigned plain_dispatches = dispatches;
    for (pm_input_rounding kind = PM_INPUT_INT8_PER_TOKEN; kind <= PM_INPUT_INT8_STATIC; kind++) {
        product.input_rounding = kind;
        if (kind == PM_INPUT_INT8_STATIC)
            product.input_scale = 0.03f, product.input_zero_point = -21;
        const float *expected = multiply(f, product, PM_BF16);
        assert_int_equal(dispatches, plain_dispatches + 1);
        assert_memory_not_equal(expected, unrounded, bytes);
        assert_memory_equal(multiply(f, product, PM_F32), expected, bytes);
        assert_int_equal(dispatches, plain_dispatches);
    }
}

static void the_vector_kernel_rounds_its_token(void **state) {
    compare_with_a_copy(fixture_open(state, NULL), "vector_i8", 1);
}

static void preparing_x_rounds_it(void **state) {
    compare_with_a_copy(fixture_open(state, NULL), "fragment", 11);
}

static double estimate_for_rounding(fixture *f, const char *family, pm_dtype type) {
    pm_product product = plain_product(f, family, 4);
    product.x = make_x(f, product.n, type);
    product.y.buffer = fixture_buffer(f, NULL, product.n * M * sizeof(float));
    size_t route;
    ASSERT_OK(f, pm_route_choose(f->context, &product, &route, &f->error));
    pm_route_info plain = PM_INIT(pm_route_info), rounded = plain;
    ASSERT_OK(f, pm_route_describe(f->context, route, &product, &plain, &f->error));
    product.input_rounding = PM_INPUT_INT8_PER_TOKEN;
    ASSERT_OK(f, pm_route_describe(f->context, route, &product, &rounded, &f->error));
    return rounded.estimated_seconds - plain.estimated_seconds;
}

static void the_planner_knows_which_routes_save_the_dispatch(void **state) {
    fixture *f = fixture_open(state, NULL);
    double dispatch = f->context->device->rates.pass_seconds;
    assert_true(estimate_for_rounding(f, "direct", PM_F32) >
                estimate_for_rounding(f, "fragment", PM_F32) + dispatch);
    assert_true(estimate_for_rounding(f, "direct", PM_BF16) <
                estimate_for_rounding(f, "direct", PM_F32));
}

int main(void) {
    const struct CMUnitTest tests[] = {ON_VULKAN(the_vector_kernel_rounds_its_token),
                                       ON_VULKAN(preparing_x_rounds_it),
                                       ON_VULKAN(the_planner_knows_which_routes_save_the_dispatch)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
