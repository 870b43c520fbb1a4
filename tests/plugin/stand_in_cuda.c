/* Stands in for ggml 1.0's CUDA back end, on the emulator's driver. ggml's CPU back end computes
 * the nodes, in stream order. It has the habits of the real one that the plug-in must respect:
 *
 * - It knows its buffers by their free_buffer, and asserts its own buffer type.
 * - It captures a graph that it gets twice with no change, without asking whether its stream is
 * being captured already.
 * - It waits for its stream in a product with experts of plain floats.
 * - It reads past the last row of a quantized weight, and expects zeros there.
 *
 * $GGML_CUDA_DEVICES is its count of devices, and each back end ends with a line of its counts. */
#include "common/abi.h"

#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

size_t ggml_nbytes(const ggml_tensor *tensor);
size_t ggml_row_size(int type, int64_t length);
bool ggml_is_quantized(int type);
bool ggml_is_empty(const ggml_tensor *tensor);
const char *ggml_op_name(int op);
ggml_backend_buffer *ggml_backend_buffer_init(ggml_backend_buffer_type *, ggml_backend_buffer_i_v3,
                                              void *context, size_t size);
size_t ggml_backend_buft_get_alloc_size(ggml_backend_buffer_type *, const ggml_tensor *);
ggml_backend_buffer *ggml_backend_cpu_buffer_from_ptr(void *base, size_t size);
ggml_backend_buffer_type *ggml_backend_cpu_buffer_type(void);
ggml_backend_device *ggml_backend_dev_by_type(int type);

/* exit() would wait for the emulator's lock, which a host function holds. */
#define ASSERT(condition)                                                                          \
    ((condition) ? (void)0 : (fprintf(stderr, "stand-in: not so: %s\n", #condition), _Exit(97)))
#define CHECK(call) ASSERT((call) == CUDA_SUCCESS)

enum { MOST_DEVICES = 2, ROW_PADDING = 512, MOST_GRAPHS = 1024 };

static struct card {
    ggml_backend_device dev;
    ggml_backend_buffer_type_v3 buft;
    char name[8];
} cards[MOST_DEVICES];
static CUcontext context;
static CUstream transfers;

static void *new_zeros(size_t size) {
    void *memory = calloc(1, size);
    ASSERT(memory);
    return memory;
}

static void set_device(void) { CHECK(cuCtxSetCurrent(context)); }

/* ---- Buffers ---- */

static buffer_fields *fields_of(const ggml_backend_buffer *buffer) {
    return (buffer_fields *)((const char *)buffer + sizeof(ggml_backend_buffer_i_v3));
}

static CUdeviceptr address_of(const ggml_tensor *tensor, size_t offset) {
    return (uintptr_t)tensor->data + offset;
}

static size_t padding_of(const ggml_tensor *tensor) {
    int64_t rest = tensor->ne[0] % ROW_PADDING;
    return ggml_is_quantized(tensor->type) && rest ? ggml_row_size(tensor->type, ROW_PADDING - rest)
                                                   : 0;
}

static void *get_base(ggml_backend_buffer *buffer) { return fields_of(buffer)->context; }

static void free_buffer(ggml_backend_buffer *buffer) {
    set_device();
    CHECK(cuMemFree((uintptr_t)get_base(buffer)));
}

static void fill(CUdeviceptr address, uint8_t value, size_t size) {
    set_device();
    CHECK(cuMemsetD8Async(address, value, size, transfers));
    CHECK(cuStreamSynchronize(transfers));
}

static int init_tensor(ggml_backend_buffer *buffer, ggml_tensor *tensor) {
    size_t bytes = ggml_nbytes(tensor);
    if (!tensor->view_src && ggml_is_quantized(tensor->type) &&
        fields_of(buffer)->usage != GGML_BACKEND_BUFFER_USAGE_COMPUTE)
        fill(address_of(tensor, bytes), 0,
             ggml_backend_buft_get_alloc_size(fields_of(buffer)->buft, tensor) - bytes);
    return GGML_STATUS_SUCCESS;
}

static void memset_tensor(ggml_backend_buffer *buffer, ggml_tensor *tensor, uint8_t value,
                          size_t offset, size_t size) {
    (void)buffer;
    fill(address_of(tensor, offset), value, size);
}

static void clear(ggml_backend_buffer *buffer, uint8_t value) {
    fill((uintptr_t)get_base(buffer), value, fields_of(buffer)->size);
}

static void set_tensor_2d(ggml_backend_buffer *buffer, ggml_tensor *tensor, const void *data,
                          size_t offset, size_t size, size_t count, size_t tensor_stride,
                          size_t data_stride) {
    (void)buffer;
    set_device();
    for (size_t i = 0; i < count; i++) {
        CHECK(cuMemcpyHtoDAsync(address_of(tensor, offset + i * tensor_stride),
                                (const char *)data + i * data_stride, size, transfers));
        CHECK(cuStreamSynchronize(transfers));
    }
}

static void set_tensor(ggml_backend_buffer *buffer, ggml_tensor *tensor, const void *data,
                       size_t offset, size_t size) {
    set_tensor_2d(buffer, tensor, data, offset, size, 1, size, size);
}

static void get_tensor(ggml_backend_buffer *buffer, const ggml_tensor *tensor, void *data,
                       size_t offset, size_t size) {
    (void)buffer;
    set_device();
    CHECK(cuMemcpyDtoHAsync(data, address_of(tensor, offset), size, transfers));
    CHECK(cuStreamSynchronize(transfers));
}

static bool cpy_tensor(ggml_backend_buffer *buffer, const ggml_tensor *source,
                       ggml_tensor *target) {
    (void)buffer;
    if (((ggml_backend_buffer_i_v2 *)source->buffer)->free_buffer != free_buffer) return false;
    set_device();
    CHECK(cuMemcpyDtoDAsync(address_of(target, 0), address_of(source, 0), ggml_nbytes(source),
                            transfers));
    CHECK(cuStreamSynchronize(transfers));
    return true;
}

static ggml_backend_buffer *alloc_buffer(ggml_backend_buffer_type *buft, size_t size) {
    ggml_backend_buffer_i_v3 table = {
        .older = {free_buffer, get_base, (any_function)init_tensor, memset_tensor, set_tensor,
                  get_tensor, set_tensor_2d, .cpy_tensor = cpy_tensor, .clear = clear}};
    void *base;
    set_device();
    if (cuMemAlloc((CUdeviceptr *)&base, size) != CUDA_SUCCESS) return NULL;
    return ggml_backend_buffer_init(buft, table, base, size);
}

static const char *get_buft_name(ggml_backend_buffer_type *buft) {
    return ((ggml_backend_buffer_type_v3 *)buft)->context;
}

static size_t get_alignment(ggml_backend_buffer_type *buft) { return buft ? 128 : 0; }

static size_t get_alloc_size(ggml_backend_buffer_type *buft, const ggml_tensor *tensor) {
    (void)buft;
    return ggml_nbytes(tensor) + padding_of(tensor);
}

/* ---- Pinned buffers, and events ---- */

static void free_pinned(ggml_backend_buffer *buffer) {
    set_device();
    CHECK(cuMemFreeHost(get_base(buffer)));
}

static ggml_backend_buffer *alloc_pinned(ggml_backend_buffer_type *buft, size_t size) {
    ggml_backend_buffer_type_v3 *plain = (void *)ggml_backend_cpu_buffer_type();
    if (getenv("GGML_CUDA_NO_PINNED")) return plain->alloc_buffer((void *)plain, size);
    void *base;
    set_device();
    CHECK(cuMemHostAlloc(&base, size, 0));
    ggml_backend_buffer *buffer = ggml_backend_cpu_buffer_from_ptr(base, size);
    fields_of(buffer)->buft = buft;
    ((ggml_backend_buffer_i_v2 *)buffer)->free_buffer = free_pinned;
    return buffer;
}

static ggml_backend_buffer_type *get_host_buffer_type(ggml_backend_device *dev) {
    static char name[] = "CUDA_Host";
    static ggml_backend_buffer_type_v3 pinned;
    pinned = *(ggml_backend_buffer_type_v3 *)ggml_backend_cpu_buffer_type();
    pinned.get_name = get_buft_name;
    pinned.context = name;
    pinned.alloc_buffer = alloc_pinned;
    pinned.device = dev;
    return (ggml_backend_buffer_type *)&pinned;
}

static ggml_backend_event *event_new(ggml_backend_device *dev) {
    ggml_backend_event *event = new_zeros(sizeof *event);
    event->device = dev;
    set_device();
    CHECK(cuEventCreate((CUevent *)&event->context, CU_EVENT_DISABLE_TIMING));
    return event;
}

static void event_free(ggml_backend_device *dev, ggml_backend_event *event) {
    ASSERT(event->device == dev);
    CHECK(cuEventDestroy(event->context));
    free(event);
}

static void event_synchronize(ggml_backend_device *dev, ggml_backend_event *event) {
    ASSERT(event->device == dev);
    CHECK(cuEventSynchronize(event->context));
}

/* ---- Back ends ---- */

typedef struct known_graph {
    const ggml_tensor *first;
    uint64_t hash;
    CUgraphExec captured;
} known_graph;

typedef struct state {
    struct card *card;
    CUstream stream;
    ggml_backend *cpu;
    struct launch *launches;
    known_graph graphs[MOST_GRAPHS];
    unsigned launched, computed, quantized_products, replays;
    size_t pinned_bytes; /* that it has uploaded */
} state;

/* Like a kernel's arguments, it stays as it is when ggml builds the next graph. */
typedef struct launch {
    struct launch *next;
    state *owner;
    ggml_tensor node, sources[GGML_MAX_SRC];
    size_t padding;
} launch;

static state *state_of(ggml_backend *backend) { return backend->context; }

static bool has_op(const ggml_tensor *node, const char *name) {
    return strcmp(ggml_op_name(node->op), name) == 0;
}

static void compute_node(void *argument) {
    launch *self = argument;
    ggml_tensor *node = &self->node, *weight = self->sources;
    for (size_t i = 0; i < self->padding; i++) ASSERT(weight->data[ggml_nbytes(weight) + i] == 0);
    self->owner->computed++;
    self->owner->quantized_products +=
        (has_op(node, "MUL_MAT") || has_op(node, "MUL_MAT_ID")) && ggml_is_quantized(weight->type);
    ggml_backend *cpu = self->owner->cpu;
    ASSERT(cpu->graph_compute(cpu, &(ggml_cgraph){.size = 1, .n_nodes = 1, .nodes = &node}) == 0);
}

static void launch_node(state *self, const ggml_tensor *node) {
    static const char *const views[] = {"NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"};
    if (ggml_is_empty(node)) return;
    for (size_t i = 0; i < sizeof views / sizeof *views; i++) {
        if (has_op(node, views[i]) || !(node->flags & GGML_TENSOR_FLAG_COMPUTE)) return;
    }
    launch *made = new_zeros(sizeof *made);
    *made = (launch){.next = self->launches, .owner = self, .node = *node};
    self->launches = made;
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        if (!node->src[i]) continue;
        made->sources[i] = *node->src[i];
        made->sources[i].buffer = NULL;
        made->node.src[i] = &made->sources[i];
    }
    const ggml_tensor *weight = node->src[0];
    if (has_op(node, "MUL_MAT") && !weight->view_src &&
        fields_of(weight->buffer)->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS)
        made->padding = padding_of(weight);
    self->launched++;
    CHECK(cuLaunchHostFunc(self->stream, compute_node, made));
}

static uint64_t hash_of(const ggml_cgraph *graph) {
    uint64_t hash = 0;
    for (int n = 0; n < graph->n_nodes; n++) {
        for (int i = -1; i < GGML_MAX_SRC; i++) {
            const ggml_tensor *tensor = i < 0 ? graph->nodes[n] : graph->nodes[n]->src[i];
            for (size_t at = 0; tensor && at < offsetof(ggml_tensor, name); at++)
                hash = hash * 1000003 + ((const uint8_t *)tensor)[at];
        }
    }
    return hash;
}

static bool waits_in(const ggml_tensor *node) {
    return has_op(node, "MUL_MAT_ID") && !ggml_is_quantized(node->src[0]->type);
}

static int graph_compute(ggml_backend *backend, ggml_cgraph *graph) {
    state *self = state_of(backend);
    ASSERT(graph->n_nodes > 0);
    set_device();
    known_graph *known = self->graphs;
    while (known->first && known->first != graph->nodes[0])
        ASSERT(++known < self->graphs + MOST_GRAPHS);
    bool captures = known->first && known->hash == hash_of(graph);
    for (int n = 0; n < graph->n_nodes; n++) captures &= !waits_in(graph->nodes[n]);
    if (!captures && known->captured) CHECK(cuGraphExecDestroy(known->captured));
    *known = (known_graph){graph->nodes[0], hash_of(graph), captures ? known->captured : NULL};
    if (!known->captured) {
        if (captures) CHECK(cuStreamBeginCapture(self->stream, CU_STREAM_CAPTURE_MODE_RELAXED));
        for (int n = 0; n < graph->n_nodes; n++) {
            if (waits_in(graph->nodes[n])) CHECK(cuStreamSynchronize(self->stream));
            launch_node(self, graph->nodes[n]);
        }
        if (!captures) return GGML_STATUS_SUCCESS;
        CUgraph captured;
        CHECK(cuStreamEndCapture(self->stream, &captured));
        CHECK(cuGraphInstantiateWithFlags(&known->captured, captured, 0));
        CHECK(cuGraphDestroy(captured));
    }
    self->replays++;
    CHECK(cuGraphLaunch(known->captured, self->stream));
    return GGML_STATUS_SUCCESS;
}

static CUstream stream_for(ggml_backend *backend, const ggml_tensor *tensor) {
    const ggml_tensor *owner = tensor->view_src ? tensor->view_src : tensor;
    ASSERT(fields_of(owner->buffer)->buft == (void *)&state_of(backend)->card->buft);
    set_device();
    return state_of(backend)->stream;
}

static void set_tensor_async(ggml_backend *backend, ggml_tensor *tensor, const void *data,
                             size_t offset, size_t size) {
    CUmemorytype type;
    if (cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (uintptr_t)data) == 0)
        state_of(backend)->pinned_bytes += size;
    CHECK(cuMemcpyHtoDAsync(address_of(tensor, offset), data, size, stream_for(backend, tensor)));
}

/* The real one takes only copies between its own buffers. */
static bool cpy_tensor_async(ggml_backend *from, ggml_backend *to, const ggml_tensor *source,
                             ggml_tensor *target) {
    ASSERT(from && to && source && target);
    return false;
}

static void get_tensor_async(ggml_backend *backend, const ggml_tensor *tensor, void *data,
                             size_t offset, size_t size) {
    CHECK(cuMemcpyDtoHAsync(data, address_of(tensor, offset), size, stream_for(backend, tensor)));
}

static void synchronize(ggml_backend *backend) {
    set_device();
    CHECK(cuStreamSynchronize(state_of(backend)->stream));
}

static void event_record(ggml_backend *backend, ggml_backend_event *event) {
    CHECK(cuEventRecord(event->context, state_of(backend)->stream));
}

static void event_wait(ggml_backend *backend, ggml_backend_event *event) {
    CHECK(cuStreamWaitEvent(state_of(backend)->stream, event->context, 0));
}

static const char *get_backend_name(ggml_backend *backend) { return state_of(backend)->card->name; }

static void free_backend(ggml_backend *backend) {
    state *self = state_of(backend);
    set_device();
    CHECK(cuStreamDestroy(self->stream));
    if (self->computed)
        fprintf(stderr, "stand-in: launched=%u computed=%u quantized_products=%u replays=%u\n",
                self->launched, self->computed, self->quantized_products, self->replays);
    if (self->pinned_bytes) fprintf(stderr, "stand-in: pinned_bytes=%zu\n", self->pinned_bytes);
    for (known_graph *each = self->graphs; each->first; each++) {
        if (each->captured) CHECK(cuGraphExecDestroy(each->captured));
    }
    for (launch *each = self->launches, *next; each; each = next) next = each->next, free(each);
    self->cpu->free(self->cpu);
    free(self);
    free(backend);
}

/* ---- Devices ---- */

static ggml_backend_device *cpu_device(void) {
    return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
}

static ggml_backend *init_backend(ggml_backend_device *dev, const char *parameters) {
    static const uint8_t guid[16] = "stand-in";
    state *self = new_zeros(sizeof *self);
    ggml_backend_device *cpu = cpu_device();
    self->card = (struct card *)dev;
    self->cpu = cpu->init_backend(cpu, parameters);
    ((ggml_backend_set_n_threads_t *)cpu->reg->get_proc_address(cpu->reg, SET_N_THREADS))(self->cpu,
                                                                                          1);
    set_device();
    CHECK(cuStreamCreate(&self->stream, CU_STREAM_NON_BLOCKING));
    ggml_backend *backend = new_zeros(sizeof *backend);
    *backend = (ggml_backend){guid,
                              get_backend_name,
                              free_backend,
                              set_tensor_async,
                              get_tensor_async,
                              .cpy_tensor_async = cpy_tensor_async,
                              .synchronize = synchronize,
                              .graph_compute = graph_compute,
                              .event_record = event_record,
                              .event_wait = event_wait,
                              .device = dev,
                              .context = self};
    return backend;
}

static const char *get_name(ggml_backend_device *dev) { return ((struct card *)dev)->name; }
static const char *get_description(ggml_backend_device *dev) { return dev ? "A stand-in" : NULL; }
static int get_type(ggml_backend_device *dev) { return dev ? GGML_BACKEND_DEVICE_TYPE_GPU : 0; }

static void get_memory(ggml_backend_device *dev, size_t *free_bytes, size_t *total_bytes) {
    (void)dev;
    set_device();
    CHECK(cuMemGetInfo(free_bytes, total_bytes));
}

static void get_props(ggml_backend_device *dev, ggml_backend_dev_props *props) {
    *props = (ggml_backend_dev_props){get_name(dev), get_description(dev), .type = get_type(dev),
                                      .async = true, .mmap_support = true};
    get_memory(dev, &props->memory_free, &props->memory_total);
}

static ggml_backend_buffer_type *get_buffer_type(ggml_backend_device *dev) {
    return (ggml_backend_buffer_type *)&((struct card *)dev)->buft;
}

/* The CPU would refuse sources that are not in host memory. */
static bool supports_op(ggml_backend_device *dev, const ggml_tensor *node) {
    ggml_tensor copy = *node, sources[GGML_MAX_SRC];
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        if (node->src[i]) sources[i] = *node->src[i], sources[i].buffer = NULL;
        if (node->src[i]) copy.src[i] = &sources[i];
    }
    dev = cpu_device();
    return dev->supports_op(dev, &copy);
}

static bool supports_buft(ggml_backend_device *dev, ggml_backend_buffer_type *buft) {
    return buft == get_buffer_type(dev);
}

static bool offload_op(ggml_backend_device *dev, const ggml_tensor *node) {
    enum { LONG_PROMPT = 16 };
    (void)dev;
    return (has_op(node, "MUL_MAT") && node->ne[1] >= LONG_PROMPT) ||
           (has_op(node, "MUL_MAT_ID") && node->ne[2] >= LONG_PROMPT);
}

static const char *get_reg_name(ggml_backend_reg *reg) { return reg ? "CUDA" : NULL; }

static size_t get_device_count(ggml_backend_reg *reg) {
    (void)reg;
    return getenv("GGML_CUDA_DEVICES") ? strtoul(getenv("GGML_CUDA_DEVICES"), NULL, 10) : 1;
}

static ggml_backend_device *get_device(ggml_backend_reg *reg, size_t index) {
    ASSERT(reg && index < MOST_DEVICES);
    return &cards[index].dev;
}

static void *get_proc_address(ggml_backend_reg *reg, const char *name) {
    (void)reg, (void)name;
    return NULL;
}

ggml_backend_reg *ggml_backend_init(void) {
    static ggml_backend_reg registry = {3,          get_reg_name,     get_device_count,
                                        get_device, get_proc_address, NULL};
    if (context) return &registry;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    set_device();
    CHECK(cuStreamCreate(&transfers, CU_STREAM_NON_BLOCKING));
    for (struct card *each = cards; each < cards + MOST_DEVICES; each++) {
        snprintf(each->name, sizeof each->name, "CUDA%d", (int)(each - cards));
        each->dev = (ggml_backend_device){get_name,
                                          get_description,
                                          get_memory,
                                          get_type,
                                          get_props,
                                          init_backend,
                                          get_buffer_type,
                                          get_host_buffer_type,
                                          .supports_op = supports_op,
                                          .supports_buft = supports_buft,
                                          .offload_op = offload_op,
                                          .event_new = event_new,
                                          .event_free = event_free,
                                          .event_synchronize = event_synchronize,
                                          .reg = &registry};
        each->buft = (ggml_backend_buffer_type_v3){get_buft_name,
                                                   alloc_buffer,
                                                   .get_alignment = get_alignment,
                                                   .get_alloc_size = get_alloc_size,
                                                   .device = &each->dev,
                                                   .context = each->name};
    }
    return &registry;
}

__attribute__((destructor)) static void release_context(void) {
    if (!context) return;
    set_device();
    CHECK(cuStreamDestroy(transfers));
    CHECK(cuDevicePrimaryCtxRelease(0));
}
