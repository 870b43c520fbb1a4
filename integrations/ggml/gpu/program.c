#include "program.h"

#include "attention.h"
#include "common/fallback.h"
#include "fusion.h"

typedef struct launch launch;

/* All of a graph that its recording depends on. */
typedef struct cache_key {
    void *bytes;
    size_t size;
} cache_key;

struct program {
    program *next;
    uint64_t uid;   /* of the graph that ran it last */
    int first, end; /* its nodes in that graph */
    cache_key cache_key;
    pm_recording *recording;
    launch *launches;
    uint64_t scratch_bytes; /* an estimate of what the recording holds on the device */
    bool is_single_use;
};

struct launch {
    const gpu *gpu;
    VkPipeline pipeline;
    any_arguments arguments;
    uint32_t grid[3];
    bool ends_wave;
};

enum { MAX_RANGES = 64 };

typedef struct footprint {
    range reads[MAX_RANGES], writes[MAX_RANGES];
    size_t read_count, write_count;
} footprint;

typedef struct builder {
    program *program;
    recorder recorder;
    launch *next_launch;

    /* The open wave. */
    footprint touched;
    product products[MAX_CONCURRENT];
    size_t product_count;
    launch *first_launch;
    char name[48];
    double seconds;
} builder;

static void write_wave(void *first, void *command_buffer) {
    for (const launch *own = first;; own++) {
        const vulkan_functions *vk = &own->gpu->vk;
        vk->CmdBindPipeline(command_buffer, VK_PIPELINE_BIND_POINT_COMPUTE, own->pipeline);
        vk->CmdPushConstants(command_buffer, own->gpu->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                             sizeof own->arguments, &own->arguments);
        vk->CmdDispatch(command_buffer, own->grid[0], own->grid[1], own->grid[2]);
        if (own->ends_wave) break;
    }
}

static pm_status close_wave(builder *self, pm_error *error) {
    if (self->product_count > 0)
        TRY(record_products(&self->recorder, self->products, self->product_count, error));
    if (self->next_launch > self->first_launch) {
        self->next_launch[-1].ends_wave = true;
        pm_vulkan_dispatches wave = {sizeof wave, write_wave, self->first_launch, self->name,
                                     self->seconds};
        TRY(pm_vulkan_record_dispatches(self->recorder.recording, &wave, error));
    }
    self->touched.read_count = self->touched.write_count = self->product_count = 0;
    self->first_launch = self->next_launch;
    self->name[0] = '\0';
    self->seconds = 0;
    return PM_OK;
}

/* ---- What may share a wave ---- */

/* No pattern has more than a few inputs. */
static void find_footprint(const fusion *fused, footprint *found) {
    found->read_count = found->write_count = 0;
    for (size_t m = 0; m < fused->count; m++) {
        for (int i = 0; i < MAX_OP_SRC; i++) {
            const ggml_tensor *source = fused->members[m]->src[i];
            if (source && !is_inside(fused, source))
                found->reads[found->read_count++] = range_of(source);
        }
    }
    found->writes[found->write_count++] = range_of(fused->result);
    if (fused->second_result) found->writes[found->write_count++] = range_of(fused->second_result);
}

static bool any_overlap(const range *a, size_t a_count, const range *b, size_t b_count) {
    for (size_t i = 0; i < a_count; i++) {
        for (size_t j = 0; j < b_count; j++) {
            if (ranges_overlap(a[i], b[j])) return true;
        }
    }
    return false;
}

static bool can_join(const footprint *wave, const footprint *step) {
    return wave->read_count + step->read_count <= MAX_RANGES &&
           wave->write_count + step->write_count <= MAX_RANGES &&
           !any_overlap(wave->writes, wave->write_count, step->reads, step->read_count) &&
           !any_overlap(wave->writes, wave->write_count, step->writes, step->write_count) &&
           !any_overlap(wave->reads, wave->read_count, step->writes, step->write_count);
}

static pm_status join_wave(builder *self, const footprint *step, bool is_a_product,
                           pm_error *error) {
    footprint *wave = &self->touched;
    bool fits = is_a_product ? self->next_launch == self->first_launch &&
                                   self->product_count < MAX_CONCURRENT
                             : self->product_count == 0;
    if (!fits || !can_join(wave, step)) TRY(close_wave(self, error));
    for (size_t i = 0; i < step->read_count; i++) wave->reads[wave->read_count++] = step->reads[i];
    for (size_t i = 0; i < step->write_count; i++)
        wave->writes[wave->write_count++] = step->writes[i];
    return PM_OK;
}

/* ---- Steps ---- */

/* At the rates of a small GPU, as it only decides where submissions are cut. */
static double estimate_seconds(const dispatch *step, const footprint *touched) {
    const double bytes_a_second = 5e10, operations_a_second = 1e12;
    double bytes = 0;
    for (size_t i = 0; i < touched->read_count; i++)
        bytes += (double)(touched->reads[i].end - touched->reads[i].first);
    /* A cache is hardly touched by the few rows that are written to it. */
    double threads =
        (double)step->grid[0] * step->grid[1] * step->grid[2] * step->kernel.constants[THREADS];
    return step->operations / operations_a_second +
           (bytes < 1024 * threads ? bytes : 1024 * threads) / bytes_a_second;
}

static pm_status add_dispatch(builder *self, const dispatch *step, const footprint *touched,
                              pm_error *error) {
    TRY(join_wave(self, touched, false, error));
    gpu *own = self->recorder.device->gpu;
    launch *added = self->next_launch;
    *added = (launch){.gpu = own, .arguments = step->arguments};
    memcpy(added->grid, step->grid, sizeof added->grid);
    TRY(pipeline_for(own, &step->kernel, &added->pipeline, error));
    self->next_launch++;
    self->seconds += estimate_seconds(step, touched);
    size_t used = strlen(self->name);
    snprintf(self->name + used, sizeof self->name - used, "%s%s", used ? ", " : "", step->name);
    return PM_OK;
}

static pm_status add_attention(builder *self, const ggml_tensor *node, footprint *touched,
                               pm_error *error) {
    device *own = self->recorder.device;
    const capabilities *caps = &own->gpu->caps;
    bool is_split = attention_is_split(caps, node);
    if (is_split && !own->gpu->partials)
        TRY(storage_create(own, PARTIALS_BYTES, &own->gpu->partials, error));
    const char *partials = is_split ? own->gpu->partials->base : NULL;
    dispatch step = attention_dispatch(caps, node, partials);
    if (!is_split) return add_dispatch(self, &step, touched, error);

    touched->writes[0] = (range){partials, partials + PARTIALS_BYTES};
    TRY(add_dispatch(self, &step, touched, error));
    touched->reads[0] = touched->writes[0];
    touched->read_count = 1;
    touched->writes[0] = range_of(node);
    step = attention_reduce_dispatch(caps, node, partials);
    return add_dispatch(self, &step, touched, error);
}

static pm_status add_product(builder *self, const product *step, const footprint *touched,
                             pm_error *error) {
    TRY(join_wave(self, touched, true, error));
    self->products[self->product_count++] = *step;
    /* x as f16. Experts have it for each slot, in lists that may be half empty. */
    const ggml_tensor *x = step->node->src[1], *ids = step->node->src[2];
    uint64_t scratch = ids ? 4 * (uint64_t)(x->ne[0] * nelements(ids)) : ggml.nbytes(x) / 2;
    self->program->scratch_bytes = max_u64(self->program->scratch_bytes, scratch);
    return PM_OK;
}

static pm_status add_fusion(builder *self, const fusion *fused, pm_error *error) {
    device *own = self->recorder.device;
    const ggml_tensor *node = fused->main;
    footprint touched;
    find_footprint(fused, &touched);
    if (is_product(node)) return add_product(self, &fused->product, &touched, error);
    if (op_of(node) == OP_FLASH_ATTN_EXT) return add_attention(self, node, &touched, error);
    if (reads_packed(own, node)) {
        TRY(close_wave(self, error));
        return record_gather(&self->recorder, node, error);
    }
    dispatch step = op_dispatch(&own->gpu->caps, fused);
    return add_dispatch(self, &step, &touched, error);
}

static pm_status program_record(program *self, device *own, const ggml_cgraph *graph,
                                pm_error *error) {
    size_t most_launches = 1;
    for (int i = 0; i < graph->n_nodes; i++) {
        if (!has_work(graph->nodes[i])) continue;
        most_launches += op_of(graph->nodes[i]) == OP_FLASH_ATTN_EXT ? 2 : 1;
    }
    TRY(prepare_tensors(own, graph, error));
    self->launches = malloc(most_launches * sizeof *self->launches);
    if (!self->launches) return NO_MEMORY(error, "a graph's dispatches");
    TRY(pm_recording_create(own->context, &self->recording, error));
    builder build = {.program = self,
                     .recorder = {.device = own, .recording = self->recording},
                     .next_launch = self->launches,
                     .first_launch = self->launches};
    for (int i = 0; i < graph->n_nodes; i++) {
        if (!has_work(graph->nodes[i])) continue;
        fusion fused = fuse(own, graph, i);
        TRY(add_fusion(&build, &fused, error));
        i = fused.end - 1;
    }
    TRY(close_wave(&build, error));
    self->is_single_use = build.recorder.holds_copies;
    return pm_recording_prepare(self->recording, error);
}

static void program_destroy(program *self) {
    pm_recording_release(self->recording);
    free(self->launches);
    free(self->cache_key.bytes);
    free(self);
}

/* ---- The cache of programs ---- */

enum {
    MAX_PROGRAMS = 512, /* a model with ops that we decline comes in a few parts for each layer */
    MAX_SCRATCH_BYTES = 48 << 20
};

typedef struct tensor_key {
    const void *data;
    int64_t type, ne[GGML_MAX_DIMS];
    size_t nb[GGML_MAX_DIMS];
} tensor_key;

/* It has no padding, so that it can be compared as bytes. It is followed by its sources' facts. */
typedef struct node_key {
    tensor_key own;
    int32_t op, flags, uses, sources, op_params[OP_PARAM_COUNT];
} node_key;

static tensor_key key_of(const ggml_tensor *tensor) {
    tensor_key key = {.data = tensor->data, .type = tensor->type};
    memcpy(key.ne, tensor->ne, sizeof key.ne);
    memcpy(key.nb, tensor->nb, sizeof key.nb);
    return key;
}

static char *append_node(char *end, const ggml_cgraph *graph, const ggml_tensor *node) {
    node_key key = {key_of(node), node->op, node->flags, count_uses(graph, node), 0, {0}};
    memcpy(key.op_params, node->op_params, sizeof key.op_params);
    char *next = end + sizeof key;
    for (int i = 0; i < MAX_OP_SRC && !is_empty_op(node); i++) {
        if (!node->src[i]) continue;
        tensor_key source = key_of(node->src[i]);
        memcpy(next, &source, sizeof source);
        next += sizeof source;
        key.sources |= 1 << i;
    }
    memcpy(end, &key, sizeof key);
    return next;
}

static pm_status make_key(const ggml_cgraph *graph, cache_key *made, pm_error *error) {
    size_t largest_node = sizeof(node_key) + MAX_OP_SRC * sizeof(tensor_key);
    char *bytes = malloc((size_t)graph->n_nodes * largest_node + 1), *end = bytes;
    if (!bytes) return NO_MEMORY(error, "a graph's signature");
    for (int i = 0; i < graph->n_nodes; i++) end = append_node(end, graph, graph->nodes[i]);
    *made = (cache_key){bytes, (size_t)(end - bytes)};
    return PM_OK;
}

/* Takes a program out of the list. With no signature, it goes by the uid and first node. */
static program *take(gpu *self, uint64_t uid, int first, const cache_key *wanted) {
    for (program **link = &self->programs; *link; link = &(*link)->next) {
        program *entry = *link;
        bool is_same = wanted ? entry->cache_key.size == wanted->size &&
                                    memcmp(entry->cache_key.bytes, wanted->bytes, wanted->size) == 0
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
        if (kept < most && scratch + entry->scratch_bytes <= MAX_SCRATCH_BYTES &&
            !entry->is_single_use) {
            kept++;
            scratch += entry->scratch_bytes;
            link = &entry->next;
        } else {
            *link = entry->next;
            program_destroy(entry);
        }
    }
}

void programs_clear(device *own) { evict(own->gpu, 0); }

static pm_status find_by_key(device *own, const ggml_cgraph *graph, program **found,
                             pm_error *error) {
    cache_key wanted;
    TRY(make_key(graph, &wanted, error));
    *found = take(own->gpu, 0, 0, &wanted);
    program *made = *found ? NULL : calloc(1, sizeof *made);
    if (!made) {
        free(wanted.bytes);
        return *found ? PM_OK : NO_MEMORY(error, "a recorded graph");
    }
    made->cache_key = wanted;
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
    program *entry = take(own->gpu, graph->uid, first, NULL);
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
