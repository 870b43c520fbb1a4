/* Order, replay, lifetimes and failures. */
#include "scenario.h"

#include <string.h>

static const scenario SMALL = {"q4_0", .m = 20, .n = 2, .k = 64};
/* With a y of f16, the gate needs a temporary. */
static const scenario GATED = {"q4_0",  "q4_0",           .m = 100,           .n = 30,
                               .k = 64, .y.type = PM_F16, .bias = BIAS_SHARED};

static pm_weight *f32_weight(fixture *f, const float values[2][2]) {
    pm_weight_desc desc = {sizeof desc, "f32", .m = 2, .k = 2};
    pm_source source = {sizeof source, values, .data_size = sizeof(float[2][2])};
    return fixture_weight(f, &desc, &source, NULL);
}

static void assert_pair(fixture *f, const pm_buffer *buffer, float first, float second) {
    const float want[] = {first, second};
    assert_memory_equal(fixture_read(f, buffer), want, sizeof want);
}

static void replays_see_new_inputs_and_weights(void **state) {
    fixture *f = fixture_open(state, NULL);
    const float fibonacci[2][2] = {{0, 1}, {1, 1}}, start[] = {0, 1}, doubling[] = {0, 2};
    pm_weight *weight = f32_weight(f, fibonacci);
    pm_buffer *a = fixture_buffer(f, start, sizeof start),
              *b = fixture_buffer(f, NULL, sizeof start);
    pm_product there = {sizeof there,  weight, .x.buffer = a,
                        .y.buffer = b, .n = 1, .precision = PM_PRECISION_F32},
               back = there;
    back.x = there.y;
    back.y = there.x;
    pm_recording *recording = fixture_recording(f);
    ASSERT_OK(f, pm_record_product(recording, &there, &f->error));
    ASSERT_OK(f, pm_record_product(recording, &back, &f->error));
    for (int i = 0; i < 4; i++) ASSERT_OK(f, pm_recording_submit(recording, &f->error));

    /* Recording waits for what is running. */
    ASSERT_OK(f, pm_record_product(recording, &there, &f->error));
    assert_pair(f, a, 21, 34);
    fixture_run(f, recording);
    assert_pair(f, b, 89, 144);

    pm_source second_row = {sizeof second_row, doubling, .data_size = sizeof doubling};
    ASSERT_OK(f, pm_weight_write(weight, 1, 1, &second_row, &f->error));
    ASSERT_OK(f, pm_buffer_write(a, 0, start, sizeof start, &f->error));
    fixture_run(f, recording);
    assert_pair(f, b, 4, 8);

    ASSERT_OK(f, pm_recording_reset(recording, &f->error));
    ASSERT_OK(f, pm_record_product(recording, &back, &f->error));
    fixture_run(f, recording);
    assert_pair(f, a, 8, 16);
    assert_pair(f, b, 4, 8);
}

static void q_k_and_v_lie_side_by_side(void **state) {
    fixture *f = fixture_open(state, NULL);
    const float x[2][2] = {{1, 2}, {3, 4}};
    const float w[3][2][2] = {{{1, 0}, {0, 1}}, {{0, 1}, {1, 0}}, {{1, 1}, {1, -1}}};
    const float want[2][6] = {{1, 2, 2, 1, 3, -1}, {3, 4, 4, 3, 7, -1}};
    pm_view input = {.buffer = fixture_buffer(f, x, sizeof x)};
    pm_buffer *y = fixture_buffer(f, NULL, sizeof want);
    pm_product products[3];
    for (size_t i = 0; i < 3; i++)
        products[i] = (pm_product){sizeof(pm_product),
                                   f32_weight(f, w[i]),
                                   input,
                                   .y = {y, i * sizeof x[0], .row_stride = 6},
                                   .n = 2,
                                   .precision = PM_PRECISION_F32};
    pm_recording *recording = fixture_recording(f);
    const pm_product *all[] = {&products[0], &products[1], &products[2]};
    ASSERT_OK(f, pm_record_products(recording, all, 3, &f->error));
    fixture_run(f, recording);
    assert_memory_equal(fixture_read(f, y), want, sizeof want);
}

static void random_products_share_one_call(void **state) {
    fixture *f = fixture_open(state, "allocation=8192");
    for (uint64_t seed = 0; seed < 60; seed++) {
        staged runs[] = {scenario_stage(f, scenario_random(3 * seed)),
                         scenario_stage(f, scenario_random(3 * seed + 1)),
                         scenario_stage(f, scenario_random(3 * seed + 2))};
        const pm_product *all[] = {&runs[0].product, &runs[1].product, &runs[2].product};
        pm_recording *recording = fixture_recording(f);
        ASSERT_OK(f, pm_record_products(recording, all, 3, &f->error));
        fixture_run(f, recording);
        for (size_t i = 0; i < 3; i++) scenario_verify(f, &runs[i]);
        fixture_clear(f);
    }
}

static void temporaries_grow_after_preparing(void **state) {
    fixture *f = fixture_open(state, NULL);
    scenario one_token = GATED;
    one_token.n = 1;
    staged runs[] = {scenario_stage(f, one_token), scenario_stage(f, GATED),
                     scenario_stage(f, one_token)};
    pm_recording *recording = fixture_recording(f);
    for (size_t i = 0; i < 3; i++) {
        ASSERT_OK(f, pm_record_product(recording, &runs[i].product, &f->error));
        ASSERT_OK(f, pm_recording_prepare(recording, &f->error));
    }
    fixture_run(f, recording);
    for (size_t i = 0; i < 3; i++) scenario_verify(f, &runs[i]);
}

static void waiting_reports_the_last_submission(void **state) {
    fixture *f = fixture_open(state, NULL);
    staged run = scenario_stage(f, SMALL);
    pm_product no_tokens = run.product;
    no_tokens.n = 0;
    no_tokens.x.buffer = no_tokens.y.buffer = fixture_buffer(f, NULL, 0);
    pm_recording *recording = fixture_recording(f);
    double seconds = -1, again = -1;
    ASSERT_OK(f, pm_record_product(recording, &no_tokens, &f->error));
    ASSERT_OK(f, pm_recording_submit(recording, &f->error));
    ASSERT_OK(f, pm_recording_wait(recording, &seconds, &f->error));
    assert_true(seconds == 0);
    ASSERT_OK(f, pm_record_product(recording, &run.product, &f->error));
    ASSERT_OK(f, pm_recording_submit(recording, &f->error));
    ASSERT_OK(f, pm_recording_wait(recording, &seconds, &f->error));
    ASSERT_OK(f, pm_recording_wait(recording, &again, &f->error));
    assert_true(seconds > 0 && again == seconds);
}

static void a_recording_keeps_what_it_needs(void **state) {
    fixture *f = fixture_open(state, NULL);
    const float values[] = {1, 2, 3, 4};
    pm_weight_desc desc = {sizeof desc, "f32", .m = 2, .k = 2};
    pm_source source = {sizeof source, values, .data_size = sizeof values};
    pm_weight_options options = PM_INIT(pm_weight_options);
    pm_product product = {sizeof product, .n = 1, .precision = PM_PRECISION_F32};
    pm_weight *weight;
    ASSERT_OK(f, pm_buffer_create(f->context, 1 << 16, &options.storage, &f->error));
    ASSERT_OK(f, pm_weight_create(f->context, &desc, &source, &options, &weight, &f->error));
    ASSERT_OK(f, pm_buffer_create(f->context, sizeof values, &product.x.buffer, &f->error));
    ASSERT_OK(f, pm_buffer_write(product.x.buffer, 0, values, sizeof values, &f->error));
    product.weight = weight;
    product.y.buffer = fixture_buffer(f, NULL, sizeof(float[2]));
    pm_recording *recording;
    ASSERT_OK(f, pm_recording_create(f->context, &recording, &f->error));
    ASSERT_OK(f, pm_record_product(recording, &product, &f->error));

    pm_context_release(f->context);
    f->context = NULL;
    pm_buffer_release(options.storage);
    pm_weight_release(weight);
    pm_buffer_release(product.x.buffer);
    ASSERT_OK(f, pm_recording_submit(recording, &f->error));
    pm_recording_release(recording);
    assert_pair(f, product.y.buffer, 5, 11);
}

static void resetting_lets_go(void **state) {
    fixture *f = fixture_open(state, NULL);
    pm_recording *recording;
    ASSERT_OK(f, pm_recording_create(f->context, &recording, &f->error));
    staged run = scenario_stage(f, SMALL);
    ASSERT_OK(f, pm_record_product(recording, &run.product, &f->error));
    fixture_clear(f);
    fixture_run(f, recording);
    fixture_run(f, recording);
    assert_true(spy.live_allocations == 3 && spy.compiles == 1 && spy.waits == 2);
    ASSERT_OK(f, pm_recording_reset(recording, &f->error));
    assert_int_equal(spy.live_allocations, 0);
    fixture_run(f, recording);
    assert_int_equal(spy.submits, 2);
    pm_recording_release(recording);
}

static void a_failed_call_changes_nothing(void **state) {
    fixture *f = fixture_open(state, "allocation=8192");
    staged kept = scenario_stage(f, SMALL), dropped = scenario_stage(f, GATED);
    staged impossible = scenario_stage(f, (scenario){.m = 1, .n = 1, .k = 3000});
    pm_recording *recording = fixture_recording(f);
    ASSERT_OK(f, pm_record_product(recording, &kept.product, &f->error));
    ASSERT_OK(f, pm_recording_prepare(recording, &f->error));
    const pm_product *both[] = {&dropped.product, &impossible.product};
    ASSERT_FAILS(f, pm_record_products(recording, both, 2, &f->error), PM_ERROR_UNSUPPORTED,
                 "products[1]: ");
    fixture_run(f, recording);
    assert_int_equal(spy.compiles, 1);

    size_t allocations = spy.live_allocations;
    ASSERT_OK(f, pm_record_product(recording, &kept.product, &f->error));
    fixture_run(f, recording);
    assert_true(spy.job_count == 2 && spy.live_allocations == allocations);
    scenario_verify(f, &kept);
}

static pm_status whole_life(fixture *f, const fixture_rows *rows, staged *run) {
    pm_weight *weight = NULL;
    pm_buffer *buffer = NULL;
    pm_status status = pm_buffer_create(f->context, 20000, &buffer, &f->error);
    if (!status) status = pm_weight_create(f->context, &rows->desc, NULL, NULL, &weight, &f->error);
    if (!status) status = pm_weight_write(weight, 1, 200, &rows->source, &f->error);
    if (!status) status = pm_weight_export(weight, 1, 200, &rows->target, &f->error);
    if (!status) status = pm_multiply(f->context, &run->product, &f->error);
    pm_weight_release(weight);
    pm_buffer_release(buffer);
    return status;
}

static void any_failure_of_the_device_is_passed_on(void **state) {
    fixture *f = fixture_open(state, "allocation=8192");
    staged run = scenario_stage(f, GATED);
    fixture_rows rows = fixture_random_rows(f, "q8_0", 200, 64, 1, 1);
    rows.desc.m = 210;
    size_t before = spy.calls, allocations = spy.live_allocations;
    ASSERT_OK(f, whole_life(f, &rows, &run));
    for (size_t calls = spy.calls - before, i = 0; i < calls; i++) {
        spy.failure = PM_ERROR_DEVICE_MEMORY;
        spy.calls_to_failure = i;
        ASSERT_FAILS(f, whole_life(f, &rows, &run), PM_ERROR_DEVICE_MEMORY, "injected");
        assert_int_equal(spy.live_allocations, allocations);
    }
    ASSERT_OK(f, whole_life(f, &rows, &run));
    scenario_verify(f, &run);
}

static void a_lost_device_gets_no_more_work(void **state) {
    fixture *f = fixture_open(state, NULL);
    staged run = scenario_stage(f, SMALL);
    pm_recording *recording = fixture_recording(f), *other = fixture_recording(f);
    ASSERT_OK(f, pm_record_product(recording, &run.product, &f->error));
    ASSERT_OK(f, pm_recording_submit(recording, &f->error));
    const pm_status lost = spy.failure = PM_ERROR_DEVICE_LOST;
    ASSERT_FAILS(f, pm_recording_wait(recording, NULL, &f->error), lost, "injected");

    size_t calls = spy.calls;
    const char *advice = "release the context and open a new one";
    float values[64];
    pm_buffer *buffer = run.product.y.buffer;
    ASSERT_FAILS(f, pm_recording_submit(recording, &f->error), lost, advice);
    ASSERT_FAILS(f, pm_recording_wait(recording, NULL, &f->error), lost, advice);
    ASSERT_FAILS(f, pm_record_product(other, &run.product, &f->error), lost, advice);
    ASSERT_FAILS(f, pm_buffer_read(buffer, 0, values, 4, &f->error), lost, advice);
    ASSERT_FAILS(f, pm_buffer_write(buffer, 0, "abc", 4, &f->error), lost, advice);
    ASSERT_FAILS(f, pm_buffer_create(f->context, 4, &buffer, &f->error), lost, advice);
    ASSERT_FAILS(f, pm_weight_unpack(run.product.weight, 0, 1, values, &f->error), lost, advice);
    assert_int_equal(spy.calls, calls);
    scenario_check(fixture_open(state, NULL), SMALL);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EVERY_DEVICE(replays_see_new_inputs_and_weights),
        ON_EVERY_DEVICE(q_k_and_v_lie_side_by_side),
        ON_SPY(random_products_share_one_call),
        ON_EVERY_DEVICE(temporaries_grow_after_preparing),
        ON_EVERY_DEVICE(waiting_reports_the_last_submission),
        ON_EVERY_DEVICE(a_recording_keeps_what_it_needs),
        ON_SPY(resetting_lets_go),
        ON_SPY(a_failed_call_changes_nothing),
        ON_SPY(any_failure_of_the_device_is_passed_on),
        ON_SPY(a_lost_device_gets_no_more_work),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
