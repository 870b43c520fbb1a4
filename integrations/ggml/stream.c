/* ggml's table for a back end. Graphs have finished when they return, so that every failure of the
 * device can be returned with them. */
#include "device.h"

static const char *get_name(gg_backend *theirs) { return ((stream *)theirs)->device->name; }

static void free_stream(gg_backend *theirs) {
    stream *self = (stream *)theirs;
    pm_recording_release(self->recording);
    if (self->fallback) self->fallback->free(self->fallback);
    if (device_enter(self->device)) device_leave_for_good(self->device);
    free(self);
}

static pm_status compute_nodes(stream *self, const gg_graph *graph, pm_error *error) {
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

static int graph_compute(gg_backend *theirs, gg_graph *graph) {
    stream *self = (stream *)theirs;
    pm_error error;
    pm_status status = compute_nodes(self, graph, &error);
    if (status == PM_OK) {
        report_once(self->device);
        return GG_SUCCESS;
    }
    device_log_error(self->device, &error);
    bool out_of_memory = status == PM_ERROR_HOST_MEMORY || status == PM_ERROR_DEVICE_MEMORY;
    return out_of_memory ? GG_ALLOCATION_FAILED : GG_FAILED;
}

gg_backend *stream_start(gg_device *theirs, const char *parameters) {
    static const uint8_t guid[16] = {0x70, 0x61, 0x63, 0x6b, 0x6d, 0x75, 0x6c, 0x9d,
                                     0x41, 0xe7, 0x0b, 0x52, 0xc8, 0x36, 0xaf, 0x14};
    (void)parameters;
    device *own = theirs->context;
    stream *self = malloc(sizeof *self);
    if (!self || !device_enter(own)) {
        free(self);
        return NULL;
    }
    own->users++;
    device_leave(own);
    *self = (stream){.theirs = {.guid = guid,
                                .get_name = get_name,
                                .free = free_stream,
                                .graph_compute = graph_compute,
                                .graph_optimize = own->kind->optimize,
                                .device = theirs},
                     .device = own};
    return &self->theirs;
}

void stream_set_threads(gg_backend *theirs, int threads) { ((stream *)theirs)->threads = threads; }
