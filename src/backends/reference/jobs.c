/* The reference's jobs that work row by row, and the choice among all kinds. */
#include "backends/reference/access.h"
#include "backends/reference/reference.h"
#include "core/convert.h"

#include <math.h>

static void gather_row(const pm_running *running, size_t token) {
    const pm_job *job = running->job;
    char *y = pm_row_at(&job->y, 0, token);
    size_t element = pm_dtype_size(job->y.type);
    int32_t id = pm_id_at(&job->ids, token);
    if (id < 0 || (uint64_t)id >= job->w.count * job->gather.rows) {
        memset(y, 0, job->k * element);
        return;
    }
    uint64_t matrix = (uint64_t)id / job->gather.rows, row = (uint64_t)id % job->gather.rows;
    if (row < job->gather.first_row || row - job->gather.first_row >= job->m) return;
    row -= job->gather.first_row;
    pm_scheme scheme = pm_matrix_scheme(&job->w, matrix);
    for (uint64_t column = 0; column < job->k; column += PM_TILE_COLUMNS) {
        pm_tile tile;
        float values[PM_TILE_COLUMNS];
        uint32_t columns = (uint32_t)pm_min(PM_TILE_COLUMNS, job->k - column);
        pm_load_tile(running, matrix, row, column, &tile);
        pm_strip_values(&scheme, &tile.rows[row % PM_TILE_ROWS], columns, values);
        pm_convert_floats(PM_F32, values, job->y.type, y + column * element, columns);
    }
}

typedef struct grid {
    float scale, zero_point;
} grid;

static float clamp_to_int8(float value) { return value < -128 ? -128 : value > 127 ? 127 : value; }

/* ExecuTorch's choice: 255 steps over the token's range, widened to hold 0. */
static grid choose_grid(pm_dtype type, const void *x, uint64_t k) {
    const float degenerate_scale = 0.1f, smallest_scale = 6.1e-5f;
    float low = 0, high = 0;
    for (size_t i = 0; i < k; i++) {
        float value = pm_load_float(type, x, i);
        low = value < low ? value : low;
        high = value > high ? value : high;
    }
    float scale = (high - low) / 255;
    if (scale == 0 || isinf(1 / scale)) scale = degenerate_scale;
    if (scale < smallest_scale) {
        low *= smallest_scale / scale;
        scale = smallest_scale;
    }
    return (grid){scale, rintf(clamp_to_int8(-128 - low / scale))};
}

static void round_row(const pm_job *job, size_t index) {
    const void *x = pm_row_at(&job->x, index / job->n, index % job->n);
    void *y = pm_row_at(&job->y, index / job->n, index % job->n);
    grid steps = job->rounding.kind == PM_INPUT_INT8_STATIC
                     ? (grid){job->rounding.scale, (float)job->rounding.zero_point}
                     : choose_grid(job->x.type, x, job->k);
    float inverse = 1 / steps.scale;
    for (size_t i = 0; i < job->k; i++) {
        float code =
            clamp_to_int8(rintf(pm_load_float(job->x.type, x, i) * inverse) + steps.zero_point);
        pm_store_float(PM_F32, y, i, steps.scale * (code - steps.zero_point));
    }
}

static void copy_row(const pm_job *job, size_t index) {
    memcpy(pm_row_at(&job->y, index / job->n, index % job->n),
           pm_row_at(&job->x, index / job->n, index % job->n), job->k * pm_dtype_size(job->x.type));
}

/* It is inlined with a constant `size`, which makes each element one load and one store. */
static inline void permute(size_t size, const pm_job *job, const char *order, const char *x,
                           char *y) {
    bool undoes = job->kind == PM_JOB_UNPERMUTE;
    for (size_t j = 0, k = job->k; j < k; j++) {
        uint32_t column;
        memcpy(&column, order + j * sizeof column, sizeof column);
        memcpy(y + (undoes ? column : j) * size, x + (undoes ? j : column) * size, size);
    }
}

static void permute_row(const pm_job *job, size_t index) {
    uint64_t batch = index / job->n, token = index % job->n, choice = batch;
    if (job->ids.memory)
        choice = (uint32_t)pm_id_at(&job->ids, token * job->ids.row_stride + batch);
    const char *order = pm_matrix_at(&job->w, pm_min(choice / job->repeat, job->w.count - 1));
    char *x = pm_row_at(&job->x, batch, token), *y = pm_row_at(&job->y, batch, token);
    if (job->x.type == PM_F32)
        permute(sizeof(float), job, order, x, y);
    else
        permute(sizeof(uint16_t), job, order, x, y);
}

size_t pm_reference_tasks(const pm_job *job) {
    if (job->kind == PM_JOB_PRODUCT) return pm_reference_product_tasks(job);
    return job->kind == PM_JOB_GATHER ? job->n : job->n * job->batch;
}

void pm_reference_run(const pm_layout *layout, const pm_job *job, size_t task) {
    pm_running running = {job, layout};
    switch (job->kind) {
    case PM_JOB_PRODUCT: pm_reference_product(&running, task); break;
    case PM_JOB_GATHER: gather_row(&running, task); break;
    case PM_JOB_ROUND: round_row(job, task); break;
    case PM_JOB_COPY: copy_row(job, task); break;
    case PM_JOB_PERMUTE:
    case PM_JOB_UNPERMUTE: permute_row(job, task); break;
    case PM_JOB_ENGINE: break; /* Only a back end with a queue is given one. */
    }
}
