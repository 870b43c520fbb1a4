/* Command buffers and their encoders, which check every dispatch against the kernel's parameters.
 *
 * Work runs as late as it may: when the host waits for it, or for later work of its queue. */
#include "emulator.h"

#include "core/clock.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { NEW = 0, COMMITTED = 2, COMPLETED = 4, FAILED = 5 };

typedef struct size {
    uint64_t width, height, depth;
} size;

typedef struct command {
    dispatch work;
    buffer *held[EMULATED_INDICES];
    bool follows_barrier;
} command;

typedef struct queue {
    object head;
    struct command_buffer *first, *last; /* committed, and not yet run */
} queue;

typedef struct command_buffer {
    object head;
    queue *owner;
    struct command_buffer *next;
    command *commands;
    size_t count, capacity;
    bool is_encoding;
    uint64_t status, error_code;
    double start, end;
} command_buffer;

typedef struct encoder {
    object head;
    command_buffer *target; /* NULL once it has ended */
    command next;
    bool holds_bytes[EMULATED_INDICES];
    uint64_t offsets[EMULATED_INDICES];
} encoder;

static pthread_mutex_t gpu_lock = PTHREAD_MUTEX_INITIALIZER;

static void release_command(command *self) {
    object_release((void *)self->work.state);
    for (size_t i = 0; i < EMULATED_INDICES; i++) object_release(self->held[i]);
}

static void finalize_commands(void *dying) {
    command_buffer *self = dying;
    for (size_t i = 0; i < self->count; i++) release_command(&self->commands[i]);
    free(self->commands);
    object_release(self->owner);
}

static void finalize_encoder(void *dying) {
    encoder *self = dying;
    REQUIRE(!self->target, "an encoder was released without endEncoding");
    release_command(&self->next);
}

static const object_class queue_class = {"MTLCommandQueue", sizeof(queue), NULL};
static const object_class commands_class = {"MTLCommandBuffer", sizeof(command_buffer),
                                            finalize_commands};
static const object_class encoder_class = {"MTLComputeCommandEncoder", sizeof(encoder),
                                           finalize_encoder};

static queue *new_queue(object *self) {
    object_expect(self, &device_class);
    return object_new(&queue_class);
}

static command_buffer *new_commands(queue *self) {
    /* With REFUSED_COMMANDS=N, every Nth is refused. */
    static atomic_uint asked;
    uint64_t period = emulator_number("REFUSED_COMMANDS", 0);
    if (period && ++asked % period == 0) return NULL;
    command_buffer *made = object_new(&commands_class);
    made->owner = object_retain(object_expect(self, &queue_class));
    return object_autorelease(made);
}

/* ---- Encoding ------------------------------------------------------------------------------- */

static encoder *new_encoder(command_buffer *self, const method *selector, uint64_t type) {
    object_expect(self, &commands_class);
    REQUIRE(self->status == NEW && !self->is_encoding, "%s came out of turn", selector->name);
    REQUIRE(type == 1, "only concurrent encoders are emulated");
    encoder *made = object_new(&encoder_class);
    made->target = self;
    made->next.follows_barrier = self->is_encoding = true;
    return object_autorelease(made);
}

static command *next_command(encoder *self, const method *selector, uint64_t index) {
    object_expect(self, &encoder_class);
    REQUIRE(self->target, "%s came after endEncoding", selector->name);
    REQUIRE(index < EMULATED_INDICES, "%s got an index out of range", selector->name);
    return &self->next;
}

static void set_pipeline(encoder *self, const method *selector, pipeline *state) {
    command *next = next_command(self, selector, 0);
    const pipeline *last = next->work.state;
    next->work.state = object_retain(object_expect(state, &pipeline_class));
    object_release((void *)last);
}

static void set_buffer(encoder *self, const method *selector, buffer *bound, uint64_t offset,
                       uint64_t index) {
    command *next = next_command(self, selector, index);
    object_retain(object_expect(bound, &buffer_class));
    REQUIRE(offset < bound->length && offset % 4 == 0, "%s got a bad offset", selector->name);
    object_release(next->held[index]);
    next->held[index] = bound;
    next->work.buffers[index] = (uintptr_t)bound->contents + offset;
    self->offsets[index] = offset;
    self->holds_bytes[index] = false;
}

static void set_bytes(encoder *self, const method *selector, const void *bytes, uint64_t length,
                      uint64_t index) {
    REQUIRE(length > 0 && length <= 4096, "%s takes up to 4 KiB", selector->name);
    buffer *copy = object_new(&buffer_class);
    copy->length = length;
    copy->contents = malloc(length);
    REQUIRE(copy->contents, "out of memory");
    memcpy(copy->contents, bytes, length);
    set_buffer(self, selector, copy, 0, index);
    object_release(copy);
    self->holds_bytes[index] = true;
}

static void set_local_bytes(encoder *self, const method *selector, uint64_t length,
                            uint64_t index) {
    REQUIRE(length % 16 == 0, "%s takes a multiple of 16", selector->name);
    next_command(self, selector, index)->work.local_bytes[index] = length;
}

static void add_barrier(encoder *self, const method *selector, uint64_t scope) {
    REQUIRE(scope == 1, "%s must be for buffers", selector->name);
    next_command(self, selector, 0)->follows_barrier = !emulator_number("NO_MEMORY_BARRIERS", 0);
}

static void check_parameter(const encoder *self, const char *kernel,
                            const emulated_parameter *each) {
    const command *next = &self->next;
    const buffer *bound = next->held[each->index];
    uint64_t bytes = each->is_local ? next->work.local_bytes[each->index]
                     : bound        ? bound->length - self->offsets[each->index]
                                    : 0;
    REQUIRE(bytes, "%s: nothing is bound for %s at index %u", kernel, each->name, each->index);
    bool is_copied = !each->is_local && self->holds_bytes[each->index];
    REQUIRE(is_copied ? bytes == each->bytes() : bytes >= each->bytes(),
            "%s: %s at index %u has a type of %lu bytes, and %" PRIu64 " are bound", kernel,
            each->name, each->index, each->bytes(), bytes);
}

static void check_bindings(const encoder *self) {
    const dispatch *work = &self->next.work;
    const emulated_kernel *kernel = work->state->kernel;
    uint64_t declared = 0, bound = 0, local_bytes = work->state->own_local_bytes;
    for (const emulated_parameter *each = kernel->parameters; each->name; each++, declared++)
        check_parameter(self, kernel->name, each);
    for (size_t i = 0; i < EMULATED_INDICES; i++) {
        bound += (work->buffers[i] != 0) + (work->local_bytes[i] != 0);
        local_bytes += work->local_bytes[i];
    }
    REQUIRE(bound == declared, "%s: something is bound that it has no parameter for", kernel->name);
    REQUIRE(local_bytes <= GPU_LOCAL_BYTES, "%s: too much threadgroup memory", kernel->name);
}

static void add_dispatch(encoder *self, const method *selector, size grid, size threads) {
    command *next = next_command(self, selector, 0);
    const pipeline *state = next->work.state;
    REQUIRE(state, "%s came before any pipeline", selector->name);
    check_bindings(self);
    REQUIRE(threads.height == 1 && threads.depth == 1, "threadgroups are emulated with one axis");
    REQUIRE(threads.width > 0 && threads.width <= state->most_threads,
            "%s: %" PRIu64 " threads, where its pipeline allows %" PRIu64, state->kernel->name,
            threads.width, state->most_threads);
    REQUIRE(grid.width && grid.height && grid.depth && grid.width * threads.width <= UINT32_MAX,
            "%s: the grid is empty or too large", state->kernel->name);
    memcpy(next->work.grid, &grid, sizeof grid);
    next->work.threads = threads.width;

    command_buffer *target = self->target;
    if (target->count == target->capacity) {
        target->capacity = 2 * target->capacity + 1;
        target->commands = realloc(target->commands, target->capacity * sizeof *next);
        REQUIRE(target->commands, "out of memory");
    }
    target->commands[target->count++] = *next;
    object_retain((void *)state);
    for (size_t i = 0; i < EMULATED_INDICES; i++)
        if (next->held[i]) object_retain(next->held[i]);
    next->follows_barrier = false;
}

static void end_encoding(encoder *self, const method *selector) {
    next_command(self, selector, 0);
    self->target->is_encoding = false;
    self->target = NULL;
}

/* ---- Running -------------------------------------------------------------------------------- */

static void commit(command_buffer *self) {
    object_expect(self, &commands_class);
    REQUIRE(self->status == NEW && !self->is_encoding, "commit came twice, or while encoding");
    pthread_mutex_lock(&gpu_lock);
    queue *owner = self->owner;
    *(owner->first ? &owner->last->next : &owner->first) = object_retain(self);
    owner->last = self;
    self->status = COMMITTED;
    pthread_mutex_unlock(&gpu_lock);
}

/* Between two barriers, dispatches have no order. */
static void run(command_buffer *self) {
    self->error_code = emulator_number("COMMAND_ERROR", 0);
    self->start = pm_now();
    for (size_t first = 0, end; first < self->count && !self->error_code; first = end) {
        for (end = first + 1; end < self->count && !self->commands[end].follows_barrier;) end++;
        for (size_t i = 0; i < end - first; i++)
            threads_run(&self->commands[threads_run_backwards() ? end - 1 - i : first + i].work);
    }
    self->end = pm_now();
    self->status = self->error_code ? FAILED : COMPLETED;
}

static void wait_until_completed(command_buffer *self) {
    object_expect(self, &commands_class);
    pthread_mutex_lock(&gpu_lock);
    REQUIRE(self->status != NEW, "waiting for a command buffer that was never committed");
    while (self->status == COMMITTED) {
        command_buffer *first = self->owner->first;
        self->owner->first = first->next;
        run(first);
        if (first != self) object_release(first);
        if (first == self) object_autorelease(first);
    }
    pthread_mutex_unlock(&gpu_lock);
}

static command_buffer *finished(object *self) {
    command_buffer *commands = object_expect(self, &commands_class);
    REQUIRE(commands->status >= COMPLETED, "a command buffer was asked too early how it went");
    return commands;
}

static uint64_t status_of(object *self) { return finished(self)->status; }
static double start_of(object *self) { return finished(self)->start; }
static double end_of(object *self) { return finished(self)->end; }

static object *error_of(object *self) {
    uint64_t code = finished(self)->error_code;
    return code ? error_from((int64_t)code, "Execution was aborted") : NULL;
}

const method queue_methods[] = {
    METHOD(set_buffer, "setBuffer:offset:atIndex:"),
    METHOD(set_bytes, "setBytes:length:atIndex:"),
    METHOD(add_dispatch, "dispatchThreadgroups:threadsPerThreadgroup:"),
    METHOD(set_local_bytes, "setThreadgroupMemoryLength:atIndex:"),
    METHOD(set_pipeline, "setComputePipelineState:"),
    METHOD(add_barrier, "memoryBarrierWithScope:"),
    METHOD(new_queue, "newCommandQueue"),
    METHOD(new_commands, "commandBuffer"),
    METHOD(new_encoder, "computeCommandEncoderWithDispatchType:"),
    METHOD(end_encoding, "endEncoding"),
    METHOD(commit, "commit"),
    METHOD(wait_until_completed, "waitUntilCompleted"),
    METHOD(status_of, "status"),
    METHOD(error_of, "error"),
    METHOD(start_of, "GPUStartTime"),
    METHOD(end_of, "GPUEndTime"),
    {0},
};
