/* A remembered choice is the one that the cost model would make anew. */
#include "runtime/context.h"
#include "support/fixture.h"

enum { VARIANTS = 9 };

static pm_job variant(size_t index, pm_request *request) {
    static pm_memory stand_in;
    const uint64_t k = 4096;
    pm_job job = {.m = 96,
                  .n = 24,
                  .k = k,
                  .batch = 1,
                  .repeat = 1,
                  .w = {.memory = &stand_in,
                        .row_bytes = 2 * k,
                        .count = 1,
                        .scheme = {.code = PM_CODE_F16, .bits = 16}},
                  .x = {.memory = &stand_in, .row_stride = k},
                  .y = {.memory = &stand_in, .row_stride = 96}};
    *request = (pm_request){.precision = PM_PRECISION_INT8, .scratch_bytes = UINT64_MAX};
    if (index == 1) job.n = 25;
    if (index == 2) job.m = 200;
    if (index == 3) job.x.offset = 4;
    if (index == 4) job.x.row_stride++;
    if (index == 5) job.x.type = PM_F16;
    if (index == 6) job.w.offset = 2;
    if (index == 7) request->summation = UINT64_MAX;
    if (index == 8) job.x_rounded = PM_INPUT_INT8_PER_TOKEN;
    return job;
}

static void jobs_that_differ_in_one_fact_are_told_apart(void **state) {
    pm_context *context = fixture_open(state, NULL)->context;
    pm_plan_key key = {"f16", .kind = PM_PLAN_UNPACKED};
    for (size_t i = 0; i < (size_t)2 * VARIANTS; i++) {
        pm_request request;
        pm_job job = variant(i % VARIANTS, &request);
        pm_choice fresh = pm_choose_route(context->device, &job, request);
        pm_choice remembered =
            pm_memo_choose(&context->planner.memo, context->device, &key, &job, request);
        assert_ptr_equal(remembered.route, fresh.route);
        assert_true(remembered.seconds == fresh.seconds);
    }
    assert_int_equal(context->planner.memo.next, VARIANTS);
}

int main(void) {
    const struct CMUnitTest tests[] = {ON_VULKAN(jobs_that_differ_in_one_fact_are_told_apart)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
