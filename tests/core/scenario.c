#include "scenario.h"

#include "core/numbers.h"

#include <inttypes.h>
#include <math.h>

enum { STATIC_ZERO_POINT = 5 };
static const float STATIC_SCALE = 1.0f / 32;

/* A row's index, then its two batch indices. */
typedef struct position {
    uint64_t at[3];
} position;

static uint64_t row_count(position counts) { return counts.at[0] * counts.at[1] * counts.at[2]; }

static position nth_row(position counts, uint64_t index) {
    return (position){{index % counts.at[0], index / counts.at[0] % counts.at[1],
                       index / counts.at[0] / counts.at[1]}};
}

static uint64_t row_start(const operand *array, position row) {
    const pm_view *view = &array->view;
    return view->offset / pm_dtype_size(view->type) + row.at[0] * view->row_stride +
           row.at[1] * view->batch_stride[0] + row.at[2] * view->batch_stride[1];
}

static double value_at(const operand *array, position row, uint64_t column) {
    return pm_load_float(array->view.type, array->host, row_start(array, row) + column);
}

/* All NaNs, and not on the device yet. */
static operand lay_out(fixture *f, placement place, uint64_t length, position counts) {
    size_t element = pm_dtype_size(place.type);
    operand array = {.view = {.offset = place.lead * element, .type = place.type}};
    uint64_t stride = length + place.gap;
    for (const char *axis = place.order ? place.order : "r01"; *axis; axis++) {
        *(*axis == 'r' ? &array.view.row_stride : &array.view.batch_stride[*axis - '0']) = stride;
        stride *= counts.at[*axis == 'r' ? 0 : *axis - '0' + 1];
    }
    array.elements = place.lead + stride;
    array.host = memset(fixture_alloc(f, array.elements * element), 0xff, array.elements * element);
    return array;
}

static pm_view upload(fixture *f, operand *array) {
    array->view.buffer =
        fixture_buffer(f, array->host, array->elements * pm_dtype_size(array->view.type));
    return array->view;
}

static operand random_operand(fixture *f, placement place, uint64_t length, position counts,
                              uint64_t *seed) {
    operand array = lay_out(f, place, length, counts);
    for (uint64_t row = 0; row < row_count(counts); row++) {
        uint64_t start = row_start(&array, nth_row(counts, row));
        for (uint64_t i = 0; i < length; i++)
            pm_store_float(place.type, array.host, start + i,
                           (float)fixture_random(seed, 1 << 20) / (1 << 19) - 1);
    }
    return array;
}

/* Builds x from the codes that it must round to, so no rounding rule is written a second time. */
static void fill_from_codes(staged *run, uint64_t start, uint64_t *seed) {
    bool fixed = run->plan.rounding == PM_INPUT_INT8_STATIC;
    float scale = fixed ? STATIC_SCALE : ldexpf(1, -5 - (int)fixture_random(seed, 3));
    int zero_point = fixed ? STATIC_ZERO_POINT : (int)fixture_random(seed, 200) - 100;
    for (uint64_t i = 0; i < run->plan.k; i++) {
        int code = i == 0 ? -128 : i == 1 ? 127 : (int)fixture_random(seed, 254) - 127;
        /* The first two span the range, or lie far outside a fixed one. */
        float beyond = fixed ? (i == 0 ? -40.0f : 40.0f) : 0;
        float error = i < 2 ? beyond : fixture_random(seed, 2) ? 0.25f : -0.25f;
        pm_store_float(run->x.view.type, run->x.host, start + i,
                       scale * ((float)(code - zero_point) + error));
        pm_store_float(run->x.view.type, run->exact_x.host, start + i,
                       scale * (float)(code - zero_point));
    }
}

static position token_counts(const scenario *plan) {
    return (position){{plan->n, plan->batch[0], plan->batch[1]}};
}

static void stage_input(fixture *f, staged *run, uint64_t *seed) {
    const scenario *plan = &run->plan;
    position counts = token_counts(plan);
    run->x = run->exact_x = random_operand(f, plan->x, plan->k, counts, seed);
    if (plan->rounding) {
        run->exact_x = lay_out(f, plan->x, plan->k, counts);
        for (uint64_t row = 0; row < row_count(counts); row++)
            fill_from_codes(run, row_start(&run->x, nth_row(counts, row)), seed);
    }
    run->product.x = upload(f, &run->x);
}

static void stage_output(fixture *f, staged *run, uint64_t *seed) {
    const scenario *plan = &run->plan;
    position counts = token_counts(plan);
    run->y = plan->residual == RESIDUAL_IN_Y ? random_operand(f, plan->y, plan->m, counts, seed)
                                             : lay_out(f, plan->y, plan->m, counts);
    run->product.y = upload(f, &run->y);
    if (plan->residual == RESIDUAL_IN_Y) run->residual = run->y;
    if (plan->residual == RESIDUAL_APART) {
        run->residual = random_operand(f, plan->residual_place, plan->m, counts, seed);
        upload(f, &run->residual);
    }
    run->product.residual = run->residual.view;
}

static uint64_t matrix_count(const scenario *plan) {
    return plan->experts ? plan->experts : plan->weight_batch[0] * plan->weight_batch[1];
}

static pm_weight *stage_weight(fixture *f, const scenario *plan, const char *format,
                               const float **values, uint64_t *seed) {
    fixture_rows rows = fixture_random_rows(f, format, plan->m, plan->k, matrix_count(plan),
                                            fixture_random(seed, UINT32_MAX));
    *values = rows.values;
    if (plan->has_matrix_scales) {
        float *scales = fixture_alloc(f, matrix_count(plan) * sizeof *scales);
        for (uint64_t i = 0; i < matrix_count(plan); i++)
            scales[i] =
                (0.3f + (float)fixture_random(seed, 1000) / 500) * (i % 3 == 1 ? -1.0f : 1.0f);
        for (uint64_t i = 0; i < matrix_count(plan) * plan->m * plan->k; i++)
            rows.values[i] *= scales[i / (plan->m * plan->k)];
        rows.desc.matrix_scales = scales;
    }
    return fixture_weight(f, &rows.desc, &rows.source, NULL);
}

static pm_view stage_bias(fixture *f, const scenario *plan, operand *bias, uint64_t *seed) {
    if (!plan->bias) return (pm_view){0};
    placement place = plan->bias_place;
    place.order = plan->bias == BIAS_PER_MATRIX ? "r" : "";
    *bias = random_operand(f, place, plan->m, (position){{matrix_count(plan), 1, 1}}, seed);
    return upload(f, bias);
}

static void stage_weights(fixture *f, staged *run, uint64_t *seed) {
    const scenario *plan = &run->plan;
    pm_product *product = &run->product;
    product->bias = stage_bias(f, plan, &run->bias, seed);
    if (plan->gate_format) {
        product->gate = stage_weight(f, plan, plan->gate_format, &run->gate_weights, seed);
        product->gate_bias = stage_bias(f, plan, &run->gate_bias, seed);
    }
    if (plan->format) {
        product->weight = stage_weight(f, plan, plan->format, &run->weights, seed);
        return;
    }
    position counts = {{plan->m, plan->weight_batch[0], plan->weight_batch[1]}};
    run->w = random_operand(f, plan->w, plan->k, counts, seed);
    product->unpacked = upload(f, &run->w);
    product->unpacked_m = plan->m;
    product->unpacked_k = plan->k;
}

/* Ids from -1 to one past the last expert. */
static void stage_ids(fixture *f, staged *run, uint64_t *seed) {
    const scenario *plan = &run->plan;
    placement place = {.lead = plan->ids_place.lead, .gap = plan->ids_place.gap};
    run->ids = lay_out(f, place, plan->batch[0], (position){{plan->n, 1, 1}});
    for (uint64_t i = 0; i < run->ids.elements; i++)
        ((int32_t *)run->ids.host)[i] = (int32_t)fixture_random(seed, plan->experts + 2) - 1;
    pm_view view = upload(f, &run->ids);
    run->product.experts = (pm_indices){view.buffer, view.offset, view.row_stride};
}

staged scenario_stage(fixture *f, scenario plan) {
    staged run = {.product = {sizeof run.product, .n = plan.n,
                              .precision = plan.precision ? plan.precision : PM_PRECISION_F32,
                              .input_rounding = plan.rounding, .input_scale = STATIC_SCALE,
                              .input_zero_point = STATIC_ZERO_POINT}};
    for (size_t axis = 0; axis < 2; axis++) {
        run.product.batch[axis] = plan.batch[axis];
        plan.batch[axis] = pm_max(plan.batch[axis], 1);
        plan.weight_batch[axis] = pm_max(plan.weight_batch[axis], 1);
        if (!plan.experts) run.product.weight_batch[axis] = plan.weight_batch[axis];
    }
    run.plan = plan;
    uint64_t seed = plan.seed;
    stage_weights(f, &run, &seed);
    stage_input(f, &run, &seed);
    stage_output(f, &run, &seed);
    if (plan.experts) stage_ids(f, &run, &seed);
    return run;
}

static double linear(const staged *run, const float *weights, const operand *bias, position token,
                     uint64_t row) {
    const scenario *plan = &run->plan;
    position in_w = {{row, token.at[1] / (plan->batch[0] / plan->weight_batch[0]),
                      token.at[2] / (plan->batch[1] / plan->weight_batch[1])}};
    uint64_t matrix = in_w.at[2] * plan->weight_batch[0] + in_w.at[1];
    if (plan->experts) {
        const int32_t *ids = run->ids.host;
        matrix = (uint64_t)ids[row_start(&run->ids, (position){{token.at[0]}}) + token.at[1]];
        if (matrix >= plan->experts) return 0;
    }
    double sum = bias->host ? value_at(bias, (position){{matrix}}, row) : 0;
    for (uint64_t i = 0; i < plan->k; i++) {
        double weight =
            weights ? weights[(matrix * plan->m + row) * plan->k + i] : value_at(&run->w, in_w, i);
        sum += weight * value_at(&run->exact_x, token, i);
    }
    return sum;
}

static double expected(const staged *run, position token, uint64_t row) {
    double value = linear(run, run->weights, &run->bias, token, row);
    if (run->residual.host) return value + value_at(&run->residual, token, row);
    if (!run->gate_weights) return value;
    double gate = linear(run, run->gate_weights, &run->gate_bias, token, row);
    return value * gate / (1 + exp(-gate));
}

/* The promise of the precision, and half of the last place of y's own type. */
static double tolerance(const pm_product *product) {
    const double of_precision[] = {1e-2, 1e-5, 1e-3, 1e-2}, of_type[] = {0, 0x1p-11, 0x1p-8};
    return of_precision[product->precision] + of_type[product->y.type];
}

void scenario_verify(fixture *f, const staged *run) {
    const scenario *plan = &run->plan;
    operand y = run->y;
    y.host = fixture_read(f, y.view.buffer);
    size_t element = pm_dtype_size(y.view.type);
    double error = 0, norm = 0;
    for (uint64_t index = 0; index < row_count(token_counts(plan)); index++) {
        position token = nth_row(token_counts(plan), index);
        for (uint64_t row = 0; row < plan->m; row++) {
            double want = expected(run, token, row), difference = value_at(&y, token, row) - want;
            error += difference * difference;
            norm += want * want;
        }
        memset((char *)y.host + row_start(&y, token) * element, 0xff, plan->m * element);
    }
    if (!(sqrt(error) <= tolerance(&run->product) * sqrt(norm)))
        fail_msg("seed %" PRIu64 ": the relative error is %g", plan->seed, sqrt(error / norm));
    for (uint64_t i = 0; i < y.elements * element; i++) {
        if (((const uint8_t *)y.host)[i] != 0xff)
            fail_msg("seed %" PRIu64 ": byte %" PRIu64 " outside y changed", plan->seed, i);
    }
}

void scenario_check(fixture *f, scenario plan) {
    staged run = scenario_stage(f, plan);
    ASSERT_OK(f, pm_multiply(f->context, &run.product, &f->error));
    scenario_verify(f, &run);
    fixture_clear(f);
}

static placement random_placement(uint64_t *seed, bool may_broadcast, uint64_t types) {
    static const char *const orders[] = {"r01", "r01", "r10", "0r1", "01r", "1r0",
                                         "10r", "r0",  "r1",  "1r",  "r"};
    placement place = {.type = (pm_dtype)fixture_random(seed, types)};
    place.order = orders[fixture_random(seed, may_broadcast ? PM_COUNT(orders) : 7)];
    place.lead = fixture_random(seed, 2) * fixture_random(seed, 5000);
    place.gap = fixture_random(seed, 2) * fixture_random(seed, 300);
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
    plan.bias = (bias_form)fixture_random(&seed, 3);
    plan.residual = (residual_form)fixture_random(&seed, 3);
    if (plan.format && !plan.residual) plan.gate_format = formats[fixture_random(&seed, 3)];
    if (fixture_random(&seed, 2)) plan.rounding = (pm_input_rounding)fixture_random(&seed, 3);
    plan.w = random_placement(&seed, true, 3);
    plan.x = random_placement(&seed, true, plan.rounding ? 2 : 3);
    plan.y = random_placement(&seed, false, 3);
    plan.residual_place = random_placement(&seed, true, 3);
    plan.bias_place = random_placement(&seed, false, 3);
    plan.ids_place = random_placement(&seed, false, 1);
    plan.has_matrix_scales = fixture_random(&seed, 3) == 0;
    return plan;
}
