/* ggml's table for a back end. Graphs have finished when they return, so that every failure of the
 * device can be returned with them. */
#include "device.h"

static const char *get_name(gg_backend *theirs) { return ((stream *)theirs)->device->name; }

static void free_stream(gg_backend *theirs) {
    stream *self = (stream *)theirs;
    pm_recording_release(self->recording);
    if (device_enter(self->device)) device_leave_for_good(self->device);
    free(self);
}

static int compute(gg_backend *theirs, gg_graph *graph) {
    stream *self = (stream *)theirs;
    pm_error error;
    pm_status status = self->device->kind->compute(self, graph, &error);
    if (status == PM_OK) return GG_SUCCESS;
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
    /* llama.cpp puts weights in the listed device's buffers, and results in those of the back end's
     * device. For the twin those are ggml's CPU buffers, so no result has to be copied. */
    *self = (stream){.theirs = {.guid = guid,
                                .name = get_name,
                                .free = free_stream,
                                .compute = compute,
                                .optimize = own->kind->optimize,
                                .device = own->kind->reads_host_memory ? &own->twin : &own->theirs},
                     .device = own};
    return &self->theirs;
}

void stream_set_threads(gg_backend *theirs, int threads) { ((stream *)theirs)->threads = threads; }
