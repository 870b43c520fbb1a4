#include "arrivals.h"

#include "uploads.h"

typedef struct job {
    pm_buffer *buffer;
    uint64_t offset, size, rows;
    pm_weight *packed;
    pm_status status;
    pm_error error;
} job;

struct arrivals {
    card *card;
    const char *next_piece; /* its address, if a weight is under way */
    const ggml_backend *sender;

    /* The packer lasts from weight to weight, and so does the team of OpenMP that it leads. */
    pthread_t packer;
    bool has_packer;
    pthread_mutex_t lock;
    pthread_cond_t has_changed;
    bool is_packing, must_end;
    /* The rest belongs to the packer while it is packing. */
    job job;
    ggml_backend_buffer *room; /* for the plain bytes of the largest weight so far */
    char *plain;
};

arrivals *arrivals_create(card *own) {
    arrivals *self = malloc(sizeof *self);
    if (self)
        *self = (arrivals){.card = own,
                           .lock = PTHREAD_MUTEX_INITIALIZER,
                           .has_changed = PTHREAD_COND_INITIALIZER};
    return self;
}

void arrivals_destroy(arrivals *self) {
    if (self) end_arrivals(self);
    free(self);
}

bool completes_weight(arrivals *self, const ggml_tensor *weight, const ggml_backend *backend,
                      size_t offset, size_t size) {
    bool follows =
        offset == 0 || (weight->data + offset == self->next_piece && backend == self->sender);
    bool is_last = offset + size == ggml.nbytes(weight);
    self->next_piece = follows && !is_last ? weight->data + offset + size : NULL;
    self->sender = backend;
    return follows && is_last;
}

static void pack(job *self, char *plain) {
    pm_source source = {.struct_size = sizeof source, .data = plain, .data_size = self->size};
    self->status = pm_buffer_read(self->buffer, self->offset, plain, self->size, &self->error);
    if (self->status == PM_OK)
        self->status = pm_weight_write(self->packed, 0, self->rows, &source, &self->error);
}

static void set_flag(arrivals *self, bool *flag, bool value) {
    pthread_mutex_lock(&self->lock);
    *flag = value;
    pthread_cond_signal(&self->has_changed);
    pthread_mutex_unlock(&self->lock);
}

static void *run_packer(void *argument) {
    arrivals *self = argument;
    for (;;) {
        pthread_mutex_lock(&self->lock);
        while (!self->is_packing && !self->must_end)
            pthread_cond_wait(&self->has_changed, &self->lock);
        bool must_end = self->must_end;
        pthread_mutex_unlock(&self->lock);
        if (must_end) return NULL;
        pack(&self->job, self->plain);
        set_flag(self, &self->is_packing, false);
    }
}

static void free_room(arrivals *self) {
    ggml.buffer_free(self->room);
    self->room = NULL;
}

static bool has_room_and_packer(arrivals *self, size_t size) {
    if (self->room && fields_of(self->room)->size < size) free_room(self);
    if (!self->room) self->room = allocate_on_host(self->card, size, &self->plain);
    if (!self->has_packer) {
        self->must_end = false;
        self->has_packer = pthread_create(&self->packer, NULL, run_packer, self) == 0;
    }
    return self->room && self->has_packer;
}

pm_status start_packing(arrivals *self, storage *home, const ggml_tensor *weight, pm_error *error) {
    /* The weight can still be packed at its first product. */
    if (!has_room_and_packer(self, ggml.nbytes(weight))) return PM_OK;
    TRY(storage_write_packed(home, weight, NULL, error));
    self->job = (job){.buffer = home->buffer,
                      .offset = (uint64_t)(weight->data - home->base),
                      .size = ggml.nbytes(weight),
                      .rows = (uint64_t)nrows(weight),
                      .packed = storage_find(home, weight)->parts->weight};
    set_flag(self, &self->is_packing, true);
    return PM_OK;
}

void wait_for_packing(arrivals *self) {
    pthread_mutex_lock(&self->lock);
    while (self->is_packing) pthread_cond_wait(&self->has_changed, &self->lock);
    pthread_mutex_unlock(&self->lock);
    device_note(&self->card->base, self->job.status, &self->job.error);
}

void end_arrivals(arrivals *self) {
    wait_for_packing(self);
    if (self->has_packer) {
        set_flag(self, &self->must_end, true);
        pthread_join(self->packer, NULL);
        self->has_packer = false;
    }
    free_room(self);
}
