/* Walks over the bands that hold some rows of a weight, in stretches of bounded size. */
#include "runtime/weight.h"

#include "core/numbers.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    /* Hundreds of a large model's bands for the threads to share, and one transfer of a few ms. */
    STRETCH_BYTES = 32 << 20,
    /* Staged bands are copied on while a cache still holds them, and take few fresh pages. */
    STAGED_BYTES_A_THREAD = 2 << 20,
    FEWEST_BANDS_A_THREAD = 4,
    BAND_ALIGNMENT = 16 /* what a layout may rely on */
};

pm_rows pm_band_rows(const pm_stretch *stretch, uint64_t index) {
    const pm_part *part = stretch->part;
    uint64_t band = stretch->first_band + index, row = band % part->bands * PM_TILE_ROWS;
    uint64_t first = band / part->bands * stretch->weight->shape.m + part->first_row + row;
    return (pm_rows){first, first + pm_min(PM_TILE_ROWS, part->rows - row)};
}

pm_rows pm_band_wanted(const pm_stretch *stretch, uint64_t index) {
    pm_rows held = pm_band_rows(stretch, index);
    return (pm_rows){pm_max(held.first, stretch->wanted.first),
                     pm_min(held.end, stretch->wanted.end)};
}

pm_status pm_weight_check_rows(const pm_weight *weight, uint64_t first_row, uint64_t row_count,
                               pm_error *error) {
    PM_REQUIRE(weight, error);
    if (weight->storage)
        PM_TRY(pm_buffer_check_real(weight->storage, "the weight's storage", error));
    uint64_t rows = weight->shape.count * weight->shape.m;
    if (first_row <= rows && row_count <= rows - first_row) return PM_OK;
    return PM_FAIL(error, PM_ERROR_ARGUMENT,
                   "first_row is %" PRIu64 " and row_count is %" PRIu64
                   ", but the weight has %" PRIu64 " rows",
                   first_row, row_count, rows);
}

/* How many of the part's bands lie before `row`; with `partly`, also one that it cuts in two. */
static uint64_t bands_before(const pm_weight *weight, const pm_part *part, uint64_t row,
                             bool partly) {
    uint64_t in_matrix = row % weight->shape.m, earlier = row / weight->shape.m * part->bands;
    if (in_matrix <= part->first_row) return earlier;
    uint64_t in_part = in_matrix - part->first_row;
    if (in_part >= part->rows) return earlier + part->bands;
    return earlier + (partly ? pm_divide_up(in_part, PM_TILE_ROWS) : in_part / PM_TILE_ROWS);
}

static uint64_t bands_at_a_time(const pm_weight *weight, bool staged) {
    uint64_t most = pm_max(STRETCH_BYTES / weight->band_bytes, 1);
    uint64_t each = pm_max(STAGED_BYTES_A_THREAD / weight->band_bytes, FEWEST_BANDS_A_THREAD);
    return staged ? pm_min(most, each * weight->context->settings.threads) : most;
}

/* Ordinary memory would pass through the driver's own staging, on one thread. Pinning is slow too,
 * so it is done once, for the first large weight. Where this gives NULL, ordinary memory must do.
 */
static unsigned char *borrow_pinned(const pm_weight *weight, uint64_t bands) {
    pm_context *context = weight->context;
    const pm_backend *backend = context->device->backend;
    if (!backend->pin || weight->band_bytes > STRETCH_BYTES ||
        atomic_exchange(&context->is_pinned_in_use, true))
        return NULL;
    if (!context->pinned && bands * weight->band_bytes >= STRETCH_BYTES / 2)
        context->pinned = backend->pin(context->device, STRETCH_BYTES);
    if (context->pinned) return context->pinned;
    atomic_store(&context->is_pinned_in_use, false);
    return NULL;
}

static pm_status walk_part(const pm_weight *weight, const pm_part *part, pm_rows wanted,
                           pm_stretch_fn visit, void *user, pm_error *error) {
    uint64_t first = bands_before(weight, part, wanted.first, false);
    uint64_t end = bands_before(weight, part, wanted.end, true);
    if (first >= end) return PM_OK;
    unsigned char *own = part->memory->host, *staging = NULL;
    bool staged = !own || (uintptr_t)own % BAND_ALIGNMENT != 0;
    uint64_t most = pm_min(end - first, bands_at_a_time(weight, staged));
    unsigned char *pinned = staged ? borrow_pinned(weight, end - first) : NULL;
    if (staged) {
        staging = pinned ? pinned : aligned_alloc(BAND_ALIGNMENT, most * weight->band_bytes);
        if (!staging) return PM_NO_MEMORY(error, "staging a weight");
    }
    pm_stretch stretch = {.weight = weight, .part = part, .wanted = wanted, .staged = staged};
    pm_status status = PM_OK;
    for (; first < end && status == PM_OK; first += most) {
        stretch.first_band = first;
        stretch.bands = pm_min(most, end - first);
        stretch.offset = part->offset + first * weight->band_bytes;
        stretch.size = stretch.bands * weight->band_bytes;
        stretch.host = staged ? staging : own + stretch.offset;
        status = visit(&stretch, user, error);
    }
    if (pinned)
        atomic_store(&weight->context->is_pinned_in_use, false);
    else
        free(staging);
    return status;
}

pm_status pm_weight_walk(const pm_weight *weight, pm_rows wanted, pm_stretch_fn visit, void *user,
                         pm_error *error) {
    PM_TRY(pm_context_check(weight->context, error));
    for (size_t i = 0; i < weight->part_count && wanted.first < wanted.end; i++)
        PM_TRY(walk_part(weight, &weight->parts[i], wanted, visit, user, error));
    return PM_OK;
}
