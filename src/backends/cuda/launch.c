#include "backends/cuda/launch.h"

#include "core/numbers.h"

#include <stdio.h>

_Static_assert(+TYPE_F32 == PM_F32 && +TYPE_F16 == PM_F16 && +TYPE_BF16 == PM_BF16 &&
                   +EPILOGUE_ADD == PM_EPILOGUE_ADD && +EPILOGUE_GLU == PM_EPILOGUE_GLU,
               "the kernels number types and epilogues as the core does");
_Static_assert(+GLU_GEGLU == PM_GLU_GEGLU && +GLU_GEGLU_ERF == PM_GLU_GEGLU_ERF &&
                   +GLU_REGLU == PM_GLU_REGLU && +GLU_SWIGLU_OAI == PM_GLU_SWIGLU_OAI,
               "the kernels number GLUs as the core does");
_Static_assert(+MOST_PARTS == PM_MOST_FUSED, "a launch has a part for each job");

/* ---- The macros that specialize a kernel. Each kernel gets only those that it reads. ---- */

static void define(pm_cuda_dispatch *dispatch, const char *name, uint32_t value) {
    char *text = dispatch->kernel.defines;
    size_t used = strlen(text);
    snprintf(text + used, sizeof dispatch->kernel.defines - used, "K_%s=%u ", name, value);
}

static void define_weights(pm_cuda_dispatch *dispatch, const pm_matrices *w) {
    static const char *const TABLE_WORDS[] = {"TABLE_0", "TABLE_1", "TABLE_2", "TABLE_3"};
    const pm_scheme *scheme = &w->scheme;
    define(dispatch, "CODE", scheme->code);
    define(dispatch, "BITS", scheme->bits);
    define(dispatch, "SCALE", scheme->scale);
    define(dispatch, "GROUP", scheme->group);
    define(dispatch, "HAS_OFFSET", scheme->has_offset);
    define(dispatch, "ZERO_BITS", scheme->zero_bits);
    define(dispatch, "ZERO", scheme->zero);
    define(dispatch, "PACKED", w->packed);
    /* The kernels want each entry plus 128. */
    uint32_t words[4];
    memcpy(words, scheme->table, sizeof words);
    for (size_t i = 0; i < 4; i++)
        define(dispatch, TABLE_WORDS[i], scheme->code == PM_CODE_TABLE ? words[i] ^ 0x80808080 : 0);
}

static void define_x(pm_cuda_dispatch *dispatch, const pm_job *job) {
    define(dispatch, "X_TYPE", job->x.type);
    define(dispatch, "X_ALIGNED", pm_cuda_is_aligned(job, &job->x, job->k, 8));
}

/* A kernel that only leaves partial sums does not finish, and so serves every type and epilogue. */
static void define_epilogue(pm_cuda_dispatch *dispatch, const pm_job *job, bool finishes) {
    const pm_job *last = job + job->fused;
    bool is_gated = pm_job_is_gated(job), is_aligned = finishes;
    bool has_extra = finishes && !is_gated && job->epilogue != PM_EPILOGUE_NONE;
    for (const pm_job *each = is_gated ? last : job; each <= last; each++)
        is_aligned = is_aligned && pm_cuda_is_aligned(each, &each->y, each->m, 4) &&
                     (!has_extra || pm_cuda_is_aligned(each, &each->extra, each->m, 4));
    define(dispatch, "GATED", is_gated);
    define(dispatch, "GLU", finishes ? last->glu.kind : PM_GLU_SWIGLU);
    define(dispatch, "GLU_LIMITED", finishes && last->glu.limit > 0);
    define(dispatch, "Y_TYPE", finishes ? last->y.type : PM_F32);
    define(dispatch, "EPILOGUE", has_extra ? job->epilogue : PM_EPILOGUE_NONE);
    define(dispatch, "EXTRA_TYPE", has_extra ? job->extra.type : PM_F32);
    define(dispatch, "Y_ALIGNED", is_aligned);
}

/* ---- Planning ---- */

/* For a kernel that works with any count of whole warps, up to `most` threads. */
static pm_cuda_dispatch *start(const pm_cuda_gpu *gpu, pm_cuda_dispatch *dispatch, const char *file,
                               uint64_t blocks, uint64_t threads, uint64_t most) {
    most = pm_max(pm_min(most, gpu->base.limits.threads) / LANES, 1) * LANES;
    snprintf(dispatch->kernel.file, sizeof dispatch->kernel.file, "%s", file);
    dispatch->blocks = (uint32_t)blocks;
    dispatch->threads = (uint32_t)pm_min(pm_round_up(threads, LANES), most);
    dispatch->cluster = 1;
    return dispatch;
}

enum { MOST_THREADS = 1024, BLOCK_MAX_BYTES = 4 * LANES };

static pm_cuda_divisor divisor_of(uint64_t value) {
    uint32_t shift = 0;
    while (1ULL << shift < value) shift++;
    return (pm_cuda_divisor){(uint32_t)pm_divide_up(1ULL << (31 + shift), pm_max(value, 1)), shift};
}

static void plan_main(const pm_cuda_gpu *gpu, const pm_cuda_tile *tile, const pm_job *job,
                      const pm_cuda_tiling *tiling, pm_cuda_dispatch *main) {
    static const char *const FILES[] = {"rowwise.cu", "fma.cu", "gemv.cu", "skinny.cu",
                                        "shallow.cu", "mma.cu", "wgmma.cu"};
    start(gpu, main, FILES[tile->family], tiling->blocks, tiling->threads, MOST_THREADS);
    main->shared_bytes = tiling->shared_bytes;
    main->cluster = tile->cluster_splits * tile->multicast;
    define_weights(main, &job->w);
    define_epilogue(main, job, !tiling->has_partials);
    define(main, "W_ALIGNED", pm_cuda_weights_are_aligned(job));
    define(main, "ROWS", tile->rows);
    define(main, "TOKENS", tile->tokens);
    define(main, "ROW_WARPS", tile->row_warps);
    define(main, "PARTITIONS", tile->partitions);
    define(main, "W_STAGES", tiling->w_stages);
    define(main, "RESIDENT", tiling->resident);
    define(main, "ITEMS", tiling->items_mode);
    define(main, "MULTICAST", tile->multicast);
    define(main, "CLUSTER_SPLITS", tile->cluster_splits);
    define(main, "PARTIALS", tiling->has_partials);
    if (tile->family >= PM_CUDA_SKINNY)
        define(main, "EXACT",
               tile->precision == PM_PRECISION_F16 || pm_scheme_is_dense(&job->w.scheme));
    if (tile->family == PM_CUDA_SHALLOW)
        define(main, "STEPS", (uint32_t)pm_divide_up(job->k, STEP_COLUMNS));
    if (tile->family < PM_CUDA_MMA) {
        define_x(main, job);
        if (tile->family >= PM_CUDA_GEMV) define(main, "X_AHEAD", tile->ahead);
        return;
    }
    define(main, "OPERAND_TYPE", tile->operand);
    define(main, "X_STAGES", tiling->x_stages);
    define(main, "UNSCALES", job->x.type != tile->operand);
    if (tile->family != PM_CUDA_WGMMA) return;
    define(main, "PRODUCER_THREADS", tiling->producer_threads);
    main->box_tokens = tile->tokens / tile->multicast;
}

/* The power of two that gives a row so many threads, or 0 if a warp has too few. */
static uint32_t row_lanes(uint64_t threads) {
    uint32_t lanes = 1;
    while (lanes < threads && lanes < LANES) lanes *= 2;
    return lanes < threads ? 0 : lanes;
}

static const char *plan_product(const pm_cuda_gpu *gpu, const pm_job *job, pm_cuda_launch *launch) {
    const pm_cuda_tile *tile = job->route->parameters;
    pm_cuda_tiling tiling;
    const char *declined = pm_cuda_tiling_of(gpu, tile, job, &tiling);
    if (declined) return declined;
    launch->sizes = tiling.sizes;
    pm_cuda_arguments *arguments = &launch->arguments;
    arguments->x16.row_stride = (uint32_t)tiling.x16_stride;
    arguments->matrix_items = (uint32_t)tiling.matrix_items;
    arguments->row_tiles = (uint32_t)tiling.row_tiles;
    arguments->token_tiles = (uint32_t)tiling.token_tiles;
    arguments->splits = tiling.splits;
    arguments->by_splits = divisor_of(tiling.splits);
    arguments->by_row_groups = divisor_of(tiling.row_tiles / tile->multicast);
    arguments->by_token_tiles = divisor_of(tiling.token_tiles);
    arguments->split_columns = tiling.split_columns;
    arguments->panel_tasks = tiling.panel_tasks;
    arguments->tile_tokens = tile->tokens;
    arguments->tile_rows = tile->rows;
    arguments->partial_rows = (uint32_t)tiling.partial_rows;
    for (size_t i = 0; i < MOST_PARTS; i++)
        arguments->parts[i].first_tile = (uint32_t)tiling.first_tiles[i];

    pm_cuda_dispatch *phases = launch->phases;
    uint64_t items = job->n * job->batch;
    plan_main(gpu, tile, job, &tiling, &phases[PM_PHASE_MAIN]);
    if (tiling.sizes.list_bytes)
        start(gpu, &phases[PM_PHASE_LIST], "list.cu", 1, items, MOST_THREADS)->shared_bytes =
            4 * (arguments->matrices + 2);
    if (tiling.prepares) {
        uint64_t threads = pm_divide_up(job->k, 8ULL * PREPARE_KEPT_RUNS);
        uint32_t lanes = row_lanes(threads);
        pm_cuda_dispatch *prepare = start(gpu, &phases[PM_PHASE_PREPARE], "prepare.cu", items,
                                          lanes ? ROW_THREADS : threads, MOST_THREADS);
        if (lanes) prepare->blocks = (uint32_t)pm_divide_up(items, prepare->threads / lanes);
        define(prepare, "ROW_LANES", lanes);
        prepare->shared_bytes = BLOCK_MAX_BYTES;
        define_x(prepare, job);
        define(prepare, "OPERAND_TYPE", tile->operand);
    }
    if (tiling.sizes.partial_bytes) {
        uint64_t threads = tiling.partial_rows / (pm_job_is_gated(job) ? 8 : 4);
        pm_cuda_dispatch *reduce =
            start(gpu, &phases[PM_PHASE_REDUCE], "reduce.cu", 0, threads, ROW_THREADS);
        reduce->blocks = (uint32_t)(items * pm_divide_up(threads, reduce->threads));
        define_epilogue(reduce, job, true);
        define(reduce, "SPLITS", tiling.splits);
    }
    return NULL;
}

static pm_cuda_rows rows_of(const pm_operand *operand) {
    return (pm_cuda_rows){0, (uint32_t)operand->row_stride, (uint32_t)operand->batch_stride};
}

static pm_cuda_part part_of(const pm_job *job) {
    return (pm_cuda_part){.matrix_bytes = job->w.matrix_bytes,
                          .y = rows_of(&job->y),
                          .bias = rows_of(&job->bias),
                          .extra = rows_of(&job->extra),
                          .factors = rows_of(&job->w.factors),
                          .m = (uint32_t)job->m,
                          .bias_type = job->bias.type,
                          .factor = job->w.scheme.factor};
}

static pm_cuda_arguments arguments_of(const pm_job *job) {
    const pm_matrices *w = &job->w;
    bool is_static = job->rounding.kind == PM_INPUT_INT8_STATIC;
    pm_cuda_arguments arguments = {.band_bytes = w->packed
                                                     ? pm_cuda_layout.band_bytes(&w->scheme, job->k)
                                                     : BAND_ROWS * w->row_bytes,
                                   .row_bytes = w->row_bytes,
                                   .x = rows_of(&job->x),
                                   .ids = rows_of(&job->ids),
                                   .n = (uint32_t)job->n,
                                   .by_n = divisor_of(job->n),
                                   .k = (uint32_t)job->k,
                                   .batch = (uint32_t)job->batch,
                                   .matrices = (uint32_t)w->count,
                                   .part_count = (uint32_t)job->fused + 1,
                                   .gather_first_row = (uint32_t)job->gather.first_row,
                                   .gather_rows = (uint32_t)job->gather.rows,
                                   .rounding_scale = is_static ? job->rounding.scale : 0,
                                   .rounding_zero_point = (float)job->rounding.zero_point,
                                   .glu_limit = job[job->fused].glu.limit,
                                   .glu_alpha = job[job->fused].glu.alpha};
    for (size_t i = 0; i <= job->fused; i++) arguments.parts[i] = part_of(&job[i]);
    return arguments;
}

static const char *plan(const pm_device *device, const pm_job *job, void *own,
                        pm_scratch_sizes *sizes) {
    const pm_cuda_gpu *gpu = (const pm_cuda_gpu *)device;
    pm_cuda_launch *launch = own;
    pm_cuda_dispatch *main = &launch->phases[PM_PHASE_MAIN];
    uint64_t items = job->n * job->batch;
    const char *declined = NULL;
    launch->arguments = arguments_of(job);
    if (job->kind == PM_JOB_PRODUCT) {
        declined = plan_product(gpu, job, launch);
    } else if (job->kind == PM_JOB_GATHER) {
        start(gpu, main, "gather.cu", job->n, pm_divide_up(job->k, CHUNK_COLUMNS), ROW_THREADS);
        define_weights(main, &job->w);
        define(main, "DIVIDES", job->w.scheme.divides);
        define(main, "Y_TYPE", job->y.type);
    } else if (job->kind == PM_JOB_ROUND) {
        start(gpu, main, "round.cu", items, pm_divide_up(job->k, 8), MOST_THREADS);
        main->shared_bytes = BLOCK_MAX_BYTES;
        define(main, "X_TYPE", job->x.type);
    } else if (job->kind != PM_JOB_COPY) {
        start(gpu, main, "permute.cu", items, pm_divide_up(job->k, 4), MOST_THREADS);
        define(main, "X_TYPE", job->x.type);
        define(main, "UNDOES", job->kind == PM_JOB_UNPERMUTE);
        launch->arguments.gather_rows = (uint32_t)job->repeat;
    } else {
        define(start(gpu, main, "copy.cu", items, job->k, ROW_THREADS), "X_TYPE", job->x.type);
    }
    *sizes = launch->sizes;
    return declined;
}

static bool have_equal_strides(pm_cuda_rows a, pm_cuda_rows b) {
    return a.row_stride == b.row_stride && a.batch_stride == b.batch_stride;
}

static bool prepare_alike(const void *launch, const void *other) {
    const pm_cuda_launch *a = launch, *b = other;
    const pm_cuda_arguments *one = &a->arguments, *two = &b->arguments;
    bool lists_alike = one->matrices == two->matrices && one->tile_tokens == two->tile_tokens &&
                       have_equal_strides(one->ids, two->ids);
    return memcmp(&a->phases[PM_PHASE_PREPARE].kernel, &b->phases[PM_PHASE_PREPARE].kernel,
                  sizeof(pm_cuda_kernel)) == 0 &&
           one->n == two->n && one->k == two->k && one->batch == two->batch &&
           have_equal_strides(one->x, two->x) && a->sizes.list_bytes == b->sizes.list_bytes &&
           (!a->sizes.list_bytes || lists_alike);
}

const pm_gpu_launcher pm_cuda_launcher = {sizeof(pm_cuda_launch), plan, prepare_alike};

pm_cuda_dispatch pm_cuda_packing_dispatch(const pm_cuda_gpu *gpu, const pm_device_packing *work) {
    pm_cuda_dispatch dispatch = {.shared_bytes = PACK_SHARED_BYTES};
    start(gpu, &dispatch, "pack.cu", work->bands, PACK_THREADS, PACK_THREADS);
    define_weights(&dispatch, &(pm_matrices){.scheme = work->scheme, .packed = true});
    define(&dispatch, "STRIP_BYTES", (uint32_t)work->strip_bytes);
    define(&dispatch, "LARGEST_VALUE", (uint32_t)pm_cuda_largest_code_value(&work->scheme));
    return dispatch;
}

/* ---- Binding ---- */

static void bind_rows(pm_cuda_rows *rows, const pm_operand *operand, const pm_location *bindings) {
    rows->address = pm_address_of(pm_locate(bindings, operand->memory, operand->offset));
}

pm_cuda_arguments pm_cuda_bind(const pm_gpu_step *step, const pm_location *bindings) {
    const pm_cuda_launch *launch = step->launch;
    pm_gpu_addresses at = pm_gpu_step_addresses(step, bindings);
    pm_cuda_arguments bound = launch->arguments;
    for (size_t i = 0; i < bound.part_count; i++) {
        const pm_job *job = &step->job[i];
        pm_cuda_part *part = &bound.parts[i];
        part->w = pm_address_of(pm_locate(bindings, job->w.memory, job->w.offset));
        bind_rows(&part->factors, &job->w.factors, bindings);
        bind_rows(&part->y, &job->y, bindings);
        bind_rows(&part->bias, &job->bias, bindings);
        bind_rows(&part->extra, &job->extra, bindings);
    }
    bound.x.address = bound.x16.address = at.x;
    bound.ids.address = at.ids;
    bound.partials = at.partials;
    if (step->sizes.list_bytes) {
        bound.tiles = at.lists;
        bound.list = bound.tiles + bound.token_tiles * sizeof(pm_cuda_tile_entry);
    }
    if (step->sizes.prepared_bytes) {
        bound.x16.address = at.prepared;
        bound.token_unscales =
            bound.x16.address + 2ULL * bound.n * bound.batch * bound.x16.row_stride;
    }
    return bound;
}
