/* The reference product. One task is one band against a block of tokens. */
#include "backends/glu.h"
#include "backends/reference/access.h"
#include "backends/reference/reference.h"
#include "core/convert.h"

#include <math.h>

enum {
    BLOCK = 64, /* tokens that share one decoding of a band, which costs as much as a few do */
    LANES = 16, /* independent sums, which the compiler may keep in vectors without reordering */
    DECODE_OPS = 8
};

#define NO_MATRIX UINT64_MAX

/* One token of one batch. */
typedef struct item {
    uint64_t batch, token, matrix;
} item;

/* Both operands are padded with zeros to a multiple of LANES. */
static float dot(const float *w, const float *x, size_t padded) {
    float sums[LANES] = {0};
    for (size_t at = 0; at < padded; at += LANES) {
        for (size_t lane = 0; lane < LANES; lane++) sums[lane] += w[at + lane] * x[at + lane];
    }
    for (size_t width = LANES / 2; width > 0; width /= 2) {
        for (size_t lane = 0; lane < width; lane++) sums[lane] += sums[lane + width];
    }
    return sums[0];
}

static void pad(float *values, size_t columns) {
    for (size_t at = columns; at % LANES != 0; at++) values[at] = 0;
}

typedef struct panel {
    uint64_t matrix, first_row, column;
    size_t rows, columns;
    float values[PM_TILE_ROWS][PM_TILE_COLUMNS];
} panel;

static void decode(const pm_running *running, pm_tile *tile, panel *w) {
    const pm_matrices *matrices = &running->job->w;
    if (matrices->packed) pm_load_tile(running, w->matrix, w->first_row, w->column, tile);
    pm_scheme scheme = pm_matrix_scheme(matrices, w->matrix);
    pm_code_kind code = scheme.code;
    pm_dtype type = code == PM_CODE_F32 ? PM_F32 : code == PM_CODE_F16 ? PM_F16 : PM_BF16;
    for (size_t row = 0; row < w->rows; row++) {
        if (matrices->packed) {
            pm_strip_values(&scheme, &tile->rows[row], (uint32_t)w->columns, w->values[row]);
        } else {
            uint64_t at =
                (w->first_row + row) * matrices->row_bytes + w->column * pm_dtype_size(type);
            pm_convert_floats(type, pm_matrix_at(matrices, w->matrix) + at, PM_F32, w->values[row],
                              w->columns);
        }
        pad(w->values[row], w->columns);
    }
}

/* Strips are summed in double, so that the error does not grow with k. */
static void accumulate(const pm_job *job, const panel *w, item token, double *sums) {
    float x[PM_TILE_COLUMNS];
    const char *row_of_x = pm_row_at(&job->x, token.batch, token.token);
    pm_convert_floats(job->x.type, row_of_x + w->column * pm_dtype_size(job->x.type), PM_F32, x,
                      w->columns);
    pad(x, w->columns);
    size_t padded = pm_round_up(w->columns, LANES);
    for (size_t row = 0; row < w->rows; row++) sums[row] += dot(w->values[row], x, padded);
}

static double apply_glu(pm_glu_params glu, double value, double gate) {
    if (glu.limit > 0 && gate > glu.limit) gate = glu.limit;
    if (glu.limit > 0 && fabs(value) > glu.limit) value = copysign(glu.limit, value);
    switch (glu.kind) {
    case PM_GLU_SWIGLU: return value * (gate / (1 + exp(-gate)));
    case PM_GLU_GEGLU: return value * (gate / (1 + exp(-GELU_LOGIT(gate))));
    case PM_GLU_GEGLU_ERF: return value * gate * erfc(-gate / sqrt(2)) / 2;
    case PM_GLU_REGLU: return value * (gate < 0 ? 0 : gate);
    default:
        return (value + (glu.kind == PM_GLU_SWIGLU_OAI)) * (gate / (1 + exp(-glu.alpha * gate)));
    }
}

static void finish(const pm_job *job, item token, uint64_t row, double sum) {
    if (job->bias.memory && token.matrix != NO_MATRIX)
        sum += pm_load_float(job->bias.type, pm_row_at(&job->bias, 0, token.matrix), row);
    if (job->epilogue != PM_EPILOGUE_NONE) {
        double extra =
            pm_load_float(job->extra.type, pm_row_at(&job->extra, token.batch, token.token), row);
        sum = job->epilogue == PM_EPILOGUE_ADD ? sum + extra : apply_glu(job->glu, sum, extra);
    }
    pm_store_float(job->y.type, pm_row_at(&job->y, token.batch, token.token), row, (float)sum);
}

/* All of `tokens` use the same matrix. */
static void multiply(const pm_running *running, uint64_t first_row, const item *tokens,
                     size_t count) {
    const pm_job *job = running->job;
    double sums[BLOCK][PM_TILE_ROWS];
    memset(sums, 0, count * sizeof sums[0]);
    pm_tile tile;
    panel w;
    w.matrix = tokens[0].matrix;
    w.first_row = first_row;
    w.rows = pm_min(PM_TILE_ROWS, job->m - first_row);
    for (w.column = 0; w.column < job->k && w.matrix != NO_MATRIX; w.column += PM_TILE_COLUMNS) {
        w.columns = pm_min(PM_TILE_COLUMNS, job->k - w.column);
        decode(running, &tile, &w);
        for (size_t i = 0; i < count; i++) accumulate(job, &w, tokens[i], sums[i]);
    }
    for (size_t i = 0; i < count; i++) {
        for (size_t row = 0; row < w.rows; row++)
            finish(job, tokens[i], first_row + row, sums[i][row]);
    }
}

static item find_item(const pm_job *job, uint64_t index) {
    item token = {.batch = index / job->n, .token = index % job->n};
    if (job->ids.memory) {
        int32_t id = pm_id_at(&job->ids, token.token * job->ids.row_stride + token.batch);
        token.matrix = id >= 0 && (uint64_t)id < job->w.count ? (uint64_t)id : NO_MATRIX;
    } else {
        token.matrix = token.batch / job->repeat;
    }
    return token;
}

/* Moves those that use the first one's matrix to the front, and counts them. */
static size_t group_by_matrix(item *tokens, size_t count) {
    size_t same = 1;
    for (size_t i = 1; i < count; i++) {
        item token = tokens[i];
        if (token.matrix != tokens[0].matrix) continue;
        tokens[i] = tokens[same];
        tokens[same++] = token;
    }
    return same;
}

void pm_reference_product(const pm_running *running, size_t task) {
    const pm_job *job = running->job;
    uint64_t bands = pm_divide_up(job->m, PM_TILE_ROWS), first = task / bands * BLOCK;
    size_t count = pm_min(BLOCK, job->n * job->batch - first);
    item tokens[BLOCK];
    for (size_t i = 0; i < count; i++) tokens[i] = find_item(job, first + i);
    for (size_t done = 0, same; done < count; done += same) {
        same = group_by_matrix(tokens + done, count - done);
        multiply(running, task % bands * PM_TILE_ROWS, tokens + done, same);
    }
}

size_t pm_reference_product_tasks(const pm_job *job) {
    return pm_divide_up(job->m, PM_TILE_ROWS) * pm_divide_up(job->n * job->batch, BLOCK);
}

const char *pm_reference_assess(const pm_device *device, const pm_route *route, const pm_job *job,
                                pm_work *work) {
    (void)device, (void)route;
    double tokens = (double)(job->n * job->batch), weights = (double)job->m * (double)job->k;
    double matrices = fmin((double)job->w.count, tokens), blocks = ceil(tokens / BLOCK);
    double decodings = job->ids.memory ? fmin(tokens, blocks * matrices) : fmax(blocks, matrices);
    /* A packed tile is read and decoded whole, however few of its rows the weight has. */
    double decoded = job->w.packed ? (double)(pm_round_up(job->m, PM_TILE_ROWS) * job->k) : weights;
    double matrix_bytes = decoded * job->w.scheme.bits / 8;
    *work = (pm_work){
        .memory_bytes =
            matrices * matrix_bytes + tokens * (double)(job->k + job->m) * sizeof(float),
        .cache_bytes = decodings * matrix_bytes + tokens * weights / PM_TILE_ROWS * sizeof(float),
        .lane_ops = decoded * decodings * DECODE_OPS + weights * tokens +
                    tokens * (double)(pm_divide_up(job->m, PM_TILE_ROWS) * job->k),
        .workgroups = (double)pm_reference_product_tasks(job),
        .resident = 1,
        .passes = 1,
    };
    return NULL;
}
