/* How a product's work grows and how it is cut. Work is counted, and never timed. */
#include "disguise.h"
#include "dry_run.h"
#include "heap.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct size {
    uint64_t m, n, k;
} size;

/* Nothing reads or writes its memory. */
static pm_product product_of(fixture *f, const char *format, size of) {
    pm_weight_desc desc = {sizeof desc, format, .m = of.m, .k = of.k};
    return (pm_product){sizeof(pm_product), fixture_weight(f, &desc, NULL, NULL),
                        .x.buffer = fixture_buffer(f, NULL, of.n * of.k * sizeof(float)),
                        .y.buffer = fixture_buffer(f, NULL, of.n * of.m * sizeof(float)),
                        .n = of.n};
}

typedef struct cost {
    pm_route_info route;
    uint64_t host_bytes, device_bytes, threads, dispatches;
} cost;

/* Of preparing the product on one route. It is all zeros if the route declines. */
static cost cost_of(fixture *f, pm_product product, size_t route) {
    cost found = {.route = PM_INIT(pm_route_info)};
    ASSERT_OK(f, pm_route_describe(f->context, route, &product, &found.route, &f->error));
    if (found.route.declined) return found;
    product.route = found.route.name;
    pm_recording *recording;
    dry_counts before = dry;
    heap_watch(HEAP_OWN_CODE);
    ASSERT_OK(f, pm_recording_create(f->context, &recording, &f->error));
    ASSERT_OK(f, pm_record_product(recording, &product, &f->error));
    ASSERT_OK(f, pm_recording_prepare(recording, &f->error));
    found.host_bytes = heap_live_bytes();
    heap_watch(HEAP_UNWATCHED);
    pm_recording_release(recording);
    found.device_bytes = dry.allocated_bytes - before.allocated_bytes;
    found.threads = dry.threads - before.threads;
    found.dispatches = dry.dispatches - before.dispatches;
    return found;
}

static void assert_tenfold_at_most(const char *route, const char *what, double usual,
                                   double large) {
    if (large > 10 * usual) fail_msg("%s of %s: %g, and then %g", what, route, usual, large);
}

/* The estimate is the cost model's sum of the bytes and instructions that a route counts. */
static void compare_costs(fixture *f, pm_product usual, pm_product large) {
    double best[2] = {INFINITY, INFINITY};
    for (size_t i = 0; i < pm_route_count(f->context); i++) {
        cost a = cost_of(f, usual, i), b = cost_of(f, large, i);
        if (!a.route.declined) best[0] = fmin(best[0], a.route.estimated_seconds);
        if (!b.route.declined) best[1] = fmin(best[1], b.route.estimated_seconds);
        if (a.route.declined || b.route.declined) continue;
#define COMPARE(field)                                                                             \
    assert_tenfold_at_most(a.route.name, #field, (double)a.field, (double)b.field)
        COMPARE(route.scratch_bytes);
        a.host_bytes += a.route.scratch_bytes; /* which the CPU may have had to spare */
        COMPARE(host_bytes);
        COMPARE(device_bytes);
        COMPARE(threads);
        COMPARE(dispatches);
    }
    assert_true(isfinite(best[0]));
    assert_tenfold_at_most("the best route", "the estimate", best[0], best[1]);
}

static void check_growth(fixture *f) {
    for (uint64_t n = 1; n <= 64; n *= 64) {
        const size usual = {4096, n, 4096};
        const size larger[] = {{40960, n, 4096}, {4096, 10 * n, 4096}, {4096, n, 40960}};
        for (size_t i = 0; i < PM_COUNT(larger); i++) {
            compare_costs(f, product_of(f, "q4_0", usual), product_of(f, "q4_0", larger[i]));
            fixture_clear(f);
        }
    }
}

static void ten_times_the_size_costs_at_most_ten_times_as_much(void **state) {
    check_growth(fixture_open(state, NULL));
}

static void by_nvidia(gpu_properties gpu) { gpu.v12->driverID = VK_DRIVER_ID_NVIDIA_PROPRIETARY; }

static fixture *open_dry(void **state, void (*edit)(gpu_properties), const char *limits) {
    disguise_as(VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, edit, DRY_RUN);
    ((fixture *)*state)->options.disable = "matrix";
    dry = (dry_counts){0};
    return fixture_open(state, limits);
}

static void ten_times_the_size_on_a_gpu(void **state) {
    check_growth(open_dry(state, by_nvidia, NULL));
    assert_true(dry.threads > 0);
}

/* Submits the products on a route of one dispatch, and returns the estimate for one of them. */
static double submit_dry(fixture *f, size of, size_t count) {
    pm_product product = product_of(f, "q4_0", of);
    pm_route_info route = PM_INIT(pm_route_info);
    for (size_t i = 0; !route.name || strcmp(route.family, "tiled_f32") != 0; i++)
        ASSERT_OK(f, pm_route_describe(f->context, i, &product, &route, &f->error));
    product.route = route.name;
    pm_recording *recording = fixture_recording(f);
    for (size_t i = 0; i < count; i++)
        ASSERT_OK(f, pm_record_product(recording, &product, &f->error));
    dry = (dry_counts){0};
    fixture_run(f, recording);
    return route.estimated_seconds;
}

/* Each thread does as much, so a submission's threads tell its share of the time. */
static void assert_submissions_within(double limit, double seconds) {
    assert_true(seconds > 4 * limit);
    assert_int_equal(dry.submissions, dry.command_buffers);
    assert_in_range(dry.submissions, 1, (size_t)(2 * seconds / limit) + 1);
    for (size_t i = 0; i < dry.submissions; i++)
        assert_true(seconds * (double)dry.threads_in[i] / (double)dry.threads <= limit);
}

static void long_work_is_cut_for_a_watchdog(void **state) {
    const double usual_limit = 0.1;
    const size long_product = {8192, 8192, 8192}, short_product = {4096, 512, 4096};
    fixture *f = open_dry(state, by_nvidia, NULL);
    assert_submissions_within(usual_limit, submit_dry(f, long_product, 1));
    assert_submissions_within(usual_limit, 100 * submit_dry(f, short_product, 100));
    submit_dry(f, short_product, 1);
    assert_int_equal(dry.submissions, 1);

    uint64_t threads = dry.threads;
    f = open_dry(state, by_nvidia, "submit=1000");
    assert_submissions_within(1e-3, submit_dry(f, short_product, 1));
    assert_int_equal(dry.threads, threads);
}

/* Returns how many routes took one of the products. */
static size_t prepare_every_route(fixture *f) {
    const size sizes[] = {{1 << 21, 1, 32}, {16, 1 << 17, 32}, {512, 40, 8192}};
    size_t taken = 0;
    for (size_t i = 0; i < 2 * PM_COUNT(sizes); i++) {
        pm_product product = product_of(f, i % 2 ? "f16" : "iq4_nl", sizes[i / 2]);
        for (size_t route = 0; route < pm_route_count(f->context); route++)
            taken += !cost_of(f, product, route).route.declined;
        fixture_clear(f);
    }
    return taken;
}

static void with_vulkans_least(gpu_properties gpu) {
    by_nvidia(gpu);
    gpu.limits->maxComputeSharedMemorySize = 16384;
    gpu.limits->maxComputeWorkGroupInvocations = gpu.limits->maxComputeWorkGroupSize[0] = 128;
    for (int axis = 0; axis < 3; axis++) gpu.limits->maxComputeWorkGroupCount[axis] = 65535;
}

static void the_least_limits_are_kept(void **state) {
    assert_true(prepare_every_route(open_dry(state, with_vulkans_least, NULL)) > 0);
    assert_int_equal(dry.widest_workgroup, 128);
    assert_int_equal(dry.widest_grid, 65535);
}

static uint32_t lanes;

static void with_wide_subgroups(gpu_properties gpu) {
    by_nvidia(gpu);
    gpu.v11->subgroupSize = lanes;
}

/* AMD's have 64 lanes, and Qualcomm's 128. */
static void workgroups_are_whole_wide_subgroups(void **state) {
    for (lanes = 64; lanes <= 128; lanes *= 2) {
        assert_true(prepare_every_route(open_dry(state, with_wide_subgroups, NULL)) > 0);
        assert_true(dry.full_subgroup_threads > 0 && dry.full_subgroup_threads % lanes == 0);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_CPU(ten_times_the_size_costs_at_most_ten_times_as_much),
        IN_DISGUISE(ten_times_the_size_on_a_gpu),
        IN_DISGUISE(long_work_is_cut_for_a_watchdog),
        IN_DISGUISE(the_least_limits_are_kept),
        IN_DISGUISE(workgroups_are_whole_wide_subgroups),
    };
    unsetenv("PACKMUL_VULKAN_VALIDATE"); /* It would not know the pipelines. */
    return cmocka_run_group_tests(tests, NULL, NULL);
}
