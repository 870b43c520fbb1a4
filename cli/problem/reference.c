#include "reference.h"

#include "base/report.h"
#include "base/workers.h"
#include "inputs.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <strings.h>

enum { CHUNK_ROWS = 16, LANES = 4 };

typedef struct solver {
    reference *result;
    const inputs *data;
    const matrices *weights[2]; /* the second is the gate's, or NULL */
    float *x;                   /* [lines][k], as the product is to see it */
    double *x_norms;
    /* The lines that use matrix e are lines[starts[e]] up to lines[starts[e + 1]]. */
    uint64_t *lines, *starts;
} solver;

/* One row of W, and its bias. */
typedef struct weight_row {
    float *values;
    double norm, bias;
} weight_row;

/* Vectors, because under a sanitizer the compiler makes none of its own and checks each load. */
typedef float floats __attribute__((vector_size(LANES * sizeof(float)), aligned(4), may_alias));
typedef double doubles __attribute__((vector_size(LANES * sizeof(double))));
#define WIDENED(values) __builtin_convertvector(*(const floats *)(values), doubles)

static double dot(const float *a, const float *b, uint64_t count) {
    doubles first = {0}, second = {0};
    uint64_t i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        first += WIDENED(a + i) * WIDENED(b + i);
        second += WIDENED(a + i + LANES) * WIDENED(b + i + LANES);
    }
    double sum = 0;
    for (; i < count; i++) sum += (double)a[i] * b[i];
    doubles sums = first + second;
    for (size_t lane = 0; lane < LANES; lane++) sum += sums[lane];
    return sum;
}

static double element(const array *from, uint64_t line, uint64_t column) {
    float value = 0;
    pm_dtype type = from->view.type;
    if (from->bytes)
        pm_convert(type, from->bytes + array_place(from, line) + column * element_size(type),
                   PM_F32, &value, 1, NULL);
    return value;
}

static double norm_of_terms(const float *w, const float *x, uint64_t count) {
    double squares = 0;
    for (uint64_t i = 0; i < count; i++) {
        double term = (double)w[i] * x[i];
        squares += term * term;
    }
    return sqrt(squares);
}

static expectation multiply(const solver *work, const weight_row *row, uint64_t line) {
    uint64_t k = work->data->task.k;
    double sum = dot(row->values, work->x + line * k, k), root = sqrt((double)k);
    expectation result = {.value = sum + row->bias,
                          .size = fabs(sum),
                          .predicted = row->norm * work->x_norms[line] / root,
                          .slack = FLT_MIN * ((double)k + root * row->norm) +
                                   FLT_EPSILON * fabs(row->bias)};
    /* The norms predict a large result here, as they do not know that large x meets small w. */
    if (work->data->task.matched)
        result.predicted = norm_of_terms(row->values, work->x + line * k, k);
    return result;
}

static double sigmoid(double g) { return 1 / (1 + exp(-g)); }

/* Each activation is f(g) = g * share(g), for a distribution function with this density. */
typedef struct distribution {
    double share, density;
} distribution;

static distribution logistic(double logit, double logit_slope) {
    return (distribution){sigmoid(logit), sigmoid(logit) * sigmoid(-logit) * logit_slope};
}

static distribution distribution_at(const reference *self, double g) {
    const double pi = 3.14159265358979324, cubic = 0.044715, twice_root = 2 * sqrt(2 / pi);
    switch (self->glu) {
    case PM_GLU_GEGLU:
        return logistic(twice_root * g * (1 + cubic * g * g), twice_root * (1 + 3 * cubic * g * g));
    case PM_GLU_GEGLU_ERF:
        return (distribution){erfc(-g / sqrt(2)) / 2, exp(-g * g / 2) / sqrt(2 * pi)};
    case PM_GLU_REGLU: return (distribution){g >= 0, 0};
    default: return logistic(self->glu_alpha * g, self->glu_alpha);
    }
}

static double slope_at(const reference *self, double g) {
    distribution at = distribution_at(self, g);
    return fabs(at.share + g * at.density);
}

/* The slope is monotonic but for its minimum at -turn and its maximum at turn, the roots of f''.
 * ReLU's slope only rises, so any turn will do for it. */
static double steepest_slope(const reference *self, double from, double to) {
    double turn = self->glu == PM_GLU_GEGLU       ? 1.418504
                  : self->glu == PM_GLU_GEGLU_ERF ? sqrt(2)
                                                  : 2.3993572805 / self->glu_alpha;
    return fmax(fmax(slope_at(self, from), slope_at(self, to)),
                fmax(slope_at(self, fmin(fmax(-turn, from), to)),
                     slope_at(self, fmin(fmax(turn, from), to))));
}

/* v * f(g). If the two products are off by dv and dg, the result is off by exactly
 *     dv * f(g + dg) + v * (f(g + dg) - f(g)).
 * By the mean value theorem, the difference is at most |dg| times the steepest slope within reach
 * of g. The slope at g would not do: it is 0 at SiLU's minimum, and dg is several units if the gate
 * is in the hundreds. Clamping makes neither dv nor dg larger, and keeps g's reach within the
 * limit. */
static expectation apply_glu(const reference *self, expectation v, expectation g,
                             double tolerance) {
    double reach = ELEMENT_TOLERANCES * tolerance * fmax(g.size, g.predicted) + g.slack;
    double limit = self->glu_limit, gate = fmin(g.value, limit);
    double up = fmax(fmin(v.value, limit), -limit) + (self->glu == PM_GLU_SWIGLU_OAI);
    double activation = gate * distribution_at(self, gate).share;
    double slope = steepest_slope(self, fmin(g.value - reach, limit), fmin(g.value + reach, limit));
    double by_v = fabs(activation) + reach * slope, by_g = fabs(up) * slope;
    /* In f32 the share of a very negative gate is subnormal, and may be flushed. */
    double underflow = FLT_MIN * (1 + fabs(up * gate));
    return (expectation){.value = up * activation,
                         .size = fabs(up * activation),
                         .predicted = hypot(v.predicted * by_v, g.predicted * by_g),
                         .slack = v.slack * by_v + g.slack * by_g + underflow};
}

static void set_glu(reference *self, const problem *task) {
    bool is_steeper = task->glu == PM_GLU_GEGLU_QUICK || task->glu == PM_GLU_SWIGLU_OAI;
    self->glu = task->glu;
    self->glu_limit = task->glu_limit > 0 ? task->glu_limit : INFINITY;
    self->glu_alpha = task->glu_alpha > 0 ? task->glu_alpha : is_steeper ? 1.702 : 1;
}

static size_t index_of(const reference *self, uint64_t line, uint64_t column) {
    return line * self->per_line + column / self->stride;
}

expectation reference_at(const reference *self, uint64_t line, uint64_t column, double tolerance) {
    size_t index = index_of(self, line, column);
    return self->gates ? apply_glu(self, self->elements[index], self->gates[index], tolerance)
                       : self->elements[index];
}

static pm_status load_row(const solver *work, size_t which, uint64_t matrix, uint64_t index,
                          weight_row *row, pm_error *error) {
    const inputs *data = work->data;
    const matrices *from = work->weights[which];
    /* The matrix's scale is applied here, so that the library cannot lose it on both sides. A
     * divisor is not, as its quotient is rounded before it meets the codes. */
    pm_weight_desc plain = from->desc;
    const float *scales =
        strcasecmp(plain.format, "fp4_g16_e4m3") == 0 ? NULL : plain.matrix_scales;
    if (scales) plain.matrix_scales = NULL;
    PASS_ON(
        pm_dequantize(&plain, &from->source, matrix * data->task.m + index, 1, row->values, error));
    for (uint64_t i = 0; scales && i < data->task.k; i++) row->values[i] *= scales[matrix];
    row->norm = sqrt(dot(row->values, row->values, data->task.k));
    row->bias = element(which ? &data->gate_bias : &data->bias,
                        data->task.bias == BIAS_PER_MATRIX ? matrix : 0, index);
    return PM_OK;
}

static pm_status solve_row(const solver *work, uint64_t matrix, uint64_t index, weight_row rows[2],
                           pm_error *error) {
    bool loaded = false;
    for (uint64_t i = work->starts[matrix]; i < work->starts[matrix + 1]; i++) {
        uint64_t line = work->lines[i];
        if ((line + index) % work->result->stride) continue;
        for (size_t which = 0; !loaded && which < 2 && work->weights[which]; which++)
            PASS_ON(load_row(work, which, matrix, index, &rows[which], error));
        loaded = true;
        size_t place = index_of(work->result, line, index);
        work->result->elements[place] = multiply(work, &rows[0], line);
        if (work->weights[1]) work->result->gates[place] = multiply(work, &rows[1], line);
    }
    return PM_OK;
}

static pm_status solve_chunk(void *argument, size_t chunk, pm_error *error) {
    solver *work = argument;
    const problem *task = &work->data->task;
    uint64_t chunks = divide_up(task->m, CHUNK_ROWS), first = chunk % chunks * CHUNK_ROWS;
    float *values = calloc(2 * task->k, sizeof *values);
    pm_status status = values ? PM_OK : OUT_OF_MEMORY(error);
    for (uint64_t i = first; status == PM_OK && i < smaller(first + CHUNK_ROWS, task->m); i++) {
        weight_row rows[2] = {{.values = values}, {.values = values + task->k}};
        status = solve_row(work, chunk / chunks, i, rows, error);
    }
    free(values);
    return status;
}

static void load_tokens(solver *work) {
    const inputs *data = work->data;
    for (uint64_t line = 0; line < array_lines(&data->x); line++) {
        float *values = work->x + line * data->task.k;
        array_get(&data->x, data->x.bytes, line, values);
        inputs_round(&data->task, values);
        work->x_norms[line] = sqrt(dot(values, values, data->task.k));
    }
}

/* A counting sort. `starts` has two entries more than there are matrices. */
static void sort_lines(solver *work) {
    uint64_t lines = array_lines(&work->data->y);
    for (uint64_t line = 0; line < lines; line++) {
        int64_t matrix = inputs_matrix(work->data, line);
        if (matrix >= 0) work->starts[matrix + 2]++;
    }
    for (uint64_t i = 0; i < problem_matrices(&work->data->task); i++)
        work->starts[i + 2] += work->starts[i + 1];
    for (uint64_t line = 0; line < lines; line++) {
        int64_t matrix = inputs_matrix(work->data, line);
        if (matrix >= 0) work->lines[work->starts[matrix + 1]++] = line;
    }
}

static void add_residual(reference *self, const inputs *data) {
    const array *residual = data->task.residual == RESIDUAL_IN_PLACE ? &data->y : &data->residual;
    for (uint64_t line = 0; line < array_lines(residual); line++) {
        for (uint64_t i = reference_first_column(self, line); i < data->task.m; i += self->stride) {
            double addend = element(residual, line, i);
            expectation *sum = &self->elements[index_of(self, line, i)];
            sum->value += addend;
            sum->slack += FLT_EPSILON * fabs(addend);
        }
    }
}

static pm_status solve_product(solver *work, pm_error *error) {
    const problem *task = &work->data->task;
    uint64_t lines = array_lines(&work->data->y), count = problem_matrices(task);
    work->x = calloc(lines, task->k * sizeof *work->x);
    work->x_norms = calloc(lines, sizeof *work->x_norms);
    work->lines = calloc(lines, sizeof *work->lines);
    work->starts = calloc(count + 2, sizeof *work->starts);
    pm_status status = PM_OK;
    if (work->x && work->x_norms && work->lines && work->starts) {
        load_tokens(work);
        sort_lines(work);
        status = workers_try(count * divide_up(task->m, CHUNK_ROWS), solve_chunk, work, error);
        if (task->residual) add_residual(work->result, work->data);
    } else {
        status = OUT_OF_MEMORY(error);
    }
    free(work->x);
    free(work->x_norms);
    free(work->lines);
    free(work->starts);
    return status;
}

static pm_status solve_gather(reference *self, const inputs *data, const matrices *weight,
                              pm_error *error) {
    const problem *task = &data->task;
    float *values = malloc(task->k * sizeof *values);
    pm_status status = values ? PM_OK : OUT_OF_MEMORY(error);
    for (uint64_t line = 0; status == PM_OK && line < task->n; line++) {
        int32_t id = inputs_id(data, line);
        if (id < 0 || (uint64_t)id >= task->m * problem_matrices(task)) continue;
        status = pm_dequantize(&weight->desc, &weight->source, (uint64_t)id, 1, values, error);
        for (uint64_t i = 0; status == PM_OK && i < task->k; i++)
            self->elements[index_of(self, line, i)] =
                (expectation){.value = values[i], .size = fabsf(values[i])};
    }
    free(values);
    return status;
}

pm_status reference_make(reference *self, const inputs *data, const matrices *weight,
                         const matrices *gate, uint64_t budget, pm_error *error) {
    const problem *task = &data->task;
    uint64_t lines = array_lines(&data->y), columns = data->y.columns;
    double excess = (double)lines * (double)task->m * (double)task->k / (double)budget;
    /* An odd stride meets every position in a tile. */
    uint64_t stride = task->gather ? 1 : (uint64_t)fmin(ceil(excess), (double)columns) | 1;
    self->stride = smaller(stride, columns);
    self->per_line = divide_up(columns, self->stride);
    self->elements = calloc(lines, self->per_line * sizeof *self->elements);
    self->gates = task->gated ? calloc(lines, self->per_line * sizeof *self->gates) : NULL;
    if (!self->elements || (task->gated && !self->gates)) return OUT_OF_MEMORY(error);
    set_glu(self, task);
    if (task->gather) return solve_gather(self, data, weight, error);
    solver work = {.result = self, .data = data, .weights = {weight, task->gated ? gate : NULL}};
    return solve_product(&work, error);
}

void reference_release(reference *self) {
    free(self->elements);
    free(self->gates);
    *self = (reference){0};
}
