#include "backend.h"

#include "async.h"
#include "buffer.h"
#include "common/fallback.h"
#include "offload.h"

/* ---- ggml_backend_i ---- */

static const char *get_backend_name(ggml_backend *backend) {
    return ((stream *)backend)->device->name;
}

static void free_backend(ggml_backend *backend) {
    stream *self = (stream *)backend;
    pm_recording_release(self->recording);
    if (self->fallback) self->fallback->free(self->fallback);
    if (device_enter(self->device)) device_leave_for_good(self->device);
    free(self);
}

static pm_status compute_nodes(stream *self, const ggml_cgraph *graph, pm_error *error) {
    for (int next = 0; next < graph->n_nodes;) {
        TRY(self->device->kind->compute(self, graph, &next, error));
        if (next < graph->n_nodes) TRY(fallback_compute(self, graph->nodes[next++], error));
    }
    return PM_OK;
}

/* llama.cpp runs on without a plug-in that did not load, so users need a sign that it works. The
 * line goes to stderr, since llama-bench and llama-server hide most of ggml's log. */
static void report_once(device *own) {
    if (atomic_exchange(&own->has_reported, true) || !device_enter(own)) return;
    double mebibytes = (double)own->allocated_bytes / (1 << 20);
    if (own->kind->reads_host_memory)
        fprintf(stderr,
                "packmul: %s (%s) takes over the products of %zu weights (%.0f MiB) from "
                "llama.cpp's CPU back end\n",
                own->name, own->description, own->packed_count, mebibytes);
    else
        fprintf(stderr,
                "packmul: %s (%s) takes over whole layers (%.0f MiB) from llama.cpp's %s "
                "back end\n",
                own->name, own->description, mebibytes, own->replaced ? own->replaced : "CPU");
    device_leave(own);
}

static int graph_compute(ggml_backend *backend, ggml_cgraph *graph) {
    stream *self = (stream *)backend;
    pm_error error;
    pm_status status = compute_nodes(self, graph, &error);
    if (status == PM_OK) {
        report_once(self->device);
        return GGML_STATUS_SUCCESS;
    }
    device_log_error(self->device, &error);
    bool out_of_memory = status == PM_ERROR_HOST_MEMORY || status == PM_ERROR_DEVICE_MEMORY;
    return out_of_memory ? GGML_STATUS_ALLOC_FAILED : GGML_STATUS_FAILED;
}

static ggml_backend *init_backend(ggml_backend_device *dev, const char *parameters) {
    static const uint8_t guid[16] = {0x70, 0x61, 0x63, 0x6b, 0x6d, 0x75, 0x6c, 0x9d,
                                     0x41, 0xe7, 0x0b, 0x52, 0xc8, 0x36, 0xaf, 0x14};
    (void)parameters;
    device *own = dev->context;
    stream *self = malloc(sizeof *self);
    if (!self || !device_enter(own)) {
        free(self);
        return NULL;
    }
    own->users++;
    device_leave(own);
    *self = (stream){.backend = {.guid = guid,
                                 .get_name = get_backend_name,
                                 .free = free_backend,
                                 .graph_compute = graph_compute,
                                 .graph_optimize = own->kind->optimize,
                                 .device = dev},
                     .device = own};
    if (own->kind->queue) async_describe_backend(&self->backend);
    return &self->backend;
}

void stream_set_threads(ggml_backend *backend, int threads) {
    ((stream *)backend)->threads = threads;
}

/* ---- ggml_backend_device_i ---- */

static device *device_of(ggml_backend_device *dev) { return dev->context; }

static const char *get_name(ggml_backend_device *dev) { return device_of(dev)->name; }

static const char *get_description(ggml_backend_device *dev) { return device_of(dev)->description; }

static int get_type(ggml_backend_device *dev) { return device_of(dev)->type; }

/* The CPU device works in ggml's own buffers, so that no result has to be copied. Its packed
 * buffers hold weights alone: see cpu.c. */
static ggml_backend_buffer_type *get_buffer_type(ggml_backend_device *dev) {
    device *self = device_of(dev);
    return self->kind->reads_host_memory ? ggml.cpu_buffer_type() : buffer_type_of(self);
}

/* The CPU's memory is that of ggml's own CPU device, so it reports none. */
static void get_memory(ggml_backend_device *dev, size_t *free_bytes, size_t *total_bytes) {
    device *self = device_of(dev);
    *free_bytes = *total_bytes = 0;
    if (!self->kind->free_bytes || !device_enter(self)) return;
    *free_bytes = self->kind->free_bytes(self);
    *total_bytes = self->total_bytes;
    device_leave(self);
}

static void get_props(ggml_backend_device *dev, ggml_backend_dev_props *props) {
    device *self = device_of(dev);
    get_memory(dev, &props->memory_free, &props->memory_total);
    props->name = self->name;
    props->description = self->description;
    props->type = self->type;
    /* llama.cpp passes over a device with the id of an earlier one. */
    props->device_id = *self->bus_id && !self->is_repeated ? self->bus_id : NULL;
    props->async = props->events = self->kind->queue != NULL;
    /* Only llama.cpp's loader reads `host_buffer`. Given it, it would upload each weight in pieces,
     * which could not be packed as they arrive. */
    props->host_buffer = props->buffer_from_host_ptr = false;
    if (ggml.has_mmap_support) props->mmap_support = true;
}

static bool is_in_meta_buffer(const ggml_tensor *tensor) {
    return tensor->buffer && ggml.buft_is_meta(fields_of(tensor->buffer)->buft);
}

/* ggml's meta device does not tell its members that they are. But the scheduler asks about a
 * graph's leaves before its nodes, and the loader asks about each weight, so we see its buffers in
 * time. */
static void watch_for_meta_device(device *self, const ggml_tensor *node) {
    bool is_seen = is_in_meta_buffer(node);
    for (int i = 0; i < GGML_MAX_SRC; i++)
        is_seen |= node->src[i] && is_in_meta_buffer(node->src[i]);
    if (is_seen) self->is_in_meta_device = true;
}

static bool accepts(device *self, const ggml_tensor *node) {
    return is_empty_op(node) || self->kind->has_kernel(self, node) ||
           (self->kind->must_accept(self, node) && fallback_supports(node));
}

/* The scheduler places a node that works in place without regard to whose memory it writes, and
 * later nodes would miss a write from another device. So it must stay with its tensor. */
static bool writes_a_result_of_the_cpu(device *self, const ggml_tensor *node) {
    const ggml_tensor *owner = node->view_src;
    return owner && !owner->buffer && !is_empty_op(node) && !accepts(self, owner);
}

static bool supports_op(ggml_backend_device *dev, const ggml_tensor *node) {
    device *self = device_of(dev);
    watch_for_meta_device(self, node);
    return accepts(self, node) && !writes_a_result_of_the_cpu(self, node);
}

static bool supports_buft(ggml_backend_device *dev, ggml_backend_buffer_type *type) {
    device *self = device_of(dev);
    return type == buffer_type_of(self) ||
           (self->kind->reads_host_memory && ggml.buft_is_host(type));
}

void device_describe(device *self, const device_kind *kind, const pm_device_info *info,
                     ggml_backend_reg *registry) {
    *self =
        (device){.dev = {.get_name = get_name,
                         .get_description = get_description,
                         .get_memory = get_memory,
                         .get_type = get_type,
                         .get_props = get_props,
                         .init_backend = init_backend,
                         .get_buffer_type = get_buffer_type,
                         .supports_op = supports_op,
                         .supports_buft = supports_buft,
                         .reg = registry,
                         .context = self},
                 .kind = kind,
                 .type = info->kind == PM_DEVICE_CPU              ? GGML_BACKEND_DEVICE_TYPE_ACCEL
                         : info->kind == PM_DEVICE_INTEGRATED_GPU ? GGML_BACKEND_DEVICE_TYPE_IGPU
                                                                  : GGML_BACKEND_DEVICE_TYPE_GPU,
                 .total_bytes = info->memory_bytes,
                 .lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP};
    snprintf(self->bus_id, sizeof self->bus_id, "%s", info->bus_id);
    snprintf(self->id, sizeof self->id, "%s", info->id);
    snprintf(self->description, sizeof self->description, "%s", info->name);
    buffer_type_describe(self);
    if (!kind->queue) return;
    async_describe_device(&self->dev);
    offload_describe(self);
}
