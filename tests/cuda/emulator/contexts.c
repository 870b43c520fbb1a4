/* What every call goes through: the lock, injected errors, contexts and handles. */
#include "driver.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_DEVICES = 8, MOST_PUSHED = 16 };

object *living_objects[OBJECT_KINDS];
const char *driver_function;
static object *ended_objects;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool is_started;
static context *primary[MOST_DEVICES];
static _Thread_local context *pushed[MOST_PUSHED];
static _Thread_local unsigned pushed_count;

/* ---- Handles ---- */

static const char *const kind_names[OBJECT_KINDS] = {
    "context", "allocation", "pinned allocation", "module", "stream",
    "event",   "graph",      "executable graph"};

void *object_new(object_kind kind, size_t size) {
    object *self = calloc(1, size);
    REQUIRE(self, "out of memory");
    *self = (object){kind, kind == OBJECT_CONTEXT ? NULL : current_context(), living_objects[kind]};
    return living_objects[kind] = self;
}

void *object_in_any_context(const void *handle, object_kind kind) {
    object *found = living_objects[kind];
    while (found && found != handle) found = found->next;
    RULE(found, "%p is no living %s", handle, kind_names[kind]);
    return found;
}

void *object_at(const void *handle, object_kind kind) {
    object *found = object_in_any_context(handle, kind);
    RULE(found->owner == current_context(), "the %s is of another context", kind_names[kind]);
    return found;
}

void object_end(void *self) {
    object *head = self, **link = &living_objects[head->kind];
    while (*link != head) link = &(*link)->next;
    *link = head->next;
    head->next = ended_objects;
    ended_objects = head;
}

/* Those of one context, or with NULL of all. */
static void report_leaks(const context *owner) {
    if (emulator_number("ALLOW_LEAKS", 0)) return;
    for (int kind = OBJECT_KINDS - 1; kind >= 0; kind--) {
        size_t count = 0;
        for (const object *each = living_objects[kind]; each; each = each->next)
            count += (!owner || each->owner == owner) &&
                     !(each->owner && each == (object *)each->owner->default_stream);
        if (count) fflush(NULL);
        REQUIRE(!count, "leaked %zu of the kind %s", count, kind_names[kind]);
    }
}

__attribute__((destructor)) static void check_at_exit(void) { report_leaks(NULL); }

/* ---- Entering ---- */

/* The count starts anew when the settings change, so that one process can try each call in turn. */
static int injected_error(void) {
    static uint64_t calls, counted_for;
    static char counted_function[64];
    uint64_t failing = emulator_number("FAIL_CALL", 0);
    const char *function = emulator_text("FAIL_FUNCTION", "");
    if (failing != counted_for || strcmp(function, counted_function) != 0) calls = 0;
    counted_for = failing;
    snprintf(counted_function, sizeof counted_function, "%s", function);
    if (strncmp(driver_function, function, strlen(function)) != 0 || ++calls != failing) return 0;
    int error = (int)emulator_number("FAIL_ERROR", CUDA_ERROR_OUT_OF_MEMORY);
    fprintf(stderr, "CUDA emulator: injected error %d into %s\n", error, driver_function);
    if (emulator_number("STICKY", 0) && pushed_count) current_context()->error = error;
    return error;
}

context *current_context(void) {
    RULE(pushed_count, "the thread has no current context");
    return object_in_any_context(pushed[pushed_count - 1], OBJECT_CONTEXT);
}

int driver_enter(const char *function, entry kind) {
    pthread_mutex_lock(&lock);
    driver_function = function;
    is_started = is_started || strcmp(function, "cuInit") == 0;
    RULE(is_started, "cuInit was not called");
    if (kind == ENTRY_INFALLIBLE) return 0;
    int sticky = kind == ENTRY_PLAIN ? 0 : current_context()->error;
    return sticky || kind == ENTRY_FINISH ? sticky : injected_error();
}

void driver_leave(const int *result) {
    (void)result;
    pthread_mutex_unlock(&lock);
}

EXPORT(cuInit, unsigned flags) {
    ENTER();
    RULE(flags == 0, "the flags must be 0");
    return card_at(0) ? 0 : CUDA_ERROR_NO_DEVICE;
}

EXPORT(cuDriverGetVersion, int *version) {
    *version = (int)emulator_number("DRIVER", 13000);
    return 0;
}

EXPORT(cuGetErrorString, int result, const char **text) {
    switch (result) {
    case 0: *text = "no error"; break;
    case CUDA_ERROR_OUT_OF_MEMORY: *text = "out of memory"; break;
    case CUDA_ERROR_NO_DEVICE: *text = "there is no device"; break;
    case CUDA_ERROR_INVALID_IMAGE: *text = "the image is invalid"; break;
    case CUDA_ERROR_NO_BINARY_FOR_GPU: *text = "the image is for another card"; break;
    default: *text = "an emulated error";
    }
    return 0;
}

/* ---- Contexts ---- */

static context *context_new(int device) {
    context *self = object_new(OBJECT_CONTEXT, sizeof *self);
    self->device = device;
    return self;
}

static void context_end(context *self) {
    report_leaks(self);
    if (self->default_stream) {
        stream_finish(self->default_stream);
        object_end(self->default_stream);
    }
    object_end(self);
}

static void push(context *self) {
    RULE(pushed_count < MOST_PUSHED, "contexts are pushed and never popped");
    pushed[pushed_count++] = object_in_any_context(self, OBJECT_CONTEXT);
}

EXPORT(cuDevicePrimaryCtxRetain, context **retained, int device) {
    ENTER();
    RULE(device < MOST_DEVICES && card_at(device), "there is no device %d", device);
    if (!primary[device]) primary[device] = context_new(device);
    primary[device]->references++;
    *retained = primary[device];
    return 0;
}

EXPORT(cuDevicePrimaryCtxRelease_v2, int device) {
    ENTER_AS(ENTRY_INFALLIBLE);
    RULE(device >= 0 && device < MOST_DEVICES && primary[device], "the context is not retained");
    if (--primary[device]->references) return 0;
    context_end(primary[device]);
    primary[device] = NULL;
    return 0;
}

EXPORT(cuCtxCreate_v2, context **made, unsigned flags, int device) {
    ENTER();
    (void)flags;
    RULE(card_at(device), "there is no device %d", device);
    push(*made = context_new(device));
    return 0;
}

EXPORT(cuCtxDestroy_v2, context *self) {
    ENTER_AS(ENTRY_INFALLIBLE);
    object_in_any_context(self, OBJECT_CONTEXT);
    RULE(!self->references, "the context is a primary one");
    if (pushed_count && pushed[pushed_count - 1] == self) pushed_count--;
    context_end(self);
    return 0;
}

EXPORT(cuCtxPushCurrent_v2, context *self) {
    ENTER_AS(ENTRY_INFALLIBLE);
    push(self);
    return 0;
}

EXPORT(cuCtxPopCurrent_v2, context **popped) {
    ENTER_AS(ENTRY_INFALLIBLE);
    RULE(pushed_count, "the thread has no current context");
    pushed_count--;
    if (popped) *popped = pushed[pushed_count];
    return 0;
}

EXPORT(cuCtxSetCurrent, context *self) {
    ENTER_AS(ENTRY_INFALLIBLE);
    if (pushed_count) pushed_count--;
    if (self) push(self);
    return 0;
}

EXPORT(cuCtxGetCurrent, context **found) {
    ENTER_AS(ENTRY_INFALLIBLE);
    *found = pushed_count ? pushed[pushed_count - 1] : NULL;
    return 0;
}

EXPORT(cuCtxGetDevice, int *device) {
    ENTER();
    if (!pushed_count) return CUDA_ERROR_INVALID_CONTEXT;
    *device = current_context()->device;
    return 0;
}
