#include "wrapper.h"

#include "chain.h"
#include "common/graph_key.h"
#include "steps.h"
#include "uploads.h"
#include "weights.h"

typedef struct program program;

typedef struct wrapper {
    wrapped_backend base;
    ggml_backend_event baton;
    bool has_baton; /* whether the last work is in our stream, rather than in stock's */
    pm_buffer *workspace;

    catalog catalog;
    program *programs; /* the last used comes first */
    uint64_t epoch;    /* the card's, when they were made */
    bool has_optimized, has_computed;

    /* A piece for stock: `marker`, and then some of a graph's nodes. */
    ggml_tensor marker, **nodes;
    size_t node_capacity;
} wrapper;

/* The steps of a graph. Its first run launches them one by one. If it comes again, they are
 * captured as CUDA graphs, which later runs replay. */
struct program {
    program *next;
    uint64_t uid; /* of the graph that ran it last */
    graph_key key;
    steps steps;
    bool has_run;
    CUgraphExec *captured; /* for each step that starts a chunk */
};

/* ---- Two streams in turn ---- */

static pm_status open_stream(wrapper *self, pm_error *error) {
    pm_cuda_device handles = PM_INIT(pm_cuda_device);
    TRY(pm_cuda_get_device(self->base.card->base.context, &handles, error));
    /* Like stock, this leaves the card current. */
    CU_TRY(CtxSetCurrent(handles.context), "choose a card");
    if (!self->base.stream)
        CU_TRY(StreamCreate(&self->base.stream, CU_STREAM_NON_BLOCKING), "make a stream");
    if (!self->baton.context)
        CU_TRY(EventCreate((CUevent *)&self->baton.context, CU_EVENT_DISABLE_TIMING),
               "make an event");
    return PM_OK;
}

/* Has what follows in one of the streams wait for all that is in the other. Waiting for a captured
 * event also draws stock's stream into our capture. */
static pm_status turn_to(wrapper *self, bool ours, pm_error *error) {
    if (self->has_baton == ours) return PM_OK;
    if (ours) {
        self->base.stock->event_record(self->base.stock, &self->baton);
        CU_TRY(StreamWaitEvent(self->base.stream, self->baton.context, 0), "order two streams");
    } else {
        CU_TRY(EventRecord(self->baton.context, self->base.stream), "order two streams");
        self->base.stock->event_wait(self->base.stock, &self->baton);
    }
    self->has_baton = ours;
    return PM_OK;
}

/* Stock captures a graph that it gets twice with no change, and would abort within our capture. So
 * our pieces start with a node that does nothing and is never the same. One that may wait is
 * outside our captures, and goes as it is, so that stock captures it if it can. */
static pm_status run_piece(wrapper *self, const ggml_cgraph *graph, const step *piece,
                           pm_error *error) {
    ggml_cgraph part = *graph;
    part.uid = 0;
    part.nodes += piece->first;
    part.n_nodes = piece->end - piece->first;
    if (!piece->may_wait) {
        self->marker.view_offs++;
        self->nodes[piece->first] = &self->marker;
        part.nodes = self->nodes + piece->first;
        part.n_nodes++;
    }
    TRY(turn_to(self, false, error));
    int status = self->base.stock->graph_compute(self->base.stock, &part);
    if (status == GGML_STATUS_SUCCESS) return PM_OK;
    return FAIL(error,
                status == GGML_STATUS_ALLOC_FAILED ? PM_ERROR_DEVICE_MEMORY : PM_ERROR_DRIVER,
                "llama.cpp's CUDA back end failed with status %d", status);
}

static pm_status run_steps(wrapper *self, const ggml_cgraph *graph, const step *first,
                           const step *end, pm_error *error) {
    pm_span workspace = {.buffer = self->workspace};
    for (const step *each = first; each < end; each++) {
        if (!each->prepared) {
            TRY(run_piece(self, graph, each, error));
            continue;
        }
        TRY(turn_to(self, true, error));
        TRY(pm_prepared_enqueue(each->prepared, each->spans, each->span_count, &workspace,
                                self->base.stream, error));
    }
    return PM_OK;
}

/* The nodes lie one place further on, which leaves room for the marker before each piece. */
static pm_status copy_nodes(wrapper *self, const ggml_cgraph *graph, pm_error *error) {
    size_t count = (size_t)graph->n_nodes;
    if (count + 1 > self->node_capacity) {
        ggml_tensor **nodes = realloc((void *)self->nodes, (count + 1) * sizeof(ggml_tensor *));
        if (!nodes) return NO_MEMORY(error, "a graph's nodes");
        self->nodes = nodes;
        self->node_capacity = count + 1;
    }
    memcpy((void *)(self->nodes + 1), (void *)graph->nodes, count * sizeof(ggml_tensor *));
    return PM_OK;
}

/* ---- Capturing ---- */

/* The card starts on the first chunk while the host captures or launches the next. */
static const step *end_of_chunk(const step *first, const step *end) {
    enum { CHUNK_NODES = 512 };
    const step *each = first + 1;
    while (each < end && !each->may_wait && each->first - first->first < CHUNK_NODES) each++;
    return each;
}

static pm_status capture(wrapper *self, const ggml_cgraph *graph, const step *first,
                         const step *end, CUgraphExec *runnable, pm_error *error) {
    CU_TRY(StreamBeginCapture(self->base.stream, CU_STREAM_CAPTURE_MODE_RELAXED),
           "capture a graph");
    pm_status status = run_steps(self, graph, first, end, error);
    pm_error later;
    pm_status joined = turn_to(self, true, status == PM_OK ? error : &later);
    CUgraph captured = NULL;
    int result = cu.StreamEndCapture(self->base.stream, &captured);
    if (status == PM_OK) status = joined;
    if (status == PM_OK) status = driver_status(result, "capture a graph", error);
    if (status == PM_OK) status = reduce_to_chain(captured, error);
    if (status == PM_OK)
        status = driver_status(cu.GraphInstantiateWithFlags(runnable, captured, 0), "build a graph",
                               error);
    if (captured) cu.GraphDestroy(captured);
    return status;
}

static pm_status run_program(wrapper *self, program *own, const ggml_cgraph *graph,
                             pm_error *error) {
    const step *all = own->steps.list, *end = all + own->steps.count;
    TRY(open_stream(self, error));
    TRY(copy_nodes(self, graph, error));
    bool replays = own->has_run && !getenv("GGML_CUDA_DISABLE_GRAPHS");
    own->has_run = true;
    if (!replays) return run_steps(self, graph, all, end, error);
    for (const step *first = all, *next; first < end; first = next) {
        next = first->may_wait ? first + 1 : end_of_chunk(first, end);
        if (first->may_wait) {
            TRY(run_piece(self, graph, first, error));
            continue;
        }
        CUgraphExec *runnable = &own->captured[first - all];
        TRY(turn_to(self, true, error));
        if (!*runnable) TRY(capture(self, graph, first, next, runnable, error));
        CU_TRY(GraphLaunch(*runnable, self->base.stream), "launch a graph");
    }
    return PM_OK;
}

/* ---- The cache of programs ---- */

/* The driver keeps a graph until its last launch has ended. */
static void forget_captures(program *self) {
    for (size_t i = 0; self->captured && i < self->steps.count; i++) {
        if (self->captured[i]) cu.GraphExecDestroy(self->captured[i]);
        self->captured[i] = NULL;
    }
}

static void program_destroy(program *self) {
    forget_captures(self);
    steps_free(&self->steps);
    free((void *)self->captured);
    free(self->key.bytes);
    free(self);
}

/* Keeps the last used, as far as their keys fit. A key's size stands for that of its CUDA graphs.
 */
static void evict(wrapper *self, size_t room) {
    program **link = &self->programs;
    for (; *link && (*link)->key.size <= room; link = &(*link)->next) room -= (*link)->key.size;
    for (program *dropped; (dropped = *link);) {
        *link = dropped->next;
        program_destroy(dropped);
    }
}

static void forget_programs(wrapper *self) {
    if (self->base.stream) cu.StreamSynchronize(self->base.stream);
    evict(self, 0);
    catalog_forget_products(&self->catalog);
    self->epoch = self->base.card->epoch;
}

/* Captured graphs hold the addresses of our workspace and of stock's. */
static pm_status make_room(wrapper *self, uint64_t bytes, pm_error *error) {
    enum { GRAIN = 4 << 20 };
    bool grows = bytes > pm_buffer_size(self->workspace);
    for (program *each = self->programs; each && (grows || self->base.card->has_legacy_pool);
         each = each->next)
        forget_captures(each);
    if (!grows) return PM_OK;
    if (self->base.stream) CU_TRY(StreamSynchronize(self->base.stream), "finish a graph");
    pm_buffer_release(self->workspace);
    return pm_buffer_create(self->base.card->base.context, divide_up(bytes, GRAIN) * GRAIN,
                            &self->workspace, error);
}

static bool is_out_of_memory(pm_status status) {
    return status == PM_ERROR_HOST_MEMORY || status == PM_ERROR_DEVICE_MEMORY;
}

static bool multiplies_by_a_models_weight(const ggml_cgraph *graph) {
    for (int i = 0; i < graph->n_nodes; i++) {
        const ggml_tensor *node = graph->nodes[i];
        if (is_product(node) && strstr(node->src[0]->name, ".weight")) return true;
    }
    return false;
}

/* An RPC worker, and a device of a tensor split, see no graph before they compute one. That first
 * graph is llama.cpp's warm-up, so it is their chance to compile while the model loads. */
static pm_status create_steps(wrapper *self, const ggml_cgraph *graph, steps *made,
                              pm_error *error) {
    enum { USUAL_BATCH = 512 };
    const struct stand_in *known = self->catalog.stand_ins;
    TRY(steps_create(self->base.card, &self->catalog, graph, made, error));
    bool has_new_shapes = self->catalog.stand_ins != known;
    /* A failure concerns only later graphs, and they report it if they come. */
    pm_error ignored;
    if (!self->has_optimized && has_new_shapes && multiplies_by_a_models_weight(graph))
        compile_ahead(self->base.card, &self->catalog, graph, USUAL_BATCH, &ignored);
    return PM_OK;
}

/* The program has its key, and must be destroyed after a failure. */
static pm_status program_build(wrapper *self, program *own, const ggml_cgraph *graph,
                               pm_error *error) {
    enum { MOST_PREPARED = 2048, KEY_BYTES = 8 << 20 };
    TRY(open_stream(self, error));
    TRY(prepare_weights(&self->base, graph, error));
    bool is_full = self->catalog.entry_count > MOST_PREPARED;
    if (is_full || self->epoch != self->base.card->epoch) forget_programs(self);
    if (is_full) catalog_clear(&self->catalog);
    evict(self, KEY_BYTES);
    pm_status status = create_steps(self, graph, &own->steps, error);
    if (status != PM_OK && !is_out_of_memory(status) && !self->base.card->has_given_up) {
        steps_free(&own->steps);
        card_give_up(self->base.card, error);
        return program_build(self, own, graph, error);
    }
    TRY(status);
    own->captured = (CUgraphExec *)calloc(own->steps.count + 1, sizeof(CUgraphExec));
    if (!own->captured) return NO_MEMORY(error, "a graph's steps");
    return make_room(self, own->steps.workspace_bytes, error);
}

/* Takes a program out of the list, by the graph's uid or else by its key. */
static program *take_program(wrapper *self, uint64_t uid, const graph_key *key) {
    for (program **link = &self->programs; *link; link = &(*link)->next) {
        program *each = *link;
        if (key ? !is_same_key(&each->key, key) : uid == 0 || each->uid != uid) continue;
        *link = each->next;
        return each;
    }
    return NULL;
}

static pm_status find_by_key(wrapper *self, const ggml_cgraph *graph, program **found,
                             pm_error *error) {
    graph_key key;
    TRY(make_key(graph, &key, error));
    *found = take_program(self, 0, &key);
    if (*found) {
        free(key.bytes);
        return PM_OK;
    }
    *found = calloc(1, sizeof **found);
    if (!*found) {
        free(key.bytes);
        return NO_MEMORY(error, "a graph's steps");
    }
    (*found)->key = key;
    pm_status status = program_build(self, *found, graph, error);
    if (status != PM_OK) program_destroy(*found);
    return status;
}

/* ---- ggml_backend_i ---- */

static void report_once(card *own) {
    if (atomic_exchange(&own->base.has_reported, true)) return;
    fprintf(stderr,
            "packmul: %s (%s) takes over the products of %zu weights from llama.cpp's CUDA back "
            "end\n",
            own->base.name, own->dev->get_description(own->dev), own->base.packed_count);
}

static pm_status compute(wrapper *self, const ggml_cgraph *graph, bool *is_ours, pm_error *error) {
    TRY(device_check(&self->base.card->base, error));
    if (self->epoch != self->base.card->epoch) forget_programs(self);
    program *found = take_program(self, graph->uid, NULL);
    if (!found) TRY(find_by_key(self, graph, &found, error));
    found->uid = graph->uid;
    found->next = self->programs;
    self->programs = found;
    *is_ours = found->steps.our_count > 0;
    if (!*is_ours) return PM_OK;
    report_once(self->base.card);
    pm_status status = run_program(self, found, graph, error);
    /* Whoever waits for stock's stream then waits for ours too. */
    pm_error later;
    pm_status joined = turn_to(self, false, status == PM_OK ? error : &later);
    return status == PM_OK ? joined : status;
}

/* A graph with nothing for us goes to stock whole, and is just as fast as without us. */
static int graph_compute(ggml_backend *backend, ggml_cgraph *graph) {
    wrapper *self = (wrapper *)backend;
    pm_status status = PM_OK;
    pm_error error;
    bool is_ours = false;
    self->has_computed = true;
    if (graph->n_nodes == 0) return GGML_STATUS_SUCCESS;
    if (card_enter(self->base.card)) {
        status = compute(self, graph, &is_ours, &error);
        device_leave(&self->base.card->base);
    }
    if (status == PM_OK)
        return is_ours ? GGML_STATUS_SUCCESS
                       : self->base.stock->graph_compute(self->base.stock, graph);
    device_log_error(&self->base.card->base, &error);
    return is_out_of_memory(status) ? GGML_STATUS_ALLOC_FAILED : GGML_STATUS_FAILED;
}

/* Before a context of llama.cpp computes anything, it reserves memory for its largest graph. That
 * is our chance to compile while the model loads. */
static void graph_optimize(ggml_backend *backend, ggml_cgraph *graph, void *parameters) {
    wrapper *self = (wrapper *)backend;
    self->has_optimized = true;
    if (card_enter(self->base.card)) {
        optimize_for_steps(self->base.card, graph);
        pm_error error;
        pm_status status = self->has_computed
                               ? PM_OK
                               : compile_ahead(self->base.card, &self->catalog, graph, 0, &error);
        if (status != PM_OK && !is_out_of_memory(status)) card_give_up(self->base.card, &error);
        device_leave(&self->base.card->base);
    }
    if (self->base.stock->graph_optimize)
        self->base.stock->graph_optimize(self->base.stock, graph, parameters);
}

static const char *get_name(ggml_backend *backend) {
    return ((wrapper *)backend)->base.card->base.name;
}

/* The lock also keeps stock from destroying its cuBLAS handle while another thread captures. */
static void free_backend(ggml_backend *backend) {
    wrapper *self = (wrapper *)backend;
    card *own = self->base.card;
    pthread_mutex_lock(&own->base.lock);
    wrapped_backend **link = &own->backends;
    while (*link != &self->base) link = &(*link)->next;
    *link = self->base.next;
    forget_programs(self);
    catalog_clear(&self->catalog);
    pm_buffer_release(self->workspace);
    uploads_close(&self->base);
    self->base.stock->free(self->base.stock);
    if (self->base.stream) cu.StreamDestroy(self->base.stream);
    if (self->baton.context) cu.EventDestroy(self->baton.context);
    device_leave_for_good(&own->base);
    free((void *)self->nodes);
    free(self);
}

ggml_backend *wrap_backend(card *own, ggml_backend *stock) {
    wrapper *self = malloc(sizeof *self);
    if (!self) {
        stock->free(stock);
        return NULL;
    }
    *self = (wrapper){.base = {.backend = *stock, .stock = stock, .card = own},
                      .baton.device = own->dev};
    self->base.backend.get_name = get_name;
    self->base.backend.free = free_backend;
    self->base.backend.graph_compute = graph_compute;
    self->base.backend.graph_optimize = graph_optimize;
    wrap_transfers(&self->base.backend);
    pthread_mutex_lock(&own->base.lock);
    own->base.users++;
    self->base.next = own->backends;
    own->backends = &self->base;
    device_leave(&own->base);
    return &self->base.backend;
}
