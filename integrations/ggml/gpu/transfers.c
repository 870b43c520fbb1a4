#include "transfers.h"

#include "batches.h"
#include "common/helpers.h"
#include "pinned.h"
#include "program.h"

enum {
    MAX_UPDATE = 65536, /* Vulkan's limit for bytes that travel inside a command */
    STAGES = 4,
    STAGE_BYTES = 8 << 20,
    STAGE_ALIGNMENT = 256
};

struct transfers {
    /* Memory that is not pinned is copied through these stages, which take turns. */
    pinned *staging;
    uint64_t stage_bytes, stage, used;
    uint64_t last_uses[STAGES]; /* by batch */
    /* Rows wait in one half of this for the packer, while the next arrive in the other. */
    pm_buffer *raw;
    uint64_t raw_half;
    uint64_t promised; /* the last batch that reads or writes a caller's memory */
};

pm_status transfers_open(device *own, pm_error *error) {
    gpu *self = own->gpu;
    TRY(batches_open(self, error));
    transfers *made = self->transfers = calloc(1, sizeof *made);
    if (!made) return NO_MEMORY(error, "a device");
    made->stage_bytes =
        min_u64(STAGE_BYTES, own->limits.allocation / STAGES) / STAGE_ALIGNMENT * STAGE_ALIGNMENT;
    return pinned_create(self, STAGES * made->stage_bytes, false, &made->staging, error);
}

void transfers_close(gpu *self) {
    batches_close(self);
    if (!self->transfers) return;
    if (self->transfers->staging) pinned_destroy(self, self->transfers->staging);
    pm_buffer_release(self->transfers->raw);
    free(self->transfers);
}

/* ---- Places that a command can copy between ---- */

typedef struct place {
    VkBuffer buffer;
    uint64_t offset;
} place;

static pm_status place_on_device(const pm_buffer *buffer, uint64_t offset, place *found,
                                 pm_error *error) {
    uint64_t handle;
    TRY(pm_vulkan_get_buffer(buffer, &handle, &found->offset, NULL, error));
    memcpy((void *)&found->buffer, &handle, sizeof handle);
    found->offset += offset;
    return PM_OK;
}

static place place_on_host(const pinned *memory, const char *bytes) {
    return (place){memory->buffer, (uint64_t)(bytes - memory->base)};
}

/* Room for at most a stage's bytes, for a command of the next batch to be begun. */
static pm_status claim_stage(gpu *self, uint64_t size, char **bytes, pm_error *error) {
    transfers *own = self->transfers;
    if (own->used + size > own->stage_bytes) {
        own->stage = (own->stage + 1) % STAGES;
        own->used = 0;
        TRY(batch_wait(self, own->last_uses[own->stage], error));
    }
    *bytes = own->staging->base + own->stage * own->stage_bytes + own->used;
    own->used += divide_up(size, STAGE_ALIGNMENT) * STAGE_ALIGNMENT;
    own->last_uses[own->stage] = batch_number(self);
    return PM_OK;
}

/* Where the next batch finds at most a stage's bytes of the host's. */
static pm_status offer(device *own, const char *data, uint64_t size, place *found,
                       pm_error *error) {
    gpu *self = own->gpu;
    const pinned *direct = own->may_read_later ? pinned_find(self, data, size) : NULL;
    if (direct) {
        *found = place_on_host(direct, data);
        self->transfers->promised = batch_number(self);
        return PM_OK;
    }
    char *staged;
    TRY(claim_stage(self, size, &staged, error));
    host_copy copy = {staged, data, .size = size};
    start_copy(&copy);
    finish_copy(&copy);
    *found = place_on_host(self->transfers->staging, staged);
    return PM_OK;
}

static void record_copy(const gpu *self, VkCommandBuffer commands, place to, place from,
                        uint64_t size) {
    VkBufferCopy region = {from.offset, to.offset, size};
    self->vk.CmdCopyBuffer(commands, from.buffer, to.buffer, 1, &region);
}

static pm_status begin_in_order(gpu *self, uint64_t bytes, VkCommandBuffer *commands,
                                pm_error *error) {
    TRY(batch_begin(self, bytes, commands, error));
    batch_barrier(self);
    return PM_OK;
}

/* ---- Transfers ---- */

/* llama.cpp writes half a dozen small inputs for each token, which all join one batch. */
static pm_status write_bytes(storage *target, uint64_t offset, const void *data, uint64_t size,
                             pm_error *error) {
    gpu *self = target->device->gpu;
    for (uint64_t at = 0, length; at < size; at += length) {
        length = min_u64(size - at, self->transfers->stage_bytes);
        const char *bytes = (const char *)data + at;
        place to, from = {0};
        TRY(place_on_device(target->buffer, offset + at, &to, error));
        bool is_inline = length <= MAX_UPDATE && (to.offset | length) % 4 == 0;
        if (!is_inline) TRY(offer(target->device, bytes, length, &from, error));
        VkCommandBuffer commands;
        TRY(begin_in_order(self, length, &commands, error));
        if (is_inline) self->vk.CmdUpdateBuffer(commands, to.buffer, to.offset, length, bytes);
        if (!is_inline) record_copy(self, commands, to, from, length);
        TRY(batch_submit_if_full(self, error));
    }
    return PM_OK;
}

/* A command fills only whole words, so the bytes around them are written. */
static pm_status fill_bytes(storage *target, uint64_t offset, uint8_t value, uint64_t size,
                            pm_error *error) {
    gpu *self = target->device->gpu;
    uint32_t word = value * 0x01010101U;
    uint64_t head = min_u64(size, -offset % 4), tail = (size - head) % 4;
    TRY(write_bytes(target, offset, &word, head, error));
    TRY(write_bytes(target, offset + size - tail, &word, tail, error));
    if (size == head + tail) return PM_OK;
    place to;
    VkCommandBuffer commands;
    TRY(place_on_device(target->buffer, offset + head, &to, error));
    TRY(begin_in_order(self, 0, &commands, error));
    self->vk.CmdFillBuffer(commands, to.buffer, to.offset, size - head - tail, word);
    return batch_submit_if_full(self, error);
}

static pm_status read_bytes(storage *source, uint64_t offset, void *data, uint64_t size,
                            pm_error *error) {
    gpu *self = source->device->gpu;
    const pinned *direct = pinned_find(self, data, size);
    for (uint64_t at = 0, length; at < size; at += length) {
        length = direct ? size : min_u64(size - at, self->transfers->stage_bytes);
        char *staged = NULL;
        if (!direct) TRY(claim_stage(self, length, &staged, error));
        place from, to = direct ? place_on_host(direct, data)
                                : place_on_host(self->transfers->staging, staged);
        VkCommandBuffer commands;
        TRY(place_on_device(source->buffer, offset + at, &from, error));
        TRY(begin_in_order(self, length, &commands, error));
        record_copy(self, commands, to, from, length);
        self->transfers->promised = batch_number(self);
        TRY(batch_deliver(self, (delivery){(char *)data + at, staged, length}, error));
    }
    return PM_OK;
}

static pm_status copy_bytes(storage *target, uint64_t target_offset, storage *source,
                            uint64_t source_offset, uint64_t size, pm_error *error) {
    gpu *self = target->device->gpu;
    place to, from;
    VkCommandBuffer commands;
    TRY(place_on_device(target->buffer, target_offset, &to, error));
    TRY(place_on_device(source->buffer, source_offset, &from, error));
    TRY(begin_in_order(self, 0, &commands, error));
    record_copy(self, commands, to, from, size);
    return batch_submit_if_full(self, error);
}

/* The copy needs no barrier before it: the last piece's barrier came after the packer that read
 * this half. So the copy runs beside the last piece's packer. */
static pm_status pack_piece(device *own, pm_weight *weight, uint64_t first_row, uint64_t rows,
                            const char *data, uint64_t size, pm_error *error) {
    gpu *self = own->gpu;
    transfers *state = self->transfers;
    place to, from;
    uint64_t address;
    VkCommandBuffer commands;
    state->raw_half ^= state->stage_bytes;
    TRY(place_on_device(state->raw, state->raw_half, &to, error));
    TRY(pm_vulkan_get_buffer(state->raw, NULL, NULL, &address, error));
    TRY(offer(own, data, size, &from, error));
    TRY(batch_begin(self, size, &commands, error));
    record_copy(self, commands, to, from, size);
    batch_barrier(self);
    TRY(pm_vulkan_encode_write(weight, first_row, rows, address + state->raw_half, commands,
                               error));
    return batch_submit_if_full(self, error);
}

static pm_status pack_rows(device *own, pm_weight *weight, uint64_t first_row, uint64_t rows,
                           const void *data, uint64_t row_bytes, pm_error *error) {
    transfers *state = own->gpu->transfers;
    uint64_t most_rows = state->stage_bytes / row_bytes / BAND_ROWS * BAND_ROWS;
    if (most_rows == 0 || rows % BAND_ROWS != 0)
        return FAIL(error, PM_ERROR_UNSUPPORTED, "the rows are not whole bands that fit a stage");
    TRY(pm_vulkan_encode_write(weight, first_row, 0, 0, NULL, error));
    /* On a full card the host can still pack. */
    if (!state->raw && pm_buffer_create(own->context, 2 * state->stage_bytes, &state->raw, NULL))
        return FAIL(error, PM_ERROR_UNSUPPORTED, "the device has no room for the rows");
    for (uint64_t done = 0, count; done < rows; done += count) {
        count = min_u64(rows - done, most_rows);
        TRY(pack_piece(own, weight, first_row + done, count, (const char *)data + done * row_bytes,
                       count * row_bytes, error));
    }
    return PM_OK;
}

/* ---- Waiting ---- */

static pm_status flush(device *own, pm_error *error) { return batch_submit(own->gpu, error); }

/* Writes whose bytes have been copied may stay in the open batch, since all later work follows
 * them. llama.cpp synchronizes before each of its inputs. */
static pm_status synchronize(device *own, pm_error *error) {
    pm_error later;
    pm_status status = programs_wait(own, error);
    pm_status waited =
        batch_wait(own->gpu, own->gpu->transfers->promised, status == PM_OK ? error : &later);
    return status == PM_OK ? waited : status;
}

static pm_status mark(device *own, uint64_t *number, pm_error *error) {
    VkCommandBuffer commands;
    *number = batch_number(own->gpu);
    TRY(batch_begin(own->gpu, 0, &commands, error));
    return batch_submit(own->gpu, error);
}

static pm_status wait_for_mark(device *own, uint64_t number, pm_error *error) {
    return batch_wait(own->gpu, number, error);
}

static pm_status drain(device *own, pm_error *error) {
    return batch_wait(own->gpu, batch_number(own->gpu), error);
}

/* ---- Pinned memory for ggml ---- */

static pm_status pin(device *own, uint64_t size, void **base, pm_error *error) {
    pinned *made;
    if (size > own->limits.allocation)
        return FAIL(error, PM_ERROR_HOST_MEMORY, "cannot pin so much memory in one piece");
    TRY(pinned_create(own->gpu, size, true, &made, error));
    *base = made->base;
    return PM_OK;
}

static void unpin(device *own, void *base) {
    pm_error error;
    device_note(own, drain(own, &error), &error);
    pinned_destroy(own->gpu, pinned_find(own->gpu, base, 0));
}

const device_queue gpu_queue = {.write = write_bytes,
                                .fill = fill_bytes,
                                .read = read_bytes,
                                .copy = copy_bytes,
                                .pack = pack_rows,
                                .flush = flush,
                                .synchronize = synchronize,
                                .drain = drain,
                                .mark = mark,
                                .wait_for_mark = wait_for_mark,
                                .pin = pin,
                                .unpin = unpin};
