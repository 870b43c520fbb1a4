/* What the reference's jobs share: finding rows and bands in host memory. */
#ifndef PM_BACKENDS_REFERENCE_ACCESS_H
#define PM_BACKENDS_REFERENCE_ACCESS_H

#include "backends/backend.h"
#include "core/numbers.h"

/* The argument of every task. */
typedef struct pm_running {
    const pm_job *job;
    const pm_layout *layout;
} pm_running;

static inline char *pm_bytes_at(const pm_memory *memory, uint64_t offset) {
    return (char *)(uintptr_t)(memory->address + offset);
}

static inline void *pm_row_at(const pm_operand *operand, uint64_t batch, uint64_t row) {
    uint64_t element = batch * operand->batch_stride + row * operand->row_stride;
    return pm_bytes_at(operand->memory, operand->offset) + element * pm_dtype_size(operand->type);
}

static inline int32_t pm_id_at(const pm_operand *ids, uint64_t index) {
    int32_t id;
    memcpy(&id, pm_bytes_at(ids->memory, ids->offset) + index * sizeof id, sizeof id);
    return id;
}

static inline const char *pm_matrix_at(const pm_matrices *w, uint64_t matrix) {
    return pm_bytes_at(w->memory, w->offset) + matrix * w->matrix_bytes;
}

static inline float pm_matrix_factor(const pm_matrices *w, uint64_t matrix) {
    if (!w->factors.memory || matrix >= w->count) return w->scheme.factor;
    return pm_load_float(PM_F32, pm_row_at(&w->factors, 0, matrix), 0);
}

static inline pm_scheme pm_matrix_scheme(const pm_matrices *w, uint64_t matrix) {
    pm_scheme scheme = w->scheme;
    scheme.factor = pm_matrix_factor(w, matrix);
    return scheme;
}

/* The tile that holds `row` and starts at `column`. */
static inline void pm_load_tile(const pm_running *running, uint64_t matrix, uint64_t row,
                                uint64_t column, pm_tile *tile) {
    const pm_job *job = running->job;
    uint64_t band_bytes = running->layout->band_bytes(&job->w.scheme, job->k);
    const char *band = pm_matrix_at(&job->w, matrix) + row / PM_TILE_ROWS * band_bytes;
    running->layout->unpack(&job->w.scheme, job->k, column, band, tile);
}

size_t pm_reference_product_tasks(const pm_job *job);
void pm_reference_product(const pm_running *running, size_t task);

#endif
