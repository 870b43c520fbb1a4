#include "runtime/weight.h"

#include "core/numbers.h"
#include "files/file.h"

#include <inttypes.h>
#include <stdlib.h>

static void destroy_weight(void *object) {
    pm_weight *weight = object;
    for (size_t i = 0; i < weight->part_count && !weight->storage; i++)
        pm_memory_free(weight->context, weight->parts[i].memory);
    pm_release(weight->storage);
    pm_release(weight->context);
    free((void *)weight->shape.matrix_scales);
    free((void *)weight->shape.column_order);
    free(weight);
}

static uint64_t band_bytes(const pm_context *context, const pm_shape *shape) {
    return context->device->backend->layout->band_bytes(&shape->format.scheme, shape->k);
}

static uint64_t order_bytes(const pm_shape *shape) {
    return shape->column_order ? shape->count * shape->k * sizeof *shape->column_order : 0;
}

static pm_appendix plan_appendix(const pm_shape *shape) {
    uint64_t list = shape->matrix_scales ? shape->count * PM_FACTOR_BYTES : 0;
    pm_appendix at = {.exact_factors = shape->format.scheme.divides ? list : 0};
    at.column_order = at.exact_factors + list;
    at.end = at.column_order + pm_round_up(order_bytes(shape), PM_FACTOR_BYTES);
    return at;
}

/* Rounded up, so that weights may follow each other in one buffer. */
static uint64_t measure(const pm_context *context, const pm_shape *shape) {
    uint64_t bands = shape->count * pm_divide_up(shape->m, PM_TILE_ROWS);
    return pm_round_up(bands * band_bytes(context, shape) + plan_appendix(shape).end,
                       PM_WEIGHT_ALIGNMENT);
}

pm_status pm_weight_size(const pm_context *context, const pm_weight_desc *desc, uint64_t *bytes,
                         pm_error *error) {
    PM_REQUIRE(context, error);
    PM_REQUIRE(bytes, error);
    pm_shape shape;
    PM_TRY(pm_shape_read(desc, &shape, error));
    *bytes = measure(context, &shape);
    return PM_OK;
}

uint64_t pm_weight_band_bytes(const pm_weight *weight) { return weight ? weight->band_bytes : 0; }

static pm_status check_storage(const pm_context *context, const pm_weight_options *options,
                               uint64_t bytes, pm_error *error) {
    const pm_buffer *storage = options->storage;
    uint64_t offset = options->storage_offset;
    if (storage->context != context)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "storage belongs to another context");
    if (offset % PM_WEIGHT_ALIGNMENT != 0)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "storage_offset is %" PRIu64 "; it must be a multiple of %d", offset,
                       PM_WEIGHT_ALIGNMENT);
    uint64_t size = storage->is_placeholder ? INT64_MAX : storage->size;
    if (offset > size || bytes > size - offset)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "the weight takes %" PRIu64 " bytes from storage_offset %" PRIu64
                       ", but storage has %" PRIu64 " bytes",
                       bytes, offset, size);
    if (bytes > pm_buffer_room(storage, offset))
        return PM_FAIL(error, PM_ERROR_UNSUPPORTED,
                       "storage is made of allocations of %" PRIu64
                       " bytes, and the weight's %" PRIu64 " bytes from storage_offset %" PRIu64
                       " would span two: move it, or leave storage NULL",
                       storage->piece_bytes, bytes, offset);
    return PM_OK;
}

/* As few parts as the device's largest allocation allows, of nearly equal heights. */
static pm_status choose_part_rows(const pm_context *context, const pm_shape *shape, uint64_t *rows,
                                  pm_error *error) {
    uint64_t limit = context->device->limits.allocation, appendix = plan_appendix(shape).end;
    uint64_t slice = shape->count * band_bytes(context, shape);
    if (slice + appendix > limit)
        return PM_FAIL(error, PM_ERROR_UNSUPPORTED,
                       "%d rows of each of the weight's %" PRIu64 " matrices take %" PRIu64
                       " bytes, which must fit in one allocation of at most %" PRIu64,
                       PM_TILE_ROWS, shape->count, slice + appendix, limit);
    uint64_t bands = pm_divide_up(shape->m, PM_TILE_ROWS);
    uint64_t most_bands = (limit - appendix) / slice;
    *rows = pm_divide_up(bands, pm_divide_up(bands, most_bands)) * PM_TILE_ROWS;
    return PM_OK;
}

static pm_status place_parts(pm_weight *weight, pm_error *error) {
    for (size_t i = 0; i < weight->part_count; i++) {
        pm_part *part = &weight->parts[i];
        part->first_row = i * weight->part_rows;
        part->rows = pm_min(weight->part_rows, weight->shape.m - part->first_row);
        part->bands = pm_divide_up(part->rows, PM_TILE_ROWS);
        if (weight->storage) {
            part->memory = pm_buffer_piece(weight->storage, weight->storage_offset);
            part->offset = weight->storage_offset % weight->storage->piece_bytes;
        } else {
            uint64_t bytes = pm_part_band_bytes(weight, part) + weight->appendix.end;
            PM_TRY(pm_memory_allocate(weight->context, bytes, &part->memory, error));
        }
    }
    return PM_OK;
}

static pm_status clear_parts(pm_weight *weight, pm_error *error) {
    for (size_t i = 0; i < weight->part_count; i++) {
        const pm_part *part = &weight->parts[i];
        PM_TRY(pm_memory_write(weight->context, part->memory, part->offset, NULL,
                               pm_part_band_bytes(weight, part), error));
    }
    return PM_OK;
}

static pm_status write_appendix(const pm_weight *weight, pm_error *error) {
    const pm_shape *shape = &weight->shape;
    const pm_appendix *at = &weight->appendix;
    if (at->end == 0) return PM_OK;
    char *bytes = calloc(1, at->end);
    if (!bytes) return PM_NO_MEMORY(error, "staging a weight");
    for (uint64_t i = 0; shape->matrix_scales && i < shape->count; i++) {
        pm_scheme scheme = pm_shape_scheme(shape, i);
        char *place = bytes + i * PM_FACTOR_BYTES;
        pm_store_float(PM_F32, place, 0, pm_scheme_multiplying(scheme).factor);
        pm_store_float(PM_F32, place + at->exact_factors, 0, scheme.factor);
    }
    if (shape->column_order)
        memcpy(bytes + at->column_order, shape->column_order, order_bytes(shape));
    pm_status status = PM_OK;
    for (size_t i = 0; i < weight->part_count && status == PM_OK; i++) {
        const pm_part *part = &weight->parts[i];
        status = pm_memory_write(weight->context, part->memory, pm_appendix_offset(weight, part),
                                 bytes, at->end, error);
    }
    free(bytes);
    return status;
}

/* NULL if there is no array, or no memory. */
static void *duplicate(const void *array, size_t size) {
    void *copy = array ? malloc(size) : NULL;
    return copy ? memcpy(copy, array, size) : NULL;
}

/* Its parts are not placed yet. */
static pm_status new_weight(pm_context *context, const pm_shape *shape,
                            const pm_weight_options *options, pm_weight **weight, pm_error *error) {
    uint64_t bytes = measure(context, shape), part_rows = pm_round_up(shape->m, PM_TILE_ROWS);
    if (options->storage) {
        PM_TRY(check_storage(context, options, bytes, error));
    } else {
        PM_TRY(pm_context_check_room(context, bytes, error));
        PM_TRY(choose_part_rows(context, shape, &part_rows, error));
    }
    size_t part_count = pm_divide_up(shape->m, part_rows);
    pm_weight *made = calloc(1, sizeof *made + part_count * sizeof(pm_part));
    float *scales = duplicate(shape->matrix_scales, shape->count * sizeof *scales);
    uint32_t *order = duplicate(shape->column_order, order_bytes(shape));
    if (!made || (shape->matrix_scales && !scales) || (shape->column_order && !order)) {
        free(made);
        free(scales);
        free(order);
        return PM_NO_MEMORY(error, "a weight");
    }
    pm_handle_init(&made->handle, destroy_weight);
    made->context = pm_retain(context);
    made->shape = *shape;
    made->shape.matrix_scales = scales;
    made->shape.column_order = order;
    made->appendix = plan_appendix(shape);
    made->band_bytes = band_bytes(context, shape);
    made->bytes = bytes;
    made->storage = options->storage ? pm_retain(options->storage) : NULL;
    made->storage_offset = options->storage_offset;
    made->part_rows = part_rows;
    made->part_count = part_count;
    *weight = made;
    return PM_OK;
}

static pm_status create(pm_context *context, const pm_weight_desc *desc,
                        const pm_source *their_source, const pm_file *file,
                        const pm_weight_options *their_options, pm_weight **weight,
                        pm_error *error) {
    PM_REQUIRE(context, error);
    pm_shape shape;
    PM_TRY(pm_shape_read(desc, &shape, error));
    for (uint64_t i = 0; shape.column_order && i < shape.count; i++)
        PM_TRY(pm_check_column_order(&shape, i, error));
    pm_source source;
    if (their_source)
        PM_TRY(pm_source_read(&shape, shape.count * shape.m, their_source, &source, error));
    pm_weight_options options = PM_INIT(pm_weight_options);
    if (their_options) PM_TRY(PM_READ_STRUCT(pm_weight_options, &options, their_options, error));
    PM_TRY(pm_flags_check(options.flags, PM_WEIGHT_KEEP_STORAGE, "pm_weight_flag", error));
    if ((options.flags & PM_WEIGHT_KEEP_STORAGE) && !options.storage)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "PM_WEIGHT_KEEP_STORAGE is set, but storage is NULL");

    bool is_stand_in = options.storage && options.storage->is_placeholder;
    if (is_stand_in && their_source) return pm_buffer_check_real(options.storage, "storage", error);

    pm_weight *made;
    PM_TRY(new_weight(context, &shape, &options, &made, error));
    pm_status status = place_parts(made, error);
    bool keeps_storage = is_stand_in || (options.flags & PM_WEIGHT_KEEP_STORAGE);
    if (status == PM_OK && !is_stand_in) status = write_appendix(made, error);
    if (status == PM_OK && (their_source || !keeps_storage))
        status = their_source ? pm_weight_fill(made, &source, file, &options, error)
                              : clear_parts(made, error);
    if (status == PM_OK)
        *weight = made;
    else
        destroy_weight(made);
    return status;
}

pm_status pm_weight_create(pm_context *context, const pm_weight_desc *desc, const pm_source *source,
                           const pm_weight_options *options, pm_weight **weight, pm_error *error) {
    PM_REQUIRE(weight, error);
    *weight = NULL;
    return create(context, desc, source, NULL, options, weight, error);
}

pm_status pm_weight_load(pm_context *context, const pm_file *file, const char *tensor,
                         const pm_weight_options *options, pm_weight **weight, pm_error *error) {
    PM_REQUIRE(weight, error);
    *weight = NULL;
    PM_REQUIRE(file, error);
    PM_REQUIRE(tensor, error);
    size_t index;
    PM_TRY(pm_file_find(file, tensor, &index, error));
    pm_weight_desc desc;
    pm_source source;
    void *converted;
    PM_TRY(pm_file_lend_source(file, index, &desc, &source, &converted, error));
    pm_status status = create(context, &desc, &source, file, options, weight, error);
    free(converted);
    return status;
}

pm_status pm_weight_describe(const pm_weight *weight, pm_weight_desc *desc, pm_error *error) {
    PM_REQUIRE(weight, error);
    const pm_shape *shape = &weight->shape;
    pm_weight_desc ours = {.format = shape->format.name,
                           .m = shape->m,
                           .k = shape->k,
                           .count = shape->count,
                           .global_scale = shape->global_scale,
                           .matrix_scales = shape->matrix_scales,
                           .column_order = shape->column_order};
    return pm_desc_write(desc, &ours, error);
}

void pm_weight_release(pm_weight *weight) { pm_release(weight); }
