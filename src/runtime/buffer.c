#include "runtime/buffer.h"

#include "core/numbers.h"

#include <inttypes.h>
#include <stdlib.h>

static void destroy_buffer(void *object) {
    pm_buffer *buffer = object;
    for (size_t i = 0; i < buffer->piece_count; i++)
        pm_memory_free(buffer->context, buffer->pieces[i]);
    pm_release(buffer->context);
    free((void *)buffer->pieces);
    free(buffer);
}

/* Its pieces are not allocated yet. */
static pm_buffer *new_buffer(pm_context *context, uint64_t size, uint64_t piece_bytes) {
    size_t count = pm_divide_up(size, piece_bytes);
    pm_buffer *buffer = calloc(1, sizeof *buffer);
    if (!buffer) return NULL;
    buffer->pieces = (pm_memory **)calloc(pm_max(count, 1), sizeof(pm_memory *));
    if (!buffer->pieces) {
        free(buffer);
        return NULL;
    }
    pm_handle_init(&buffer->handle, destroy_buffer);
    buffer->context = pm_retain(context);
    buffer->size = size;
    buffer->piece_bytes = piece_bytes;
    buffer->piece_count = count;
    return buffer;
}

static pm_status allocate_pieces(pm_buffer *buffer, pm_error *error) {
    for (size_t i = 0; i < buffer->piece_count; i++) {
        uint64_t size = pm_min(buffer->piece_bytes, buffer->size - i * buffer->piece_bytes);
        PM_TRY(pm_memory_allocate(buffer->context, size, &buffer->pieces[i], error));
    }
    return PM_OK;
}

pm_status pm_buffer_create(pm_context *context, uint64_t size, pm_buffer **buffer,
                           pm_error *error) {
    PM_REQUIRE(buffer, error);
    *buffer = NULL;
    PM_REQUIRE(context, error);
    PM_TRY(pm_context_check_room(context, size, error));
    uint64_t limit = context->device->limits.allocation;
    pm_buffer *made =
        new_buffer(context, size, size <= limit ? limit : limit - limit % PM_WEIGHT_ALIGNMENT);
    if (!made) return PM_NO_MEMORY(error, "a buffer");
    pm_status status = allocate_pieces(made, error);
    if (status == PM_OK)
        *buffer = made;
    else
        destroy_buffer(made);
    return status;
}

/* Takes `memory` over, also if it fails. */
static pm_status adopt(pm_context *context, pm_memory *memory, uint64_t size, pm_buffer **buffer,
                       pm_error *error) {
    *buffer = new_buffer(context, size, UINT64_MAX);
    if (!*buffer) {
        pm_memory_free(context, memory);
        return PM_NO_MEMORY(error, "a buffer");
    }
    (*buffer)->pieces[0] = memory;
    (*buffer)->address = memory->address;
    return PM_OK;
}

pm_status pm_buffer_import(pm_context *context, pm_native_memory native, uint64_t size,
                           pm_buffer **buffer, pm_error *error) {
    if (size == 0) return pm_buffer_create(context, 0, buffer, error);
    const pm_backend *backend = context->device->backend;
    pm_memory *memory;
    PM_TRY(backend->import_memory(context->device, native, size, &memory, error));
    return adopt(context, memory, size, buffer, error);
}

pm_status pm_buffer_wrap(pm_context *context, void *memory, uint64_t size, pm_buffer **buffer,
                         pm_error *error) {
    PM_REQUIRE(buffer, error);
    *buffer = NULL;
    PM_REQUIRE(context, error);
    pm_device *device = context->device;
    if (!device->backend->wrap)
        return PM_FAIL(error, PM_ERROR_UNSUPPORTED,
                       "%s cannot use host memory in place: create a buffer and write to it",
                       device->description.id);
    if (size == 0) return pm_buffer_create(context, 0, buffer, error);
    PM_REQUIRE(memory, error);
    if (size > PTRDIFF_MAX)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "size is %" PRIu64 ", more than memory can hold",
                       size);
    pm_memory *wrapped;
    PM_TRY(device->backend->wrap(device, memory, size, &wrapped, error));
    return adopt(context, wrapped, size, buffer, error);
}

pm_status pm_buffer_placeholder(pm_context *context, size_t index, pm_buffer **buffer,
                                pm_error *error) {
    PM_REQUIRE(buffer, error);
    *buffer = NULL;
    PM_REQUIRE(context, error);
    if (index >= PM_MAX_PLACEHOLDERS)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "index is %zu; it must be below %d", index,
                       PM_MAX_PLACEHOLDERS);
    *buffer = new_buffer(context, 0, UINT64_MAX);
    if (!*buffer) return PM_NO_MEMORY(error, "a placeholder");
    (*buffer)->pieces[0] = &context->placeholders[index];
    (*buffer)->is_placeholder = true;
    return PM_OK;
}

pm_status pm_buffer_check_real(const pm_buffer *buffer, const char *name, pm_error *error) {
    if (!buffer->is_placeholder) return PM_OK;
    return PM_FAIL(error, PM_ERROR_ARGUMENT,
                   "%s is a placeholder, which has no memory and serves only in a prepared "
                   "product",
                   name);
}

pm_status pm_buffer_check_one_piece(const pm_buffer *buffer, const char *benefit, pm_error *error) {
    PM_TRY(pm_buffer_check_real(buffer, "buffer", error));
    if (buffer->piece_count == 1) return PM_OK;
    return PM_FAIL(error, PM_ERROR_UNSUPPORTED,
                   "the buffer's %" PRIu64 " bytes lie in %zu allocations; only a buffer of 1 "
                   "to %" PRIu64 " bytes %s",
                   buffer->size, buffer->piece_count, buffer->context->device->limits.allocation,
                   benefit);
}

uint64_t pm_buffer_size(const pm_buffer *buffer) { return buffer ? buffer->size : 0; }

static pm_status check_transfer(const pm_buffer *buffer, uint64_t offset, const void *data,
                                size_t size, pm_error *error) {
    PM_REQUIRE(buffer, error);
    PM_TRY(pm_buffer_check_real(buffer, "buffer", error));
    if (offset > buffer->size || size > buffer->size - offset)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "%zu bytes from offset %" PRIu64 " do not fit in a buffer of %" PRIu64
                       " bytes",
                       size, offset, buffer->size);
    if (size > 0) PM_REQUIRE(data, error);
    return PM_OK;
}

pm_status pm_buffer_write(pm_buffer *buffer, uint64_t offset, const void *data, size_t size,
                          pm_error *error) {
    PM_TRY(check_transfer(buffer, offset, data, size, error));
    for (uint64_t at = offset, end = offset + size, step; at < end; at += step) {
        step = pm_min(end - at, pm_buffer_room(buffer, at));
        PM_TRY(pm_memory_write(buffer->context, pm_buffer_piece(buffer, at),
                               at % buffer->piece_bytes, (const char *)data + (at - offset), step,
                               error));
    }
    return PM_OK;
}

pm_status pm_buffer_read(const pm_buffer *buffer, uint64_t offset, void *data, size_t size,
                         pm_error *error) {
    PM_TRY(check_transfer(buffer, offset, data, size, error));
    for (uint64_t at = offset, end = offset + size, step; at < end; at += step) {
        step = pm_min(end - at, pm_buffer_room(buffer, at));
        PM_TRY(pm_memory_read(buffer->context, pm_buffer_piece(buffer, at),
                              at % buffer->piece_bytes, (char *)data + (at - offset), step, error));
    }
    return PM_OK;
}

void pm_buffer_release(pm_buffer *buffer) { pm_release(buffer); }
