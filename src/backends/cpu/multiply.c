/* A product's second stage: passes of tiles through the kernels. */
#include "backends/cpu/product.h"

#include "backends/reference/access.h"

#include <math.h>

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
        rows->x[i] = pm_cpu_item_row(product, &job->x, place);
        rows->outputs[i] = (pm_token_rows){
            .y = pm_cpu_item_row(product, &job->y, place),
            .bias = biased ? pm_row_at(&job->bias, 0, block.matrix) : NULL,
            .extra = job->epilogue ? pm_cpu_item_row(product, &job->extra, place) : NULL,
            .factor = pm_matrix_factor(&job->w, block.matrix)};
    }
}

/* Some bands that go through k together. */
typedef struct pass {
    size_t first_band, end_band;
    bool is_last;       /* of its task's passes over this matrix */
    pm_band_sums *sums; /* [band][item] */
} pass;

/* The bytes of the first band's next tile, which may be in the next pass. */
static pm_fetch tile_after(const pm_cpu_product *product, pass part, const uint8_t *matrix,
                           size_t tile) {
    bool wraps = tile + 1 == product->tiles;
    if (!product->job->w.packed || (wraps && part.is_last)) return (pm_fetch){0};
    size_t band = wraps ? part.end_band : part.first_band, next = wraps ? 0 : tile + 1;
    uintptr_t at =
        (uintptr_t)matrix + band * product->band_bytes + next * product->whole_tile.bytes;
    return (pm_fetch){.at = at, .end = at + pm_cpu_plan_of(product, next)->bytes};
}

/* What the kernel of `count` bands fetches of the next tiles. Memory delivers several streams
 * faster than one, so in a whole pass each kernel fetches a part of every band's tile. */
static pm_fetch share_fetch(const pm_cpu_product *product, pass part, size_t band, size_t count,
                            pm_fetch first) {
    size_t index = band - part.first_band, apart = product->band_bytes;
    if (part.end_band - part.first_band != PM_FETCH_LINES) {
        uintptr_t at = first.at + index * apart, end = first.end + index * apart;
        return count > 1 ? (pm_fetch){at, end, PM_LINE_BYTES, apart}
                         : (pm_fetch){at, end, PM_FETCH_LINES * PM_LINE_BYTES, PM_LINE_BYTES};
    }
    size_t lines = pm_divide_up(first.end - first.at, PM_LINE_BYTES);
    return (pm_fetch){first.at + lines * index / PM_FETCH_LINES * PM_LINE_BYTES,
                      first.at + lines * (index + count) / PM_FETCH_LINES * PM_LINE_BYTES,
                      PM_LINE_BYTES, apart};
}

/* Rows are fetched whole, a pass ahead, as memory delivers short stretches slowly. If the L2 cache
 * would not hold those, it is the next tile. */
static pm_row_fetch rows_after(const pm_cpu_product *product, size_t tile, size_t tile_bytes) {
    enum {
        UNDER_WAY = 2048 /* what memory delivers during one request */,
        MOST_AHEAD = 128 * 1024
    };
    const pm_job *job = product->job;
    size_t row = job->w.row_bytes, length = job->k * job->w.scheme.bits / 8;
    size_t rows = (size_t)PM_TILE_ROWS * product->method.pass_bands, done = tile * tile_bytes;
    if (product->method.kernel == PM_KERNEL_FLOAT_DOTS)
        return (pm_row_fetch){.ahead =
                                  row && row < UNDER_WAY ? pm_round_up(UNDER_WAY, row) : UNDER_WAY};
    if (rows * length > MOST_AHEAD)
        return (pm_row_fetch){tile + 1 < product->tiles ? tile_bytes : rows * row - done, 0,
                              tile_bytes};
    return (pm_row_fetch){(rows + PM_TILE_ROWS * done / length) * row - done,
                          PM_TILE_ROWS * done % length, length};
}

static void add_tiles(const pm_cpu_product *product, const block_rows *rows, pass part,
                      size_t first, size_t end) {
    const pm_job *job = product->job;
    pm_item_block block = rows->block;
    pm_kernel kernel = product->method.kernel;
    if (kernel == PM_KERNEL_INTEGER_PANEL && block.count < PM_FEWEST_PANEL_TOKENS)
        kernel = PM_KERNEL_INTEGER_VECTOR;
    const pm_wide_kernel *wide = &product->kernels->wide[kernel];
    const uint8_t *matrix = (const uint8_t *)pm_matrix_at(&job->w, block.matrix);
    size_t tile_bytes = product->whole_tile.bytes / (job->w.packed ? 1 : PM_TILE_ROWS);
    size_t together = kernel == PM_KERNEL_FLOAT_DOTS ? PM_MOST_DOTS_TILES : 1;
    pm_tile_product step = {.form = &product->form,
                            .band_bytes = product->band_bytes,
                            .row_bytes = job->w.row_bytes,
                            .packed = job->w.packed,
                            .tokens = block.count,
                            .x = rows->x,
                            .x_type = job->x.type};
    for (size_t tile = first; tile < end; tile += together) {
        step.whole_tiles = pm_min(together, end - tile) - 1;
        step.plan = pm_cpu_plan_of(product, tile + step.whole_tiles);
        step.x_offset = tile * PM_TILE_COLUMNS * pm_dtype_size(job->x.type);
        if (product->rounded_size) {
            step.rounded = pm_cpu_rounded_at(product, block, tile, 0);
            step.outliers = pm_cpu_outliers_at(product, block, tile);
        }
        if (!job->w.packed) step.row_fetch = rows_after(product, tile, tile_bytes);
        pm_fetch next = tile_after(product, part, matrix, tile);
        for (size_t band = part.first_band, count; band < part.end_band; band += count) {
            count = wide->bands && band + wide->bands <= part.end_band ? wide->bands : 1;
            step.w = matrix + band * product->band_bytes + tile * tile_bytes;
            step.fetch = share_fetch(product, part, band, count, next);
            step.rows = pm_min(count * PM_TILE_ROWS, job->m - band * PM_TILE_ROWS);
            step.sums = part.sums + (band - part.first_band) * block.count;
            (count > 1 ? wide->multiply : product->kernels->multiply[kernel])(&step);
        }
        if (kernel != PM_KERNEL_INTEGER_VECTOR || !step.outliers->count) continue;
        step.w = matrix + part.first_band * product->band_bytes + tile * tile_bytes;
        step.rows = (part.end_band - part.first_band) * PM_TILE_ROWS;
        step.sums = part.sums;
        product->kernels->add_outliers(&step);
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

static void multiply_block(const pm_cpu_product *product, size_t block, size_t first, size_t last) {
    _Alignas(PM_LINE_BYTES) pm_band_sums sums[PM_MOST_PASS_BANDS * PM_MOST_BLOCK_ITEMS];
    block_rows rows;
    rows.block = pm_cpu_block_at(product, block);
    find_rows(product, &rows);
    size_t count = rows.block.count;
    for (size_t end; count && first < last; first = end) {
        end = pm_min(first + product->method.pass_bands, last);
        sum_pass(product, &rows, (pass){first, end, end == last, sums});
        for (size_t item = 0; item < count; item++)
            for (size_t band = first; band < end; band++)
                product->kernels->finish(product->job, &rows.outputs[item], band * PM_TILE_ROWS,
                                         sums[(band - first) * count + item]);
    }
}

void pm_cpu_multiply(const pm_cpu_product *product, size_t task) {
    size_t each = product->block_passes, bands = product->method.pass_bands;
    size_t at = pm_schedule_start(&product->schedule, task);
    size_t end = pm_schedule_start(&product->schedule, task + 1);
    for (size_t count; at < end; at += count) {
        size_t first = at % each;
        count = pm_min(each - first, end - at);
        multiply_block(product, at / each, first * bands,
                       pm_min((first + count) * bands, product->bands));
    }
}
