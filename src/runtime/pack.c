/* From a source's rows to a weight's bands. */
#include "runtime/weight.h"

#include "core/numbers.h"
#include "files/file.h"

#include <inttypes.h>
#include <stdlib.h>

enum { ARRAYS = 3 };         /* of a source: data, scales and offsets */
enum { TASKS_A_THREAD = 8 }; /* A slow core then holds up the others only briefly. */

typedef struct packing {
    const pm_source *source; /* holds the wanted rows alone */
    const pm_file *file;
    pm_reader readers[ARRAYS]; /* of the file, for each array that lies in it */
    pm_progress_fn progress;
    void *progress_user;
    uint64_t rows_done;
    const pm_stretch *stretch;
    size_t tasks; /* that share its bands */
    /* What the stretch's first and last band held, if they keep some of their rows; or NULL. */
    void *old_first, *old_last;
} packing;

/* `source` holds the rows `given`, which include the band's wanted ones. */
static void pack_band(const packing *work, size_t index, const pm_source *source, pm_rows given) {
    const pm_stretch *stretch = work->stretch;
    const pm_weight *weight = stretch->weight;
    const pm_shape *shape = &weight->shape;
    const pm_layout *layout = weight->context->device->backend->layout;
    const void *old = index == 0                    ? work->old_first
                      : index == stretch->bands - 1 ? work->old_last
                                                    : NULL;
    pm_rows held = pm_band_rows(stretch, index), rows = pm_band_wanted(stretch, index);
    unsigned char *band = stretch->host + index * weight->band_bytes;
    memset(band, 0, weight->band_bytes);

    pm_tile tile = {0};
    for (uint64_t column = 0; column < shape->k; column += PM_TILE_COLUMNS) {
        if (old) layout->unpack(&shape->format.scheme, shape->k, column, old, &tile);
        for (uint64_t row = rows.first; row < rows.end; row++) {
            pm_place place = {given.end - given.first, row - given.first, column};
            pm_import_strip(shape, source, place, &tile.rows[row - held.first]);
        }
        layout->pack(&shape->format.scheme, shape->k, column, &tile, band);
    }
}

/* In every format that files hold, the rows follow each other in each array. */
static pm_status pack_band_from_file(const packing *work, size_t index, pm_error *error) {
    pm_rows rows = pm_band_rows(work->stretch, index);
    uint64_t all = work->stretch->wanted.end, count = rows.end - rows.first;
    pm_source part = *work->source;
    const void **arrays[ARRAYS] = {&part.data, &part.scales, &part.offsets};
    size_t *sizes[ARRAYS] = {&part.data_size, &part.scales_size, &part.offsets_size};
    char *copy = malloc((part.data_size + part.scales_size + part.offsets_size) / all * count);
    if (!copy) return PM_NO_MEMORY(error, "staging a weight");
    pm_status status = PM_OK;
    for (size_t i = 0, used = 0; i < ARRAYS && status == PM_OK; used += *sizes[i++]) {
        if (*sizes[i] == 0) continue;
        const char *start = (const char *)*arrays[i] + *sizes[i] / all * rows.first;
        *sizes[i] = *sizes[i] / all * count;
        *arrays[i] = work->readers[i].mapping ? copy + used : start;
        if (work->readers[i].mapping)
            status = pm_reader_copy(&work->readers[i], start, *sizes[i], copy + used, error);
    }
    if (status == PM_OK) pack_band(work, index, &part, rows);
    free(copy);
    return status;
}

/* A task has consecutive bands, since importing one fetches the next into this core's cache. */
static pm_status pack_task(void *argument, size_t task, pm_error *error) {
    const packing *work = argument;
    size_t bands = work->stretch->bands, end = (task + 1) * bands / work->tasks;
    for (size_t index = task * bands / work->tasks; index < end; index++) {
        if (work->file)
            PM_TRY(pack_band_from_file(work, index, error));
        else
            pack_band(work, index, work->source, work->stretch->wanted);
    }
    return PM_OK;
}

static pm_status save_if_kept(const pm_stretch *stretch, uint64_t index, void **old,
                              pm_error *error) {
    pm_rows held = pm_band_rows(stretch, index), rows = pm_band_wanted(stretch, index);
    if (held.first == rows.first && held.end == rows.end) return PM_OK;
    const pm_weight *weight = stretch->weight;
    *old = malloc(weight->band_bytes);
    if (!*old) return PM_NO_MEMORY(error, "staging a weight");
    return pm_memory_read(weight->context, stretch->part->memory,
                          stretch->offset + index * weight->band_bytes, *old, weight->band_bytes,
                          error);
}

static pm_status pack_stretch(const pm_stretch *stretch, void *user, pm_error *error) {
    packing work = *(const packing *)user;
    pm_context *context = stretch->weight->context;
    work.stretch = stretch;
    work.tasks = pm_min(stretch->bands, TASKS_A_THREAD * context->settings.threads);
    pm_status status = save_if_kept(stretch, 0, &work.old_first, error);
    if (status == PM_OK && stretch->bands > 1)
        status = save_if_kept(stretch, stretch->bands - 1, &work.old_last, error);
    if (status == PM_OK)
        status = pm_parallel_try(&context->settings, work.tasks, pack_task, &work, error);
    free(work.old_first);
    free(work.old_last);
    if (status != PM_OK || !stretch->staged) return status;
    return pm_memory_write(context, stretch->part->memory, stretch->offset, stretch->host,
                           stretch->size, error);
}

/* Bytes that were read while the file was being written to may be of either version. */
static pm_status check_file(const packing *work, pm_error *error) {
    for (size_t i = 0; i < ARRAYS; i++)
        if (work->readers[i].mapping) PM_TRY(pm_mapping_check(work->readers[i].mapping, error));
    return PM_OK;
}

/* Drops all up to the stretch's end, since the system maps neighbouring pages along with each one
 * that is read. A page that a later part needs is simply read again. */
static void drop_source_pages(const packing *work, const pm_stretch *stretch) {
    uint64_t rows = stretch->wanted.end, end = pm_band_rows(stretch, stretch->bands - 1).end;
    const pm_source *source = work->source;
    const void *arrays[ARRAYS] = {source->data, source->scales, source->offsets};
    size_t sizes[ARRAYS] = {source->data_size, source->scales_size, source->offsets_size};
    for (size_t i = 0; i < ARRAYS; i++) {
        if (sizes[i] > 0 && work->readers[i].descriptor < 0)
            pm_file_drop_pages(work->file, arrays[i], sizes[i] / rows * end);
    }
}

static pm_status fill_stretch(const pm_stretch *stretch, void *user, pm_error *error) {
    packing *work = user;
    PM_TRY(pack_stretch(stretch, work, error));
    PM_TRY(check_file(work, error));
    if (work->file) drop_source_pages(work, stretch);
    if (!work->progress) return PM_OK;
    for (uint64_t i = 0; i < stretch->bands; i++) {
        pm_rows rows = pm_band_rows(stretch, i);
        work->rows_done += rows.end - rows.first;
    }
    if (work->progress(work->progress_user, work->rows_done, stretch->wanted.end)) return PM_OK;
    return PM_FAIL(error, PM_ERROR_CANCELLED,
                   "packing was cancelled after %" PRIu64 " of %" PRIu64 " rows", work->rows_done,
                   stretch->wanted.end);
}

pm_status pm_weight_fill(pm_weight *weight, const pm_source *source, const pm_file *file,
                         const pm_weight_options *options, pm_error *error) {
    packing work = {.source = source,
                    .file = file,
                    .progress = options->progress,
                    .progress_user = options->progress_user};
    const void *arrays[ARRAYS] = {source->data, source->scales, source->offsets};
    for (size_t i = 0; i < ARRAYS && file; i++) {
        const pm_mapping *mapping = pm_file_mapping(file, arrays[i]);
        if (mapping) work.readers[i] = pm_reader_open(mapping);
    }
    pm_rows all = {0, weight->shape.count * weight->shape.m};
    pm_status status = pm_weight_walk(weight, all, fill_stretch, &work, error);
    for (size_t i = 0; i < ARRAYS; i++)
        if (work.readers[i].mapping) pm_reader_close(&work.readers[i]);
    return status;
}

pm_status pm_weight_write(pm_weight *weight, uint64_t first_row, uint64_t row_count,
                          const pm_source *source, pm_error *error) {
    PM_TRY(pm_weight_check_rows(weight, first_row, row_count, error));
    if (row_count == 0) return PM_OK;
    pm_source ours;
    PM_TRY(pm_source_read(&weight->shape, row_count, source, &ours, error));
    packing work = {.source = &ours};
    return pm_weight_walk(weight, (pm_rows){first_row, first_row + row_count}, pack_stretch, &work,
                          error);
}
