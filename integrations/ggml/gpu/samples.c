#include "samples.h"

#include "rope.h"

#include <math.h>

/* Multiples of 1/1024 from -1 to 1, which f16 holds exactly. */
static double next_value(sample *self) {
    self->seed = self->seed * 1664525U + 1013904223U;
    return (double)(self->seed >> 21) / 1024 - 1;
}

static ggml_tensor *add_tensor(sample *self, int type, int64_t ne0, int64_t ne1, int64_t ne2) {
    enum { ALIGNED_ELEMENTS = PM_WEIGHT_ALIGNMENT / sizeof(float) };
    ggml_tensor *tensor = &self->tensors[self->count];
    *tensor = (ggml_tensor){.type = type, .ne = {ne0, ne1, ne2, 1}, .nb = {ggml.type_size(type)}};
    for (int axis = 1; axis < GGML_MAX_DIMS; axis++)
        tensor->nb[axis] = tensor->nb[axis - 1] * (size_t)tensor->ne[axis - 1];
    tensor->view_offs = self->used * sizeof(float);
    double *values = self->values[self->count++] = self->elements + self->used;
    for (int64_t i = 0; i < nelements(tensor); i++) values[i] = next_value(self);
    self->used += divide_up((uint64_t)nelements(tensor), ALIGNED_ELEMENTS) * ALIGNED_ELEMENTS;
    return tensor;
}

static double *values_of(sample *self, const ggml_tensor *tensor) {
    return self->values[tensor - self->tensors];
}

/* It returns the node's next source's values. */
static double *add_source(sample *self, int type, int64_t ne0, int64_t ne1, int64_t ne2) {
    ggml_tensor *source = add_tensor(self, type, ne0, ne1, ne2);
    self->tensors->src[self->count - 2] = source;
    self->fused.input = self->tensors->src[0];
    return values_of(self, source);
}

/* The node is the first tensor. It returns the place for its expected values. */
static double *add_node(sample *self, const sample_kind *kind, int type, int64_t ne0, int64_t ne1,
                        int64_t ne2) {
    ggml_tensor *node = add_tensor(self, type, ne0, ne1, ne2);
    node->op = kind->op;
    self->fused = (fusion){.members = {node}, .count = 1, .main = node, .result = node};
    return values_of(self, node);
}

static void set_parameter(sample *self, int index, float value) {
    memcpy(&self->tensors->op_params[index], &value, sizeof value);
}

static double dot(const double *a, const double *b, int64_t length) {
    double sum = 0;
    for (int64_t i = 0; i < length; i++) sum += a[i] * b[i];
    return sum;
}

static void softmax(double *row, int64_t length) {
    double sum = 0;
    for (int64_t i = 0; i < length; i++) sum += row[i] = exp(row[i]);
    for (int64_t i = 0; i < length; i++) row[i] /= sum;
}

/* ---- Rows ---- */

/* Such a row has work for every subgroup of a workgroup, and does not fill the last. */
static const int64_t row_count = 3, row_length = 1000;

static void sample_of_rows(sample *self, const sample_kind *kind) {
    op which = ggml.ops[kind->op];
    int64_t length = row_length, results = which == OP_SUM_ROWS || which == OP_MEAN ? 1 : length;
    double *y = add_node(self, kind, GGML_TYPE_F32, results, row_count, 1);
    double *x = add_source(self, GGML_TYPE_F32, length, row_count, 1);
    if (which == OP_SOFT_MAX) set_parameter(self, 0, 1);
    for (int64_t row = 0; row < row_count; row++, x += length, y += results) {
        double sum = 0;
        for (int64_t i = 0; i < length; i++) {
            sum += x[i] += 0.5;
            if (which == OP_CUMSUM) y[i] = sum;
        }
        double mean = sum / (double)length;
        if (results == 1) y[0] = which == OP_MEAN ? mean : sum;
        if (results == 1 || which == OP_CUMSUM) continue;
        for (int64_t i = 0; i < length; i++) y[i] = x[i] - (which == OP_NORM ? mean : 0);
        double norm = sqrt(dot(y, y, length) / (which == OP_L2_NORM ? 1 : (double)length));
        if (which == OP_SOFT_MAX) softmax(y, length);
        for (int64_t i = 0; i < length && which != OP_SOFT_MAX; i++) y[i] /= norm;
    }
}

/* The largest value has rank 0. The length must not be a multiple of 37. */
static int64_t column_of_rank(int64_t rank, int64_t row, int64_t length) {
    return (37 * rank + 411 * (row + 1)) % length;
}

static void fill_by_rank(double *x, int64_t length) {
    for (int64_t row = 0; row < row_count; row++) {
        for (int64_t rank = 0; rank < length; rank++)
            x[row * length + column_of_rank(rank, row, length)] = 1 - (double)rank / 64;
    }
}

/* The kernel of TOP_K gives the larger ones by their columns, and then the last one. These few lie
 * in the order of their ranks. */
static void sample_of_selection(sample *self, const sample_kind *kind) {
    int64_t k = ggml.ops[kind->op] == OP_TOP_K ? 5 : 1;
    double *y = add_node(self, kind, GGML_TYPE_I32, k, row_count, 1);
    fill_by_rank(add_source(self, GGML_TYPE_F32, row_length, row_count, 1), row_length);
    for (int64_t i = 0; i < k * row_count; i++)
        y[i] = (double)column_of_rank(i % k, i / k, row_length);
}

/* A router's choice of experts, which includes the sort. */
static void sample_of_routing(sample *self, const sample_kind *kind) {
    const int64_t experts = 128, chosen = 8;
    double *order = add_node(self, kind, GGML_TYPE_I32, experts, row_count, 1);
    fill_by_rank(add_source(self, GGML_TYPE_F32, experts, row_count, 1), experts);
    self->fused.second_result = self->fused.main;
    self->fused.result = add_tensor(self, GGML_TYPE_F32, chosen, row_count, 1);
    double *weights = values_of(self, self->fused.result), sum = 0;
    for (int64_t rank = 0; rank < experts; rank++) sum += exp(-(double)rank / 64);
    for (int64_t i = 0; i < experts * row_count; i++)
        order[i] = (double)column_of_rank(i % experts, i / experts, experts);
    for (int64_t i = 0; i < chosen * row_count; i++)
        weights[i] = exp(-(double)(i % chosen) / 64) / sum;
}

/* ---- RoPE, with the norm before it ---- */

static void sample_of_rope(sample *self, const sample_kind *kind) {
    const int64_t length = 128, pairs = length / 2, tokens = 5;
    const float base = 10000;
    double *y = add_node(self, kind, GGML_TYPE_F32, length, 1, tokens);
    double *x = add_source(self, GGML_TYPE_F32, length, 1, tokens);
    double *positions = add_source(self, GGML_TYPE_I32, tokens, 1, 1);
    /* Only its epsilon of zero is read from the norm's node. */
    self->fused.norm = self->fused.scale = add_tensor(self, GGML_TYPE_F32, length, 1, 1);
    const double *scale = values_of(self, self->fused.scale);
    self->tensors->op_params[PARAM_N_DIMS] = (int32_t)length;
    self->tensors->op_params[PARAM_MODE] = ROPE_NEOX;
    set_parameter(self, PARAM_FREQ_BASE, base);
    set_parameter(self, PARAM_FREQ_SCALE, 1);
    set_parameter(self, PARAM_ATTN_FACTOR, 1);
    self->tolerance = 2e-3; /* Vulkan lets sin and cos be off by 2^-11. */
    for (int64_t token = 0; token < tokens; token++, x += length, y += length) {
        positions[token] = (double)(7 * token + 1);
        double rms = sqrt(dot(x, x, length) / (double)length);
        for (int64_t i = 0, j = pairs; i < pairs; i++, j++) {
            double angle = positions[token] * pow(base, -(double)i / (double)pairs);
            if (ggml.ops[kind->op] == OP_ROPE_BACK) angle = -angle;
            double a = x[i] / rms * scale[i], b = x[j] / rms * scale[j];
            y[i] = a * cos(angle) - b * sin(angle);
            y[j] = a * sin(angle) + b * cos(angle);
        }
    }
}

/* ---- Recurrences, with one head. Their results are the outputs, and then the state. ---- */

static const int64_t state_length = 128, step_count = 3;

static void sample_of_delta_net(sample *self, const sample_kind *kind) {
    const int64_t n = state_length;
    double *y = add_node(self, kind, GGML_TYPE_F32, n, step_count + n, 1);
    const double *q = add_source(self, GGML_TYPE_F32, n, 1, step_count);
    const double *k = add_source(self, GGML_TYPE_F32, n, 1, step_count);
    const double *v = add_source(self, GGML_TYPE_F32, n, 1, step_count);
    const double *gate = add_source(self, GGML_TYPE_F32, 1, 1, step_count);
    double *beta = add_source(self, GGML_TYPE_F32, 1, 1, step_count);
    const double *first_state = add_source(self, GGML_TYPE_F32, n, n, 1);
    double *state = memcpy(y + step_count * n, first_state, (size_t)(n * n) * sizeof *y);
    for (int64_t token = 0; token < step_count; token++, q += n, k += n, v += n, y += n) {
        /* This makes up for keys that are not normalized. */
        beta[token] /= 32;
        for (int64_t j = 0; j < n; j++) {
            double *row = state + j * n;
            for (int64_t i = 0; i < n; i++) row[i] *= exp(gate[token]);
            double delta = beta[token] * (v[j] - dot(row, k, n));
            for (int64_t i = 0; i < n; i++) row[i] += delta * k[i];
            y[j] = dot(row, q, n) / sqrt((double)n);
        }
    }
}

static void sample_of_ssm_scan(sample *self, const sample_kind *kind) {
    const int64_t n = state_length, rows = 20;
    double *y = add_node(self, kind, GGML_TYPE_F32, rows * (step_count + n), 1, 1);
    const double *first_state = add_source(self, GGML_TYPE_F32, n, rows, 1);
    const double *x = add_source(self, GGML_TYPE_F32, rows, 1, step_count);
    const double *dt = add_source(self, GGML_TYPE_F32, 1, step_count, 1);
    const double *a = add_source(self, GGML_TYPE_F32, 1, 1, 1);
    const double *b = add_source(self, GGML_TYPE_F32, n, 1, step_count);
    const double *c = add_source(self, GGML_TYPE_F32, n, 1, step_count);
    *add_source(self, GGML_TYPE_I32, 1, 1, 1) = 0;
    double *state = memcpy(y + step_count * rows, first_state, (size_t)(rows * n) * sizeof *y);
    for (int64_t token = 0; token < step_count; token++, x += rows, y += rows, b += n, c += n) {
        double step = log1p(exp(dt[token])), decay = exp(step * *a);
        for (int64_t j = 0; j < rows; j++) {
            double *row = state + j * n;
            for (int64_t i = 0; i < n; i++) row[i] = row[i] * decay + step * x[j] * b[i];
            y[j] = dot(row, c, n);
        }
    }
}

/* ---- Attention ---- */

/* As in a model, a token's positions are split and a prompt's are not. The last tile is masked. */
static void sample_of_attention(sample *self, const sample_kind *kind) {
    enum { HEADS = 3, POSITIONS = 4 * KV_TILE, FIRST_MASKED = 70, SPLITS = 2 };
    int64_t key = kind->key_size, value = kind->value_size, tokens = kind->has_few_queries ? 1 : 22;
    int cache_type = kind->is_f16 ? GGML_TYPE_F16 : GGML_TYPE_F32;
    double *y = add_node(self, kind, GGML_TYPE_F32, value, HEADS, tokens);
    const double *q = add_source(self, GGML_TYPE_F32, key, tokens, HEADS);
    const double *k = add_source(self, cache_type, key, POSITIONS, 1);
    const double *v = add_source(self, cache_type, value, POSITIONS, 1);
    double *mask = add_source(self, GGML_TYPE_F16, POSITIONS, tokens, 1);
    const double *sinks = add_source(self, GGML_TYPE_F32, HEADS, 1, 1);
    if (kind->has_few_queries)
        self->partials = add_tensor(self, GGML_TYPE_F32, value + PARTIAL_EXTRA, SPLITS, HEADS);
    float scale = 6 / sqrtf((float)key);
    set_parameter(self, 0, scale);
    self->tolerance = 4e-3; /* Probabilities pass through f16. */
    for (int64_t token = 0; token < tokens; token++, mask += POSITIONS) {
        for (int64_t i = FIRST_MASKED + token; i < POSITIONS; i++) mask[i] = -INFINITY;
        for (int64_t head = 0; head < HEADS; head++, y += value) {
            double weights[POSITIONS + 1] = {[POSITIONS] = sinks[head]};
            for (int64_t i = 0; i < POSITIONS; i++)
                weights[i] =
                    scale * dot(q + (head * tokens + token) * key, k + i * key, key) + mask[i];
            softmax(weights, POSITIONS + 1);
            memset(y, 0, (size_t)value * sizeof *y);
            for (int64_t i = 0; i < POSITIONS; i++) {
                for (int64_t j = 0; j < value; j++) y[j] += weights[i] * v[i * value + j];
            }
        }
    }
}

static void (*const makers[OP_COUNT])(sample *, const sample_kind *) = {
    [OP_NORM] = sample_of_rows,
    [OP_RMS_NORM] = sample_of_rows,
    [OP_L2_NORM] = sample_of_rows,
    [OP_SUM_ROWS] = sample_of_rows,
    [OP_MEAN] = sample_of_rows,
    [OP_CUMSUM] = sample_of_rows,
    [OP_SOFT_MAX] = sample_of_rows,
    [OP_ARGMAX] = sample_of_selection,
    [OP_TOP_K] = sample_of_selection,
    [OP_ARGSORT] = sample_of_routing,
    [OP_ROPE] = sample_of_rope,
    [OP_ROPE_BACK] = sample_of_rope,
    [OP_GATED_DELTA_NET] = sample_of_delta_net,
    [OP_SSM_SCAN] = sample_of_ssm_scan,
    [OP_FLASH_ATTN_EXT] = sample_of_attention};

bool has_samples(const ggml_tensor *node) { return makers[op_of(node)]; }

void sample_make(sample *self, const sample_kind *kind) {
    self->tolerance = 1e-4;
    makers[ggml.ops[kind->op]](self, kind);
}
