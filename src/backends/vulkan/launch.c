#include "backends/vulkan/launch.h"

#include "backends/vulkan/layout.h"
#include "core/numbers.h"

_Static_assert(TYPE_F32 == PM_F32 && TYPE_F16 == PM_F16 && TYPE_BF16 == PM_BF16 &&
                   EPILOGUE_ADD == PM_EPILOGUE_ADD && EPILOGUE_GLU == PM_EPILOGUE_GLU &&
                   ROUNDING_PER_TOKEN == PM_INPUT_INT8_PER_TOKEN,
               "the kernels number these as the core does");
_Static_assert(GLU_SWIGLU == PM_GLU_SWIGLU && GLU_GEGLU == PM_GLU_GEGLU &&
                   GLU_GEGLU_ERF == PM_GLU_GEGLU_ERF && GLU_REGLU == PM_GLU_REGLU &&
                   GLU_SWIGLU_OAI == PM_GLU_SWIGLU_OAI,
               "the kernels number GLUs as the core does");

static uint32_t helper_threads(const pm_vk_device *device, uint64_t wanted) {
    return (uint32_t)pm_min(wanted, device->base.limits.threads);
}

static bool is_aligned(const pm_job *job, const pm_operand *operand, uint64_t bytes) {
    uint64_t size = pm_dtype_size(operand->type);
    uint64_t row = job->n > 1 ? operand->row_stride : 0;
    uint64_t batch = job->batch > 1 ? operand->batch_stride : 0;
    return (operand->offset | row * size | batch * size) % bytes == 0;
}

/* The exact decoding keeps the table. E2M1 codes come out 128 times smaller than a table's entries,
 * which would bring small weights nearer to the subnormals. */
static bool decodes_as_e2m1(const pm_scheme *scheme, const pm_vk_kernel *kernel) {
    static const int8_t doubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    return kernel->shader >= PM_VK_FRAGMENT && kernel->shader <= PM_VK_FRAGMENT_STAGED &&
           !VALUE(EXACT) && scheme->code == PM_CODE_TABLE && scheme->bits == 4 &&
           !scheme->has_offset && memcmp(scheme->table, doubled, sizeof doubled) == 0;
}

/* To all but the code that loads and decodes their packets, these formats are plain integers. */
static void set_vectors(const pm_scheme *scheme, pm_vk_kernel *kernel) {
    pm_vk_vector_form form = pm_vk_vector_form_of(scheme);
    if (!form.vectors) return;
    VALUE(CODE) = CODE_INTEGER;
    VALUE(BITS) = DECODED_BITS;
    if (scheme->codebook) VALUE(ZERO) = DECODED_ZERO;
    VALUE(VECTORS) = form.vectors;
    VALUE(VECTOR_LENGTH) = form.length;
    VALUE(INDEX_BITS) = form.index_bits;
    VALUE(PACKET_BITS) = form.packet_bits;
    VALUE(SHARED_SCALES) = form.shares_scales;
}

static void set_weights(const pm_job *job, pm_vk_dispatch *dispatch) {
    const pm_matrices *w = &job->w;
    pm_vk_kernel *kernel = &dispatch->kernel;
    VALUE(CODE) = decodes_as_e2m1(&w->scheme, kernel) ? CODE_E2M1 : w->scheme.code;
    VALUE(SCALE) = w->scheme.scale;
    VALUE(BITS) = w->scheme.bits;
    VALUE(GROUP) = w->scheme.group;
    VALUE(ZERO) = w->scheme.code == PM_CODE_INTEGER ? w->scheme.zero : 0;
    VALUE(HAS_OFFSET) = w->scheme.has_offset;
    VALUE(ZERO_BITS) = w->scheme.zero_bits;
    VALUE(DIVIDES) = w->scheme.divides;
    /* Rounding an f32 offset to f16 moves wide codes by a sizeable part of their step. */
    bool has_f32_offset = w->scheme.scale == PM_SCALE_F32 || w->scheme.zero_bits;
    if (w->scheme.has_offset && has_f32_offset && w->scheme.bits > 4) VALUE(EXACT) = true;
    if (w->scheme.code == PM_CODE_TABLE)
        memcpy(&VALUE(TABLE_0), w->scheme.table, sizeof w->scheme.table);
    VALUE(TABLE_COPIES) = 1;
    set_vectors(&w->scheme, kernel);
    VALUE(W_PACKED) = w->packed;
    VALUE(WHOLE_STEPS) = job->k % STEP_COLUMNS == 0;
    while (kernel->shader != PM_VK_ROWWISE && VALUE(K_TILE_STEPS) > 1 &&
           pm_divide_up(job->k, STEP_COLUMNS) % VALUE(K_TILE_STEPS))
        VALUE(K_TILE_STEPS) /= 2;
    uint64_t strides = (job->m > 1 ? w->row_bytes : 0) | (w->count > 1 ? w->matrix_bytes : 0);
    VALUE(W_ALIGNED) =
        w->packed || ((w->offset | strides) % 16 == 0 && job->k % CHUNK_COLUMNS == 0);

    uint64_t unit = w->packed ? PRESCALE_BYTES : w->scheme.bits / 8;
    uint64_t stride = w->packed ? pm_vk_layout.band_bytes(&w->scheme, job->k) : w->row_bytes;
    dispatch->arguments.w_stride = (uint32_t)(stride / unit);
    dispatch->arguments.w_matrix_stride = (uint32_t)(w->matrix_bytes / unit);
    dispatch->arguments.factor = pm_f32_bits(w->scheme.factor);
    if (!w->factors.memory) return;
    VALUE(FACTOR_STRIDE) = (uint32_t)(w->factors.row_stride * sizeof(float) / unit);
    dispatch->arguments.factor = (uint32_t)((w->factors.offset - w->offset) / unit);
}

static void set_sizes(const pm_job *job, pm_vk_dispatch *dispatch) {
    pm_vk_arguments *arguments = &dispatch->arguments;
    arguments->m = (uint32_t)job->m;
    arguments->n = (uint32_t)job->n;
    arguments->k = (uint32_t)job->k;
    arguments->batch = (uint32_t)job->batch;
    dispatch->kernel.constants[BATCHED] = job->batch > 1 || dispatch->kernel.constants[SPLIT_K] > 1;
    arguments->repeat = (uint32_t)pm_max(job->repeat, 1);
    arguments->matrices = (uint32_t)job->w.count;
    arguments->ids_stride = (uint32_t)job->ids.row_stride;
}

static void set_input(const pm_job *job, const pm_operand *x, pm_vk_dispatch *dispatch) {
    pm_vk_kernel *kernel = &dispatch->kernel;
    VALUE(X_TYPE) = x->type;
    VALUE(X_ALIGNED) = job->k % 8 == 0 && is_aligned(job, x, 16);
    dispatch->arguments.x_stride = (uint32_t)x->row_stride;
    dispatch->arguments.x_batch_stride = (uint32_t)x->batch_stride;
}

static void set_plain_output(const pm_job *job, const pm_operand *y, pm_vk_dispatch *dispatch) {
    pm_vk_kernel *kernel = &dispatch->kernel;
    VALUE(Y_TYPE) = y->type;
    /* Only the tiled kernel and those for matrix units store four elements at once. For the others,
     * setting the constant would just make more pipelines. */
    bool stores_vec4s = kernel->shader >= PM_VK_TILED_F32 && kernel->shader <= PM_VK_SHALLOW;
    VALUE(Y_ALIGNED) =
        stores_vec4s && job->m % 4 == 0 && is_aligned(job, y, 4 * pm_dtype_size(y->type));
    VALUE(BIAS_TYPE) = TYPE_ABSENT;
    dispatch->arguments.y_stride = (uint32_t)y->row_stride;
    dispatch->arguments.y_batch_stride = (uint32_t)y->batch_stride;
}

static void set_output(const pm_job *job, pm_vk_dispatch *dispatch) {
    pm_vk_kernel *kernel = &dispatch->kernel;
    set_plain_output(job, &job->y, dispatch);
    if (job->bias.memory) VALUE(BIAS_TYPE) = job->bias.type;
    VALUE(EPILOGUE) = job->epilogue;
    VALUE(GLU_KIND) = job->glu.kind;
    VALUE(GLU_LIMIT) = job->glu.limit > 0 ? pm_f32_bits(job->glu.limit) : 0;
    VALUE(GLU_ALPHA) = pm_f32_bits(job->glu.alpha);
    if (job->epilogue != PM_EPILOGUE_NONE) VALUE(EXTRA_TYPE) = job->extra.type;
    dispatch->arguments.bias_stride = (uint32_t)job->bias.row_stride;
    dispatch->arguments.extra_stride = (uint32_t)job->extra.row_stride;
    dispatch->arguments.extra_batch_stride = (uint32_t)job->extra.batch_stride;
}

static void set_grid(pm_vk_dispatch *dispatch, uint64_t x, uint64_t y, uint64_t z) {
    dispatch->grid[0] = (uint32_t)x;
    dispatch->grid[1] = (uint32_t)y;
    dispatch->grid[2] = (uint32_t)z;
}

/* Makes as many copies of a code table as fit, up to one for each of shared memory's 32 banks.
 * Filling them is not worth it for a short k. A vector kernel gains more from them than from long
 * stages, so it halves its stage to make room. */
static void copy_table(const pm_vk_device *device, const pm_job *job, pm_vk_kernel *kernel) {
    if (VALUE(CODE) != CODE_TABLE || device->base.description.kind == PM_DEVICE_SOFTWARE_GPU)
        return;
    uint64_t look_ups = VALUE(TILE_ROWS) * job->k / VALUE(SPLIT_K) / 2;
    VALUE(TABLE_COPIES) = look_ups >= (uint64_t)TABLE_ENTRIES * 32 * 4 ? 32 : 1;
    if (VALUE(STAGE_CHUNKS) && pm_vk_shared_bytes(kernel) > device->base.limits.shared)
        VALUE(STAGE_CHUNKS) = WARP_THREADS / 2;
    while (VALUE(TABLE_COPIES) > 1 && pm_vk_shared_bytes(kernel) > device->base.limits.shared)
        VALUE(TABLE_COPIES) /= 2;
}

/* Scattered look-ups are several times faster in shared memory than in the cache, so a vector
 * kernel halves its stage to make room for the codebook. */
static void stage_codebook(const pm_vk_device *device, const pm_job *job, pm_vk_kernel *kernel) {
    uint32_t words = pm_vk_codebook_words(&job->w.scheme), entries = 1U << VALUE(INDEX_BITS);
    if (!words) return;
    pm_vk_kernel staging = *kernel;
    staging.constants[words > entries ? WIDE_ENTRIES : NARROW_ENTRIES] = entries;
    if (VALUE(STAGE_CHUNKS) && pm_vk_shared_bytes(&staging) > device->base.limits.shared)
        staging.constants[STAGE_CHUNKS] = WARP_THREADS / 2;
    if (pm_vk_shared_bytes(&staging) <= device->base.limits.shared) *kernel = staging;
}

static bool can_list(const pm_vk_device *device, const pm_job *job) {
    enum { MOST_SLOTS = 1 << 21 }; /* a single workgroup sorts them, and must not run long */
    return job->w.count < LIST_COUNTERS && job->n * job->batch <= MOST_SLOTS &&
           device->base.limits.shared >= sizeof(uint32_t) * (LIST_COUNTERS + 1);
}

static uint32_t way_to_experts(const pm_vk_device *device, const pm_vk_tile *tile,
                               const pm_job *job) {
    /* Without lists, an expert that all tokens choose has its tiles computed one after another.
     * From here on that could cost many times the dispatch that makes them. */
    enum { TOKENS_TO_LIST = 48 };
    if (!job->ids.memory) return EXPERTS_NONE;
    /* Few slots seldom name an expert twice, and would leave most experts' workgroups idle. */
    bool are_few = job->n == 1 || 4 * job->n * job->batch <= job->w.count;
    if (tile->kernel.constants[TILE_TOKENS] == 1 || (are_few && !tile->family->prepares))
        return EXPERTS_BY_SLOT;
    bool wants_lists = tile->family->prepares || job->n >= TOKENS_TO_LIST;
    return wants_lists && can_list(device, job) ? EXPERTS_BY_LIST : EXPERTS_BY_MATRIX;
}

/* Each slot's place lies after the lists. */
static uint64_t places_offset(const pm_vk_dispatch *listing) {
    const pm_vk_kernel *kernel = &listing->kernel;
    return (uint64_t)listing->arguments.m * LIST_ENTRIES * 2 * sizeof(uint32_t);
}

static void add_listing(const pm_vk_device *device, const pm_job *job, pm_vk_launch *launch) {
    pm_vk_dispatch *main = &launch->phases[PM_PHASE_MAIN],
                   *listing = &launch->phases[PM_PHASE_LIST];
    pm_vk_kernel *kernel = &listing->kernel;
    kernel->shader = PM_VK_LIST;
    VALUE(THREADS) = helper_threads(device, 1024);
    VALUE(TILE_TOKENS) = main->kernel.constants[TILE_TOKENS];
    /* The lists are most numerous when the last list of each expert has a single slot. */
    uint64_t slots = job->n * job->batch, last_lists = pm_min(slots, job->w.count + 1);
    uint64_t lists = last_lists + (slots - last_lists) / VALUE(TILE_TOKENS);
    listing->arguments = (pm_vk_arguments){.m = (uint32_t)lists,
                                           .n = (uint32_t)job->n,
                                           .batch = (uint32_t)job->batch,
                                           .matrices = (uint32_t)job->w.count,
                                           .ids_stride = (uint32_t)job->ids.row_stride};
    launch->list_bytes =
        pm_round_up(places_offset(listing) + slots * sizeof(uint32_t), PM_SCRATCH_ALIGNMENT);
    set_grid(listing, 1, 1, 1);
    set_grid(main, 1, pm_divide_up(job->m, main->kernel.constants[TILE_ROWS]), lists);
}

static void set_product_grid(const pm_job *job, pm_vk_dispatch *main) {
    pm_vk_kernel *kernel = &main->kernel;
    uint64_t row_tiles = pm_divide_up(job->m, VALUE(TILE_ROWS));
    if (VALUE(EXPERTS) != EXPERTS_BY_MATRIX) {
        uint64_t tokens = VALUE(EXPERTS) == EXPERTS_BY_SLOT ? 1 : VALUE(TILE_TOKENS);
        set_grid(main, pm_divide_up(job->n, tokens), row_tiles, job->batch * VALUE(SPLIT_K));
        return;
    }
    /* Each range of slots ends in a partial tile, so a range should bring an expert a few. */
    enum { TILES_PER_RANGE = 3 };
    uint64_t slots = job->n * job->batch;
    uint64_t ranges = pm_max(pm_divide_up(slots, (uint64_t)SLOTS_PER_THREAD * VALUE(THREADS)),
                             slots / job->w.count / VALUE(TILE_TOKENS) / TILES_PER_RANGE);
    main->arguments.repeat = (uint32_t)pm_divide_up(slots, ranges);
    set_grid(main, pm_divide_up(slots, main->arguments.repeat), row_tiles, job->w.count + 1);
}

static void add_preparation(const pm_vk_device *device, const pm_job *job, pm_vk_launch *launch) {
    pm_vk_dispatch *main = &launch->phases[PM_PHASE_MAIN],
                   *before = &launch->phases[PM_PHASE_PREPARE];
    pm_vk_kernel *kernel = &before->kernel;
    kernel->shader = PM_VK_PREPARE;
    VALUE(TILE_TOKENS) = main->kernel.constants[TILE_TOKENS];
    uint64_t steps = prepared_steps((uint32_t)job->k), vec8s = steps * STEP_COLUMNS / 8;
    /* With few tokens latency counts, so a workgroup is large. With many tokens bandwidth counts,
     * and smaller workgroups keep it higher. */
    bool few = (double)(job->n * job->batch) <= device->base.rates.cores;
    uint64_t threads = pm_max(device->base.description.subgroup_size, 8);
    uint64_t most = helper_threads(device, few ? 1024 : 512);
    while (2 * threads <= most && threads * (few ? 1 : 4) < vec8s) threads *= 2;
    VALUE(THREADS) = (uint32_t)threads;
    VALUE(PREFETCH) = vec8s <= threads ? 1 : vec8s <= 2 * threads ? 2 : 4;
    VALUE(WHOLE_STEPS) = job->k % PREPARED_COLUMNS == 0 && vec8s <= 4 * threads;

    uint64_t block_words = pm_round_up(steps * PREPARED_STEP_VEC8S * 4 + VALUE(TILE_TOKENS), 32);
    uint64_t batches = job->x.batch_stride ? job->batch : 1;
    pm_operand prepared = {.row_stride = block_words};
    if (launch->list_bytes) {
        VALUE(EXPERTS) = EXPERTS_BY_LIST;
        before->arguments.batch = (uint32_t)job->batch;
        before->arguments.repeat = (uint32_t)(job->batch / batches);
        launch->prepared_bytes = 4 * block_words * main->grid[2];
    } else {
        uint64_t batch_words = pm_divide_up(job->n, VALUE(TILE_TOKENS)) * block_words;
        if (batches > 1) prepared.batch_stride = batch_words;
        launch->prepared_bytes = 4 * batches * batch_words;
    }
    VALUE(COLUMN_ORDER) = main->kernel.constants[COLUMN_ORDER];
    before->arguments.k = (uint32_t)job->k;
    VALUE(BATCHED) = batches > 1;
    set_input(job, &job->x, before);
    set_plain_output(job, &prepared, before);
    set_grid(before, job->n, batches, 1);
    set_input(job, &prepared, main);
    main->kernel.constants[X_ALIGNED] = true;
}

static void add_reduction(const pm_vk_device *device, const pm_job *job, pm_vk_launch *launch) {
    pm_vk_dispatch *main = &launch->phases[PM_PHASE_MAIN],
                   *after = &launch->phases[PM_PHASE_REDUCE];
    pm_vk_kernel *kernel = &after->kernel;
    kernel->shader = PM_VK_FINISH;
    VALUE(THREADS) = helper_threads(device, 128);
    VALUE(SPLIT_K) = main->kernel.constants[SPLIT_K];
    pm_operand partials = {.row_stride = job->m, .batch_stride = job->n * job->m};
    launch->partial_bytes = 4 * partials.batch_stride * job->batch * VALUE(SPLIT_K);
    set_plain_output(job, &partials, main);
    set_sizes(job, after);
    set_input(job, &partials, after);
    VALUE(X_ALIGNED) = false;
    set_output(job, after);
    set_grid(after, pm_divide_up(job->n * job->m, VALUE(THREADS)), job->batch, 1);
}

/* The prefetched x frags form a ring, whose length must divide the x frags of a k tile. */
static void fit_ring(pm_vk_kernel *kernel) {
    uint32_t k_slices = VALUE(LANE_COLUMNS) > 8 ? 1 : 2;
    uint32_t x_frags = VALUE(K_TILE_STEPS) * k_slices * VALUE(LANE_TOKENS) / VALUE(B_LINES);
    while (VALUE(PREFETCH) && x_frags % VALUE(PREFETCH)) VALUE(PREFETCH)--;
}

static uint64_t k_block_columns(const pm_vk_kernel *kernel) {
    return (uint64_t)VALUE(FRAGMENT_DEPTH) / VALUE(LANE_COLUMNS) * CHUNK_COLUMNS;
}

/* Returns whether every warp along k gets the same number of k tiles. */
static bool k_tiles_are_even(const pm_vk_kernel *kernel, uint64_t k) {
    return pm_divide_up(k, VALUE(K_TILE_STEPS) * k_block_columns(kernel)) %
               ((uint64_t)VALUE(WARPS_K) * VALUE(SPLIT_K)) ==
           0;
}

static uint32_t column_order(const pm_vk_tile *tile, const pm_job *job) {
    bool has_lanes =
        tile->family->structure == PM_VK_VECTOR || pm_vk_uses_matrix_units(tile->family);
    if (!has_lanes || !pm_scheme_is_dense(&job->w.scheme) || job->k % STEP_COLUMNS)
        return ORDER_CHUNKS;
    return job->w.scheme.code == PM_CODE_F32 && job->x.type == PM_F32 ? ORDER_VEC4 : ORDER_VEC8;
}

static const char *objection(const pm_vk_tile *tile, const pm_job *job) {
    const pm_vk_kernel *kernel = &tile->kernel;
    enum { LONGEST_SHALLOW_K = 256 }; /* four threads hold a token in their registers */
    const pm_vk_family *family = tile->family;
    pm_code_kind code = job->w.scheme.code;
    if (job->k > PM_GPU_LONGEST_K) return "k is beyond 2^25";
    if (pm_vk_uses_integer_dot(family) && code != PM_CODE_INTEGER && code != PM_CODE_TABLE)
        return "the weights are not integers";
    if (family->structure == PM_VK_ROWWISE_DOT && !pm_scheme_is_dense(&job->w.scheme))
        return "it is for dense weights";
    if (family->structure == PM_VK_SHALLOW_MATRIX && code != PM_CODE_F16)
        return "it is for f16 weights";
    if (family->structure == PM_VK_SHALLOW_MATRIX && job->k > LONGEST_SHALLOW_K)
        return "k is too long for x to be converted to f16 at once";
    if (family->structure == PM_VK_MATRIX && !job->w.packed && code != PM_CODE_F16)
        return "unpacked weights may not fit f16's range";
    if ((family->stages || family->fences) && pm_vk_vector_form_of(&job->w.scheme).vectors)
        return "it has no variant for codebooks and trits";
    if (family->structure == PM_VK_TILED && family->precision == PM_PRECISION_F32 &&
        job->k / VALUE(SPLIT_K) > PM_GPU_LONGEST_SUM)
        return "its sums would be too long to stay precise";
    if (VALUE(SPLIT_K) == 1) return NULL;
    if (job->ids.memory) return "experts cannot split k across workgroups";
    if (job->m * job->n * job->batch > INT32_MAX / VALUE(SPLIT_K))
        return "the output is too large to split k for";
    return NULL;
}

static const char *plan_product(const pm_vk_device *device, const pm_vk_tile *tile,
                                const pm_job *job, pm_vk_launch *launch) {
    const char *declined = objection(tile, job);
    if (declined) return declined;
    pm_vk_dispatch *main = &launch->phases[PM_PHASE_MAIN];
    main->kernel = tile->kernel;
    uint32_t experts = main->kernel.constants[EXPERTS] = way_to_experts(device, tile, job);
    if (experts == EXPERTS_BY_MATRIX && tile->family->prepares)
        return "the experts or their slots are too many to list";
    set_sizes(job, main);
    set_weights(job, main);
    main->kernel.constants[COLUMN_ORDER] = column_order(tile, job);
    copy_table(device, job, &main->kernel);
    if (main->kernel.shader == PM_VK_SHALLOW)
        main->kernel.constants[K_STEPS] = (uint32_t)pm_divide_up(
            pm_round_up(job->k, k_block_columns(&main->kernel)), STEP_COLUMNS);
    stage_codebook(device, job, &main->kernel);
    if (pm_vk_shared_bytes(&main->kernel) > device->base.limits.shared)
        return "it needs too much shared memory";
    if (experts == EXPERTS_BY_LIST)
        add_listing(device, job, launch);
    else
        set_product_grid(job, main);
    if (tile->family->structure == PM_VK_MATRIX) fit_ring(&main->kernel);
    if (tile->family->stages)
        main->kernel.constants[EVEN_K_TILES] = k_tiles_are_even(&main->kernel, job->k);
    if (tile->family->prepares)
        add_preparation(device, job, launch);
    else
        set_input(job, &job->x, main);
    launch->phases[tile->family->prepares ? PM_PHASE_PREPARE : PM_PHASE_MAIN]
        .kernel.constants[ROUNDING] = job->rounding.kind;
    if (main->kernel.constants[SPLIT_K] > 1)
        add_reduction(device, job, launch);
    else
        set_output(job, main);
    return NULL;
}

static void plan_rows(const pm_vk_device *device, const pm_job *job, pm_vk_dispatch *main) {
    pm_vk_kernel *kernel = &main->kernel;
    set_sizes(job, main);
    set_plain_output(job, &job->y, main);
    if (job->kind == PM_JOB_GATHER) {
        kernel->shader = PM_VK_GATHER;
        VALUE(THREADS) = helper_threads(device, 64);
        set_weights(job, main);
        main->arguments.ids_stride = 1;
        main->arguments.gather_first_row = (uint32_t)job->gather.first_row;
        main->arguments.gather_rows = (uint32_t)job->gather.rows;
        set_grid(main, job->n, pm_divide_up(job->k, (uint64_t)CHUNK_COLUMNS * VALUE(THREADS)), 1);
        return;
    }
    kernel->shader = PM_VK_ROUND;
    VALUE(THREADS) = helper_threads(device, 1024);
    VALUE(ROUNDING) = job->kind == PM_JOB_ROUND ? job->rounding.kind : 0;
    set_input(job, &job->x, main);
    VALUE(X_ALIGNED) = false;
    set_grid(main, job->n, job->batch, 1);
    if (job->kind == PM_JOB_ROUND) return;
    VALUE(PERMUTATION) = pm_job_permutation(job);
    VALUE(EXPERTS) = job->ids.memory ? EXPERTS_BY_SLOT : EXPERTS_NONE;
    main->arguments.w_matrix_stride = (uint32_t)(job->w.matrix_bytes / sizeof(uint32_t));
}

const char *pm_vk_launch_plan(const pm_vk_device *device, const pm_vk_tile *tile, const pm_job *job,
                              pm_vk_launch *launch) {
    memset(launch, 0, sizeof *launch);
    if (job->kind == PM_JOB_PRODUCT) return plan_product(device, tile, job, launch);
    if (job->kind == PM_JOB_GATHER && job->k > PM_GPU_LONGEST_K) return "k is beyond 2^25";
    plan_rows(device, job, &launch->phases[PM_PHASE_MAIN]);
    return NULL;
}

pm_vk_arguments pm_vk_launch_bind(const pm_gpu_step *step, pm_phase phase,
                                  const pm_location *bindings) {
    const pm_vk_launch *launch = step->launch;
    const pm_job *job = step->job;
    pm_gpu_addresses at = pm_gpu_step_addresses(step, bindings);
    Address places = at.lists + places_offset(&launch->phases[PM_PHASE_LIST]);
    pm_vk_arguments bound = launch->phases[phase].arguments;
    switch (phase) {
    case PM_PHASE_LIST:
        bound.ids = at.ids;
        bound.y = at.lists;
        bound.extra = places;
        return bound;
    case PM_PHASE_PREPARE:
        bound.x = at.x;
        bound.y = at.prepared;
        bound.ids = launch->list_bytes ? places : 0;
        break;
    case PM_PHASE_MAIN:
        bound.w = at.w;
        bound.x = launch->prepared_bytes ? at.prepared : at.x;
        bound.y = at.partials;
        bound.ids = launch->list_bytes ? at.lists : at.ids;
        break;
    default: bound.x = at.partials;
    }
    if (job->rounding.kind != PM_INPUT_AS_IS && phase != PM_PHASE_REDUCE)
        bound.rounding_qparams =
            pm_vk_rounding_qparams(job->rounding.scale, job->rounding.zero_point);
    if (phase == (launch->partial_bytes ? PM_PHASE_REDUCE : PM_PHASE_MAIN)) {
        bound.y = at.y;
        bound.bias = at.bias;
        bound.extra = at.extra;
    }
    return bound;
}
