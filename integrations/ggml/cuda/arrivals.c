#include "arrivals.h"

#include "common/helpers.h"
#include "uploads.h"

bool completes_weight(arrivals *self, const ggml_tensor *weight, const ggml_backend *backend,
                      size_t offset, size_t size) {
    bool follows =
        offset == 0 || (weight->data + offset == self->next_piece && backend == self->sender);
    bool is_last = offset + size == ggml.nbytes(weight);
    self->next_piece = follows && !is_last ? weight->data + offset + size : NULL;
    self->sender = backend;
    return follows && is_last;
}

static void *pack(void *argument) {
    arrivals *self = argument;
    pm_source source = {.struct_size = sizeof source, .data = self->plain, .data_size = self->size};
    self->status =
        pm_buffer_read(self->home->buffer, self->offset, self->plain, self->size, &self->error);
    if (self->status == PM_OK)
        self->status = pm_weight_write(self->packed, 0, self->rows, &source, &self->error);
    return NULL;
}

static void free_room(arrivals *self) {
    ggml.buffer_free(self->room);
    self->room = NULL;
}

pm_status start_packing(arrivals *self, const ggml_tensor *weight, pm_error *error) {
    storage *home = self->home;
    self->size = ggml.nbytes(weight);
    if (self->room && fields_of(self->room)->size < self->size) free_room(self);
    if (!self->room) self->room = allocate_on_host((card *)home->device, self->size, &self->plain);
    /* The weight can still be packed at its first product. */
    if (!self->room) return PM_OK;
    TRY(storage_write_packed(home, weight, NULL, error));
    self->offset = (uint64_t)(weight->data - home->base);
    self->rows = (uint64_t)nrows(weight);
    self->packed = storage_find(home, weight)->parts->weight;
    self->is_packing = start_thread(&self->packer, pack, self);
    if (!self->is_packing) pack(self);
    return PM_OK;
}

void wait_for_packing(arrivals *self) {
    if (self->is_packing) pthread_join(self->packer, NULL);
    self->is_packing = false;
    device_note(self->home->device, self->status, &self->error);
}

void end_arrivals(arrivals *self) {
    wait_for_packing(self);
    free_room(self);
}
