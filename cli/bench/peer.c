#include "peer.h"

#include "base/report.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Room for the descriptions of a few hundred tensors and one graph. */
static const ggml_init_params DESCRIPTIONS = {.size = 1 << 20, .no_data = true};

/* ggml promises no precision, and sums in f16 on some GPUs. This only tells it from garbage. */
static const double PEER_TOLERANCE = 0.05;

static ggml_tensor *new_x(const ggml_api *ggml, ggml_context *context, const problem *task) {
    int64_t k = (int64_t)task->k, n = (int64_t)task->n;
    return task->experts ? ggml->new_tensor_3d(context, GGML_F32, k, 1, n)
                         : ggml->new_tensor_3d(context, GGML_F32, k, n, (int64_t)task->batch[0]);
}

static ggml_tensor *new_ids(const ggml_api *ggml, ggml_context *context, const problem *task) {
    if (!task->experts) return NULL;
    return ggml->new_tensor_3d(context, GGML_I32, (int64_t)task->batch[0], (int64_t)task->n, 1);
}

static ggml_tensor *new_product(const ggml_api *ggml, ggml_context *context, ggml_tensor *weight,
                                ggml_tensor *x, ggml_tensor *ids) {
    return ids ? ggml->mul_mat_id(context, weight, x, ids) : ggml->mul_mat(context, weight, x);
}

/* Puts the tensor at the start of *buffer, which is made first if it is NULL. */
static pm_status place(const ggml_api *ggml, ggml_buffer_type *type, ggml_buffer **buffer,
                       ggml_tensor *tensor, pm_error *error) {
    if (!*buffer)
        *buffer =
            ggml->backend_buft_alloc_buffer(type, ggml->backend_buft_get_alloc_size(type, tensor));
    if (*buffer &&
        ggml->backend_tensor_alloc(*buffer, tensor, ggml->backend_buffer_get_base(*buffer)) == 0)
        return PM_OK;
    return REFUSE(error, PM_ERROR_DEVICE_MEMORY, "ggml cannot allocate %zu bytes",
                  ggml->nbytes(tensor));
}

/* Adds one copy, still empty, if ggml can multiply by it in this kind of buffer. */
static pm_status add_copy(peer_weights *self, const ggml_library *library, const problem *task,
                          int type, ggml_buffer_type *buffer_type, pm_error *error) {
    const ggml_api *ggml = &library->api;
    ggml_tensor *weight = ggml->new_tensor_3d(self->context, type, (int64_t)task->k,
                                              (int64_t)task->m, (int64_t)problem_matrices(task));
    ggml_buffer *buffer = NULL;
    pm_status status = place(ggml, buffer_type, &buffer, weight, error);
    ggml_tensor *trial = new_product(ggml, self->context, weight, new_x(ggml, self->context, task),
                                     new_ids(ggml, self->context, task));
    if (status == PM_OK && !ggml->backend_dev_supports_op(library->device, trial))
        status = REFUSE(error, PM_ERROR_UNSUPPORTED, "ggml cannot do this product on this device");
    if (status != PM_OK) {
        ggml->backend_buffer_free(buffer);
        return status;
    }
    if (!task->unpacked) ggml->backend_buffer_set_usage(buffer, GGML_WEIGHTS_USAGE);
    self->place = buffer_type;
    self->tensors[self->count] = weight;
    self->buffers[self->count++] = buffer;
    return PM_OK;
}

/* As llama.cpp does, it prefers a buffer that repacks the weight. */
static pm_status add_best_copy(peer_weights *self, const ggml_library *library, const problem *task,
                               int type, pm_error *error) {
    if (self->place) return add_copy(self, library, task, type, self->place, error);
    for (ggml_buffer_type **each = library->repacking; !task->unpacked && each && *each; each++)
        if (add_copy(self, library, task, type, *each, error) == PM_OK) return PM_OK;
    return add_copy(self, library, task, type,
                    library->api.backend_dev_buffer_type(library->device), error);
}

pm_status peer_weights_grow(peer_weights *self, const ggml_library *library, const problem *task,
                            const matrices *host, size_t count, pm_error *error) {
    const ggml_api *ggml = &library->api;
    pm_format_info format = PM_INIT(pm_format_info);
    PASS_ON(pm_format_describe(host->desc.format, &format, error));
    if (format.ggml_type < 0 || format.ggml_type >= library->type_count)
        return REFUSE(error, PM_ERROR_UNSUPPORTED, "ggml %s has no %s", ggml->version(),
                      format.name);
    if (!self->context) self->context = ggml->init(DESCRIPTIONS);
    if (!self->context) return OUT_OF_MEMORY(error);
    while (self->count < count) {
        pm_status status = add_best_copy(self, library, task, format.ggml_type, error);
        if (status == PM_OK && ggml->nbytes(self->tensors[0]) != host->source.data_size)
            status = REFUSE(error, PM_ERROR_UNSUPPORTED, "ggml's %s is of another size than ours",
                            format.name);
        if (status != PM_OK) {
            peer_weights_release(self, library);
            return status;
        }
        ggml->backend_tensor_set(self->tensors[self->count - 1], host->source.data, 0,
                                 host->source.data_size);
    }
    return PM_OK;
}

void peer_weights_release(peer_weights *self, const ggml_library *library) {
    for (size_t i = 0; i < self->count; i++) library->api.backend_buffer_free(self->buffers[i]);
    if (self->context) library->api.free(self->context);
    *self = (peer_weights){0};
}

/* Places the tensor, and fills the buffer if it is new. */
static pm_status place_filled(const ggml_library *library, ggml_buffer **buffer,
                              ggml_tensor *tensor, const void *bytes, pm_error *error) {
    const ggml_api *ggml = &library->api;
    bool is_new = !*buffer;
    PASS_ON(place(ggml, ggml->backend_dev_buffer_type(library->device), buffer, tensor, error));
    if (is_new) ggml->backend_tensor_set(tensor, bytes, 0, ggml->nbytes(tensor));
    return PM_OK;
}

/* Every product has an x and a y of its own, all at the same two addresses. ggml keeps what it has
 * converted from x only while the tensor stays the same, so each product converts anew. It puts a
 * barrier between nodes whose outputs overlap in memory, and never drops one. */
pm_status peer_build(peer_run *self, const peer_weights *weights, size_t copies, const int32_t *ids,
                     size_t products, pm_error *error) {
    const ggml_library *library = self->library;
    const ggml_api *ggml = &library->api;
    const inputs *data = self->data;
    if (self->context) ggml->free(self->context);
    self->context = ggml->init(DESCRIPTIONS);
    if (!self->context) return OUT_OF_MEMORY(error);
    self->graph = ggml->new_graph(self->context);
    for (size_t i = 0; i < products; i++) {
        ggml_tensor *x = new_x(ggml, self->context, &data->task);
        ggml_tensor *slots = new_ids(ggml, self->context, &data->task);
        self->y = new_product(ggml, self->context, weights->tensors[i % copies], x, slots);
        if (!ggml->backend_dev_supports_op(library->device, self->y))
            return REFUSE(error, PM_ERROR_UNSUPPORTED, "ggml cannot do this many tokens here");
        PASS_ON(
            place_filled(library, &self->x_buffer, x, data->x.bytes + data->x.view.offset, error));
        PASS_ON(place_filled(library, &self->y_buffer, self->y, data->y.bytes + data->y.view.offset,
                             error));
        if (slots)
            PASS_ON(place_filled(library, &self->id_buffers[i / copies], slots,
                                 ids + i / copies * array_lines(&data->y), error));
        ggml->build_forward_expand(self->graph, self->y);
    }
    return PM_OK;
}

pm_status peer_compute(const pm_timer *self, double *device_seconds, pm_error *error) {
    const peer_run *run = self->user;
    *device_seconds = NAN;
    int status = run->library->api.backend_graph_compute(run->library->backend, run->graph);
    return status ? REFUSE(error, PM_ERROR_DRIVER, "ggml failed with status %d", status) : PM_OK;
}

verdict peer_verdict(const peer_run *self, const reference *expected) {
    const ggml_api *ggml = &self->library->api;
    const array *y = &self->data->y;
    unsigned char *bytes = malloc(y->size);
    if (!bytes) return verdict_of_error(&(pm_error){.status = PM_ERROR_HOST_MEMORY});
    memcpy(bytes, y->bytes, y->size);
    ggml->backend_tensor_get(self->y, bytes + y->view.offset, 0, ggml->nbytes(self->y));
    verdict result = verdict_of_bytes(y, expected, bytes, PEER_TOLERANCE);
    free(bytes);
    return result;
}

void peer_release(peer_run *self) {
    if (!self->context) return;
    const ggml_api *ggml = &self->library->api;
    ggml->backend_buffer_free(self->x_buffer);
    ggml->backend_buffer_free(self->y_buffer);
    for (size_t i = 0; i < METHOD_PRODUCTS; i++) ggml->backend_buffer_free(self->id_buffers[i]);
    ggml->free(self->context);
    *self = (peer_run){0};
}
