/* Packs a format's blocks on the device, with shaders/pack.comp. */
#include "backends/vulkan/device.h"
#include "backends/vulkan/layout.h"

#include "core/numbers.h"

_Static_assert(PACK_STRIP_WORDS == PM_TRACED_STRIP_WORDS,
               "the kernel's strips are the traced ones");

static uint32_t record_words(const pm_scheme *scheme) {
    uint32_t groups = scheme->codebook ? 0 : OUTER_COLUMNS / scheme->group;
    return (groups * record_bytes(scheme->scale, scheme->has_offset) +
            outer_record_bytes(scheme->scale, scheme->has_offset)) *
           BAND_PAIRS / 4;
}

static uint32_t tile_words(const pm_scheme *scheme) {
    pm_vk_vector_form form = pm_vk_vector_form_of(scheme);
    uint32_t step = form.vectors ? vector_step_bytes(form.packet_bits) : step_bytes(scheme->bits);
    return OUTER_COLUMNS / STEP_COLUMNS * step / 4 + record_words(scheme);
}

static pm_vk_dispatch dispatch_for(const pm_vk_device *device, const pm_device_packing *work,
                                   uint64_t table) {
    const pm_scheme *scheme = &work->scheme;
    uint64_t band_bytes = pm_vk_layout.band_bytes(scheme, work->k);
    pm_vk_vector_form form = pm_vk_vector_form_of(scheme);
    /* A band's tiles come one after another, so many threads keep its latency down. */
    return (pm_vk_dispatch){
        .kernel = {.shader = PM_VK_PACK,
                   .constants = {[THREADS] = (uint32_t)pm_min(512, device->base.limits.threads),
                                 [SCALE] = scheme->scale,
                                 [BITS] = scheme->bits,
                                 [GROUP] = scheme->group,
                                 [HAS_OFFSET] = scheme->has_offset,
                                 [VECTORS] = form.vectors,
                                 [PACKET_BITS] = form.packet_bits}},
        .arguments = {.x = work->source,
                      .y = work->target + work->first_row / BAND_ROWS * band_bytes,
                      .ids = table + sizeof(uint32_t) * PM_TRACED_HEAD_WORDS,
                      .k = (uint32_t)work->k,
                      .x_stride = (uint32_t)work->row_bytes,
                      .x_batch_stride = (uint32_t)work->strip_bytes,
                      .y_stride = (uint32_t)(band_bytes / PRESCALE_BYTES)},
        .grid = {(uint32_t)work->bands, 1, 1}};
}

static pm_status pack_tile(pm_device *base, pm_device_packing work, uint64_t table,
                           pm_traced_tile *tile, pm_error *error) {
    pm_vk_device *device = (pm_vk_device *)base;
    pm_vk_stage *stage = &device->stages[0];
    work.source = stage->memory.base.address;
    work.target = work.source + offsetof(pm_traced_tile, packed);
    pm_vk_dispatch one = dispatch_for(device, &work, table);
    pthread_mutex_lock(&device->transfer_lock);
    memcpy(stage->mapped, tile, sizeof *tile);
    pm_status status = pm_vk_run_workgroup(device, stage, &one.kernel, &one.arguments, error);
    memcpy(tile, stage->mapped, sizeof *tile);
    pthread_mutex_unlock(&device->transfer_lock);
    return status;
}

/* The kernel must know the kind of scale, and find the sections where the host's packer has them.
 */
static bool has_kernel(const pm_scheme *scheme) {
    bool is_known = scheme->scale == PM_SCALE_F16 || scheme->scale == PM_SCALE_E8M0 ||
                    scheme->scale == PM_SCALE_INT8 || scheme->scale == PM_SCALE_UINT8 ||
                    scheme->scale == PM_SCALE_UINT4;
    return (scheme->code == PM_CODE_INTEGER || scheme->code == PM_CODE_TABLE) && is_known &&
           !scheme->zero_bits && scheme->group && record_words(scheme) <= PACK_RECORD_WORDS &&
           pm_vk_layout.band_bytes(scheme, OUTER_COLUMNS) ==
               pm_round_up(sizeof(uint32_t) * tile_words(scheme), PRESCALE_BYTES) + PRESCALE_BYTES;
}

pm_status pm_vk_enqueue_packing(pm_device *base, const pm_device_packing *work,
                                void *command_buffer, pm_error *error) {
    pm_vk_device *device = (pm_vk_device *)base;
    if (work->m % BAND_ROWS || work->k % STEP_COLUMNS)
        return PM_FAIL(error, PM_ERROR_UNSUPPORTED,
                       "the device packs only whole bands of %u rows, whose k is a multiple of %u",
                       BAND_ROWS, STEP_COLUMNS);
    if (!has_kernel(&work->scheme) || base->limits.threads < BAND_ROWS)
        return PM_CANNOT_PACK(error, work->format);
    pm_tracing how = {&device->pack_tables, tile_words(&work->scheme), pack_tile};
    uint64_t table;
    PM_TRY(pm_pack_table_for(base, work, how, &table, error));
    pm_vk_dispatch packing = dispatch_for(device, work, table);
    VkPipeline pipeline;
    PM_TRY(pm_vk_pipeline_for(device, &packing.kernel, "packing", &pipeline, error));
    if (work->bands)
        pm_vk_encode_dispatch(device, command_buffer, pipeline, &packing.arguments, packing.grid);
    return PM_OK;
}
