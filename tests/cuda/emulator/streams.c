/* Streams, events and graphs. Nothing runs until the host waits for it, so a missing wait shows. */
#include "driver.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { CAPTURE_GLOBAL, CAPTURE_THREAD_LOCAL, CAPTURE_RELAXED };

typedef QUEUE(operation) operations;

struct stream {
    object head;
    bool is_blocking;
    stream *origin; /* that began the capture which it is in, or NULL */
    size_t follows; /* the count of the origin's captured operations that it has waited for */
    size_t own_end; /* the count of them up to its own last one */
    operations pending, captured;
    uint64_t finished; /* the count of operations before the pending ones */
    int capture_mode;
    pthread_t capturer;
};

typedef struct event {
    object head;
    bool has_timing, is_captured;
    stream *recorded_in;
    uint64_t position; /* in that stream, or among the operations that it has captured */
    double seconds;
} event;

typedef struct graph {
    object head;
    operations nodes;
} graph;

static _Thread_local int thread_capture_mode = CAPTURE_GLOBAL;

/* ---- Operations ---- */

static operation copy_of(const operation *self) {
    operation made = *self;
    if (!self->work) return made;
    made.work = aligned_alloc(_Alignof(launch), sizeof(launch));
    REQUIRE(made.work, "out of memory");
    *made.work = *self->work;
    return made;
}

static void clear(operations *list) {
    for (size_t i = 0; i < list->count; i++) free(list->entries[i].work);
    free(list->entries);
    *list = (operations){0};
}

static uint64_t end_of(const stream *self) { return self->finished + self->pending.count; }

static void run_until(stream *self, uint64_t position);

static void perform(const operation *self) {
    struct timespec now;
    switch (self->kind) {
    case DO_LAUNCH: launch_run(self); break;
    case DO_COPY: memmove(self->target, self->source, self->bytes); break;
    case DO_FILL: memset(self->target, self->value, self->bytes); break;
    case DO_CALL: self->function(self->target); break;
    case DO_WAIT: run_until(self->other, self->position); break;
    case DO_RECORD:
        clock_gettime(CLOCK_MONOTONIC, &now);
        self->event->seconds = (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
    }
}

static void run_until(stream *self, uint64_t position) {
    while (self->finished < position) {
        operation next = self->pending.entries[0];
        QUEUE_REMOVE(self->pending, 0, 1);
        self->finished++;
        if (!self->head.owner->error) perform(&next);
        free(next.work);
        free(next.staged);
    }
}

/* ---- Streams ---- */

stream *stream_at(stream *handle) {
    enum { LEGACY = 1, PER_THREAD = 2 };
    if ((uintptr_t)handle > PER_THREAD) return object_at(handle, OBJECT_STREAM);
    RULE((uintptr_t)handle <= LEGACY, "a thread's own default stream is not emulated");
    context *owner = current_context();
    if (!owner->default_stream) owner->default_stream = object_new(OBJECT_STREAM, sizeof(stream));
    return owner->default_stream;
}

bool stream_is_capturing(const stream *self) { return self->origin; }

/* The default stream and the blocking ones wait for each other. */
static void order_with_default_stream(stream *self) {
    const stream *legacy = self->head.owner->default_stream;
    EACH (stream, each, OBJECT_STREAM) {
        if (each->head.owner != self->head.owner) continue;
        if (self == legacy ? !each->is_blocking : each != legacy || !self->is_blocking) continue;
        RULE(!each->origin, "the default stream is used while a blocking one captures");
        if (each->pending.count)
            *QUEUE_PUSH(self->pending) =
                (operation){.kind = DO_WAIT, .other = each, .position = end_of(each)};
    }
}

void stream_add(stream *self, operation added) {
    if (self->origin) {
        RULE(self->follows == self->origin->captured.count, "a graph's branches are not emulated");
        added.edges[0] =
            self->own_end && self->own_end < self->follows ? self->follows - self->own_end + 1 : 0;
        added.edges[1] = self->follows > 0;
        *QUEUE_PUSH(self->origin->captured) = added;
        self->own_end = ++self->follows;
        return;
    }
    order_with_default_stream(self);
    *QUEUE_PUSH(self->pending) = added;
    if (added.kind != DO_RECORD) return;
    added.event->is_captured = false;
    added.event->recorded_in = self;
    added.event->position = end_of(self);
}

void stream_finish(stream *self) {
    RULE(!self->origin, "the stream is capturing");
    order_with_default_stream(self);
    run_until(self, end_of(self));
}

void finish_all_streams(void) {
    EACH (stream, each, OBJECT_STREAM) {
        if (each->head.owner == current_context()) run_until(each, end_of(each));
    }
}

EXPORT(cuStreamCreate, stream **made, unsigned flags) {
    ENTER_CONTEXT();
    RULE(flags <= 1, "unknown flags");
    *made = object_new(OBJECT_STREAM, sizeof **made);
    (*made)->is_blocking = !flags;
    return 0;
}

EXPORT(cuStreamDestroy_v2, stream *self) {
    ENTER_TO_FINISH();
    stream_finish(object_at(self, OBJECT_STREAM));
    clear(&self->pending);
    object_end(self);
    return entered;
}

/* An injected error leaves nothing pending, since a real wait fails only when its work is over. */
EXPORT(cuStreamSynchronize, stream *self) {
    ENTER_AS(ENTRY_CONTEXT);
    check_capture_mode();
    stream_finish(stream_at(self));
    return entered;
}

EXPORT(cuCtxSynchronize, void) {
    ENTER_AS(ENTRY_CONTEXT);
    EACH (stream, each, OBJECT_STREAM) {
        if (each->head.owner == current_context()) stream_finish(each);
    }
    return entered;
}

EXPORT(cuLaunchHostFunc, stream *self, void (*function)(void *), void *argument) {
    ENTER_CONTEXT();
    stream_add(stream_at(self),
               (operation){.kind = DO_CALL, .function = function, .target = argument});
    return 0;
}

/* ---- Events ---- */

EXPORT(cuEventCreate, event **made, unsigned flags) {
    enum { DISABLE_TIMING = 2 };
    ENTER_CONTEXT();
    *made = object_new(OBJECT_EVENT, sizeof **made);
    (*made)->has_timing = !(flags & DISABLE_TIMING);
    return 0;
}

EXPORT(cuEventDestroy_v2, event *self) {
    ENTER_TO_FINISH();
    object_end(object_at(self, OBJECT_EVENT));
    return entered;
}

static void record(event *self, stream *queue, bool is_external) {
    object_at(self, OBJECT_EVENT);
    RULE(!is_external || queue->origin, "an external record needs a capture");
    if (!queue->origin || is_external) {
        stream_add(queue, (operation){.kind = DO_RECORD, .event = self});
        return;
    }
    self->is_captured = true;
    self->recorded_in = queue->origin;
    self->position = queue->follows;
}

EXPORT(cuEventRecord, event *self, stream *queue) {
    ENTER_CONTEXT();
    record(self, stream_at(queue), false);
    return 0;
}

EXPORT(cuEventRecordWithFlags, event *self, stream *queue, unsigned flags) {
    ENTER_CONTEXT();
    RULE(flags <= 1, "unknown flags");
    record(self, stream_at(queue), flags);
    return 0;
}

static bool has_happened(event *self) {
    object_in_any_context(self, OBJECT_EVENT);
    RULE(!self->is_captured, "the event was last recorded in a capture, and not as external");
    return !self->recorded_in || self->recorded_in->finished >= self->position;
}

EXPORT(cuEventSynchronize, event *self) {
    ENTER_AS(ENTRY_CONTEXT);
    check_capture_mode();
    if (!has_happened(self)) run_until(self->recorded_in, self->position);
    return entered;
}

EXPORT(cuStreamWaitEvent, stream *self, event *awaited, unsigned flags) {
    ENTER_CONTEXT();
    self = stream_at(self);
    RULE(!flags, "flags are not emulated");
    object_in_any_context(awaited, OBJECT_EVENT);
    stream *origin = awaited->is_captured ? awaited->recorded_in : NULL;
    RULE(!self->origin || self->origin == origin, "the event is not of the stream's capture");
    if (origin) {
        RULE(origin->origin == origin, "the event's capture has ended");
        if (!self->origin || self->follows < awaited->position) self->follows = awaited->position;
        self->origin = origin;
    } else if (!has_happened(awaited))
        stream_add(self, (operation){.kind = DO_WAIT,
                                     .other = awaited->recorded_in,
                                     .position = awaited->position});
    return 0;
}

EXPORT(cuEventElapsedTime, float *milliseconds, event *start, event *end) {
    ENTER_CONTEXT();
    if (!has_happened(start) || !has_happened(end)) return CUDA_ERROR_NOT_READY;
    RULE(start->recorded_in && end->recorded_in, "an event was never recorded");
    RULE(start->has_timing && end->has_timing, "an event has no timing");
    *milliseconds = (float)((end->seconds - start->seconds) * 1e3);
    return 0;
}

/* ---- Captures and graphs ---- */

void check_capture_mode(void) {
    if (thread_capture_mode == CAPTURE_RELAXED) return;
    EACH (stream, each, OBJECT_STREAM) {
        if (each->origin != each) continue;
        bool is_own = pthread_equal(each->capturer, pthread_self());
        RULE(is_own ? each->capture_mode == CAPTURE_RELAXED
                    : each->capture_mode != CAPTURE_GLOBAL || thread_capture_mode != CAPTURE_GLOBAL,
             "the call spoils a capture");
    }
}

EXPORT(cuThreadExchangeStreamCaptureMode, int *mode) {
    ENTER_AS(ENTRY_INFALLIBLE);
    int wanted = *mode;
    RULE(wanted >= CAPTURE_GLOBAL && wanted <= CAPTURE_RELAXED, "unknown mode");
    *mode = thread_capture_mode;
    thread_capture_mode = wanted;
    return 0;
}

EXPORT(cuStreamBeginCapture_v2, stream *self, int mode) {
    ENTER_CONTEXT();
    self = stream_at(self);
    RULE(self != current_context()->default_stream, "the default stream cannot capture");
    RULE(!self->origin, "the stream is capturing already");
    RULE(mode >= CAPTURE_GLOBAL && mode <= CAPTURE_RELAXED, "unknown mode");
    self->origin = self;
    self->follows = 0;
    self->capture_mode = mode;
    self->capturer = pthread_self();
    return 0;
}

EXPORT(cuStreamIsCapturing, stream *self, int *status) {
    ENTER_CONTEXT();
    *status = stream_is_capturing(stream_at(self));
    return 0;
}

/* The capture ends even if the call fails. */
EXPORT(cuStreamEndCapture, stream *self, graph **made) {
    ENTER_AS(ENTRY_CONTEXT);
    self = stream_at(self);
    RULE(self->origin == self, "the stream has begun no capture");
    RULE(self->follows == self->captured.count, "another stream's work is not joined");
    RULE(self->capture_mode == CAPTURE_RELAXED || pthread_equal(self->capturer, pthread_self()),
         "another thread began the capture");
    EACH (stream, each, OBJECT_STREAM) {
        if (each->origin == self) each->origin = NULL, each->own_end = 0;
    }
    *made = entered ? NULL : object_new(OBJECT_GRAPH, sizeof **made);
    if (*made)
        (*made)->nodes = self->captured;
    else
        clear(&self->captured);
    self->captured = (operations){0};
    return entered;
}

/* A test in the same process reads these. */
__attribute__((visibility("default"))) unsigned removed_edges, instantiated_branches;

EXPORT(cuGraphGetNodes, graph *self, operation **nodes, size_t *count) {
    ENTER();
    object_at(self, OBJECT_GRAPH);
    RULE(!nodes || *count == self->nodes.count, "only the whole list is emulated");
    *count = self->nodes.count;
    for (size_t i = 0; nodes && i < *count; i++) nodes[i] = &self->nodes.entries[i];
    return 0;
}

/* An edge's data is its length here, so that it must come back as it was given. */
EXPORT(cuGraphNodeGetDependencies_v2, operation *node, operation **sources,
       unsigned char (*data)[8], size_t *count) {
    ENTER();
    RULE(sources && data && *count == 2, "only room for two is emulated");
    *count = 0;
    sources[0] = sources[1] = NULL;
    for (size_t i = 0; i < 2; i++) {
        if (!node->edges[i]) continue;
        memcpy(data[*count], &node->edges[i], sizeof *data);
        sources[(*count)++] = node - node->edges[i];
    }
    return 0;
}

EXPORT(cuGraphRemoveDependencies_v2, graph *self, operation *const *sources,
       operation *const *targets, const unsigned char (*data)[8], size_t count) {
    ENTER();
    object_at(self, OBJECT_GRAPH);
    for (size_t i = 0; i < count; i++) {
        size_t *edge = &targets[i]->edges[0];
        RULE(*edge && sources[i] == targets[i] - *edge && !memcmp(data[i], edge, sizeof *data),
             "there is no such edge, or the graph's order needs it");
        *edge = 0;
        removed_edges++;
    }
    return 0;
}

EXPORT(cuGraphInstantiateWithFlags, graph **made, graph *source, unsigned long long flags) {
    ENTER_CONTEXT();
    object_at(source, OBJECT_GRAPH);
    RULE(!flags, "flags are not emulated");
    *made = object_new(OBJECT_RUNNABLE_GRAPH, sizeof **made);
    for (size_t i = 0; i < source->nodes.count; i++) {
        *QUEUE_PUSH((*made)->nodes) = copy_of(&source->nodes.entries[i]);
        instantiated_branches += source->nodes.entries[i].edges[0] > 0;
    }
    return 0;
}

EXPORT(cuGraphUpload, graph *self, stream *queue) {
    ENTER_CONTEXT();
    object_at(self, OBJECT_RUNNABLE_GRAPH);
    RULE(!stream_at(queue)->origin, "the stream is capturing");
    return 0;
}

EXPORT(cuGraphLaunch, graph *self, stream *queue) {
    ENTER_CONTEXT();
    object_at(self, OBJECT_RUNNABLE_GRAPH);
    queue = stream_at(queue);
    RULE(!queue->origin, "the stream is capturing");
    for (size_t i = 0; i < self->nodes.count; i++) {
        const operation *node = &self->nodes.entries[i];
        if (node->event) object_at(node->event, OBJECT_EVENT);
        stream_add(queue, copy_of(node));
    }
    return 0;
}

static void graph_end(graph *self) {
    clear(&self->nodes);
    object_end(self);
}

EXPORT(cuGraphDestroy, graph *self) {
    ENTER_TO_FINISH();
    graph_end(object_at(self, OBJECT_GRAPH));
    return entered;
}

EXPORT(cuGraphExecDestroy, graph *self) {
    ENTER_TO_FINISH();
    graph_end(object_at(self, OBJECT_RUNNABLE_GRAPH));
    return entered;
}
