#include "backends/cpu/product.h"

#include "backends/reference/access.h"

enum {
    SMALLEST_TASK = 128 * 1024,     /* weights times tokens: a microsecond or two */
    LARGEST_TASK = 8 * 1024 * 1024, /* beside which a cold start is nothing */
    ROUNDED_TOGETHER = 64,          /* the fewest tiles of single tokens in one task */
    STREAMED_TILES = 8              /* of a row, which memory delivers well in one stretch */
};

pm_cpu_form pm_cpu_product_form(const pm_device *device, const pm_cpu_method *method,
                                const pm_job *job) {
    bool in_bytes = method->kernel <= PM_KERNEL_INTEGER_PANEL;
    pm_cpu_form form =
        pm_cpu_form_of(&job->w.scheme, in_bytes ? pm_kernels_of(device)->dot : PM_DOT_SIGNED);
    /* With one block for the whole token, no other block would average out a coarse step. */
    if (job->k <= PM_TILE_COLUMNS) form.two_levels = false;
    return form;
}

static bool starves_threads(const pm_device *device, const pm_cpu_method *method,
                            const pm_job *job) {
    uint64_t passes = pm_divide_up(job->m, (uint64_t)PM_TILE_ROWS * method->pass_bands);
    uint64_t blocks = pm_max(pm_divide_up(job->n * job->batch, method->block_items),
                             pm_divide_up(job->batch, job->repeat));
    return passes * blocks < 2 * device->settings->threads;
}

pm_cpu_method pm_cpu_fit_method(const pm_device *device, const pm_route *route, const pm_job *job) {
    enum { SMALLEST_BLOCK = 16 };
    pm_cpu_method method = *(const pm_cpu_method *)route->parameters;
    /* Each unpacked row is a stream of its own, and with few tokens memory sets the pace. */
    bool streams_rows = !job->w.packed && job->n < SMALLEST_BLOCK;
    if (streams_rows || starves_threads(device, &method, job)) method.pass_bands = 1;
    while (method.block_items / 2 >= SMALLEST_BLOCK && starves_threads(device, &method, job))
        method.block_items /= 2;
    return method;
}

static size_t rounded_size(const pm_cpu_method *method, const pm_cpu_form *form) {
    if (method->kernel == PM_KERNEL_SHORT_PANEL) return sizeof(pm_shorts);
    return pm_method_rounds(method) ? pm_rounded_size(form->in_subblocks) : 0;
}

/* Where the parts of the scratch memory start. Sizes below 2^31 keep these far from overflowing. */
typedef struct scratch_plan {
    uint64_t outliers, order, ends, blocks, size;
} scratch_plan;

static scratch_plan plan_scratch(const pm_cpu_method *method, const pm_cpu_form *form,
                                 const pm_job *job) {
    uint64_t items = job->n * job->batch, tiles = pm_divide_up(job->k, PM_TILE_COLUMNS);
    scratch_plan plan = {.outliers = items * tiles * rounded_size(method, form)};
    plan.order = plan.outliers + (pm_method_rounds(method) ? items * tiles * PM_OUTLIER_BYTES : 0);
    plan.size = plan.order;
    if (!job->ids.memory) return plan;
    uint64_t most_blocks = items / method->block_items + pm_min(items, job->w.count + 1);
    plan.ends = plan.order + items * sizeof(uint32_t);
    plan.blocks = plan.ends + (job->w.count + 1) * sizeof(uint32_t);
    plan.size = plan.blocks + most_blocks * sizeof(pm_item_block);
    return plan;
}

uint64_t pm_cpu_product_scratch(const pm_cpu_method *method, const pm_cpu_form *form,
                                const pm_job *job) {
    return plan_scratch(method, form, job).size;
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

pm_item_block pm_cpu_block_at(const pm_cpu_product *product, size_t index) {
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
    uint64_t bands = product->method.pass_bands;
    uint64_t items = pm_divide_up(job->n * job->batch, product->block_count);
    uint64_t work = pm_min(job->m, PM_TILE_ROWS * bands) * job->k * items;
    product->block_passes = pm_divide_up(product->bands, bands);
    product->schedule = pm_schedule_make(product->block_count * product->block_passes, threads,
                                         pm_divide_up(SMALLEST_TASK, work), LARGEST_TASK / work);
    uint64_t fair_share = product->block_count * product->tiles / (2 * threads);
    product->rounding_tiles =
        pm_max(pm_divide_up(ROUNDED_TOGETHER, items), pm_min(fair_share, STREAMED_TILES));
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
    product->rounded_size = rounded_size(method, &product->form);
    scratch_plan plan = plan_scratch(method, &product->form, job);
    if (product->rounded_size) product->outliers = product->rounded + plan.outliers;
    if (job->ids.memory) {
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

char *pm_cpu_item_row(const pm_cpu_product *product, const pm_operand *operand, uint32_t place) {
    uint32_t item = product->order ? product->order[place] : place, n = (uint32_t)product->job->n;
    return pm_row_at(operand, item / n, item % n);
}

size_t pm_cpu_rounding_tasks(const pm_cpu_product *product) {
    if (!pm_method_rounds(&product->method)) return 0;
    return product->block_count * pm_divide_up(product->tiles, product->rounding_tiles);
}

static void round_tile(const pm_cpu_product *product, pm_x_tile x, void *out,
                       pm_outliers *outliers) {
    if (product->method.kernel == PM_KERNEL_SHORT_PANEL)
        product->kernels->round_to_shorts(x, out, outliers);
    else
        product->kernels->round(&product->form, x, out, outliers);
}

/* A task takes some tiles of all its block's rows, so that it alone writes their outliers. */
void pm_cpu_round(const pm_cpu_product *product, size_t task) {
    const pm_operand *x = &product->job->x;
    size_t parts = pm_divide_up(product->tiles, product->rounding_tiles);
    pm_item_block block = pm_cpu_block_at(product, task / parts);
    if (!block.count || block.matrix >= product->job->w.count) return;
    size_t first = task % parts * product->rounding_tiles;
    size_t end = pm_min(first + product->rounding_tiles, product->tiles);
    size_t tile_bytes = PM_TILE_COLUMNS * pm_dtype_size(x->type);
    for (size_t tile = first; tile < end; tile++)
        *pm_cpu_outliers_at(product, block, tile) = (pm_outliers){0};
    const char *next = pm_cpu_item_row(product, x, block.first) + first * tile_bytes;
    for (uint32_t item = 0; item < block.count; item++) {
        for (size_t tile = first; tile < end; tile++) {
            pm_x_tile part = {next, x->type, pm_cpu_plan_of(product, tile)->columns};
            if (tile + 1 < end)
                next += tile_bytes;
            else if (item + 1 < block.count)
                next = pm_cpu_item_row(product, x, block.first + item + 1) + first * tile_bytes;
            /* The address is formed as an integer, as it may lie past a short last tile. */
            for (size_t at = 0; at < tile_bytes; at += PM_LINE_BYTES)
                __builtin_prefetch((const void *)((uintptr_t)next + at));
            round_tile(product, part, pm_cpu_rounded_at(product, block, tile, item),
                       pm_cpu_outliers_at(product, block, tile));
        }
    }
}
