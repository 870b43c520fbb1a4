#include "backends/metal/launch.h"

#include "backends/gpu/pack.h"
#include "core/numbers.h"

_Static_assert(TYPE_F32 == PM_F32 && TYPE_F16 == PM_F16 && TYPE_BF16 == PM_BF16 &&
                   EPILOGUE_NONE == PM_EPILOGUE_NONE && EPILOGUE_ADD == PM_EPILOGUE_ADD &&
                   EPILOGUE_GLU == PM_EPILOGUE_GLU && ROUNDING_PER_TOKEN == PM_INPUT_INT8_PER_TOKEN,
               "the kernels number these as the core does");

#define VALUE(constant) dispatch->kernel.constants[constant]

enum { HELPER_THREADS = 128, LOCAL_GRAIN = 16 };

static void set_operand(pm_mtl_dispatch *dispatch, size_t index, pm_memory *memory,
                        uint64_t offset) {
    dispatch->operands[index] = memory;
    dispatch->arguments.offsets[index] = memory ? offset : 0;
}

/* Metal takes multiples of 16 bytes, and needs a length for each that a kernel declares. */
static void set_local(pm_mtl_dispatch *dispatch, size_t index, uint32_t bytes) {
    dispatch->local_bytes[index] = (uint32_t)pm_round_up(pm_max(bytes, 1), LOCAL_GRAIN);
}

static void set_grid(pm_mtl_dispatch *dispatch, uint64_t x, uint64_t y, uint64_t z) {
    dispatch->grid[0] = (uint32_t)x;
    dispatch->grid[1] = (uint32_t)y;
    dispatch->grid[2] = (uint32_t)z;
}

static void start(pm_mtl_dispatch *dispatch, pm_mtl_function function, const pm_job *job) {
    Arguments *arguments = &dispatch->arguments;
    dispatch->kernel.function = function;
    dispatch->threads = HELPER_THREADS;
    dispatch->fewest_threads = 1;
    for (size_t i = 0; i < LOCAL_COUNT; i++) set_local(dispatch, i, 0);
    arguments->m = (uint32_t)job->m;
    arguments->n = (uint32_t)job->n;
    arguments->k = (uint32_t)job->k;
    arguments->batch = (uint32_t)job->batch;
    arguments->matrices = (uint32_t)job->w.count;
    arguments->repeat = (uint32_t)pm_max(job->repeat, 1);
}

/* `places` has the bits of the offset and of each stride that is used, in bytes. */
static bool holds_vec4s(const pm_job *job, uint64_t element_bytes, uint64_t places) {
    return job->k % 4 == 0 && places % (4 * element_bytes) == 0;
}

static void set_weights(pm_mtl_dispatch *dispatch, const pm_job *job) {
    const pm_matrices *w = &job->w;
    const pm_scheme *scheme = &w->scheme;
    VALUE(CODE) = scheme->code;
    VALUE(SCALE) = scheme->scale;
    VALUE(BITS) = scheme->bits;
    VALUE(GROUP) = scheme->group;
    VALUE(ZERO) = scheme->code == PM_CODE_INTEGER ? scheme->zero : 0;
    VALUE(HAS_OFFSET) = scheme->has_offset;
    VALUE(ZERO_BITS) = scheme->zero_bits;
    VALUE(DIVIDES) = scheme->divides;
    VALUE(W_PACKED) = w->packed;
    Arguments *arguments = &dispatch->arguments;
    arguments->w_stride = w->packed ? pm_gpu_layout.band_bytes(scheme, job->k) : w->row_bytes;
    arguments->w_matrix_stride = w->matrix_bytes;
    uint64_t places =
        w->offset | (job->m > 1 ? arguments->w_stride : 0) | (w->count > 1 ? w->matrix_bytes : 0);
    VALUE(W_ALIGNED) = pm_scheme_is_dense(scheme) && holds_vec4s(job, scheme->bits / 8, places);
    arguments->factor = scheme->factor;
    VALUE(OWN_FACTORS) = w->factors.memory != NULL;
    arguments->factors_offset = w->factors.memory ? w->factors.offset - w->offset : 0;
    arguments->factor_stride = (uint32_t)w->factors.row_stride;
    memcpy(arguments->table, scheme->table, sizeof arguments->table);
    set_local(dispatch, LOCAL_TABLE, 4 * table_entries(scheme->code, scheme->bits));
    set_operand(dispatch, BIND_W, w->memory, w->offset);
}

static void set_x(pm_mtl_dispatch *dispatch, const pm_operand *x) {
    VALUE(X_TYPE) = x->type;
    dispatch->arguments.x_stride = (uint32_t)x->row_stride;
    dispatch->arguments.x_batch_stride = (uint32_t)x->batch_stride;
    set_operand(dispatch, BIND_X, x->memory, x->offset);
}

static bool x_holds_vec4s(const pm_job *job) {
    uint64_t size = pm_dtype_size(job->x.type);
    uint64_t strides =
        (job->n > 1 ? job->x.row_stride : 0) | (job->batch > 1 ? job->x.batch_stride : 0);
    return holds_vec4s(job, size, job->x.offset | strides * size);
}

static void set_plain_y(pm_mtl_dispatch *dispatch, const pm_operand *y) {
    VALUE(Y_TYPE) = y->type;
    VALUE(BIAS_TYPE) = TYPE_ABSENT;
    dispatch->arguments.y_stride = (uint32_t)y->row_stride;
    dispatch->arguments.y_batch_stride = (uint32_t)y->batch_stride;
    set_operand(dispatch, BIND_Y, y->memory, y->offset);
}

static void set_output(pm_mtl_dispatch *dispatch, const pm_job *job) {
    set_plain_y(dispatch, &job->y);
    if (job->bias.memory) VALUE(BIAS_TYPE) = job->bias.type;
    dispatch->arguments.bias_stride = (uint32_t)job->bias.row_stride;
    set_operand(dispatch, BIND_BIAS, job->bias.memory, job->bias.offset);
    if (job->epilogue == PM_EPILOGUE_NONE) return;
    VALUE(EPILOGUE) = job->epilogue;
    VALUE(GLU_KIND) = job->glu.kind;
    dispatch->arguments.glu_limit = job->glu.limit;
    dispatch->arguments.glu_alpha = job->glu.alpha;
    VALUE(EXTRA_TYPE) = job->extra.type;
    dispatch->arguments.extra_stride = (uint32_t)job->extra.row_stride;
    dispatch->arguments.extra_batch_stride = (uint32_t)job->extra.batch_stride;
    set_operand(dispatch, BIND_EXTRA, job->extra.memory, job->extra.offset);
}

static void set_ids(pm_mtl_dispatch *dispatch, const pm_job *job) {
    VALUE(EXPERTS) = job->ids.memory ? EXPERTS_BY_SLOT : EXPERTS_NONE;
    dispatch->arguments.ids_stride = (uint32_t)job->ids.row_stride;
    set_operand(dispatch, BIND_IDS, job->ids.memory, job->ids.offset);
}

/* The kernels without matrix units cut their tile to fit the tokens, and so compute none in
 * vain. */
static uint32_t tokens_of(const pm_mtl_tile *tile, const pm_job *job) {
    if (pm_mtl_is_matrix(tile) || job->ids.memory) return tile->tokens;
    return (uint32_t)pm_divide_up(job->n, pm_divide_up(job->n, tile->tokens));
}

static void set_tile(pm_mtl_dispatch *dispatch, const pm_mtl_device *device,
                     const pm_mtl_tile *tile, const pm_job *job) {
    VALUE(ROWS) = tile->rows;
    VALUE(TOKENS) = tokens_of(tile, job);
    VALUE(WARPS_K) = tile->warps_k;
    VALUE(SPLIT_K) = tile->splits;
    VALUE(IN_BOUNDS) = tile->function == PM_MTL_ROWWISE || job->k % STEP_COLUMNS == 0;
    if (pm_mtl_is_matrix(tile)) {
        uint32_t bands = tile->rows / BAND_ROWS, size = tile->function == PM_MTL_MATRIX_F16 ? 2 : 4;
        uint32_t staged = tile->tokens * staged_stride(4);
        uint32_t sums = bands * BLOCK_SIDE * MATRIX_WARP_ROWS;
        dispatch->threads = dispatch->fewest_threads = bands * SIMD_LANES;
        set_local(dispatch, LOCAL_FLOATS, 4 * (uint32_t)pm_max(staged, sums));
        set_local(dispatch, LOCAL_WEIGHTS, tile->rows * staged_stride(size) * size);
        return;
    }
    bool is_vector = tile->function == PM_MTL_VECTOR;
    VALUE(SHUFFLES) = (device->features & PM_FEATURE_SUBGROUP) != 0;
    uint32_t partial_sums = tile->warps_k * (VALUE(SHUFFLES) ? 1 : STEP_CHUNKS);
    dispatch->threads = tile->warps_k * SIMD_LANES;
    dispatch->fewest_threads = is_vector ? SIMD_LANES : dispatch->threads;
    set_local(dispatch, LOCAL_FLOATS, 4 * partial_sums * VALUE(TOKENS) * tile->rows);
}

static void add_listing(const pm_job *job, pm_mtl_launch *launch) {
    pm_mtl_dispatch *main = &launch->phases[PM_PHASE_MAIN],
                    *dispatch = &launch->phases[PM_PHASE_LIST];
    start(dispatch, PM_MTL_LIST_SLOTS, job);
    set_ids(dispatch, job);
    VALUE(TOKENS) = main->kernel.constants[TOKENS];
    set_local(dispatch, LOCAL_FLOATS, 8 * dispatch->threads);
    set_grid(dispatch, job->w.count + 1, 1, 1);
    uint64_t lists = job->n * job->batch / VALUE(TOKENS) + job->w.count + 1;
    launch->list_bytes = pm_round_up(4 * lists * list_words(VALUE(TOKENS)), PM_SCRATCH_ALIGNMENT);
    main->kernel.constants[EXPERTS] = EXPERTS_BY_LIST;
    set_grid(main, lists, main->grid[1], main->kernel.constants[SPLIT_K]);
}

static void add_reduction(const pm_job *job, pm_mtl_launch *launch) {
    pm_mtl_dispatch *main = &launch->phases[PM_PHASE_MAIN],
                    *dispatch = &launch->phases[PM_PHASE_REDUCE];
    pm_operand partials = {.row_stride = job->m, .batch_stride = job->n * job->m};
    launch->partial_bytes =
        4 * partials.batch_stride * job->batch * main->kernel.constants[SPLIT_K];
    set_plain_y(main, &partials);
    start(dispatch, PM_MTL_ADD_SPLITS, job);
    VALUE(SPLIT_K) = main->kernel.constants[SPLIT_K];
    set_x(dispatch, &partials);
    set_ids(dispatch, job);
    set_output(dispatch, job);
    dispatch->counts_threads = true;
    set_grid(dispatch, job->n * job->m, job->batch, 1);
}

static const char *objection(const pm_mtl_tile *tile, const pm_job *job) {
    if (tile->function == PM_MTL_ROWWISE && !pm_scheme_is_dense(&job->w.scheme))
        return "it is for dense weights";
    if (tile->function == PM_MTL_MATRIX_F16 && !job->w.packed && job->w.scheme.code != PM_CODE_F16)
        return "unpacked weights may not fit f16's range";
    if (tile->function == PM_MTL_MATRIX_F32 && job->k / tile->splits > PM_GPU_LONGEST_SUM)
        return "its sums would be too long to stay precise";
    if (tile->splits > 1 && job->m * job->n * job->batch > INT32_MAX / tile->splits)
        return "the output is too large to split k for";
    return NULL;
}

static const char *plan_product(const pm_mtl_device *device, const pm_mtl_tile *tile,
                                const pm_job *job, pm_mtl_launch *launch) {
    const char *declined = objection(tile, job);
    if (declined) return declined;
    pm_mtl_dispatch *dispatch = &launch->phases[PM_PHASE_MAIN];
    start(dispatch, tile->function, job);
    set_weights(dispatch, job);
    set_x(dispatch, &job->x);
    VALUE(X_ALIGNED) = x_holds_vec4s(job);
    set_ids(dispatch, job);
    set_tile(dispatch, device, tile, job);
    set_grid(dispatch, pm_divide_up(job->n, VALUE(TOKENS)), pm_divide_up(job->m, tile->rows),
             job->batch * tile->splits);
    if (job->ids.memory && tile->tokens > 1) add_listing(job, launch);
    if (tile->splits > 1)
        add_reduction(job, launch);
    else
        set_output(dispatch, job);
    return NULL;
}

static void plan_gather(const pm_job *job, pm_mtl_dispatch *dispatch) {
    start(dispatch, PM_MTL_GATHER, job);
    set_weights(dispatch, job);
    set_plain_y(dispatch, &job->y);
    set_operand(dispatch, BIND_IDS, job->ids.memory, job->ids.offset);
    dispatch->arguments.gather_first_row = (uint32_t)job->gather.first_row;
    dispatch->arguments.gather_rows = (uint32_t)job->gather.rows;
    dispatch->counts_threads = true;
    set_grid(dispatch, pm_divide_up(job->k, CHUNK_COLUMNS), job->n, 1);
}

static void plan_rows(const pm_job *job, pm_mtl_dispatch *dispatch) {
    start(dispatch, job->kind == PM_JOB_ROUND ? PM_MTL_ROUND : PM_MTL_COPY, job);
    set_x(dispatch, &job->x);
    set_plain_y(dispatch, &job->y);
    set_grid(dispatch, job->n, job->batch, 1);
    if (job->kind != PM_JOB_ROUND) {
        VALUE(PERMUTATION) = pm_job_permutation(job);
        set_ids(dispatch, job);
        set_operand(dispatch, BIND_W, job->w.memory, job->w.offset);
        dispatch->arguments.w_matrix_stride = job->w.matrix_bytes;
        return;
    }
    VALUE(ROUNDING) = job->rounding.kind;
    dispatch->arguments.factor = job->rounding.scale;
    dispatch->arguments.zero_point = job->rounding.zero_point;
    set_local(dispatch, LOCAL_FLOATS, 8 * dispatch->threads);
}

static const char *check_limits(const pm_limits *limits, const pm_mtl_launch *launch) {
    for (pm_phase phase = 0; phase < PM_PHASES; phase++) {
        const pm_mtl_dispatch *dispatch = &launch->phases[phase];
        if (dispatch->fewest_threads > limits->threads) return "it needs too many threads";
        if (pm_mtl_local_bytes(dispatch) > limits->shared)
            return "it needs too much threadgroup memory";
    }
    return NULL;
}

const char *pm_mtl_launch_plan(const pm_mtl_device *device, const pm_mtl_tile *tile,
                               const pm_job *job, pm_mtl_launch *launch) {
    memset(launch, 0, sizeof *launch);
    const char *declined = NULL;
    if (job->kind != PM_JOB_PRODUCT && job->kind != PM_JOB_GATHER)
        plan_rows(job, &launch->phases[PM_PHASE_MAIN]);
    else if (job->k > PM_GPU_LONGEST_K)
        declined = "k is beyond 2^25";
    else if (job->kind == PM_JOB_GATHER)
        plan_gather(job, &launch->phases[PM_PHASE_MAIN]);
    else
        declined = plan_product(device, tile, job, launch);
    return declined ? declined : check_limits(&device->base.limits, launch);
}

void pm_mtl_launch_place_scratch(const pm_gpu_step *step, pm_memory *scratch) {
    pm_mtl_launch *launch = step->launch;
    if (launch->list_bytes) {
        set_operand(&launch->phases[PM_PHASE_LIST], BIND_Y, scratch, step->inputs_at);
        set_operand(&launch->phases[PM_PHASE_MAIN], BIND_IDS, scratch, step->inputs_at);
    }
    if (launch->partial_bytes) {
        set_operand(&launch->phases[PM_PHASE_MAIN], BIND_Y, scratch, step->partials_at);
        set_operand(&launch->phases[PM_PHASE_REDUCE], BIND_X, scratch, step->partials_at);
    }
}
