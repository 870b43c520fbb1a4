/* The public functions that share a CUDA context, pointers and streams with an engine. */
#include "backends/table.h"
#include "interop/packing.h"
#include "runtime/recording.h"
#include "runtime/weight.h"

#include <inttypes.h>

static pm_status check_cuda(const pm_context *context, pm_error *error) {
    PM_REQUIRE(context, error);
    if (context->device->backend == &pm_cuda_backend) return pm_context_check(context, error);
    return PM_FAIL(error, PM_ERROR_UNSUPPORTED, "the context's device is %s, not a CUDA device",
                   context->device->description.id);
}

pm_status pm_cuda_get_device(const pm_context *context, pm_cuda_device *device, pm_error *error) {
    PM_TRY(check_cuda(context, error));
    pm_cuda_device handles = PM_INIT(pm_cuda_device);
    pm_cuda_backend.export_device(context->device, &handles);
    return PM_WRITE_STRUCT(pm_cuda_device, device, &handles, error);
}

pm_status pm_cuda_wrap_buffer(pm_context *context, uint64_t address, uint64_t size,
                              pm_buffer **buffer, pm_error *error) {
    PM_REQUIRE(buffer, error);
    *buffer = NULL;
    PM_TRY(check_cuda(context, error));
    if (size > 0) PM_REQUIRE(address, error);
    if (address % PM_SPAN_ALIGNMENT != 0)
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "address is 0x%" PRIx64 "; it must be a multiple of %d", address,
                       PM_SPAN_ALIGNMENT);
    if (size > INT64_MAX || size > UINT64_MAX - address)
        return PM_FAIL(error, PM_ERROR_ARGUMENT, "size is %" PRIu64 ", more than memory can hold",
                       size);
    return pm_buffer_import(context, (pm_native_memory){.address = address}, size, buffer, error);
}

pm_status pm_cuda_get_buffer(const pm_buffer *buffer, uint64_t *address, pm_error *error) {
    PM_REQUIRE(buffer, error);
    PM_REQUIRE(address, error);
    PM_TRY(check_cuda(buffer->context, error));
    PM_TRY(pm_buffer_check_one_piece(buffer, "has one address", error));
    *address = pm_cuda_backend.export_memory(buffer->pieces[0]).address;
    return PM_OK;
}

pm_status pm_cuda_enqueue(pm_recording *recording, void *stream, pm_error *error) {
    PM_REQUIRE(recording, error);
    PM_TRY(check_cuda(recording->operations.context, error));
    PM_TRY(pm_recording_prepare(recording, error));
    if (!recording->prepared) return PM_OK;
    return pm_operations_enqueue(&recording->operations, recording->bindings, stream, error);
}

pm_status pm_cuda_enqueue_write(pm_weight *weight, uint64_t first_row, uint64_t row_count,
                                uint64_t source, void *stream, pm_error *error) {
    PM_TRY(pm_weight_check_rows(weight, first_row, row_count, error));
    PM_TRY(check_cuda(weight->context, error));
    if (row_count > 0) PM_REQUIRE(source, error);
    return pm_weight_enqueue_write(weight, first_row, row_count, source, stream, error);
}
