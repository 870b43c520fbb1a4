#include "scenario.h"

#include "base/workers.h"

#include <inttypes.h>
#include <math.h>

static void release(void *object) {
    staged *run = object;
    inputs_release(&run->data);
    matrices_release(&run->weight);
    matrices_release(&run->gate);
    resident_release(&run->packed_weight);
    resident_release(&run->packed_gate);
}

static problem completed(scenario plan) {
    static const char *const plain[] = {[PM_F32] = "f32", [PM_F16] = "f16", [PM_BF16] = "bf16"};
    plan.unpacked = !plan.format;
    if (!plan.format) plan.format = plain[plan.w.type];
    if (!plan.precision) plan.precision = PM_PRECISION_F32;
    plan.x.snug = plan.y.snug = plan.w.snug = plan.ids.snug = true;
    plan.bias_layout.snug = plan.residual_layout.snug = true;
    plan.id_values = IDS_SOME_INVALID;
    plan.w_size = 0.1;
    plan.input_scale = 1.0f / 32;
    plan.input_zero_point = 5;
    return problem_completed(plan);
}

static void stage_weight(fixture *f, problem task, matrices *host, resident *packed) {
    ASSERT_OK(f, matrices_make(host, &task, &f->error));
    ASSERT_OK(f, resident_make(packed, f->context, &task, host, &f->error));
}

staged scenario_stage(fixture *f, scenario plan) {
    staged *run = fixture_object(f, sizeof *run, release);
    problem task = completed(plan), gate = task;
    gate.format = task.gate_format;
    gate.seed = ~task.seed;
    workers_limit(1); /* The problems are too small to pay for starting threads. */
    stage_weight(f, task, &run->weight, &run->packed_weight);
    if (task.gated) stage_weight(f, gate, &run->gate, &run->packed_gate);
    ASSERT_OK(f, inputs_make(&run->data, &task, &f->error));
    ASSERT_OK(f, inputs_upload(&run->data, f->context, &f->error));
    ASSERT_OK(f, array_upload(&run->data.y, f->context, &f->error));
    run->product =
        inputs_product(&run->data, &run->packed_weight, &run->packed_gate, run->data.y.view.buffer);
    /* The library is to see the zeros that stand for 1. */
    memcpy(run->product.batch, plan.batch, sizeof plan.batch);
    return *run;
}

/* Relative to y itself, with no allowance for few elements or for terms that cancel. */
static double plain_error(fixture *f, const array *y, const reference *expected,
                          const void *output) {
    float *values = fixture_alloc(f, y->columns * sizeof *values);
    double errors = 0, sizes = 0;
    for (uint64_t line = 0; line < array_lines(y); line++) {
        array_get(y, output, line, values);
        for (uint64_t i = 0; i < y->columns; i++) {
            double want = reference_at(expected, line, i, 0).value;
            errors += (values[i] - want) * (values[i] - want);
            sizes += want * want;
        }
    }
    return errors == 0 ? 0 : sqrt(errors / sizes);
}

void scenario_verify(fixture *f, const staged *run) {
    const double half_a_place[] = {[PM_F32] = 0, [PM_F16] = 0x1p-11, [PM_BF16] = 0x1p-8};
    const array *y = &run->data.y;
    const void *output = fixture_read(f, y->view.buffer);
    double tolerance = precision_tolerance(run->product.precision);
    reference expected = {0};
    ASSERT_OK(
        f, reference_make(&expected, &run->data, &run->weight, &run->gate, UINT64_MAX, &f->error));
    verdict found = verdict_of_bytes(y, &expected, output, tolerance);
    double error = plain_error(f, y, &expected, output);
    reference_release(&expected);
    if (!verdict_passed(&found) || !(error <= tolerance + half_a_place[y->view.type]))
        fail_msg("seed %" PRIu64 ": the relative error is %g. %s", run->data.task.seed, error,
                 found.fault);
}

void scenario_check(fixture *f, scenario plan) {
    staged run = scenario_stage(f, plan);
    ASSERT_OK(f, pm_multiply(f->context, &run.product, &f->error));
    scenario_verify(f, &run);
    fixture_clear(f);
}

static layout random_layout(uint64_t *seed, bool may_broadcast, uint64_t types) {
    static const char *const orders[] = {"r01", "r01", "r10", "0r1", "01r", "1r0",
                                         "10r", "r0",  "r1",  "1r",  "r"};
    layout place = {.type = (pm_dtype)fixture_random(seed, types)};
    place.order = orders[fixture_random(seed, may_broadcast ? PM_COUNT(orders) : 7)];
    place.skew = (uint32_t)(fixture_random(seed, 2) * fixture_random(seed, 5000));
    place.gap = (uint32_t)(fixture_random(seed, 2) * fixture_random(seed, 300));
    return place;
}

static void random_batches(scenario *plan, uint64_t *seed) {
    if (plan->format && fixture_random(seed, 4) == 0) {
        plan->experts = 1 + fixture_random(seed, 4);
        plan->batch[0] = 1 + fixture_random(seed, 3);
        return;
    }
    for (size_t axis = 0; axis < 2; axis++) {
        plan->weight_batch[axis] = 1 + fixture_random(seed, plan->format ? 2 : 3);
        plan->batch[axis] = plan->weight_batch[axis] * (1 + fixture_random(seed, 3));
    }
}

scenario scenario_random(uint64_t seed) {
    static const char *const formats[] = {NULL, "q4_0", "q8_0"};
    scenario plan = {.seed = seed};
    plan.format = formats[fixture_random(&seed, 3)];
    plan.m = 8 + fixture_random(&seed, fixture_random(&seed, 8) ? 60 : 300);
    plan.n = fixture_random(&seed, 3) ? 1 + fixture_random(&seed, 9) : 1;
    plan.k = plan.format ? 32 * (1 + fixture_random(&seed, 3)) : 2 + fixture_random(&seed, 90);
    random_batches(&plan, &seed);
    plan.bias = (bias_kind)fixture_random(&seed, 3);
    plan.residual = (residual_kind)fixture_random(&seed, 3);
    if (plan.format && !plan.residual) plan.gate_format = formats[fixture_random(&seed, 3)];
    if (fixture_random(&seed, 2)) plan.rounding = (pm_input_rounding)fixture_random(&seed, 3);
    plan.w = random_layout(&seed, true, 3);
    plan.x = random_layout(&seed, true, plan.rounding ? 2 : 3);
    plan.y = random_layout(&seed, false, 3);
    plan.residual_layout = random_layout(&seed, true, 3);
    plan.bias_layout = random_layout(&seed, false, 3);
    plan.ids = random_layout(&seed, false, 1);
    plan.has_matrix_scales = plan.format && fixture_random(&seed, 3) == 0;
    plan.has_column_order = plan.format && fixture_random(&seed, 3) == 0;
    return plan;
}
