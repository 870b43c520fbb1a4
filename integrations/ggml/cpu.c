#include "cpu.h"

#include "common/fallback.h"
#include "common/product.h"

#ifdef _OPENMP
#include <omp.h>

/* ggml's setting for the graph that this thread computes. Elsewhere it is 0, and weights are being
 * packed. */
static _Thread_local int n_threads;

/* OpenMP gives us the same threads as ggml's own parallel regions. They spin between regions, so a
 * pool of our own would compete with them for the cores. */
static void run_on_ggmls_threads(void *unused, size_t count, void (*task)(void *, size_t),
                                 void *argument) {
    (void)unused;
#pragma omp parallel for schedule(dynamic)                                                         \
    num_threads(n_threads ? n_threads : omp_get_max_threads())
    for (size_t i = 0; i < count; i++) task(argument, i);
}
#define PARALLEL_FOR run_on_ggmls_threads
#define USE_THREADS(threads) (n_threads = (threads))
#else
#define PARALLEL_FOR NULL
#define USE_THREADS(threads) ((void)(threads))
#endif

/* A quantized matrix outside our buffers is packed anew for every graph. That lets ggml's own tests
 * reach our kernels, but would crawl with a model's weights, as behind ggml-rpc-server. */
static bool is_worth_a_copy(const ggml_tensor *weight) {
    enum { MAX_BYTES = 1 << 20 };
    return is_quantized(weight) && ggml.nbytes(weight) <= MAX_BYTES;
}

static bool can_compute(device *own, const ggml_tensor *node) {
    const ggml_tensor *weight = node->src[0];
    if (is_product(node))
        return (is_on(own, weight) || is_worth_a_copy(weight)) && product_is_supported(own, node);
    /* llama.cpp asks before it places a weight, and an embedding is better left in its mapping. */
    return op_of(node) == OP_GET_ROWS && storage_of(own, weight) && gather_is_supported(node) &&
           weight->type != GGML_TYPE_F32;
}

/* Products of what ggml already holds, such as a KV cache or mapped weights, stay with ggml. */
static bool has_kernel(device *own, const ggml_tensor *node) {
    return can_compute(own, node) && (is_on(own, node->src[0]) || !owner_of(node->src[0])->buffer);
}

/* llama.cpp turns flash attention and its other fused ops off unless they run on their layer's own
 * device. Ops that read a matrix are still declined, so that it goes on to look for a buffer type
 * that packs the matrix. */
static bool must_accept(device *own, const ggml_tensor *node) {
    return own->has_layers && !is_product(node) && op_of(node) != OP_GET_ROWS;
}

/* Only the one after a product of the same x, such as up after gate, joins it. */
static bool joins(const product *group, size_t count, const ggml_tensor *node) {
    if (count == MAX_CONCURRENT || node->src[1] != group->node->src[1]) return false;
    for (size_t i = 0; i < count; i++) {
        const ggml_tensor *other = group[i].node;
        if (other->src[2] != node->src[2] || ranges_overlap(range_of(other), range_of(node)) ||
            !is_whole_weight(other->src[0]) || !is_whole_weight(node->src[0]))
            return false;
    }
    return true;
}

/* Records the work from node `*next` up to the first that has to wait for it. */
static pm_status record_next(recorder *to, const ggml_cgraph *graph, int *next, pm_error *error) {
    product group[MAX_CONCURRENT];
    size_t count = 0;
    for (; *next < graph->n_nodes; ++*next) {
        const ggml_tensor *node = graph->nodes[*next];
        if (!has_work(node)) continue;
        if (count > 0 && !(is_product(node) && joins(group, count, node))) break;
        if (!is_product(node)) return record_gather(to, graph->nodes[(*next)++], error);
        group[count++] = (product){.node = node, .result = node};
    }
    return record_products(to, group, count, error);
}

static pm_status record_graph(stream *self, const ggml_cgraph *graph, pm_error *error) {
    device *own = self->device;
    TRY(device_check(own, error));
    if (!self->recording) TRY(pm_recording_create(own->context, &self->recording, error));
    TRY(prepare_tensors(own, graph, error));
    recorder to = {.device = own, .recording = self->recording};
    for (int next = 0; next < graph->n_nodes;) TRY(record_next(&to, graph, &next, error));
    return PM_OK;
}

/* The lock is free while it runs, so that several streams can compute at once. */
static pm_status compute(stream *self, const ggml_cgraph *graph, int *next, pm_error *error) {
    ggml_cgraph part = nodes_with_kernels(self->device, can_compute, graph, *next);
    *next += part.n_nodes;
    if (part.n_nodes == 0) return PM_OK;
    if (!device_enter(self->device)) return FAIL(error, PM_ERROR_NO_DEVICE, "it is not open");
    USE_THREADS(self->threads);
    pm_status status = record_graph(self, &part, error);
    device_leave(self->device);
    if (status == PM_OK) status = pm_recording_submit(self->recording, error);
    if (status == PM_OK) status = pm_recording_wait(self->recording, NULL, error);
    if (self->recording) pm_recording_reset(self->recording, NULL);
    USE_THREADS(0);
    return status;
}

const device_kind cpu_kind = {.parallel_for = PARALLEL_FOR,
                              .reads_host_memory = true,
                              .has_kernel = has_kernel,
                              .must_accept = must_accept,
                              .compute = compute};

/* ---- Getting a model's matrices into packed buffers ---- */

/* Without --no-repack, llama.cpp repacks weights into the "extra buffer types" of ggml's CPU
 * device. No other back end hears of that option, and ggml has no call to add such a type. So we
 * wrap two entries in the CPU back end's tables, and list our type first. */
enum { MAX_BUFFER_TYPES = 32 };

static device *packer;
static ggml_backend_buffer_type *extra_bufts[MAX_BUFFER_TYPES + 1];
static void *(*their_get_proc_address)(ggml_backend_reg *, const char *name);
static bool (*their_supports_op)(ggml_backend_device *, const ggml_tensor *);

static ggml_backend_buffer_type **get_extra_bufts(ggml_backend_device *cpu) {
    (void)cpu;
    return extra_bufts;
}

static void *get_proc_address(ggml_backend_reg *reg, const char *name) {
    return strcmp(name, GET_EXTRA_BUFTS) == 0 ? (void *)get_extra_bufts
                                              : their_get_proc_address(reg, name);
}

/* The loader tries a buffer type by putting a weight into an empty buffer of it, and asks a device
 * about a node that is in no graph. This gives that type, or NULL for any other question. */
static ggml_backend_buffer_type *buffer_type_on_trial(const ggml_tensor *node) {
    for (int i = 0;
         i < GGML_MAX_SRC && !is_empty_op(node) && !(node->flags & GGML_TENSOR_FLAG_COMPUTE); i++) {
        const ggml_backend_buffer *buffer = node->src[i] ? node->src[i]->buffer : NULL;
        if (buffer && fields_of(buffer)->size == 0) return fields_of(buffer)->buft;
    }
    return NULL;
}

static bool cpu_supports_op(ggml_backend_device *cpu, const ggml_tensor *node) {
    return buffer_type_on_trial(node) == buffer_type_of(packer)
               ? packer->kind->has_kernel(packer, node)
               : their_supports_op(cpu, node);
}

void offer_for_repacking(device *own) {
    ggml_backend_device *cpu = ggml.dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    if (packer || !cpu) return;
    packer = own;
    ggml_backend_dev_get_extra_bufts_t *get_bufts =
        (ggml_backend_dev_get_extra_bufts_t *)host_proc_address(cpu, GET_EXTRA_BUFTS);
    ggml_backend_buffer_type **bufts = get_bufts ? get_bufts(cpu) : NULL;
    extra_bufts[0] = buffer_type_of(own);
    for (size_t i = 0; bufts && bufts[i] && i + 1 < MAX_BUFFER_TYPES; i++)
        extra_bufts[i + 1] = bufts[i];
    their_get_proc_address = cpu->reg->get_proc_address;
    their_supports_op = cpu->supports_op;
    cpu->reg->get_proc_address = get_proc_address;
    cpu->supports_op = cpu_supports_op;
}

/* ---- Beside another back end's GPU ---- */

/* llama.cpp tries a GPU's host buffers before it repacks anything, so that it can send the weights
 * to that GPU for long prompts. To be tried at all, we have the GPU refuse the matrices. */
static struct {
    ggml_backend_device *device;
    bool (*supports_op)(ggml_backend_device *, const ggml_tensor *);
} gpus[MAX_CARDS];
static size_t gpu_count;

static bool gpu_supports_op(ggml_backend_device *gpu, const ggml_tensor *node) {
    ggml_backend_buffer_type *tried = buffer_type_on_trial(node);
    if (tried && ggml.buft_is_host(tried) && is_product(node) && product_is_supported(packer, node))
        return false;
    size_t index = 0;
    while (gpus[index].device != gpu) index++;
    return gpus[index].supports_op(gpu, node);
}

void prefer_to_host_buffers(void) {
    for (size_t i = 0; packer && i < ggml.dev_count() && gpu_count < MAX_CARDS; i++) {
        ggml_backend_device *dev = ggml.dev_get(i);
        if (!dev->get_host_buffer_type || dev->supports_op == gpu_supports_op) continue;
        gpus[gpu_count].device = dev;
        gpus[gpu_count++].supports_op = dev->supports_op;
        dev->supports_op = gpu_supports_op;
    }
}
