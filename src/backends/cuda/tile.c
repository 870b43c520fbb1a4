#include "backends/cuda/tile.h"

#include "core/handle.h"
#include "core/numbers.h"

#include <stdlib.h>

/* ---- Names ---- */

static const struct {
    const char *name;
    pm_cuda_family family;
    pm_dtype operand;
    pm_precision precision;
} FAMILIES[] = {{"rowwise", PM_CUDA_ROWWISE, PM_F32, PM_PRECISION_F32},
                {"fma", PM_CUDA_FMA, PM_F32, PM_PRECISION_F32},
                {"gemv", PM_CUDA_GEMV, PM_F16, PM_PRECISION_INT8},
                {"skinny", PM_CUDA_SKINNY, PM_F16, PM_PRECISION_INT8},
                {"skinny_exact", PM_CUDA_SKINNY, PM_F16, PM_PRECISION_F16},
                {"shallow", PM_CUDA_SHALLOW, PM_F16, PM_PRECISION_INT8},
                {"mma", PM_CUDA_MMA, PM_F16, PM_PRECISION_INT8},
                {"mma_exact", PM_CUDA_MMA, PM_F16, PM_PRECISION_F16},
                {"mma_bf16", PM_CUDA_MMA, PM_BF16, PM_PRECISION_INT8},
                {"wgmma", PM_CUDA_WGMMA, PM_F16, PM_PRECISION_INT8},
                {"wgmma_exact", PM_CUDA_WGMMA, PM_F16, PM_PRECISION_F16},
                {"wgmma_bf16", PM_CUDA_WGMMA, PM_BF16, PM_PRECISION_INT8}};

static bool is_power_of_two(uint32_t value) { return value && !(value & (value - 1)); }

static bool reads_x16(const pm_cuda_tile *tile) { return tile->family >= PM_CUDA_MMA; }

static const char *check_tile(const pm_cuda_tile *tile) {
    enum { LARGEST_CLUSTER = 8, WARPGROUP = 4 };
    uint32_t warps = tile->row_warps * tile->partitions, bands = tile->rows / BAND_ROWS;
    if (!is_power_of_two(tile->tokens) || bands == 0 || tile->rows % BAND_ROWS)
        return "its rows must be whole bands, and its tokens a power of two";
    if (bands % tile->row_warps || bands / tile->row_warps > 8 || warps > 32 ||
        warps * LANES % (tile->rows / 4))
        return "its warps must divide its rows evenly";
    if (tile->family == PM_CUDA_GEMV && (tile->tokens > 1 || bands > tile->row_warps))
        return "gemv takes one token, and one band for each warp";
    if (tile->family == PM_CUDA_ROWWISE && (tile->tokens > 1 || bands > 1))
        return "rowwise takes one token and one band";
    if (tile->family >= PM_CUDA_SKINNY && tile->tokens < 8) return "matrix units take 8 tokens";
    if (tile->family == PM_CUDA_SHALLOW &&
        (bands > 2 * warps || tile->fill ||
         tile->partitions * tile->cluster_splits * tile->partial_splits > 1))
        return "shallow takes at most two bands for each warp, and does not divide k";
    if (tile->ahead && tile->family != PM_CUDA_GEMV && tile->family != PM_CUDA_SKINNY)
        return "this family has no panels to load ahead";
    if ((tile->cluster_splits > 1) + (tile->partial_splits > 1) + (tile->fill > 0) > 1)
        return "it splits k in two ways";
    if (tile->cluster_splits * tile->multicast > LARGEST_CLUSTER) return "its cluster is too large";
    if (tile->family == PM_CUDA_MMA && tile->partitions > 1) return "this family has no partitions";
    if (tile->family == PM_CUDA_MMA && (warps % 2 || tile->tokens % pm_max(4ULL * warps, 16)))
        return "its threads cannot copy its tokens evenly";
    if (tile->family == PM_CUDA_WGMMA && (tile->row_warps % WARPGROUP || warps > 6 * WARPGROUP))
        return "it needs whole warpgroups for its rows, and at most six in all";
    if (tile->multicast > 1 &&
        (tile->family != PM_CUDA_WGMMA || tile->tokens % (8 * tile->multicast)))
        return "only wgmma multicasts, and at least 8 tokens from each block";
    return NULL;
}

const char *pm_cuda_tile_parse(const char *name, pm_cuda_tile *tile, const char **family) {
    enum { LARGEST_NUMBER = 512 };
    size_t length = strcspn(name, "."), i = 0;
    while (i < PM_COUNT(FAMILIES) &&
           (strlen(FAMILIES[i].name) != length || strncmp(FAMILIES[i].name, name, length) != 0))
        i++;
    if (i == PM_COUNT(FAMILIES)) return "it names no family";
    *family = FAMILIES[i].name;
    *tile = (pm_cuda_tile){.family = FAMILIES[i].family,
                           .operand = FAMILIES[i].operand,
                           .precision = FAMILIES[i].precision,
                           .row_warps = 1,
                           .partitions = 1,
                           .resident = 1,
                           .cluster_splits = 1,
                           .partial_splits = 1,
                           .multicast = 1};
    static const char LETTERS[] = "xwprcsfma";
    uint32_t *fields[] = {&tile->tokens,   &tile->row_warps,      &tile->partitions,
                          &tile->resident, &tile->cluster_splits, &tile->partial_splits,
                          &tile->fill,     &tile->multicast,      &tile->ahead};
    for (const char *at = name + length; *at;) {
        at += *at == '.';
        const char *letter = *at ? strchr(LETTERS, *at) : NULL;
        char *end;
        unsigned long number = strtoul(at + (letter != NULL), &end, 10);
        if (number == 0 || number > LARGEST_NUMBER) return "each number must be from 1 to 512";
        *(letter ? fields[letter - LETTERS] : &tile->rows) = (uint32_t)number;
        at = end;
    }
    if (tile->fill) tile->resident = tile->fill;
    return check_tile(tile);
}

bool pm_cuda_tile_is_supported(const pm_cuda_gpu *gpu, const pm_cuda_tile *tile) {
    uint64_t needs = tile->family <= PM_CUDA_FMA ? 0 : PM_FEATURE_MATRIX;
    if (tile->family == PM_CUDA_WGMMA) needs |= PM_FEATURE_WGMMA;
    if (tile->cluster_splits * tile->multicast > 1) needs |= PM_FEATURE_CLUSTERS;
    return (gpu->features & needs) == needs;
}

/* ---- Alignment ---- */

bool pm_cuda_is_aligned(const pm_job *job, const pm_operand *operand, uint64_t length,
                        uint64_t count) {
    uint64_t size = pm_dtype_size(operand->type), bytes = pm_min(count * size, 16);
    uint64_t strides =
        (job->n > 1 ? operand->row_stride : 0) | (job->batch > 1 ? operand->batch_stride : 0);
    return (operand->offset | strides * size) % bytes == 0 && length % count == 0;
}

bool pm_cuda_weights_are_aligned(const pm_job *job) {
    const pm_matrices *w = &job->w;
    uint64_t strides = (job->m > 1 ? w->row_bytes : 0) | (w->count > 1 ? w->matrix_bytes : 0);
    return w->packed || (w->offset | strides | job->k * w->scheme.bits / 8) % 16 == 0;
}

/* ---- Rows and items ---- */

static const char *find_rows(const pm_cuda_tile *tile, const pm_job *job, pm_cuda_tiling *tiling) {
    if (pm_job_is_gated(job)) {
        if (tile->rows % (2 * BAND_ROWS)) return "it cannot halve its rows for a gate and its up";
        tiling->row_tiles = pm_divide_up(job->m, tile->rows / 2);
        tiling->partial_rows = tiling->row_tiles * tile->rows;
    } else {
        for (size_t i = 0; i <= job->fused; i++) {
            tiling->first_tiles[i] = tiling->row_tiles;
            tiling->partial_rows = tiling->row_tiles * tile->rows + pm_round_up(job[i].m, 4);
            tiling->row_tiles += pm_divide_up(job[i].m, tile->rows);
        }
    }
    tiling->row_tiles = pm_round_up(tiling->row_tiles, tile->multicast);
    return job->fused && tiling->partial_rows > INT32_MAX ? "they have too many rows" : NULL;
}

/* The listing kernel has a counter for each expert in shared memory. */
static bool can_list(const pm_cuda_gpu *gpu, const pm_job *job) {
    return 4 * (job->w.count + 2) <= gpu->base.limits.shared;
}

static const char *find_items(const pm_cuda_gpu *gpu, const pm_cuda_tile *tile, const pm_job *job,
                              pm_cuda_tiling *tiling) {
    /* A tile of so few tokens gains too little from a list, and one route must need no scratch. */
    enum { FEW_TOKENS = 4 };
    uint64_t items = job->n * job->batch;
    if (!job->ids.memory) {
        tiling->items_mode = ITEMS_IN_ORDER;
        tiling->matrix_items = pm_min(job->repeat, job->batch) * job->n;
        tiling->token_tiles = pm_divide_up(tiling->matrix_items, tile->tokens);
        tiling->blocks = pm_divide_up(items, tiling->matrix_items) * tiling->token_tiles;
        return NULL;
    }
    bool lists = reads_x16(tile) ||
                 (items > MOST_SCANNED_ITEMS && tile->tokens > FEW_TOKENS && can_list(gpu, job));
    if (lists && !can_list(gpu, job)) return "it cannot list so many experts";
    tiling->items_mode = lists ? ITEMS_LISTED : ITEMS_SCANNED;
    tiling->token_tiles =
        lists ? (items + pm_min(items, job->w.count + 1) * (tile->tokens - 1)) / tile->tokens
              : items;
    tiling->blocks = tiling->token_tiles;
    if (lists)
        tiling->sizes.list_bytes = pm_round_up(
            tiling->token_tiles * sizeof(pm_cuda_tile_entry) + 4 * items, PM_SCRATCH_ALIGNMENT);
    return NULL;
}

/* The kernels for prompts read x in place if it is one matrix of their operands' type. */
static const char *find_x16(const pm_cuda_tile *tile, const pm_job *job, pm_cuda_tiling *tiling) {
    const pm_operand *x = &job->x;
    pm_code_kind code = job->w.scheme.code,
                 own = tile->operand == PM_F16 ? PM_CODE_F16 : PM_CODE_BF16;
    if (!pm_cuda_weights_are_aligned(job)) return "its rows of W must be aligned to 16 bytes";
    if (!job->w.packed && code != own)
        return "it takes unpacked weights only in its operands' type";
    if (tile->operand == PM_BF16 && x->type != PM_BF16) return "it takes only a bf16 x";
    if (tile->operand == PM_BF16 && pm_scheme_is_dense(&job->w.scheme) && code != own)
        return "it would round plain floats to bf16";
    uint64_t items = job->n * job->batch, padded = pm_round_up(job->k, 8);
    uint64_t stride = job->n > 1 ? x->row_stride : job->batch > 1 ? x->batch_stride : padded;
    tiling->prepares = job->ids.memory || x->type != tile->operand || stride < job->k ||
                       !pm_cuda_is_aligned(job, x, job->k, 8) ||
                       (job->batch > 1 && x->batch_stride != job->n * stride);
    tiling->x16_stride = tiling->prepares ? padded : stride;
    if (tiling->prepares) tiling->sizes.prepared_bytes = items * (2 * padded + sizeof(float));
    return NULL;
}

/* ---- Shared memory ---- */

/* The bytes that one more stage for each warp's bands takes. */
static uint64_t ring_stage_bytes(const pm_cuda_tile *tile, pm_cuda_format format) {
    return (uint64_t)tile->rows / BAND_ROWS * tile->partitions * stage_bytes(format);
}

static uint64_t panel_bytes(const pm_cuda_tile *tile, uint64_t tasks) {
    if (tile->family == PM_CUDA_FMA) return tasks * SPAN_COLUMNS * sizeof(float);
    /* No shared memory has room for more, and the sizes then fit 32 bits. */
    enum { MOST_TASKS = 1 << 16 };
    uint64_t buffer = panel_buffer_bytes((uint32_t)pm_min(tasks, MOST_TASKS), tile->tokens);
    return panel_sources_bytes(tile->tokens) + (tile->ahead ? 2 : 1) * buffer;
}

/* Both return the bytes that they need, which are over `room` if even the least is too much. */
static uint64_t fit_panel(const pm_cuda_tile *tile, const pm_job *job, uint64_t room,
                          pm_cuda_tiling *tiling) {
    pm_cuda_format format = pm_cuda_format_of(&job->w.scheme);
    uint64_t items = job->ids.memory ? job->n * job->batch : tiling->matrix_items;
    uint64_t tokens = tile->family == PM_CUDA_FMA ? tile->tokens : pm_min(tile->tokens, items);
    uint64_t spans = tiling->split_columns / SPAN_COLUMNS, w_bytes = ring_stage_bytes(tile, format);
    uint64_t round_columns = (uint64_t)tile->partitions * stage_columns(format);
    uint64_t round = pm_divide_up(round_columns, SPAN_COLUMNS), tasks = spans * tokens;
    if (tile->ahead)
        tasks = pm_max((uint64_t)tile->ahead * tile->row_warps * tile->partitions, round * tokens);
    /* Wide weights take so few instructions for each stage that a warp would wait for its next. */
    uint32_t wide_stages = tokens == 1 ? 4 : 3;
    if (format.bits >= 8 && pm_min(job->k, tiling->split_columns) >= wide_stages * round_columns &&
        wide_stages * w_bytes + panel_bytes(tile, tasks) <= room)
        tiling->w_stages = wide_stages;
    uint64_t ring_bytes = tiling->w_stages * w_bytes;
    if (!tile->ahead && ring_bytes + panel_bytes(tile, tasks) > room) {
        uint64_t most = 1;
        while (ring_bytes + panel_bytes(tile, (most + 1) * tokens) <= room) most++;
        /* Panels are of about one size, and give all partitions as many stages if they can. */
        if (round > most) round = 1;
        spans = pm_round_up(pm_divide_up(spans, pm_divide_up(spans, most / round * round)), round);
        tasks = spans * tokens;
    }
    tiling->panel_tasks = (uint32_t)tasks;
    return ring_bytes + panel_bytes(tile, tasks);
}

/* Each further stage goes to the operand that is fetched less far ahead. */
static uint64_t fit_stages(const pm_cuda_tile *tile, const pm_job *job, uint64_t room,
                           pm_cuda_tiling *tiling) {
    pm_cuda_format format = pm_cuda_format_of(&job->w.scheme);
    uint32_t steps = stage_columns(format) / STEP_COLUMNS;
    /* Stages beyond what hides the latency would only take the place of another block. */
    uint32_t most = tile->family == PM_CUDA_WGMMA ? MOST_X_STAGES : 4;
    uint64_t w_bytes = ring_stage_bytes(tile, format),
             x_bytes = 2ULL * tile->partitions * tile->tokens * STEP_COLUMNS;
    tiling->x_stages = 2;
    uint64_t used = tiling->w_stages * w_bytes + tiling->x_stages * x_bytes;
    while (tiling->x_stages < most) {
        bool w_lags = (tiling->w_stages - 1) * steps < tiling->x_stages;
        if (w_lags && used + w_bytes + x_bytes <= room)
            tiling->w_stages++, used += w_bytes;
        else if ((!w_lags || tile->family == PM_CUDA_WGMMA) && used + x_bytes <= room)
            tiling->x_stages++, used += x_bytes;
        else
            break;
    }
    return used;
}

static bool fit_shared(const pm_cuda_tile *tile, const pm_job *job, uint64_t limit,
                       pm_cuda_tiling *tiling) {
    uint64_t header = header_bytes(tile->tokens), room = limit > header ? limit - header : 0;
    /* One stage of W is in flight while a warp works on the other. */
    tiling->w_stages = 2;
    uint64_t sums = sizeof(float) * tile->partitions * tile->tokens * (tile->rows + SUMS_PADDING);
    /* That kernel stores its sums straight from registers. */
    if (tile->family == PM_CUDA_SHALLOW) sums = 0;
    uint64_t bytes = sums;
    if (tile->family != PM_CUDA_ROWWISE)
        bytes = pm_max(sums, (reads_x16(tile) ? fit_stages : fit_panel)(tile, job, room, tiling));
    tiling->shared_bytes = (uint32_t)(header + bytes);
    return bytes <= room;
}

/* A dependent launch takes any free place, also beside its own blocks while other multiprocessors
 * only wait. So no more blocks are resident than an even spread needs, and each claims so much
 * shared memory that no further one fits. */
static const char *find_residence(const pm_cuda_gpu *gpu, const pm_cuda_tile *tile,
                                  const pm_job *job, pm_cuda_tiling *tiling) {
    enum { RESERVED_BYTES = 1024 }; /* that the driver keeps for each block */
    uint64_t limit = gpu->base.limits.shared, whole = gpu->shared_per_multiprocessor;
    uint64_t resident = pm_min(tile->resident, pm_divide_up(tiling->blocks, gpu->multiprocessors));
    while (resident &&
           !fit_shared(tile, job, pm_min(whole / resident - RESERVED_BYTES, limit), tiling))
        resident--;
    if (!resident) return "it needs more shared memory than a block may have";
    tiling->resident = (uint32_t)resident;
    if (gpu->features & PM_FEATURE_DEPENDENT_LAUNCH)
        tiling->shared_bytes =
            (uint32_t)pm_max(tiling->shared_bytes, pm_min(whole / (resident + 1), limit));
    return NULL;
}

/* ---- The whole tiling ---- */

static const char *find_splits(const pm_cuda_gpu *gpu, const pm_cuda_tile *tile, const pm_job *job,
                               pm_cuda_tiling *tiling) {
    /* A thread of reduce.cu holds a load from each. */
    enum { MOST_FILLING_SPLITS = 16 };
    uint64_t spans = pm_divide_up(job->k, SPAN_COLUMNS);
    uint64_t splits = (uint64_t)tile->cluster_splits * tile->partial_splits;
    if (tile->fill) {
        splits = (uint64_t)tile->fill * gpu->multiprocessors / tiling->blocks;
        splits = pm_min(pm_min(splits, MOST_FILLING_SPLITS), spans / tile->partitions);
        if (splits < 2) return "splitting k would fill the GPU no better";
        splits = pm_divide_up(spans, pm_divide_up(spans, splits));
    }
    if (splits > spans) return "k is too short to be split so often";
    if (tiling->blocks > INT32_MAX / splits) return "it has too many tiles";
    tiling->splits = (uint32_t)splits;
    tiling->split_columns = (uint32_t)(pm_divide_up(spans, splits) * SPAN_COLUMNS);
    tiling->blocks *= splits;
    tiling->has_partials = splits > tile->cluster_splits;
    if (tiling->has_partials)
        tiling->sizes.partial_bytes =
            sizeof(float) * splits * job->n * job->batch * tiling->partial_rows;
    return NULL;
}

static const char *check_shallow(const pm_cuda_tile *tile, const pm_job *job) {
    enum { MOST_HELD_COLUMNS = 256 }; /* of all of a warp's bands, which take 64 registers */
    if (job->k * (tile->rows / BAND_ROWS / tile->row_warps) > MOST_HELD_COLUMNS)
        return "k is too long for its registers";
    if (job->ids.memory || pm_job_is_gated(job))
        return "it takes no experts, and no gate with its up";
    if (!job->w.packed && job->w.scheme.code != PM_CODE_F16)
        return "it takes unpacked weights only in its operands' type";
    return NULL;
}

const char *pm_cuda_tiling_of(const pm_cuda_gpu *gpu, const pm_cuda_tile *tile, const pm_job *job,
                              pm_cuda_tiling *tiling) {
    /* Two warpgroups with more sums in each thread need the registers of a third. */
    enum { MOST_PLAIN_SUMS = 64 };
    const pm_limits *limits = &gpu->base.limits;
    *tiling = (pm_cuda_tiling){0};
    uint32_t sums = tile->rows / BAND_ROWS / tile->row_warps * tile->tokens / 2;
    if (tile->family == PM_CUDA_GEMV && pm_scheme_is_dense(&job->w.scheme))
        return "it takes only quantized weights";
    if (tile->family == PM_CUDA_ROWWISE && !pm_scheme_is_dense(&job->w.scheme))
        return "it takes only plain floats";
    /* That kernel holds each sum twice: for one stage, and in total. */
    if (tile->family == PM_CUDA_SKINNY && 2 * sums > MOST_PLAIN_SUMS &&
        (job->w.packed || job->w.scheme.code != PM_CODE_F16))
        return "its sums leave registers only for unpacked f16, as in attention";
    if (tile->family == PM_CUDA_WGMMA)
        tiling->producer_threads =
            sums > MOST_PLAIN_SUMS && tile->row_warps * tile->partitions == 8 ? 4 * LANES : LANES;
    tiling->threads = tile->row_warps * tile->partitions * LANES + tiling->producer_threads;
    if (tiling->threads > limits->threads) return "it needs more threads than a block may have";
    if ((uint64_t)tile->cluster_splits * tile->multicast > limits->workgroups)
        return "its cluster is larger than a grid may be";

    const char *declined = tile->family == PM_CUDA_SHALLOW ? check_shallow(tile, job) : NULL;
    if (!declined) declined = find_rows(tile, job, tiling);
    if (!declined) declined = find_items(gpu, tile, job, tiling);
    if (!declined && reads_x16(tile)) declined = find_x16(tile, job, tiling);
    tiling->blocks *= tiling->row_tiles;
    if (!declined) declined = find_splits(gpu, tile, job, tiling);
    return declined ? declined : find_residence(gpu, tile, job, tiling);
}
