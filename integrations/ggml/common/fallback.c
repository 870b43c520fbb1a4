#include "fallback.h"

#include "storage.h"

enum { OPERANDS = 1 + GGML_MAX_SRC, HOST_ALIGNMENT = 64 };

/* A node or one of its sources, as the CPU back end gets it. */
typedef struct operand {
    ggml_tensor tensor;
    storage *home; /* NULL if there is nothing to copy */
    range own;     /* its bytes in `home` */
    /* Those and the bytes of all operands that overlap them. Such operands share one copy, since an
     * op that works in place relies on its result being its source. */
    range shared;
    char *allocation; /* the first of them owns the copy */
} operand;

static bool is_in_host_memory(const ggml_tensor *tensor) {
    const ggml_backend_buffer *buffer = owner_of(tensor)->buffer;
    return buffer && ggml.buft_is_host(fields_of(buffer)->buft);
}

static bool can_reach(device *own, const ggml_tensor *tensor) {
    return !tensor || nelements(tensor) == 0 || storage_of(own, tensor) ||
           (own->kind->reads_host_memory && is_in_host_memory(tensor));
}

/* A node that works in place is not given a copy of a tensor in host memory. */
static bool can_reach_all(device *own, const ggml_tensor *node) {
    for (int i = 0; i < MAX_OP_SRC; i++) {
        if (!can_reach(own, node->src[i])) return false;
    }
    return can_reach(own, node);
}

ggml_cgraph nodes_with_kernels(device *own, bool (*has_kernel)(device *, const ggml_tensor *node),
                               const ggml_cgraph *graph, int first) {
    ggml_cgraph part = *graph;
    part.nodes += first;
    for (part.n_nodes = 0; first + part.n_nodes < graph->n_nodes; part.n_nodes++) {
        const ggml_tensor *node = part.nodes[part.n_nodes];
        if (has_work(node) && !(can_reach_all(own, node) && has_kernel(own, node))) break;
    }
    return part;
}

bool fallback_supports(const ggml_tensor *node) {
    ggml_backend_device *cpu = ggml.dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    return cpu && cpu->supports_op(cpu, node);
}

/* ---- Copies ---- */

static pm_status find_operand(device *own, const ggml_tensor *tensor, operand *found,
                              pm_error *error) {
    found->tensor = *tensor;
    if (nelements(tensor) == 0 || is_in_host_memory(tensor)) return PM_OK;
    found->home = storage_of(own, tensor);
    if (!found->home)
        return FAIL(error, PM_ERROR_ARGUMENT, "the tensor \"%s\" is not in a buffer of this device",
                    tensor->name);
    found->own = found->shared = range_of(tensor);
    found->tensor.buffer = NULL;
    found->tensor.view_src = NULL;
    return PM_OK;
}

static bool share_bytes(const operand *a, const operand *b) {
    return a->home && a->home == b->home && ranges_overlap(a->shared, b->shared);
}

/* A chain of overlaps has at most as many links as there are operands. */
static void join_overlaps(operand *all) {
    for (int link = 0; link < OPERANDS; link++) {
        for (operand *a = all; a < all + OPERANDS; a++) {
            for (const operand *b = all; b < all + OPERANDS; b++) {
                if (!share_bytes(a, b)) continue;
                if (b->shared.first < a->shared.first) a->shared.first = b->shared.first;
                if (b->shared.end > a->shared.end) a->shared.end = b->shared.end;
            }
        }
    }
}

/* The copy keeps the alignment of the original. */
static pm_status give_host_memory(operand *all, operand *self, pm_error *error) {
    operand *owner = all;
    while (!share_bytes(owner, self)) owner++;
    size_t lead = (uintptr_t)self->shared.first % HOST_ALIGNMENT;
    size_t size = lead + (size_t)(self->shared.end - self->shared.first);
    if (owner == self)
        self->allocation =
            aligned_alloc(HOST_ALIGNMENT, divide_up(size, HOST_ALIGNMENT) * HOST_ALIGNMENT);
    if (!owner->allocation) return NO_MEMORY(error, "a tensor's copy");
    self->tensor.data = owner->allocation + lead + (self->own.first - self->shared.first);
    return PM_OK;
}

static pm_status copy_in(device *own, const ggml_tensor *node, operand *all, pm_error *error) {
    TRY(device_check(own, error));
    TRY(find_operand(own, node, all, error));
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        if (!node->src[i]) continue;
        TRY(find_operand(own, node->src[i], &all[1 + i], error));
        all->tensor.src[i] = &all[1 + i].tensor;
    }
    join_overlaps(all);
    for (operand *each = all; each < all + OPERANDS; each++) {
        if (!each->home) continue;
        TRY(give_host_memory(all, each, error));
        /* A node that works in place may write only some of its bytes. */
        if (each != all || node->view_src)
            TRY(storage_read(each->home, each->own, each->tensor.data, error));
    }
    return PM_OK;
}

static pm_status copy_out(const ggml_tensor *node, const operand *all, pm_error *error) {
    /* No other op writes to its sources: this one keeps its moments there. */
    int written = op_of(node) == OP_OPT_STEP_ADAMW ? OPERANDS : 1;
    for (const operand *each = all; each < all + written; each++) {
        if (each->home) TRY(storage_write(each->home, each->own, each->tensor.data, 0, error));
    }
    return PM_OK;
}

/* ---- Computing ---- */

static pm_status compute_on_cpu(stream *self, ggml_tensor *node, pm_error *error) {
    if (!fallback_supports(node))
        return FAIL(error, PM_ERROR_UNSUPPORTED, "the node \"%s\", a %s, is not supported",
                    node->name, ggml.op_desc(node));
    ggml_backend_device *cpu = ggml.dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    if (!self->fallback) self->fallback = cpu->init_backend(cpu, NULL);
    if (!self->fallback) return NO_MEMORY(error, "ggml's CPU back end");
    ggml_backend_set_n_threads_t *set_threads =
        (ggml_backend_set_n_threads_t *)host_proc_address(cpu, SET_N_THREADS);
    if (set_threads && self->threads > 0) set_threads(self->fallback, self->threads);
    ggml_cgraph graph = {.size = 1, .n_nodes = 1, .nodes = &node};
    int status = self->fallback->graph_compute(self->fallback, &graph);
    if (status == GGML_STATUS_SUCCESS) return PM_OK;
    return FAIL(error, status == GGML_STATUS_ALLOC_FAILED ? PM_ERROR_HOST_MEMORY : PM_ERROR_DRIVER,
                "ggml's CPU back end failed on the node \"%s\"", node->name);
}

pm_status fallback_compute(stream *self, const ggml_tensor *node, pm_error *error) {
    device *own = self->device;
    if (!device_enter(own)) return FAIL(error, PM_ERROR_NO_DEVICE, "it is not open");
    operand all[OPERANDS] = {0};
    pm_status status = copy_in(own, node, all, error);
    if (status == PM_OK) status = compute_on_cpu(self, &all->tensor, error);
    if (status == PM_OK) status = copy_out(node, all, error);
    if (status == PM_ERROR_DEVICE_LOST) own->failure = *error;
    device_leave(own);
    for (int i = 0; i < OPERANDS; i++) free(all[i].allocation);
    return status;
}
