/* Packs a format's blocks on the card, with kernels/pack.cu. */
#include "backends/cuda/device.h"

#include "core/numbers.h"

_Static_assert(+PACK_STRIP_WORDS == PM_TRACED_STRIP_WORDS &&
                   +PACK_HEAD_WORDS == PM_TRACED_HEAD_WORDS,
               "the kernel reads tables as they are traced");

static pm_status launch(const pm_cuda_card *card, const pm_cuda_dispatch *dispatch,
                        pm_cu_function function, pm_cuda_packing arguments, pm_cu_stream stream,
                        pm_error *error) {
    const pm_cu_driver *cu = &card->driver;
    void *parameters[] = {&arguments};
    pm_cu_launch_config config = {
        {1, 1, 1}, {dispatch->threads, 1, 1}, dispatch->shared_bytes, stream, NULL, 0};
    for (uint32_t left = dispatch->blocks; left > 0; left -= config.grid[0]) {
        config.grid[0] = (uint32_t)pm_min(left, card->gpu.base.limits.workgroups);
        PM_CU_TRY(LaunchKernelEx(&config, function, parameters, NULL), "launch a kernel");
        arguments.first_band += config.grid[0];
    }
    /* A product may read its weights before the kernel ahead of it has ended. Any other operation
     * between the two prevents that, so this clears a spare word of the table. */
    uint64_t spare = arguments.table + sizeof(uint32_t) * PACK_STRIP_WORDS;
    return PM_CU_CALL(MemsetD8Async(spare, 0, sizeof(uint32_t), stream), "end a write");
}

static pm_status enqueue(pm_cuda_card *card, const pm_device_packing *work, uint64_t table,
                         pm_cu_stream stream, pm_error *error) {
    pm_cuda_dispatch dispatch = pm_cuda_packing_dispatch(&card->gpu, work);
    pm_cuda_packing arguments = {.source = work->source,
                                 .target = work->target,
                                 .table = table,
                                 .band_bytes = pm_cuda_layout.band_bytes(&work->scheme, work->k),
                                 .m = (uint32_t)work->m,
                                 .k = (uint32_t)work->k,
                                 .row_bytes = (uint32_t)work->row_bytes,
                                 .first_row = (uint32_t)work->first_row,
                                 .first_band = (uint32_t)(work->first_row / BAND_ROWS)};
    pm_cu_function function;
    int mode;
    PM_TRY(pm_cuda_function_for(card, &dispatch.kernel, &function, error));
    PM_TRY(pm_cu_enter(&card->driver, card->context, &mode, error));
    pm_status status = launch(card, &dispatch, function, arguments, stream, error);
    pm_cu_leave(&card->driver, mode);
    return status;
}

static pm_status pack_tile(pm_device *device, pm_device_packing work, uint64_t table,
                           pm_traced_tile *tile, pm_error *error) {
    pm_cuda_card *card = (pm_cuda_card *)device;
    pm_memory *memory;
    PM_TRY(pm_cuda_allocate(device, sizeof *tile, &memory, error));
    work.source = memory->address;
    work.target = work.source + offsetof(pm_traced_tile, packed);
    pm_status status = pm_cuda_write(device, memory, 0, tile, sizeof *tile, error);
    if (status == PM_OK) status = enqueue(card, &work, table, card->transfers, error);
    if (status == PM_OK) status = pm_cuda_read(device, memory, 0, tile, sizeof *tile, error);
    pm_cuda_free(device, memory);
    return status;
}

pm_status pm_cuda_enqueue_packing(pm_device *device, const pm_device_packing *work, void *stream,
                                  pm_error *error) {
    pm_cuda_card *card = (pm_cuda_card *)device;
    if (!work->scheme.group || device->limits.shared < PACK_SHARED_BYTES)
        return PM_CANNOT_PACK(error, work->format);
    uint64_t table, tile_bytes = blocks_bytes(pm_cuda_format_of(&work->scheme), OUTER_COLUMNS);
    pm_tracing how = {&card->pack_tables, (uint32_t)(tile_bytes / sizeof(uint32_t)), pack_tile};
    PM_TRY(pm_pack_table_for(device, work, how, &table, error));
    return work->bands ? enqueue(card, work, table, stream, error) : PM_OK;
}
