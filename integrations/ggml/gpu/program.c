#include "program.h"

#include "attention.h"
#include "common/fallback.h"
#include "common/graph_key.h"
#include "fusion.h"
#include "self_check.h"
#include "support.h"

struct program {
    program *next;
    uint64_t uid;   /* of the graph that ran it last */
    int first, end; /* its nodes in that graph */
    graph_key key;
    pm_recording *recording;
    launch *launches;
    bool is_single_use;
};

/* ---- Recording ---- */

/* The library places the barriers, but cannot see into our dispatches. So we tell it which steps
 * are independent. */
typedef struct builder {
    recorder recorder;
    launch *next_launch;
    product products[MAX_CONCURRENT]; /* independent ones, which go to the library in one call */
    size_t product_count;
    accesses of_products, of_dispatches; /* since the last barrier */
} builder;

static pm_status flush_products(builder *self, pm_error *error) {
    size_t count = self->product_count;
    self->product_count = 0;
    return record_products(&self->recorder, self->products, count, error);
}

static pm_status add_product(builder *self, const product *step, const accesses *touched,
                             pm_error *error) {
    self->of_dispatches.count = 0;
    if (self->product_count == MAX_CONCURRENT) TRY(flush_products(self, error));
    if (self->product_count == 0) self->of_products.count = 0;
    if (!is_independent(&self->of_products, touched)) TRY(flush_products(self, error));
    self->products[self->product_count++] = *step;
    return PM_OK;
}

/* It takes the rates of a small GPU, since the library cuts submissions by it. */
static double estimate_seconds(const dispatch *step, const accesses *touched) {
    const double bytes_a_second = 5e10, operations_a_second = 1e12;
    double bytes = 0;
    for (size_t i = 0; i < touched->count; i++) {
        range read = touched->list[i].bytes;
        if (!touched->list[i].writes) bytes += (double)(read.end - read.first);
    }
    /* A KV cache is hardly touched by the few rows that are written to it. */
    double threads =
        (double)step->grid[0] * step->grid[1] * step->grid[2] * step->kernel.constants[THREADS];
    return step->operations / operations_a_second +
           (bytes < 1024 * threads ? bytes : 1024 * threads) / bytes_a_second;
}

static pm_status add_dispatch(builder *self, const dispatch *step, const accesses *touched,
                              pm_error *error) {
    pm_vulkan_dispatches call;
    TRY(launch_prepare(self->next_launch++, self->recorder.device->gpu, step, &call, error));
    call.name = step->name;
    call.estimated_seconds = estimate_seconds(step, touched);
    call.flags = is_independent(&self->of_dispatches, touched) ? PM_DISPATCHES_INDEPENDENT : 0;
    return pm_vulkan_record_dispatches(self->recorder.recording, &call, error);
}

static pm_status add_attention(builder *self, const ggml_tensor *node, accesses *touched,
                               pm_error *error) {
    const gpu *own = self->recorder.device->gpu;
    range partials = {own->workspace->base, own->workspace->base + own->caps.workspace_bytes};
    capabilities caps;
    if (!self_check_attention(self->recorder.device, node, &caps))
        return FAIL(error, PM_ERROR_UNSUPPORTED, "no kernel takes the node \"%s\"", node->name);
    dispatch step = attention_dispatch(&caps, node, partials.first);
    if (!attention_is_split(&caps, node)) return add_dispatch(self, &step, touched, error);
    touched->list->bytes = partials;
    TRY(add_dispatch(self, &step, touched, error));
    touched->count = 0;
    add_access(touched, range_of(node), true);
    add_access(touched, partials, false);
    if (attention_sinks(node)) add_access(touched, range_of(attention_sinks(node)), false);
    step = attention_reduce_dispatch(&caps, node, partials.first);
    return add_dispatch(self, &step, touched, error);
}

static pm_status add_fusion(builder *self, const fusion *fused, pm_error *error) {
    device *own = self->recorder.device;
    const ggml_tensor *node = fused->main;
    accesses touched;
    find_accesses(fused, &touched);
    if (is_product(node)) return add_product(self, &fused->product, &touched, error);
    TRY(flush_products(self, error));
    if (op_of(node) == OP_FLASH_ATTN_EXT) return add_attention(self, node, &touched, error);
    if (reads_packed(own, node)) {
        self->of_dispatches.count = 0;
        return record_gather(&self->recorder, node, error);
    }
    dispatch step = op_dispatch(&own->gpu->caps, fused);
    return add_dispatch(self, &step, &touched, error);
}

/* The program starts as zeros, and must be destroyed even after a failure. */
static pm_status program_record(program *self, device *own, const ggml_cgraph *graph,
                                pm_error *error) {
    size_t max_launches = 1;
    for (int i = 0; i < graph->n_nodes; i++) {
        if (!has_work(graph->nodes[i])) continue;
        max_launches += op_of(graph->nodes[i]) == OP_FLASH_ATTN_EXT ? 2 : 1;
    }
    TRY(prepare_tensors(own, graph, error));
    self->launches = malloc(max_launches * sizeof *self->launches);
    if (!self->launches) return NO_MEMORY(error, "a graph's dispatches");
    if (!own->gpu->workspace)
        TRY(storage_create(own, own->gpu->caps.workspace_bytes, &own->gpu->workspace, error));
    TRY(pm_recording_create(own->context, &self->recording, error));
    TRY(pm_recording_lend_workspace(self->recording, own->gpu->workspace->buffer, error));
    builder build = {.recorder = {.device = own, .recording = self->recording},
                     .next_launch = self->launches};
    for (int i = 0; i < graph->n_nodes; i++) {
        if (!has_work(graph->nodes[i])) continue;
        fusion fused = fuse(own, &gpu_fusions, graph, i);
        TRY(add_fusion(&build, &fused, error));
        i = fused.end - 1;
    }
    TRY(flush_products(&build, error));
    self->is_single_use = build.recorder.holds_copies;
    return pm_recording_prepare(self->recording, error);
}

static void program_destroy(program *self) {
    pm_recording_release(self->recording);
    free(self->launches);
    free(self->key.bytes);
    free(self);
}

/* ---- The cache of programs ---- */

enum {
    MAX_PROGRAMS = 512, /* a model with ops that we decline comes in a few parts for each layer */
    MAX_SCRATCH_BYTES = 48 << 20 /* that recordings hold beside the shared workspace */
};

/* Takes a program out of the list. With no signature, it goes by the uid and first node. */
static program *take_program(gpu *self, uint64_t uid, int first, const graph_key *wanted) {
    for (program **link = &self->programs; *link; link = &(*link)->next) {
        program *entry = *link;
        bool is_same = wanted ? is_same_key(&entry->key, wanted)
                              : uid != 0 && entry->uid == uid && entry->first == first;
        if (!is_same || entry->is_single_use) continue;
        *link = entry->next;
        return entry;
    }
    return NULL;
}

/* Keeps the last used, as far as they fit. */
static void evict(gpu *self, size_t most) {
    uint64_t kept = 0, scratch = 0;
    for (program **link = &self->programs; *link;) {
        program *entry = *link;
        uint64_t held = pm_recording_workspace(entry->recording);
        if (kept < most && scratch + held <= MAX_SCRATCH_BYTES && !entry->is_single_use) {
            kept++;
            scratch += held;
            link = &entry->next;
        } else {
            *link = entry->next;
            program_destroy(entry);
        }
    }
}

void programs_clear(device *own) { evict(own->gpu, 0); }

/* The queue keeps its order, and a program that has left the list has been waited for. */
pm_status programs_wait(device *own, pm_error *error) {
    const program *last = own->gpu->programs;
    return last ? pm_recording_wait(last->recording, NULL, error) : PM_OK;
}

static pm_status find_by_key(device *own, const ggml_cgraph *graph, program **found,
                             pm_error *error) {
    graph_key wanted;
    TRY(make_key(graph, &wanted, error));
    *found = take_program(own->gpu, 0, 0, &wanted);
    program *made = *found ? NULL : calloc(1, sizeof *made);
    if (!made) {
        free(wanted.bytes);
        return *found ? PM_OK : NO_MEMORY(error, "a recorded graph");
    }
    made->key = wanted;
    evict(own->gpu, MAX_PROGRAMS);
    pm_status status = program_record(made, own, graph, error);
    if (status == PM_OK) *found = made;
    if (status != PM_OK) program_destroy(made);
    return status;
}

static bool any_has_work(const ggml_cgraph *graph) {
    for (int i = 0; i < graph->n_nodes; i++) {
        if (has_work(graph->nodes[i])) return true;
    }
    return false;
}

pm_status programs_find(device *own, const ggml_cgraph *graph, int *next, pm_recording **found,
                        pm_error *error) {
    int first = *next;
    program *entry = take_program(own->gpu, graph->uid, first, NULL);
    *found = NULL;
    if (entry) {
        *next = entry->end;
    } else {
        ggml_cgraph part = nodes_with_kernels(own, op_has_kernel, graph, first);
        *next += part.n_nodes;
        if (!any_has_work(&part)) return PM_OK;
        TRY(find_by_key(own, &part, &entry, error));
    }
    entry->uid = graph->uid;
    entry->first = first;
    entry->end = *next;
    entry->next = own->gpu->programs;
    own->gpu->programs = entry;
    *found = entry->recording;
    return PM_OK;
}
