#include "offload.h"

#include "buffer.h"

/* ---- Pinned buffers ---- */

static device *device_of(ggml_backend_buffer_type *buft) {
    return (device *)((char *)buft - offsetof(device, host_buffer_type));
}

static void *get_base(ggml_backend_buffer *buffer) { return fields_of(buffer)->context; }

static void free_buffer(ggml_backend_buffer *buffer) {
    device *own = device_of(fields_of(buffer)->buft);
    if (!device_enter(own)) return;
    own->kind->queue->unpin(own, get_base(buffer));
    device_leave_for_good(own);
}

static void memset_tensor(ggml_backend_buffer *buffer, ggml_tensor *tensor, uint8_t value,
                          size_t offset, size_t size) {
    (void)buffer;
    memset(tensor->data + offset, value, size);
}

static void set_tensor(ggml_backend_buffer *buffer, ggml_tensor *tensor, const void *data,
                       size_t offset, size_t size) {
    (void)buffer;
    memcpy(tensor->data + offset, data, size);
}

static void get_tensor(ggml_backend_buffer *buffer, const ggml_tensor *tensor, void *data,
                       size_t offset, size_t size) {
    (void)buffer;
    memcpy(data, tensor->data + offset, size);
}

static void clear_buffer(ggml_backend_buffer *buffer, uint8_t value) {
    memset(get_base(buffer), value, fields_of(buffer)->size);
}

static const ggml_backend_buffer_i_v2 buffer_calls = {.free_buffer = free_buffer,
                                                      .get_base = get_base,
                                                      .memset_tensor = memset_tensor,
                                                      .set_tensor = set_tensor,
                                                      .get_tensor = get_tensor,
                                                      .clear = clear_buffer};

/* Drivers limit pinned memory. Plain memory serves too, at the price of a copy in each transfer.
 * Both versions of a buffer type's table start alike. */
static ggml_backend_buffer *alloc_buffer(ggml_backend_buffer_type *buft, size_t size) {
    device *own = device_of(buft);
    void *base = NULL;
    if (device_enter(own)) {
        pm_error error;
        if (own->kind->queue->pin(own, size, &base, &error) == PM_OK)
            own->users++;
        else
            ggml.log(GGML_LOG_LEVEL_WARN, "packmul: %s: %s\n", own->name, error.message);
        device_leave(own);
    }
    if (base) return buffer_init(buft, buffer_calls, base, size);
    ggml_backend_buffer_type *plain = ggml.cpu_buffer_type();
    return ((ggml_backend_buffer_type_v2 *)plain)->alloc_buffer(plain, size);
}

static const char *get_name(ggml_backend_buffer_type *buft) {
    (void)buft;
    return PLUGIN_NAME "_Host";
}

/* Vulkan promises it for mapped memory, and it is all that ggml's CPU back end asks for. */
static size_t get_alignment(ggml_backend_buffer_type *buft) {
    (void)buft;
    return 64;
}

static size_t get_max_size(ggml_backend_buffer_type *buft) {
    device *own = device_of(buft);
    if (!device_enter(own)) return SIZE_MAX;
    size_t largest = own->limits.allocation;
    device_leave(own);
    return largest;
}

static bool is_host(ggml_backend_buffer_type *buft) {
    (void)buft;
    return true;
}

static ggml_backend_buffer_type *get_host_buffer_type(ggml_backend_device *dev) {
    return (ggml_backend_buffer_type *)&((device *)dev->context)->host_buffer_type;
}

/* ---- Which nodes ---- */

/* llama.cpp may ask about a node that has no sources. */
static int64_t tokens_of(const ggml_tensor *node) {
    switch (op_of(node)) {
    case OP_GET_ROWS: return 0; /* It would send a whole table for a few of its rows. */
    case OP_MUL_MAT: return node->ne[1];
    case OP_MUL_MAT_ID:
    case OP_ROPE:
    case OP_ROPE_BACK: return node->ne[2];
    default: return nrows(node);
    }
}

/* The threshold and its variable are those of llama.cpp's own back ends. */
static bool offload_op(ggml_backend_device *dev, const ggml_tensor *node) {
    (void)dev;
    const char *wanted = getenv("GGML_OP_OFFLOAD_MIN_BATCH");
    return tokens_of(node) >= (wanted ? strtoll(wanted, NULL, 10) : 32);
}

void offload_describe(device *self) {
    self->dev.get_host_buffer_type = get_host_buffer_type;
    self->dev.offload_op = offload_op;
    buffer_type_init(&self->host_buffer_type,
                     (ggml_backend_buffer_type_v2){.get_name = get_name,
                                                   .alloc_buffer = alloc_buffer,
                                                   .get_alignment = get_alignment,
                                                   .get_max_size = get_max_size,
                                                   .is_host = is_host,
                                                   .device = &self->dev});
}
