/* Random shapes, strides, formats, forms and magnitudes, each on a random route, against float64.
 * $PACKMUL_TEST_SEEDS="FIRST COUNT" runs other seeds. */
#include "base/report.h"
#include "base/workers.h"
#include "check/stage.h"
#include "support/fixture.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { SMALL_ALLOCATION = 150000 };

static uint64_t draw(uint64_t *stream, uint64_t bound) { return random_next(stream) % bound; }

static bool one_in(uint64_t *stream, uint64_t odds) { return draw(stream, odds) == 0; }

/* Mostly at or beside a power of two, where tiles end. */
static uint64_t draw_size(uint64_t *stream, uint64_t largest_power) {
    uint64_t power = UINT64_C(1) << draw(stream, largest_power + 1);
    return one_in(stream, 3) ? 1 + draw(stream, 2 * power) : larger(power + draw(stream, 3) - 1, 1);
}

static layout draw_layout(uint64_t *stream) {
    static const char *const orders[] = {"r01", "0r1", "10r"};
    layout shape = {.order = orders[draw(stream, COUNT_OF(orders))]};
    if (one_in(stream, 3)) shape.type = one_in(stream, 2) ? PM_F16 : PM_BF16;
    if (one_in(stream, 3)) shape.skew = (uint32_t)draw(stream, 9);
    if (one_in(stream, 2)) shape.gap = (uint32_t)draw(stream, 17);
    return shape;
}

static void draw_batches(uint64_t *stream, problem *task) {
    static const char *const without[2][2] = {{"r1", "1r"}, {"0r", "r"}}; /* each batch axis */
    if (!task->unpacked && one_in(stream, 4)) {
        /* 16 rows of every expert must fit in one allocation, also in f32 and with padding. */
        task->experts = 1 + draw(stream, smaller(9, SMALL_ALLOCATION / (64 * (task->k + 256))));
        task->batch[0] = 1 + draw(stream, 4);
        task->id_values = (id_pattern)draw(stream, IDS_ALL_SKIPPED + 1);
        if (one_in(stream, 2)) task->x.order = "r1";
        task->ids.gap = (uint32_t)draw(stream, 3);
        return;
    }
    for (size_t axis = 0; axis < 2 && one_in(stream, 2); axis++) {
        task->weight_batch[axis] = 1 + draw(stream, 2);
        task->batch[axis] = task->weight_batch[axis] * (1 + draw(stream, 2));
        if (one_in(stream, 5)) task->x.order = without[axis][draw(stream, 2)];
    }
}

static void draw_values(uint64_t *stream, problem *task) {
    static const x_pattern patterns[] = {X_NORMAL, X_NORMAL, X_POSITIVE, X_ZERO_BLOCKS};
    bool narrow = task->x.type == PM_F16 || task->y.type == PM_F16 ||
                  task->bias_layout.type == PM_F16 || task->residual_layout.type == PM_F16;
    task->x_values = patterns[draw(stream, COUNT_OF(patterns))];
    /* Within what the types can hold. */
    double decades = narrow || task->gated ? 1 : 12;
    task->x_size = pow(10, decades * ((double)draw(stream, 201) / 100 - 1));
    task->w_size = pow(10, (double)draw(stream, 201) / 100 - 3);
    if (task->k < 2 || task->x.type != PM_F32 || !one_in(stream, 8)) return;
    task->rounding = one_in(stream, 2) ? PM_INPUT_INT8_PER_TOKEN : PM_INPUT_INT8_STATIC;
    task->x_size = 1;
    task->input_scale = 0.02f;
    task->input_zero_point = (int32_t)draw(stream, 61) - 30;
}

static trial draw_trial(uint64_t seed, const check_case *origin, pm_context *context) {
    static const char *const plain[] = {"f32", "f16", "bf16"};
    uint64_t stream = random_stream(seed, 0), formats = 0;
    while (pm_format_name(formats)) formats++;
    trial item = {.origin = origin,
                  .format = PM_INIT(pm_format_info),
                  .routes_reached = REACH_ONE,
                  .rotation = seed,
                  .context = context};
    problem task = {.seed = seed, .unpacked = one_in(&stream, 8)};
    const char *format =
        task.unpacked ? plain[draw(&stream, 3)] : pm_format_name(draw(&stream, formats));
    pm_format_describe(format, &item.format, NULL);
    task.m = draw_size(&stream, 7);
    task.n = draw_size(&stream, 6);
    task.k = divide_up(draw_size(&stream, 10), item.format.k_multiple) * item.format.k_multiple;
    layout *layouts[] = {&task.x, &task.y, &task.w, &task.bias_layout, &task.residual_layout};
    for (size_t i = 0; i < COUNT_OF(layouts); i++) *layouts[i] = draw_layout(&stream);
    draw_batches(&stream, &task);
    if (one_in(&stream, 2)) task.bias = one_in(&stream, 2) ? BIAS_SHARED : BIAS_PER_MATRIX;
    task.gated = !task.unpacked && one_in(&stream, 6);
    if (!task.gated && one_in(&stream, 3))
        task.residual = one_in(&stream, 2) ? RESIDUAL_APART : RESIDUAL_IN_PLACE;
    draw_values(&stream, &task);
    if (task.gated) task.glu = (pm_glu)draw(&stream, PM_GLU_SWIGLU_OAI + 1);
    if (task.gated && one_in(&stream, 3)) task.glu_limit = 0.5f;
    item.task = problem_completed(task);
    return item;
}

typedef struct campaign {
    pm_context *context;
    const check_case *origin;
    uint64_t first_seed;
    atomic_int passed;
} campaign;

static void try_seed(void *argument, size_t index) {
    campaign *work = argument;
    uint64_t seed = work->first_seed + index;
    trial item = draw_trial(seed, work->origin, work->context);
    pm_route_info *routes = calloc(pm_route_count(work->context), sizeof *routes);
    pm_error error;
    stage data;
    size_t count = 0;
    pm_status status = stage_make(&data, &item, NULL, &error);
    if (status == PM_OK) status = stage_routes(&data, routes, &count, &error);
    plan_routes(&item, routes, count);
    verdict found = status == PM_OK ? stage_run(&data, &routes[0], NULL) : verdict_of_error(&error);
    if (verdict_passed(&found))
        work->passed++;
    else
        fprintf(stderr, "seed %" PRIu64 ": %s %" PRIu64 "x%" PRIu64 "x%" PRIu64 " on %s: %s\n",
                seed, item.format.name, item.task.m, item.task.n, item.task.k,
                count ? routes[0].name : "no route", found.fault);
    stage_release(&data);
    free(routes);
}

/* A GPU gets few seeds, as nearly each one compiles a pipeline. */
static void try_seeds(void **state, const char *limits, bool repeated, uint64_t first_seed,
                      size_t cpu_seeds, size_t gpu_seeds) {
    fixture *f = fixture_open(state, limits);
    pm_device_info device = PM_INIT(pm_device_info);
    ASSERT_OK(f, pm_context_device(f->context, &device, &f->error));
    size_t count = device.kind == PM_DEVICE_CPU ? cpu_seeds : gpu_seeds;
    char *rest = getenv("PACKMUL_TEST_SEEDS");
    if (rest) {
        first_seed = strtoull(rest, &rest, 10);
        count = larger(strtoull(rest, NULL, 10), 1);
    }
    campaign work = {f->context, &(check_case){.repeated = repeated}, first_seed, 0};
    workers_run(count, try_seed, &work);
    assert_int_equal(work.passed, count);
}

/* lavapipe compiles a kernel for matrix units ten times as slowly as any other. */
static void **without_matrix_units(void **state) {
    if (!getenv("PACKMUL_TEST_SEEDS")) ((fixture *)*state)->options.disable = "matrix";
    return state;
}

static void random_products_are_right(void **state) {
    try_seeds(without_matrix_units(state), NULL, false, 0, 1000, 20);
}

static void random_products_are_right_with_matrix_units(void **state) {
    try_seeds(state, NULL, false, 20, 4, 4);
}

static void random_products_are_right_when_split(void **state) {
    char limits[64];
    snprintf(limits, sizeof limits, "allocation=%d,workgroups=2,submit=1", SMALL_ALLOCATION);
    try_seeds(without_matrix_units(state), limits, false, 100000, 300, 8);
}

static void random_products_repeat_their_bits(void **state) {
    try_seeds(without_matrix_units(state), NULL, true, 200000, 12, 4);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_CPU(random_products_are_right),
        ON_GPU(random_products_are_right),
        ON_GPU(random_products_are_right_with_matrix_units),
        ON_CPU(random_products_are_right_when_split),
        ON_GPU(random_products_are_right_when_split),
        ON_CPU(random_products_repeat_their_bits),
        ON_GPU(random_products_repeat_their_bits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
