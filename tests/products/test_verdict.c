/* The checker must fail every kind of wrong output, and pass right ones. The outputs here come from
 * a plain loop, with no device. */
#include "base/report.h"
#include "problem/verdict.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

static const double TOLERANCES[] = {1e-5, 1e-3, 1e-2};

typedef struct scene {
    matrices weight, gate;
    inputs data;
    reference expected;
    float *w, *x, *y; /* dense; y starts right */
    array output;
    float *gate_w;                /* NULL without a gate */
    double (*activation)(double); /* of the gate */
    double limit, shift;          /* of the up value */
} scene;

static double silu(double g) { return g / (1 + exp(-g)); }

static void multiply(scene *self) {
    const problem *task = &self->data.task;
    for (uint64_t i = 0; i < task->n * task->m; i++) {
        const float *x = self->x + i / task->m * task->k;
        double sum = 0, gate = 0;
        for (uint64_t c = 0; c < task->k; c++) {
            sum += (double)x[c] * self->w[i % task->m * task->k + c];
            if (self->gate_w) gate += (double)x[c] * self->gate_w[i % task->m * task->k + c];
        }
        if (self->limit > 0) {
            gate = fmin(gate, self->limit);
            sum = fmax(fmin(sum, self->limit), -self->limit);
        }
        self->y[i] = (float)(self->gate_w ? (sum + self->shift) * self->activation(gate) : sum);
    }
}

static scene scene_make(problem task, uint64_t budget) {
    pm_error error;
    scene self = {.activation = silu};
    if (!task.format) task.format = "q8_0";
    task = problem_completed(task);
    assert_int_equal(matrices_make(&self.weight, &task, &error), PM_OK);
    if (task.gated) {
        problem other = task;
        other.seed = ~task.seed;
        assert_int_equal(matrices_make(&self.gate, &other, &error), PM_OK);
        self.gate_w = calloc(task.m * task.k, sizeof(float));
        assert_int_equal(
            pm_dequantize(&self.gate.desc, &self.gate.source, 0, task.m, self.gate_w, NULL), PM_OK);
    }
    assert_int_equal(inputs_make(&self.data, &task, &error), PM_OK);
    assert_int_equal(
        reference_make(&self.expected, &self.data, &self.weight, &self.gate, budget, &error),
        PM_OK);
    self.w = calloc(task.m * task.k, sizeof(float));
    self.x = calloc(task.n * task.k, sizeof(float));
    self.y = calloc(task.n * task.m, sizeof(float));
    self.output = self.data.y;
    self.output.bytes = malloc(self.output.size);
    memcpy(self.output.bytes, self.data.y.bytes, self.output.size);
    assert_int_equal(pm_dequantize(&self.weight.desc, &self.weight.source, 0, task.m, self.w, NULL),
                     PM_OK);
    for (uint64_t t = 0; t < task.n; t++)
        array_get(&self.data.x, self.data.x.bytes, t, self.x + t * task.k);
    multiply(&self);
    return self;
}

static void scene_release(scene *self) {
    matrices_release(&self->weight);
    matrices_release(&self->gate);
    free(self->gate_w);
    inputs_release(&self->data);
    reference_release(&self->expected);
    array_release(&self->output);
    free(self->w);
    free(self->x);
    free(self->y);
}

static void store(scene *self) {
    for (uint64_t t = 0; t < self->output.rows; t++)
        array_put(&self->output, t, self->y + t * self->output.columns);
}

/* Judges the stored output. `words` are those of the fault, or NULL if it must pass. */
static verdict expect_stored(const scene *self, double tolerance, const char *words) {
    verdict found = verdict_of_bytes(&self->data.y, &self->expected, self->output.bytes, tolerance);
    if (words ? !strstr(found.fault, words) : !verdict_passed(&found))
        fail_msg("at %g, expected \"%s\" and got \"%s\"", tolerance, words ? words : "",
                 found.fault);
    return found;
}

static verdict expect(scene *self, double tolerance, const char *words) {
    store(self);
    return expect_stored(self, tolerance, words);
}

/* The root mean square of the output. */
static float typical(const scene *self) {
    double sum = 0;
    uint64_t count = self->output.rows * self->output.columns;
    for (uint64_t i = 0; i < count; i++) sum += (double)self->y[i] * self->y[i];
    return (float)sqrt(sum / (double)count);
}

static const problem LARGE = {.m = 300, .n = 200, .k = 64};

static void holds_the_whole_output_to_the_stated_tolerance(void **state) {
    (void)state;
    scene self = scene_make(LARGE, UINT64_MAX);
    for (size_t i = 0; i < COUNT_OF(TOLERANCES); i++) {
        for (int over = 0; over < 2; over++) {
            double error = TOLERANCES[i] * (over ? 1.04 : 0.96);
            multiply(&self);
            for (uint64_t j = 0; j < LARGE.m * LARGE.n; j++)
                self.y[j] = (float)(self.y[j] * (1 + error));
            verdict found = expect(&self, TOLERANCES[i], over ? "the error is" : NULL);
            assert_true(fabs(found.error / error - 1) < 0.03);
        }
    }
    scene_release(&self);
}

/* Each of these errors is far below the tolerance when spread over the whole output. */
static void finds_one_wrong_element_token_or_row(void **state) {
    (void)state;
    scene self = scene_make(LARGE, UINT64_MAX);
    for (size_t i = 0; i < COUNT_OF(TOLERANCES); i++) {
        float step = (float)TOLERANCES[i] * typical(&self);
        self.y[77 * LARGE.m + 131] += 20 * step;
        assert_true(expect(&self, TOLERANCES[i], "token 77, row 131 is").error < TOLERANCES[i] / 5);
        multiply(&self);
        for (uint64_t row = 0; row < LARGE.m; row++) self.y[199 * LARGE.m + row] += 2 * step;
        expect(&self, TOLERANCES[i], "token 199 has an error");
        multiply(&self);
        for (uint64_t token = 0; token < LARGE.n; token++) self.y[token * LARGE.m + 5] += 2 * step;
        expect(&self, TOLERANCES[i], "row 5 has an error");
        multiply(&self);
    }
    scene_release(&self);
}

static void finds_a_small_token_lost_among_large_ones(void **state) {
    (void)state;
    scene self = scene_make((problem){.m = 40, .n = 22, .k = 64, .x_values = X_SWEEP}, UINT64_MAX);
    expect(&self, 1e-5, NULL);
    memset(self.y, 0, 40 * sizeof *self.y);
    assert_true(expect(&self, 1e-2, "token 0, row").error < 1e-6);
    scene_release(&self);
}

static void finds_any_wrong_token_or_row_when_sampling(void **state) {
    (void)state;
    const problem task = {.m = 61, .n = 37, .k = 64};
    scene self = scene_make(task, task.m * task.n * task.k / 15);
    assert_true(self.expected.stride >= 15);
    expect(&self, 1e-5, NULL);
    for (uint64_t wrong = 0; wrong < task.n + task.m; wrong++) {
        multiply(&self);
        for (uint64_t i = 0; i < task.n * task.m; i++)
            if (i / task.m == wrong || task.n + i % task.m == wrong) self.y[i] += 1;
        expect(&self, 1e-2, ", not ");
    }
    scene_release(&self);
}

static void finds_unwritten_and_non_finite_elements_even_if_not_sampled(void **state) {
    (void)state;
    for (pm_dtype type = PM_F32; type <= PM_BF16; type++) {
        scene self = scene_make((problem){.m = 50, .n = 9, .k = 64, .y.type = type}, 2000);
        expect_stored(&self, 1e-2, "token 0, row 0 was not written");
        store(&self);
        size_t place = array_place(&self.output, 8) + 49 * element_size(type);
        memcpy(self.output.bytes + place, self.data.y.bytes + place, element_size(type));
        expect_stored(&self, 1e-2, "token 8, row 49 was not written");
        self.y[51] = NAN;
        expect(&self, 1e-2, "token 1, row 1 is NaN");
        self.y[51] = -INFINITY;
        expect(&self, 1e-2, "token 1, row 1 is infinite");
        scene_release(&self);
    }
}

static void finds_a_write_to_any_byte_outside_the_output(void **state) {
    (void)state;
    const layout y = {.type = PM_F16, .skew = 1, .gap = 2};
    scene self = scene_make((problem){.m = 5, .n = 3, .k = 32, .y = y}, UINT64_MAX);
    expect(&self, 1e-5, NULL);
    const size_t start = GUARD_BYTES + 2, row = 10, stride = 14, end = start + 2 * stride + row;
    for (size_t at = 0; at < self.output.size; at++) {
        if (at >= start && at < end && (at - start) % stride < row) continue;
        self.output.bytes[at] ^= 1;
        expect_stored(&self, 1e-2, at < start ? "before y" : at < end ? "in a gap" : "after y");
        self.output.bytes[at] ^= 1;
    }
    /* The NaN that a kernel would get by reading past x. */
    memcpy(self.output.bytes + end, self.data.x.bytes, 2);
    expect_stored(&self, 1e-2, "after y, at byte +38");
    scene_release(&self);
}

static void allows_a_16_bit_output_its_rounding_and_no_more(void **state) {
    (void)state;
    for (pm_dtype type = PM_F16; type <= PM_BF16; type++) {
        scene self = scene_make((problem){.m = 50, .n = 9, .k = 64, .y.type = type}, UINT64_MAX);
        assert_true(expect(&self, 1e-5, NULL).error < 1e-7);
        /* Cutting off the bits that do not fit, in place of rounding. */
        for (size_t i = 0; i < 450; i++) {
            uint32_t bits;
            memcpy(&bits, &self.y[i], sizeof bits);
            bits &= type == PM_F16 ? 0xffffe000 : 0xffff0000;
            memcpy(&self.y[i], &bits, sizeof bits);
        }
        expect(&self, 1e-5, ", not ");
        scene_release(&self);
    }
}

static void wants_zero_from_zero(void **state) {
    (void)state;
    scene self = scene_make((problem){.m = 9, .n = 2, .k = 64, .x_values = X_ZERO}, UINT64_MAX);
    expect(&self, 1e-5, NULL);
    self.y[10] = 1e-30f;
    expect(&self, 1e-2, "token 1, row 1 is");
    scene_release(&self);
}

static void round_blocks_to_int8(float *values, size_t count) {
    for (float *block = values; block < values + count; block += 32) {
        float step = 0;
        for (size_t i = 0; i < 32; i++) step = fmaxf(step, fabsf(block[i]) / 127);
        for (size_t i = 0; i < 32; i++) block[i] = step * roundf(block[i] / step);
    }
}

static void passes_tiny_outputs_that_cancel_by_chance(void **state) {
    (void)state;
    size_t cancelled = 0;
    for (uint64_t seed = 0; seed < 2000; seed++) {
        problem task = {.m = 1 + seed % 3, .n = 1 + seed % 2, .k = 128, .seed = seed};
        scene self = scene_make(task, UINT64_MAX);
        float exact = self.y[0];
        round_blocks_to_int8(self.x, task.n * task.k);
        multiply(&self);
        cancelled += fabsf(self.y[0] / exact - 1) > 0.1f;
        expect(&self, 1e-2, NULL);
        scene_release(&self);
    }
    assert_true(cancelled > 20);
}

static void fails_a_looser_precision_than_was_claimed(void **state) {
    (void)state;
    scene self = scene_make((problem){.m = 16, .n = 9, .k = 256}, UINT64_MAX);
    uint16_t halves[9 * 256];
    pm_convert(PM_F32, self.x, PM_F16, halves, COUNT_OF(halves), NULL);
    pm_convert(PM_F16, halves, PM_F32, self.x, COUNT_OF(halves), NULL);
    multiply(&self);
    expect(&self, precision_tolerance(PM_PRECISION_F16), NULL);
    expect(&self, precision_tolerance(PM_PRECISION_F32), "token 0");
    round_blocks_to_int8(self.x, COUNT_OF(halves));
    multiply(&self);
    expect(&self, precision_tolerance(PM_PRECISION_INT8), NULL);
    expect(&self, precision_tolerance(PM_PRECISION_F16), "token 0");
    scene_release(&self);
}

/* Rounding x moves such a gate by about 1, which matters wherever it lands near SiLU's minimum. */
static void passes_gates_in_the_hundreds_from_rounded_activations(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 8; seed++) {
        problem task = {.m = 200, .n = 100, .k = 64, .gated = true, .seed = seed};
        task.x_size = seed % 2 ? 1000 : 10000;
        scene self = scene_make(task, UINT64_MAX);
        expect(&self, 1e-5, NULL);
        round_blocks_to_int8(self.x, task.n * task.k);
        multiply(&self);
        expect(&self, 1e-2, NULL);
        expect(&self, 1e-3, "token");
        scene_release(&self);
    }
}

static double relu(double g) { return fmax(g, 0); }
static double gelu(double g) { return g * erfc(-g / sqrt(2)) / 2; }
static double overflowing_silu(double g) { return g * expf((float)g) / (1 + expf((float)g)); }
static double clamped_silu(double g) { return silu(fmax(g, -5)); }
static double flushed_silu(double g) { return g < -87.4 ? 0 : silu(g); }

static void fails_a_gate_that_is_not_silu(void **state) {
    (void)state;
    static const struct {
        double (*activation)(double);
        double x_size, tolerance;
        const char *words;
    } gates[] = {{relu, 10, 1e-2, "token"},
                 {gelu, 10, 1e-2, "token"},
                 {relu, 1000, 1e-3, "token"},
                 {clamped_silu, 1000, 1e-2, "token"},
                 {overflowing_silu, 1000, 1e-2, "token"},
                 {flushed_silu, 1000, 1e-5, NULL}};
    for (size_t i = 0; i < COUNT_OF(gates); i++) {
        problem task = {.m = 45, .n = 35, .k = 64, .gated = true, .x_size = gates[i].x_size};
        scene self = scene_make(task, UINT64_MAX);
        self.activation = gates[i].activation;
        multiply(&self);
        expect(&self, gates[i].tolerance, gates[i].words);
        scene_release(&self);
    }
}

static double tanh_gelu(double g) {
    return g * (1 + tanh(0.7978845608028654 * (g + 0.044715 * g * g * g))) / 2;
}
static double quick_gelu(double g) { return silu(1.702 * g) / 1.702; }

/* The gates stay above -6, since from there on 1 + tanh() cancels even in float64. */
static void passes_each_glu_and_no_other(void **state) {
    (void)state;
    static const struct {
        pm_glu kind;
        double (*activation)(double);
        float limit, shift;
    } glus[] = {{PM_GLU_SWIGLU, silu, 0, 0},
                {PM_GLU_SWIGLU, silu, 1, 0},
                {PM_GLU_GEGLU, tanh_gelu, 0, 0},
                {PM_GLU_GEGLU_ERF, gelu, 0, 0},
                {PM_GLU_GEGLU_QUICK, quick_gelu, 0, 0},
                {PM_GLU_REGLU, relu, 0, 0},
                {PM_GLU_SWIGLU_OAI, quick_gelu, 0, 1},
                {PM_GLU_SWIGLU_OAI, quick_gelu, 1, 1}};
    for (size_t i = 0; i < COUNT_OF(glus); i++) {
        problem task = {.m = 45, .n = 35, .k = 64, .gated = true, .x_size = 6};
        task.glu = glus[i].kind;
        task.glu_limit = glus[i].limit;
        scene self = scene_make(task, UINT64_MAX);
        for (size_t j = 0; j < COUNT_OF(glus); j++) {
            self.activation = glus[j].activation;
            self.limit = glus[j].limit;
            self.shift = glus[j].shift;
            multiply(&self);
            expect(&self, 1e-5, i == j ? NULL : "token");
        }
        scene_release(&self);
    }
}

/* No Gaussian element reaches 10, and the smallest outlier is 20 less 30%. */
static bool is_outlier(float value) { return fabsf(value) > 10; }

static void scattered_outliers_are_few_large_and_in_the_same_channels(void **state) {
    (void)state;
    const problem task = {.m = 1, .n = 5, .k = 32768, .outliers = OUTLIERS_SCATTERED};
    scene self = scene_make(task, UINT64_MAX);
    size_t count = 0;
    float smallest = INFINITY, largest = 0;
    for (uint64_t i = 0; i < task.n * task.k; i++) {
        assert_int_equal(is_outlier(self.x[i]), is_outlier(self.x[i % task.k]));
        if (!is_outlier(self.x[i])) continue;
        count++;
        smallest = fminf(smallest, fabsf(self.x[i]));
        largest = fmaxf(largest, fabsf(self.x[i]));
    }
    assert_in_range(count * 10000 / (task.n * task.k), 50, 70);
    assert_in_range(smallest, 14, 26);
    assert_in_range(largest, 700, 1300);
    scene_release(&self);
}

/* Were the weights not small to match, the outliers' own terms would hide the loss of the rest. */
static void fails_rounding_that_lets_outliers_take_a_blocks_range(void **state) {
    (void)state;
    static const char *const formats[] = {"q4_K", "q6_K", "q8_0", "q4_0", "f16"};
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        for (outlier_pattern kind = OUTLIERS_SCATTERED; kind <= OUTLIERS_MASSIVE; kind++) {
            problem task = {.format = formats[i], .m = 20, .n = 8, .k = 768, .outliers = kind};
            task.matched = true;
            scene self = scene_make(task, UINT64_MAX);
            float exact[8 * 768];
            memcpy(exact, self.x, sizeof exact);
            round_blocks_to_int8(self.x, COUNT_OF(exact));
            multiply(&self);
            expect(&self, problem_tolerance(&task, PM_PRECISION_INT8), "token");

            for (size_t j = 0; j < COUNT_OF(exact); j++)
                self.x[j] = is_outlier(exact[j]) ? 0 : exact[j];
            round_blocks_to_int8(self.x, COUNT_OF(exact));
            for (size_t j = 0; j < COUNT_OF(exact); j++)
                if (is_outlier(exact[j])) self.x[j] = exact[j];
            multiply(&self);
            expect(&self, 1e-2, NULL);
            scene_release(&self);
        }
    }
}

static void holds_outliers_to_the_documented_bounds(void **state) {
    (void)state;
    problem task = {.format = "q8_0", .outliers = OUTLIERS_MASSIVE};
    assert_true(problem_tolerance(&task, PM_PRECISION_INT8) == 2e-2);
    assert_true(problem_tolerance(&task, PM_PRECISION_F32) == 1e-5);
    task.format = "bf16";
    assert_true(problem_tolerance(&task, PM_PRECISION_INT8) == 1e-3);
    task.outliers = OUTLIERS_NONE;
    assert_true(problem_tolerance(&task, PM_PRECISION_INT8) == 1e-2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(holds_the_whole_output_to_the_stated_tolerance),
        cmocka_unit_test(finds_one_wrong_element_token_or_row),
        cmocka_unit_test(finds_a_small_token_lost_among_large_ones),
        cmocka_unit_test(finds_any_wrong_token_or_row_when_sampling),
        cmocka_unit_test(finds_unwritten_and_non_finite_elements_even_if_not_sampled),
        cmocka_unit_test(finds_a_write_to_any_byte_outside_the_output),
        cmocka_unit_test(allows_a_16_bit_output_its_rounding_and_no_more),
        cmocka_unit_test(wants_zero_from_zero),
        cmocka_unit_test(passes_tiny_outputs_that_cancel_by_chance),
        cmocka_unit_test(fails_a_looser_precision_than_was_claimed),
        cmocka_unit_test(passes_gates_in_the_hundreds_from_rounded_activations),
        cmocka_unit_test(fails_a_gate_that_is_not_silu),
        cmocka_unit_test(passes_each_glu_and_no_other),
        cmocka_unit_test(scattered_outliers_are_few_large_and_in_the_same_channels),
        cmocka_unit_test(fails_rounding_that_lets_outliers_take_a_blocks_range),
        cmocka_unit_test(holds_outliers_to_the_documented_bounds),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
