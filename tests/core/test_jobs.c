/* The jobs that products become, and the routes that they get. */
#include "scenario.h"

#include <math.h>
#include <string.h>

/* Runs and checks the products in one call. Their jobs are in `spy` afterwards. */
static void run_together(fixture *f, const staged *runs, size_t count) {
    const pm_product *products[3];
    for (size_t i = 0; i < count; i++) products[i] = &runs[i].product;
    pm_recording *recording = fixture_recording(f);
    ASSERT_OK(f, pm_record_products(recording, products, count, &f->error));
    fixture_run(f, recording);
    for (size_t i = 0; i < count; i++) scenario_verify(f, &runs[i]);
}

static void run_alone(fixture *f, scenario plan) {
    staged run = scenario_stage(f, plan);
    run_together(f, &run, 1);
}

static void axes_are_folded(void **state) {
    fixture *f = fixture_open(state, NULL);
    const struct {
        scenario plan;
        uint64_t jobs, n, batch, repeat;
    } cases[] = {
        /* One matrix for all. */
        {{.n = 3, .batch = {4, 5}}, 1, 60, 1, 1},
        {{.n = 3, .batch = {4, 5}, .x.order = "r10"}, 4, 3, 5, 5},
        {{.n = 3, .batch = {4}, .x.order = "0r1"}, 1, 3, 4, 4},
        /* Grouped-query attention. */
        {{.n = 1, .batch = {8}, .weight_batch = {2}, .x.order = "0r1"}, 1, 4, 2, 1},
        {{.n = 3, .batch = {8}, .weight_batch = {2}}, 1, 12, 2, 1},
        {{.n = 3, .batch = {8}, .weight_batch = {2}, .x.order = "0r1"}, 1, 3, 8, 4},
        /* Two axes of matrices. */
        {{.n = 3, .batch = {4, 5}, .weight_batch = {4, 5}}, 1, 3, 20, 1},
        {{.n = 3, .batch = {2, 50}, .weight_batch = {2, 50}, .w.order = "r10"}, 2, 3, 50, 1},
    };
    for (size_t i = 0; i < PM_COUNT(cases); i++) {
        scenario plan = cases[i].plan;
        plan.m = plan.k = 8;
        run_alone(f, plan);
        assert_int_equal(spy.job_count, cases[i].jobs);
        const pm_job *last = &spy.jobs[spy.job_count - 1];
        assert_int_equal(last->n, cases[i].n);
        assert_int_equal(last->batch, cases[i].batch);
        assert_int_equal(last->repeat, cases[i].repeat);
        assert_int_equal(last->waits, spy.job_count == 1);
    }
}

static void products_of_one_call_round_x_once(void **state) {
    fixture *f = fixture_open(state, NULL);
    scenario plan = {"q8_0", .m = 20, .n = 4, .k = 64, .rounding = PM_INPUT_INT8_PER_TOKEN};
    staged runs[] = {scenario_stage(f, plan), scenario_stage(f, plan), scenario_stage(f, plan)};
    runs[1].product.x = runs[2].product.x = runs[0].product.x;
    run_together(f, runs, 3);
    assert_int_equal(spy.job_count, 4);
    for (size_t i = 0; i < 4; i++) {
        assert_int_equal(spy.jobs[i].kind, i == 0 ? PM_JOB_ROUND : PM_JOB_PRODUCT);
        assert_int_equal(spy.jobs[i].waits, i < 2);
        if (i > 0) assert_int_equal(spy.jobs[i].call, spy.jobs[1].call);
    }
}

static void calls_share_temporaries(void **state) {
    fixture *f = fixture_open(state, NULL);
    staged run =
        scenario_stage(f, (scenario){"q4_0", "q4_0", .m = 20, .n = 4, .k = 64, .y.type = PM_F16});
    pm_recording *recording = fixture_recording(f);
    uint64_t before = spy.live_bytes;
    for (int i = 0; i < 5; i++) ASSERT_OK(f, pm_record_product(recording, &run.product, &f->error));
    assert_int_equal(spy.live_bytes, before);
    ASSERT_OK(f, pm_recording_prepare(recording, &f->error));
    assert_int_equal(spy.live_bytes - before, sizeof(float[4][20]));
    assert_true(spy.jobs[0].call == spy.jobs[1].call && spy.jobs[1].call != spy.jobs[2].call);
}

static void a_gate_needs_no_memory_beside_an_f32_result(void **state) {
    fixture *f = fixture_open(state, NULL);
    staged run = scenario_stage(f, (scenario){"q4_0", "q4_0", .m = 20, .n = 4, .k = 64});
    pm_recording *recording = fixture_recording(f);
    uint64_t before = spy.live_bytes;
    ASSERT_OK(f, pm_record_product(recording, &run.product, &f->error));
    fixture_run(f, recording);
    assert_int_equal(spy.live_bytes, before);
    scenario_verify(f, &run);
}

/* ---- Made-up routes, all of which the mock runs as the reference ---- */

typedef struct habits {
    double slowness;
    uint64_t most_tokens, scratch_per_token, fixed_scratch;
} habits;

/* With the rates below, a route of slowness 1 takes 1 us, and 1 ns more for each multiplication. */
static const char *assess(const pm_device *device, const pm_route *route, const pm_job *job,
                          pm_work *work) {
    (void)device;
    const habits *own = route->parameters;
    if (job->n > own->most_tokens) return "too many tokens";
    *work = (pm_work){.lane_ops = own->slowness * (double)(job->m * job->n * job->k * job->batch),
                      .workgroups = 1,
                      .resident = 1,
                      .passes = 1,
                      .scratch_bytes = own->scratch_per_token * job->n + own->fixed_scratch};
    return NULL;
}

enum { EXACT, HALF, FEW, GREEDY };

static fixture *open_with_routes(void **state, const char *limits) {
    static const habits all_habits[] = {{4, UINT64_MAX, 0, 0},
                                        {2, UINT64_MAX, 1000, 0},
                                        {1, 4, 0, 0},
                                        {1.5, UINT64_MAX, 0, 100000}};
    static const pm_route routes[] = {
        [EXACT] = {"exact", "plain", PM_PRECISION_F32, 0, assess, &all_habits[EXACT]},
        [HALF] = {"half", "tiled", PM_PRECISION_F16, 0, assess, &all_habits[HALF]},
        [FEW] = {"few", "vector", PM_PRECISION_INT8, 0, assess, &all_habits[FEW]},
        [GREEDY] = {"greedy", "tiled", PM_PRECISION_INT8, 0, assess, &all_habits[GREEDY]},
    };
    fixture *f = fixture_open(state, limits);
    pm_device *device = f->context->device;
    device->routes = routes;
    device->route_count = PM_COUNT(routes);
    device->rates = (pm_rates){.cores = 1,
                               .memory_bytes = 1e9,
                               .cache_bytes = 1e9,
                               .lane_ops = 1e9,
                               .matrix_flops = 1e9,
                               .pass_seconds = 1e-6};
    return f;
}

static void assert_route(fixture *f, const staged *run, size_t want) {
    size_t index;
    ASSERT_OK(f, pm_route_choose(f->context, &run->product, &index, &f->error));
    assert_int_equal(index, want);
    run_together(f, run, 1);
    const pm_route *route = &f->context->device->routes[want];
    for (size_t i = 0; i < spy.job_count; i++) assert_ptr_equal(spy.jobs[i].route, route);
    assert_non_null(strstr(f->debug_message, route->name));
}

static void the_cheapest_route_that_is_precise_enough_wins(void **state) {
    fixture *f = open_with_routes(state, NULL);
    staged run = scenario_stage(f, (scenario){"q4_0", .m = 20, .n = 4, .k = 64});
    assert_route(f, &run, EXACT);
    run.product.precision = PM_PRECISION_F16;
    assert_route(f, &run, HALF);
    run.product.precision = PM_PRECISION_DEFAULT;
    assert_route(f, &run, FEW);
    run.product.route = "exact";
    assert_route(f, &run, EXACT);
    run = scenario_stage(
        f, (scenario){"q4_0", .m = 20, .n = 5, .k = 64, .precision = PM_PRECISION_INT8});
    assert_route(f, &run, GREEDY);
}

static void routes_say_how_they_would_do(void **state) {
    fixture *f = open_with_routes(state, NULL);
    scenario plan = {"q4_0", .m = 20, .n = 5, .k = 64, .precision = PM_PRECISION_F16};
    pm_product product = scenario_stage(f, plan).product;
    pm_route_info info = PM_INIT(pm_route_info);
    assert_int_equal(pm_route_count(f->context), 4);
    ASSERT_OK(f, pm_route_describe(f->context, FEW, NULL, &info, &f->error));
    assert_string_equal(info.family, "vector");
    assert_true(!info.declined && info.precision == PM_PRECISION_INT8);
    ASSERT_OK(f, pm_route_describe(f->context, HALF, &product, &info, &f->error));
    assert_true(!info.declined && info.scratch_bytes == 5000);
    assert_true(fabs(info.estimated_seconds - 13.8e-6) < 1e-12);
    ASSERT_OK(f, pm_route_describe(f->context, FEW, &product, &info, &f->error));
    assert_string_equal(info.declined, "it is less precise than the product asks for");
    ASSERT_FAILS(f, pm_route_describe(f->context, 4, NULL, &info, &f->error), PM_ERROR_ARGUMENT,
                 "has 4 routes");

    product.route = "few";
    ASSERT_FAILS(f, pm_multiply(f->context, &product, &f->error), PM_ERROR_UNSUPPORTED,
                 "route few cannot compute this product: it is less precise");
    product.precision = PM_PRECISION_INT8;
    ASSERT_FAILS(f, pm_route_choose(f->context, &product, &(size_t){0}, &f->error),
                 PM_ERROR_UNSUPPORTED, "too many tokens");
    product.route = "fast";
    ASSERT_FAILS(f, pm_multiply(f->context, &product, &f->error), PM_ERROR_NOT_FOUND,
                 "no route \"fast\"; it has exact, half, few, greedy");
}

static void scratch_stays_within_an_allocation(void **state) {
    fixture *f = open_with_routes(state, "allocation=20000");
    scenario plan = {"q4_0", .m = 20, .n = 64, .k = 64, .precision = PM_PRECISION_INT8};
    staged run = scenario_stage(f, plan);
    assert_route(f, &run, HALF);
    assert_true(spy.job_count == 4 && spy.jobs[0].n == 16);
    run.product.route = "greedy";
    ASSERT_FAILS(f, pm_multiply(f->context, &run.product, &f->error), PM_ERROR_UNSUPPORTED,
                 "its scratch memory would not fit");
}

static void no_job_outlasts_a_submission(void **state) {
    fixture *f = open_with_routes(state, "submit=10");
    run_alone(f, (scenario){"q4_0", .m = 64, .n = 3, .k = 64, .batch = {2}, .weight_batch = {2}});
    assert_int_equal(spy.job_count, 12);
    for (size_t i = 0; i < spy.job_count; i++) {
        assert_true(spy.jobs[i].estimated_seconds <= 10e-6);
        assert_int_equal(spy.jobs[i].waits, i == 0);
    }
    /* Below the fixed cost of a job, cutting gains nothing. */
    run_alone(open_with_routes(state, "submit=1"), (scenario){.m = 4, .n = 4, .k = 4});
    assert_int_equal(spy.job_count, 1);
}

static void every_route_is_listed_once_and_one_is_exact(void **state) {
    fixture *f = fixture_open(state, NULL);
    staged run = scenario_stage(f, (scenario){"q4_0", .m = 20, .n = 4, .k = 64});
    size_t usable = 0, chosen;
    for (size_t i = 0; i < pm_route_count(f->context); i++) {
        pm_route_info info = PM_INIT(pm_route_info);
        ASSERT_OK(f, pm_route_describe(f->context, i, &run.product, &info, &f->error));
        if (info.declined) continue;
        usable++;
        assert_true(info.precision == PM_PRECISION_F32 && info.estimated_seconds > 0);
        run.product.route = info.name;
        ASSERT_OK(f, pm_route_choose(f->context, &run.product, &chosen, &f->error));
        assert_int_equal(chosen, i);
    }
    assert_true(usable > 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_SPY(axes_are_folded),
        ON_SPY(products_of_one_call_round_x_once),
        ON_SPY(calls_share_temporaries),
        ON_SPY(a_gate_needs_no_memory_beside_an_f32_result),
        ON_SPY(the_cheapest_route_that_is_precise_enough_wins),
        ON_SPY(routes_say_how_they_would_do),
        ON_SPY(scratch_stays_within_an_allocation),
        ON_SPY(no_job_outlasts_a_submission),
        ON_CPU(every_route_is_listed_once_and_one_is_exact),
        ON_GPU(every_route_is_listed_once_and_one_is_exact),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
