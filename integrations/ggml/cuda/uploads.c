#include "uploads.h"

#include "common/helpers.h"

enum { STAGES = 8, STAGE_BYTES = 4 << 20, STAGE_ALIGNMENT = 256, LEAST_STAGED_BYTES = 64 << 10 };
enum { COPIES_AT_ONCE = 3, FIRST_COPY_BYTES = 1 << 20 };
_Static_assert(+COPIES_AT_ONCE < STAGES, "a stage is claimed again only after it has been sent");

/* The host fills some stages while the card fetches those before them. */
struct staging {
    ggml_backend_buffer *buffer;
    char *base; /* NULL if stock could not provide pinned memory or events */
    ggml_backend_event *fetched[STAGES];
    size_t stage, used;
};

/* The driver knows nothing about pageable memory. */
bool is_pageable(const void *data) {
    unsigned type;
    return cu.PointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (uintptr_t)data) != 0;
}

static staging *staging_create(ggml_backend_device *dev) {
    staging *self = calloc(1, sizeof *self);
    if (!self) return NULL;
    for (size_t i = 0; i < STAGES; i++) {
        self->fetched[i] = dev->event_new(dev);
        if (!self->fetched[i]) return self;
    }
    /* Both versions of the table start alike. */
    ggml_backend_buffer_type *pinned = dev->get_host_buffer_type(dev);
    self->buffer =
        ((ggml_backend_buffer_type_v2 *)pinned)->alloc_buffer(pinned, (size_t)STAGES * STAGE_BYTES);
    if (!self->buffer) return self;
    char *base = ((ggml_backend_buffer_i_v2 *)self->buffer)->get_base(self->buffer);
    /* If stock may not or cannot pin memory, it gives the ordinary kind. */
    if (!is_pageable(base)) self->base = base;
    return self;
}

/* Gives room for at most a stage's bytes. */
static char *claim(wrapped_backend *user, size_t size) {
    staging *self = user->staging;
    if (self->used + size > STAGE_BYTES) {
        self->stage = (self->stage + 1) % STAGES;
        self->used = 0;
        user->card->dev->event_synchronize(user->card->dev, self->fetched[self->stage]);
    }
    char *room = self->base + self->stage * STAGE_BYTES + self->used;
    self->used += divide_up(size, STAGE_ALIGNMENT) * STAGE_ALIGNMENT;
    return room;
}

static void send_copy(wrapped_backend *user, ggml_tensor *tensor, size_t offset, host_copy *copy) {
    staging *self = user->staging;
    finish_copy(copy);
    user->stock->set_tensor_async(user->stock, tensor, copy->to, offset, copy->size);
    user->stock->event_record(user->stock, self->fetched[(copy->to - self->base) / STAGE_BYTES]);
}

/* The first copies are short, so that the card starts soon. Each later one starts before the last
 * has ended, so that no helper waits for the slowest. */
static void upload_in_stages(wrapped_backend *user, ggml_tensor *tensor, const char *data,
                             size_t offset, size_t size) {
    host_copy copies[COPIES_AT_ONCE];
    for (size_t at = 0, started = 0, sent = 0; at < size || sent < started;) {
        if (at < size && started - sent < COPIES_AT_ONCE) {
            size_t length = min_u64(size - at, min_u64(max_u64(at, FIRST_COPY_BYTES), STAGE_BYTES));
            host_copy *next = &copies[started++ % COPIES_AT_ONCE];
            *next = (host_copy){claim(user, length), data + at, .size = length};
            start_copy(next);
            at += length;
        } else {
            host_copy *oldest = &copies[sent++ % COPIES_AT_ONCE];
            send_copy(user, tensor, offset + (size_t)(oldest->from - data), oldest);
        }
    }
}

void upload(wrapped_backend *user, ggml_tensor *tensor, const char *data, size_t offset,
            size_t size) {
    bool gains = size >= LEAST_STAGED_BYTES && is_pageable(data);
    if (gains && !user->staging) user->staging = staging_create(user->card->dev);
    if (gains && user->staging && user->staging->base)
        upload_in_stages(user, tensor, data, offset, size);
    else
        user->stock->set_tensor_async(user->stock, tensor, data, offset, size);
}

void uploads_close(wrapped_backend *user) {
    staging *self = user->staging;
    if (!self) return;
    user->stock->synchronize(user->stock);
    for (size_t i = 0; i < STAGES && self->fetched[i]; i++)
        user->card->dev->event_free(user->card->dev, self->fetched[i]);
    ggml.buffer_free(self->buffer);
    free(self);
}
