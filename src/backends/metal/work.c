/* Counting a launch's work for the cost model. The counts come from reading the kernels. */
#include "backends/metal/launch.h"

#include "backends/gpu/pack.h"
#include "core/numbers.h"

#include <math.h>

/* What one core holds at a time, and what it costs a thread to find its share and to store a sum.
 */
static const double CORE_THREADS = 768, CORE_LOCAL_BYTES = 60 << 10, START_OPS = 60, STORE_OPS = 25;
/* One thread adds up the warps' partial sums, waiting for each, while the rest of its group is
 * idle. */
static const double PARTIAL_OPS = 30;

/* This is the work of one thread. */
typedef struct effort {
    double iterations;       /* of its loop along k, each waiting for loads */
    double ops, local_bytes; /* in one iteration */
    double closing_ops;
} effort;

static double decoding_ops(const pm_scheme *scheme) {
    if (pm_scheme_is_dense(scheme)) return 0.5;
    return scheme->bits == low_field_bits(scheme->bits) ? 4 : 5.5;
}

static effort effort_of(const pm_mtl_tile *tile, const pm_job *job, double tokens) {
    double decoding = decoding_ops(&job->w.scheme), rows = tile->rows;
    uint64_t steps = pm_divide_up(job->k, STEP_COLUMNS);
    if (tile->function == PM_MTL_ROWWISE)
        return (effort){(double)pm_divide_up(job->k, (uint64_t)4 * SIMD_LANES * tile->warps_k),
                        4 * rows * (decoding + tokens), 16 * tokens, 10 * rows * tokens};
    /* Its lanes are 16 columns apart, so each load of dense weights touches four times its bytes.
     */
    double scattered = pm_scheme_is_dense(&job->w.scheme) ? rows * job->w.scheme.bits : 0;
    if (tile->function == PM_MTL_VECTOR)
        return (effort){(double)pm_divide_up(steps, tile->warps_k),
                        2 * rows * (decoding + tokens) + 4 * tokens, 16 * tokens + scattered,
                        rows * tokens};
    double weight_bytes = tile->function == PM_MTL_MATRIX_F16 ? 2 : 4;
    return (effort){(double)pm_divide_up(steps, tile->splits), 32 * (decoding + 1) + 2 * tokens,
                    96 * weight_bytes + 4 * tokens * (1 + 32 / rows), STORE_OPS * tokens / 2};
}

/* Returns how many matrices are read if the ids are spread evenly. */
static double matrices_read(const pm_job *job) {
    double count = (double)job->w.count, slots = (double)(job->n * job->batch);
    return job->ids.memory ? count * (1 - pow(1 - 1 / count, slots)) : count;
}

/* An expert's last list is half full, on average. */
static double token_tiles(const pm_job *job, const pm_mtl_launch *launch, double tokens) {
    if (!launch->list_bytes) return ceil((double)job->n / tokens) * (double)job->batch;
    double experts = matrices_read(job);
    return fmax(experts, (double)(job->n * job->batch) / tokens + experts / 2);
}

void pm_mtl_launch_work(const pm_mtl_tile *tile, const pm_job *job, const pm_mtl_launch *launch,
                        pm_work *work) {
    const pm_mtl_dispatch *main = &launch->phases[PM_PHASE_MAIN];
    double tokens = main->kernel.constants[TOKENS], m = (double)job->m, k = (double)job->k;
    double slots = (double)(job->n * job->batch), x_bytes = k * (double)pm_dtype_size(job->x.type);
    double row_bytes = (double)pm_gpu_layout.band_bytes(&job->w.scheme, job->k) / BAND_ROWS;
    double tiles = token_tiles(job, launch, tokens) * main->grid[1];
    double threads = tiles * tile->splits * main->threads;
    effort each = effort_of(tile, job, tokens);
    double ops = START_OPS + each.iterations * each.ops + each.closing_ops;
    bool is_matrix = pm_mtl_is_matrix(tile);
    *work =
        (pm_work){.memory_bytes = matrices_read(job) * m * row_bytes + slots * (x_bytes + 4 * m),
                  .cache_bytes = tiles * (fmin(tile->rows, m) * row_bytes + tokens * x_bytes),
                  .local_bytes = threads * each.iterations * each.local_bytes,
                  .lane_ops = threads * ops,
                  .matrix_flops = is_matrix ? 2 * tiles * tile->rows * tokens * k : 0,
                  .workgroups = tiles * tile->splits,
                  .resident = fmin(CORE_THREADS / main->threads,
                                   floor(CORE_LOCAL_BYTES / (double)pm_mtl_local_bytes(main))),
                  .round_trips = 1 + each.iterations * (is_matrix ? 2 : 1),
                  .serial_ops = ops + (is_matrix ? each.iterations * 32 * tokens
                                                 : PARTIAL_OPS * tile->warps_k),
                  .passes = 1 + (launch->list_bytes > 0) + (launch->partial_bytes > 0),
                  .side_bytes = 2 * (double)pm_mtl_scratch_bytes(launch),
                  .scratch_bytes = pm_mtl_scratch_bytes(launch)};
}
