#include "async.h"

#include "buffer.h"
#include "common/sent.h"

static device *device_of(ggml_backend *backend) { return ((stream *)backend)->device; }

/* ---- Transfers ---- */

static void set_tensor_async(ggml_backend *backend, ggml_tensor *tensor, const void *data,
                             size_t offset, size_t size) {
    device *own = device_of(backend);
    if (!device_enter(own)) return;
    own->may_read_later = true;
    buffer_set_tensor(owner_of(tensor)->buffer, tensor, data, offset, size);
    own->may_read_later = false;
    device_leave(own);
}

static void get_tensor_async(ggml_backend *backend, const ggml_tensor *tensor, void *data,
                             size_t offset, size_t size) {
    device *own = device_of(backend);
    if (!device_enter(own)) return;
    pm_error error;
    range place = {tensor->data + offset, tensor->data + offset + size};
    pm_status status = is_sent(tensor)
                           ? sent_read(own, tensor, place, data, &error)
                           : storage_start_read(storage_of(own, tensor), place, data, &error);
    if (status != PM_OK) memset(data, 0xff, size);
    device_note(own, status, &error);
    device_leave(own);
}

static bool is_weight_on_host(const ggml_tensor *tensor) {
    const buffer_fields *buffer = fields_of(owner_of(tensor)->buffer);
    return buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS && ggml.buft_is_host(buffer->buft);
}

/* Other tensors of the host may still be in the making, or be overwritten at once. ggml copies
 * what we decline, after it has waited for both back ends. */
static bool cpy_tensor_async(ggml_backend *from, ggml_backend *to, const ggml_tensor *source,
                             ggml_tensor *target) {
    (void)from;
    if (!is_on(device_of(to), target)) return false;
    if (!is_weight_on_host(source))
        return buffer_cpy_tensor(owner_of(target)->buffer, source, target);
    set_tensor_async(to, target, source->data, 0, ggml.nbytes(source));
    return true;
}

static void synchronize(ggml_backend *backend) {
    device *own = device_of(backend);
    if (!device_enter(own)) return;
    pm_error error;
    device_note(own, own->kind->queue->synchronize(own, &error), &error);
    device_leave(own);
}

/* ---- Events ---- */

typedef struct event {
    ggml_backend_event base;
    uint64_t mark; /* 0 until it is recorded */
} event;

/* It counts as a user, since a device that is opened anew starts its marks anew. */
static ggml_backend_event *event_new(ggml_backend_device *dev) {
    device *own = dev->context;
    event *made = malloc(sizeof *made);
    if (!made || !device_enter(own)) {
        free(made);
        return NULL;
    }
    own->users++;
    device_leave(own);
    *made = (event){.base.device = dev};
    return &made->base;
}

static void event_free(ggml_backend_device *dev, ggml_backend_event *self) {
    if (device_enter(dev->context)) device_leave_for_good(dev->context);
    free(self);
}

static void event_record(ggml_backend *backend, ggml_backend_event *self) {
    device *own = device_of(backend);
    if (!device_enter(own)) return;
    pm_error error;
    device_note(own, own->kind->queue->mark(own, &((event *)self)->mark, &error), &error);
    device_leave(own);
}

static void event_synchronize(ggml_backend_device *dev, ggml_backend_event *self) {
    device *own = dev->context;
    if (!device_enter(own)) return;
    pm_error error;
    device_note(own, own->kind->queue->wait_for_mark(own, ((event *)self)->mark, &error), &error);
    device_leave(own);
}

/* All of a device's back ends share one queue, which keeps its order. */
static void event_wait(ggml_backend *backend, ggml_backend_event *self) {
    if (self->device != backend->device) self->device->event_synchronize(self->device, self);
}

void async_describe_device(ggml_backend_device *dev) {
    dev->event_new = event_new;
    dev->event_free = event_free;
    dev->event_synchronize = event_synchronize;
}

void async_describe_backend(ggml_backend *backend) {
    backend->set_tensor_async = set_tensor_async;
    backend->get_tensor_async = get_tensor_async;
    backend->cpy_tensor_async = cpy_tensor_async;
    backend->synchronize = synchronize;
    backend->event_record = event_record;
    backend->event_wait = event_wait;
}
