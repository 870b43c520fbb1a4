/* PackmulCPU: products of packed weights, in ggml's memory and on ggml's threads. */
#include "product.h"

#ifdef _OPENMP
#include <omp.h>

/* That of the graph which this thread computes. Elsewhere it is 0, and weights are being packed. */
static _Thread_local int team_size;

/* OpenMP gives this thread the team that ggml's own parallel regions use. A pool of our own would
 * fight that team, which spins between regions, for the cores. */
static void run_on_ggmls_team(void *unused, size_t count, void (*task)(void *, size_t),
                              void *argument) {
    (void)unused;
#pragma omp parallel for schedule(dynamic)                                                         \
    num_threads(team_size ? team_size : omp_get_max_threads())
    for (size_t i = 0; i < count; i++) task(argument, i);
}
#define PARALLEL_FOR run_on_ggmls_team
#define SET_TEAM_SIZE(threads) (team_size = (threads))
#else
#define PARALLEL_FOR NULL
#define SET_TEAM_SIZE(threads) ((void)(threads))
#endif

/* A quantized matrix outside our buffers is packed anew for every graph. That lets ggml's own tests
 * reach our kernels, but would crawl with a model's weights, as behind ggml-rpc-server. */
static bool is_worth_a_copy(const gg_tensor *weight) {
    enum { MOST_BYTES = 1 << 20 };
    return is_quantized(weight) && ggml.nbytes(weight) <= MOST_BYTES;
}

static bool can_compute(device *own, const gg_tensor *node) {
    const gg_tensor *weight = node->src[0];
    if (is_product(node))
        return (is_on(own, weight) || is_worth_a_copy(weight)) && product_is_supported(own, node);
    /* llama.cpp asks before it places a weight, and an embedding is better left in its mapping. */
    return op_of(node) == OP_GET_ROWS && storage_of(own, weight) && gather_is_supported(node) &&
           weight->type != GG_F32;
}

/* Products of what ggml already holds, such as a KV cache or mapped weights, stay with ggml. */
static bool has_kernel(device *own, const gg_tensor *node) {
    return can_compute(own, node) && (is_on(own, node->src[0]) || !owner_of(node->src[0])->buffer);
}

/* llama.cpp turns flash attention and its other fused ops off unless they run on their layer's own
 * device. Ops that read a matrix are still declined, so that it goes on to look for a buffer type
 * that packs the matrix. */
static bool must_accept(device *own, const gg_tensor *node) {
    return own->has_layers && !is_product(node) && op_of(node) != OP_GET_ROWS;
}

/* Only the one after a product of the same x, such as up after gate, joins it. */
static bool joins(const product *group, size_t count, const gg_tensor *node) {
    if (count == MOST_SIDE_BY_SIDE || node->src[1] != group->node->src[1]) return false;
    for (size_t i = 0; i < count; i++) {
        const gg_tensor *other = group[i].node;
        if (other->src[2] != node->src[2] || ranges_overlap(range_of(other), range_of(node)) ||
            !is_whole_weight(other->src[0]) || !is_whole_weight(node->src[0]))
            return false;
    }
    return true;
}

/* Records the work from node `*next` up to the first that has to wait for it. */
static pm_status record_next(recorder *to, const gg_graph *graph, int *next, pm_error *error) {
    product group[MOST_SIDE_BY_SIDE];
    size_t count = 0;
    for (; *next < graph->n_nodes; ++*next) {
        const gg_tensor *node = graph->nodes[*next];
        if (!has_work(node)) continue;
        if (count > 0 && !(is_product(node) && joins(group, count, node))) break;
        if (!is_product(node)) return record_gather(to, graph->nodes[(*next)++], error);
        group[count++] = (product){.node = node, .result = node};
    }
    return record_products(to, group, count, error);
}

static pm_status record_graph(stream *self, const gg_graph *graph, pm_error *error) {
    device *own = self->device;
    TRY(device_check(own, error));
    if (!self->recording) TRY(pm_recording_create(own->context, &self->recording, error));
    TRY(prepare_tensors(own, graph, error));
    recorder to = {.device = own, .recording = self->recording};
    for (int next = 0; next < graph->n_nodes;) TRY(record_next(&to, graph, &next, error));
    return PM_OK;
}

/* The lock is free while it runs, so that several streams can compute at once. */
static pm_status compute(stream *self, const gg_graph *graph, int *next, pm_error *error) {
    gg_graph part = nodes_with_kernels(self->device, can_compute, graph, *next);
    *next += part.n_nodes;
    if (part.n_nodes == 0) return PM_OK;
    if (!device_enter(self->device)) return FAIL(error, PM_ERROR_NO_DEVICE, "it is not open");
    SET_TEAM_SIZE(self->threads);
    pm_status status = record_graph(self, &part, error);
    device_leave(self->device);
    if (status == PM_OK) status = pm_recording_submit(self->recording, error);
    if (status == PM_OK) status = pm_recording_wait(self->recording, NULL, error);
    if (self->recording) pm_recording_reset(self->recording, NULL);
    SET_TEAM_SIZE(0);
    return status;
}

const device_kind cpu_kind = {.parallel_for = PARALLEL_FOR,
                              .reads_host_memory = true,
                              .has_kernel = has_kernel,
                              .must_accept = must_accept,
                              .compute = compute};
