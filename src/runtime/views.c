#include "runtime/views.h"

#include "core/convert.h"
#include "core/numbers.h"

#include <inttypes.h>

pm_status pm_size_check(const char *name, uint64_t value, uint64_t least, pm_error *error) {
    if (value >= least && value < PM_SIZE_LIMIT) return PM_OK;
    return PM_FAIL(error, PM_ERROR_ARGUMENT,
                   "%s is %" PRIu64 "; it must be from %" PRIu64 " to %" PRIu64, name, value, least,
                   PM_SIZE_LIMIT - 1);
}

pm_footprint pm_footprint_at(const char *name, const pm_buffer *buffer, uint64_t offset,
                             uint64_t run) {
    pm_footprint footprint = {.name = name, .start = offset, .run = run, .counts = {1, 1, 1}};
    if (buffer && buffer->is_placeholder) {
        footprint.space = buffer->pieces[0];
        footprint.binding = buffer->pieces[0]->binding;
    } else if (buffer) {
        footprint.space = buffer->address ? NULL : buffer;
        footprint.start += buffer->address;
    }
    return footprint;
}

static pm_status check_fields(const pm_context *context, const char *name, const pm_view *view,
                              pm_error *error) {
    if (!view->buffer) return PM_FAIL(error, PM_ERROR_ARGUMENT, "%s.buffer is NULL", name);
    if (view->buffer->context != context)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "%s.buffer belongs to another context", name);
    PM_TRY(pm_dtype_check(view->type, name, ".type", error));
    if (view->offset % pm_dtype_size(view->type) != 0)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "%s.offset is %" PRIu64 "; it must be a multiple of %zu, an element's size",
                       name, view->offset, pm_dtype_size(view->type));
    static const char *const members[] = {"row_stride", "batch_stride[0]", "batch_stride[1]"};
    uint64_t strides[] = {view->row_stride, view->batch_stride[0], view->batch_stride[1]};
    for (size_t i = 0; i < PM_COUNT(strides); i++) {
        if (strides[i] >= PM_STRIDE_LIMIT)
            return PM_FAIL(error, PM_ERROR_ARGUMENT, "%s.%s is %" PRIu64 "; it must be below 2^32",
                           name, members[i], strides[i]);
    }
    return PM_OK;
}

/* UINT64_MAX if it overflows. */
static uint64_t end_of(const pm_footprint *footprint, uint64_t offset) {
    uint64_t end, bytes;
    bool overflow = __builtin_add_overflow(offset, footprint->run, &end);
    for (size_t i = 0; i < PM_FOOTPRINT_AXES; i++) {
        overflow |= __builtin_mul_overflow(footprint->counts[i] - 1, footprint->strides[i], &bytes);
        overflow |= __builtin_add_overflow(end, bytes, &end);
    }
    return overflow ? UINT64_MAX : end;
}

pm_status pm_view_check(const pm_context *context, const char *name, const pm_view *view,
                        pm_extent extent, pm_footprint *footprint, pm_error *error) {
    PM_TRY(check_fields(context, name, view, error));
    *footprint = (pm_footprint){0};
    if (extent.rows == 0) return PM_OK;
    uint64_t element = pm_dtype_size(view->type);
    *footprint = pm_footprint_at(name, view->buffer, view->offset, extent.length * element);
    footprint->counts[0] = extent.rows;
    footprint->strides[0] = view->row_stride * element;
    for (size_t i = 0; i < 2; i++) {
        footprint->counts[1 + i] = extent.batches[i];
        footprint->strides[1 + i] = view->batch_stride[i] * element;
    }
    uint64_t end = end_of(footprint, view->offset);
    if (end <= view->buffer->size) return PM_OK;
    if (view->buffer->is_placeholder)
        return end <= INT64_MAX
                   ? PM_OK
                   : PM_FAIL(error, PM_ERROR_ARGUMENT, "%s ends beyond 2^63 bytes", name);
    return PM_FAIL(error, PM_ERROR_ARGUMENT,
                   "%s needs a buffer of at least %" PRIu64 " bytes, but its buffer has %" PRIu64
                   " (offset %" PRIu64 ", rows %" PRIu64 ", length %" PRIu64 ", row_stride %" PRIu64
                   ", batches %" PRIu64 " x %" PRIu64 ", %" PRIu64 " bytes an element)",
                   name, end, view->buffer->size, view->offset, extent.rows, extent.length,
                   view->row_stride, extent.batches[0], extent.batches[1], element);
}

pm_status pm_weight_check(const pm_context *context, const char *name, const pm_weight *weight,
                          pm_footprint *footprint, pm_error *error) {
    if (!weight) return PM_FAIL(error, PM_ERROR_ARGUMENT, "%s is NULL", name);
    if (weight->context != context)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "%s belongs to another context", name);
    *footprint = weight->storage
                     ? pm_footprint_at(name, weight->storage, weight->storage_offset, weight->bytes)
                     : (pm_footprint){0};
    return PM_OK;
}

pm_status pm_output_check(const pm_footprint *y, const pm_footprint *inputs, size_t count,
                          pm_error *error) {
    if (!y->name) return PM_OK;
    if (pm_footprint_overlaps_itself(y))
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "y overlaps itself: its row_stride and batch_stride must give each of its "
                       "%" PRIu64 " rows in %" PRIu64 " x %" PRIu64 " batches a place of its own",
                       y->counts[0], y->counts[1], y->counts[2]);
    for (size_t i = 0; i < count; i++) {
        if (pm_footprints_overlap(y, &inputs[i]))
            return PM_FAIL(error, PM_ERROR_ARGUMENT,
                           "y overlaps %s; it may only be the very same view as residual",
                           inputs[i].name);
    }
    return PM_OK;
}
