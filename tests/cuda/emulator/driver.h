/* A CUDA driver whose kernels run on the CPU. A call that breaks one of the driver's rules ends the
 * process with a report. docs/cuda.md lists the settings. */
#ifndef PM_TESTS_CUDA_EMULATOR_DRIVER_H
#define PM_TESTS_CUDA_EMULATOR_DRIVER_H

#include "interface.h"
#include "machine.h"

enum {
    CUDA_ERROR_INVALID_VALUE = 1,
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_NO_DEVICE = 100,
    CUDA_ERROR_INVALID_DEVICE = 101,
    CUDA_ERROR_INVALID_IMAGE = 200,
    CUDA_ERROR_INVALID_CONTEXT = 201,
    CUDA_ERROR_NO_BINARY_FOR_GPU = 209,
    CUDA_ERROR_NOT_FOUND = 500,
    CUDA_ERROR_NOT_READY = 600
};

/* ---- cards.c ---- */

typedef struct card {
    unsigned architecture, multiprocessors, threads_per_multiprocessor;
    unsigned shared_per_multiprocessor, shared_per_block;
    unsigned clock_kilohertz, memory_kilohertz, bus_bits;
} card;

/* NULL if there is no such device. */
const card *card_at(int device);
uint64_t card_memory(void);
unsigned longest_grid(void);

/* ---- contexts.c ---- */

typedef enum object_kind {
    OBJECT_CONTEXT,
    OBJECT_MEMORY,
    OBJECT_PINNED_MEMORY,
    OBJECT_MODULE,
    OBJECT_STREAM,
    OBJECT_EVENT,
    OBJECT_GRAPH,
    OBJECT_RUNNABLE_GRAPH,
    OBJECT_KINDS
} object_kind;

/* The first member of all that has a handle. None is ever freed, so no handle comes twice. */
typedef struct object {
    object_kind kind;
    struct context *owner;
    struct object *next;
} object;

typedef struct context {
    object head;
    int device, error; /* which is sticky */
    unsigned references;
    struct stream *default_stream;
} context;

extern object *living_objects[OBJECT_KINDS];
// NOLINTBEGIN(bugprone-macro-parentheses): A declaration takes none.
#define EACH(type, name, kind)                                                                     \
    for (type *name = (type *)living_objects[kind]; name; name = (type *)name->head.next)
// NOLINTEND(bugprone-macro-parentheses)

context *current_context(void);
void *object_new(object_kind kind, size_t size);
/* These two take a handle, which must be of a living object of that kind. The second also asks that
 * it belongs to the current context. */
void *object_in_any_context(const void *handle, object_kind kind);
void *object_at(const void *handle, object_kind kind);
void object_end(void *self);

/* Each of the driver's functions starts with one of these, and holds its lock until it returns.
 * ENTER and ENTER_CONTEXT return an injected error. After ENTER_TO_FINISH, which is for functions
 * that undo something, there is only a sticky error, which the function returns in the end. */
typedef enum entry { ENTRY_PLAIN, ENTRY_CONTEXT, ENTRY_FINISH, ENTRY_INFALLIBLE } entry;
int driver_enter(const char *function, entry kind);
void driver_leave(const int *result);
#define ENTER_AS(kind)                                                                             \
    __attribute__((cleanup(driver_leave), unused)) const int entered = driver_enter(__func__, kind)
#define ENTER()                                                                                    \
    ENTER_AS(ENTRY_PLAIN);                                                                         \
    if (entered) return entered
#define ENTER_CONTEXT()                                                                            \
    ENTER_AS(ENTRY_CONTEXT);                                                                       \
    if (entered) return entered
#define ENTER_TO_FINISH() ENTER_AS(ENTRY_FINISH)

extern const char *driver_function;
#define RULE(condition, format, ...)                                                               \
    REQUIRE(condition, "%s: " format, driver_function, ##__VA_ARGS__)

/* ---- streams.c ---- */

typedef struct stream stream;

typedef struct operation {
    enum { DO_LAUNCH, DO_COPY, DO_FILL, DO_RECORD, DO_WAIT, DO_CALL } kind;
    launch *work;          /* malloc'd */
    void *module;          /* of the launch */
    void *target, *staged; /* The second is a malloc'd source. */
    const void *source;
    size_t bytes;
    unsigned char value;
    void (*function)(void *); /* of the host, which gets `target` */
    struct event *event;
    stream *other;
    uint64_t position; /* in the other stream */
    /* In a graph, how many nodes back those lie that it depends on, or 0. The first is the last of
     * its own stream, unless that is the node before it, which is the second. */
    size_t edges[2];
} operation;

stream *stream_at(stream *handle);
bool stream_is_capturing(const stream *self);
void stream_add(stream *self, operation added);
void stream_finish(stream *self);
void finish_all_streams(void);
/* For a call that would spoil another stream's capture, unless the thread's mode allows it. */
void check_capture_mode(void);

/* ---- modules.c ---- */

void launch_run(const operation *queued);

#endif
