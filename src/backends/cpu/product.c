#include "backends/cpu/product.h"

#include "backends/reference/access.h"

#include <math.h>

enum {
    TASKS_PER_THREAD = 32, /* so that the last one leaves the other threads idle only briefly */
    SMALLEST_TASK = 128 * 1024, /* weights times tokens: a microsecond or two */
    ROUNDED_TOGETHER = 64,      /* tiles of single tokens in one task */
    FETCH_DISTANCE = 2048       /* bytes: what memory delivers while one request is under way */
};

pm_cpu_form pm_cpu_product_form(const pm_device *device, const pm_cpu_method *method,
                                const pm_job *job) {
    pm_cpu_form form = pm_cpu_form_of(
        &job->w.scheme, pm_method_rounds(method) ? pm_kernels_of(device)->dot : PM_DOT_SIGNED);
    /* With one block for the whole token, one large activation would set all of its error. */
    if (job->k <= PM_TILE_COLUMNS) form.two_levels = false;
    return form;
}

pm_cpu_method pm_cpu_fit_method(const pm_device *device, const pm_route *route, const pm_job *job) {
    enum { SMALLEST_BLOCK = 16 };
    pm_cpu_method method = *(const pm_cpu_method *)route->parameters;
    uint64_t passes = pm_divide_up(job->m, (uint64_t)PM_TILE_ROWS * method.pass_bands);
    while (method.block_items / 2 >= SMALLEST_BLOCK &&
           passes * pm_divide_up(job->n * job->batch, method.block_items) <
               2 * device->settings->threads)
        method.block_items /= 2;
    return method;
}

/* Where the parts of the scratch memory start. Sizes below 2^31 keep these far from overflowing. */
typedef struct scratch_plan {
    uint64_t order, ends, blocks, size;
} scratch_plan;

static scratch_plan plan_scratch(const pm_cpu_method *method, bool wide, const pm_job *job) {
    uint64_t items = job->n * job->batch, tiles = pm_divide_up(job->k, PM_TILE_COLUMNS);
    scratch_plan plan = {0};
    if (pm_method_rounds(method)) plan.order = items * tiles * pm_rounded_size(wide);
    plan.size = plan.order;
    if (!job->ids.memory) return plan;
    uint64_t most_blocks = items / method->block_items + pm_min(items, job->w.count + 1);
    plan.ends = plan.order + items * sizeof(uint32_t);
    plan.blocks = plan.ends + (job->w.count + 1) * sizeof(uint32_t);
    plan.size = plan.blocks + most_blocks * sizeof(pm_item_block);
    return plan;
}

uint64_t pm_cpu_product_scratch(const pm_device *device, const pm_route *route, const pm_job *job) {
    pm_cpu_method method = pm_cpu_fit_method(device, route, job);
    return plan_scratch(&method, pm_cpu_product_form(device, &method, job).wide, job).size;
}

static uint32_t expert_of(const pm_job *job, uint64_t batch, uint64_t token) {
    int32_t id = pm_id_at(&job->ids, token * job->ids.row_stride + batch);
    return (uint32_t)(id >= 0 && (uint64_t)id < job->w.count ? (uint64_t)id : job->w.count);
}

/* A counting sort of the items by their matrix. */
static void sort_into_blocks(pm_cpu_product *product) {
    const pm_job *job = product->job;
    uint32_t *ends = product->ends, most = product->method.block_items;
    memset(ends, 0, (job->w.count + 1) * sizeof *ends);
    for (uint64_t token = 0; token < job->n; token++)
        for (uint64_t batch = 0; batch < job->batch; batch++) ends[expert_of(job, batch, token)]++;
    for (uint32_t matrix = 0, first = 0; matrix <= job->w.count; matrix++) {
        uint32_t count = ends[matrix];
        for (uint32_t done = 0; done < count; done += most)
            product->blocks[product->block_count++] =
                (pm_item_block){first + done, (uint32_t)pm_min(most, count - done), matrix};
        ends[matrix] = first;
        first += count;
    }
    for (uint64_t token = 0; token < job->n; token++)
        for (uint64_t batch = 0; batch < job->batch; batch++)
            product->order[ends[expert_of(job, batch, token)]++] =
                (uint32_t)(batch * job->n + token);
}

/* Without ids, the items of one matrix follow each other. */
static uint64_t items_per_matrix(const pm_job *job) {
    return job->n * pm_min(job->repeat, job->batch);
}

/* It may be empty. */
static pm_item_block block_at(const pm_cpu_product *product, size_t index) {
    const pm_job *job = product->job;
    if (job->ids.memory) return product->blocks[index];
    uint64_t run = items_per_matrix(job), most = product->method.block_items;
    uint64_t blocks = pm_divide_up(run, most), matrix = index / blocks;
    uint64_t end = pm_min((matrix + 1) * run, job->n * job->batch);
    uint64_t first = pm_min(matrix * run + index % blocks * most, end);
    return (pm_item_block){(uint32_t)first, (uint32_t)pm_min(most, end - first), (uint32_t)matrix};
}

static void cut_into_tasks(pm_cpu_product *product, size_t threads) {
    const pm_job *job = product->job;
    uint64_t items = pm_divide_up(job->n * job->batch, product->block_count);
    uint64_t even_share = product->bands * product->block_count / (threads * TASKS_PER_THREAD);
    uint64_t bands = pm_max(even_share, pm_divide_up(SMALLEST_TASK, PM_TILE_ROWS * job->k * items));
    product->task_bands = pm_round_up(pm_min(bands, product->bands), product->method.pass_bands);
    product->block_tasks = pm_divide_up(product->bands, product->task_bands);
    /* Each token's stretch is a page or more, for the processor's own prefetching. */
    product->task_tiles = pm_max(ROUNDED_TOGETHER / items, 4);
}

void pm_cpu_product_start(pm_cpu_product *product, const pm_device *device, const pm_job *job,
                          void *scratch) {
    const pm_cpu_method fitted = pm_cpu_fit_method(device, job->route, job), *method = &fitted;
    size_t tiles = pm_divide_up(job->k, PM_TILE_COLUMNS);
    *product = (pm_cpu_product){
        .job = job,
        .kernels = pm_kernels_of(device),
        .method = *method,
        .form = pm_cpu_product_form(device, method, job),
        .whole_tile = pm_plan_tile(&job->w.scheme, PM_TILE_COLUMNS),
        .last_tile = pm_plan_tile(&job->w.scheme, job->k - (tiles - 1) * PM_TILE_COLUMNS),
        .tiles = tiles,
        .bands = pm_divide_up(job->m, PM_TILE_ROWS),
        .band_bytes = job->w.packed ? pm_cpu_layout.band_bytes(&job->w.scheme, job->k)
                                    : PM_TILE_ROWS * job->w.row_bytes,
        .rounded = scratch};
    if (job->ids.memory) {
        scratch_plan plan = plan_scratch(method, product->form.wide, job);
        product->order = (uint32_t *)(product->rounded + plan.order);
        product->ends = (uint32_t *)(product->rounded + plan.ends);
        product->blocks = (pm_item_block *)(product->rounded + plan.blocks);
        sort_into_blocks(product);
    } else {
        product->block_count = pm_divide_up(job->batch, job->repeat) *
                               pm_divide_up(items_per_matrix(job), method->block_items);
    }
    cut_into_tasks(product, device->settings->threads);
}

static char *item_row(const pm_cpu_product *product, const pm_operand *operand, uint32_t place) {
    uint32_t item = product->order ? product->order[place] : place, n = (uint32_t)product->job->n;
    return pm_row_at(operand, item / n, item % n);
}

static const pm_tile_plan *plan_of(const pm_cpu_product *product, size_t tile) {
    return tile + 1 < product->tiles ? &product->whole_tile : &product->last_tile;
}

static uint8_t *rounded_at(const pm_cpu_product *product, pm_item_block block, size_t tile,
                           size_t item) {
    size_t index = block.first * product->tiles + tile * block.count + item;
    return product->rounded + index * pm_rounded_size(product->form.wide);
}

size_t pm_cpu_rounding_tasks(const pm_cpu_product *product) {
    if (!pm_method_rounds(&product->method)) return 0;
    return product->block_count * pm_divide_up(product->tiles, product->task_tiles);
}

void pm_cpu_round(const pm_cpu_product *product, size_t task) {
    const pm_operand *x = &product->job->x;
    size_t parts = pm_divide_up(product->tiles, product->task_tiles);
    pm_item_block block = block_at(product, task / parts);
    if (block.matrix >= product->job->w.count) return;
    size_t first = task % parts * product->task_tiles;
    size_t end = pm_min(first + product->task_tiles, product->tiles);
    for (uint32_t item = 0; item < block.count; item++) {
        const char *row = item_row(product, x, block.first + item);
        for (size_t tile = first; tile < end; tile++)
            product->kernels->round(&product->form, x->type,
                                    row + tile * PM_TILE_COLUMNS * pm_dtype_size(x->type),
                                    plan_of(product, tile)->columns,
                                    (pm_rounded *)rounded_at(product, block, tile, item));
    }
}

/* What the passes of one task share. */
typedef struct block_rows {
    pm_item_block block;
    const char *x[PM_MOST_BLOCK_ITEMS];
    pm_token_rows outputs[PM_MOST_BLOCK_ITEMS];
} block_rows;

static void find_rows(const pm_cpu_product *product, block_rows *rows) {
    const pm_job *job = product->job;
    pm_item_block block = rows->block;
    bool biased = job->bias.memory && block.matrix < job->w.count;
    for (uint32_t i = 0; i < block.count; i++) {
        uint32_t place = block.first + i;
        rows->x[i] = item_row(product, &job->x, place);
        rows->outputs[i] =
            (pm_token_rows){.y = item_row(product, &job->y, place),
                            .bias = biased ? pm_row_at(&job->bias, 0, block.matrix) : NULL,
                            .extra = job->epilogue ? item_row(product, &job->extra, place) : NULL};
    }
}

/* From a tile to the weights that its kernel should fetch: about those that come next. */
static size_t fetch_distance(const pm_cpu_product *product, size_t tile, size_t tile_bytes) {
    if (product->job->w.packed) return pm_max(tile_bytes, FETCH_DISTANCE);
    return tile + 1 < product->tiles ? tile_bytes : product->band_bytes - tile * tile_bytes;
}

/* Some bands that go through k together. */
typedef struct pass {
    size_t first_band, end_band;
    pm_band_sums *sums; /* [band][item] */
} pass;

static void add_tiles(const pm_cpu_product *product, const block_rows *rows, pass part,
                      size_t first, size_t end) {
    const pm_job *job = product->job;
    pm_item_block block = rows->block;
    pm_kernel kernel = product->method.kernel;
    if (kernel == PM_KERNEL_INTEGER_PANEL && block.count < PM_FEWEST_PANEL_TOKENS)
        kernel = PM_KERNEL_INTEGER_VECTOR;
    const uint8_t *matrix = (const uint8_t *)pm_matrix_at(&job->w, block.matrix);
    size_t tile_bytes = product->whole_tile.bytes / (job->w.packed ? 1 : PM_TILE_ROWS);
    pm_tile_product step = {.form = &product->form,
                            .row_bytes = job->w.row_bytes,
                            .packed = job->w.packed,
                            .tokens = block.count,
                            .x = rows->x,
                            .x_type = job->x.type};
    for (size_t tile = first; tile < end; tile++) {
        step.plan = plan_of(product, tile);
        step.ahead = fetch_distance(product, tile, tile_bytes);
        step.x_offset = tile * PM_TILE_COLUMNS * pm_dtype_size(job->x.type);
        if (pm_method_rounds(&product->method)) step.rounded = rounded_at(product, block, tile, 0);
        for (size_t band = part.first_band; band < part.end_band; band++) {
            step.w = matrix + band * product->band_bytes + tile * tile_bytes;
            step.rows = pm_min(PM_TILE_ROWS, job->m - band * PM_TILE_ROWS);
            step.sums = part.sums + (band - part.first_band) * block.count;
            product->kernels->multiply[kernel](&step);
        }
    }
}

/* Every few tiles the sums move into totals, and keep only what that addition rounded away. So the
 * error does not grow with k. It is apart for the sake of short rows' stack. */
__attribute__((noinline)) static void add_long_rows(const pm_cpu_product *product,
                                                    const block_rows *rows, pass part) {
    enum { STRETCH = 16 };
    float totals[PM_MOST_PASS_BANDS * PM_MOST_BLOCK_ITEMS * PM_TILE_ROWS],
        *sums = (float *)part.sums;
    size_t count = (part.end_band - part.first_band) * rows->block.count * PM_TILE_ROWS;
    memset(totals, 0, count * sizeof *totals);
    for (size_t tile = 0; tile < product->tiles; tile += STRETCH) {
        add_tiles(product, rows, part, tile, pm_min(tile + STRETCH, product->tiles));
        for (size_t i = 0; i < count; i++) {
            float total = totals[i] + sums[i];
            sums[i] = isfinite(total) ? sums[i] - (total - totals[i]) : 0;
            totals[i] = total;
        }
    }
    memcpy(sums, totals, count * sizeof *sums);
}

static void sum_pass(const pm_cpu_product *product, const block_rows *rows, pass part) {
    enum { LONG_ROW_TILES = 64 };
    memset(part.sums, 0, (part.end_band - part.first_band) * rows->block.count * sizeof *part.sums);
    if (rows->block.matrix >= product->job->w.count) return;
    if (product->tiles > LONG_ROW_TILES)
        add_long_rows(product, rows, part);
    else
        add_tiles(product, rows, part, 0, product->tiles);
}

size_t pm_cpu_multiplying_tasks(const pm_cpu_product *product) {
    return product->block_count * product->block_tasks;
}

void pm_cpu_multiply(const pm_cpu_product *product, size_t task) {
    _Alignas(PM_LINE_BYTES) pm_band_sums sums[PM_MOST_PASS_BANDS * PM_MOST_BLOCK_ITEMS];
    block_rows rows;
    rows.block = block_at(product, task / product->block_tasks);
    find_rows(product, &rows);
    size_t count = rows.block.count, first = task % product->block_tasks * product->task_bands;
    size_t last = pm_min(first + product->task_bands, product->bands);
    for (size_t end; count && first < last; first = end) {
        end = pm_min(first + product->method.pass_bands, last);
        sum_pass(product, &rows, (pass){first, end, sums});
        for (size_t item = 0; item < count; item++)
            for (size_t band = first; band < end; band++)
                product->kernels->finish(product->job, &rows.outputs[item], band * PM_TILE_ROWS,
                                         sums[(band - first) * count + item]);
    }
}
