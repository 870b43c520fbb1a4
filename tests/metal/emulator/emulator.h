/* An Objective-C runtime and a Metal framework, as far as packmul uses them. Loaded into a program
 * with LD_PRELOAD, they make the Metal back end run on the CPU. docs/metal.md lists the settings.
 */
#ifndef PM_TESTS_METAL_EMULATOR_EMULATOR_H
#define PM_TESTS_METAL_EMULATOR_EMULATOR_H

#include "abi.h"
#include "emulation.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* ---- runtime.c ---- */

typedef struct object object;

typedef struct object_class {
    const char *name;
    size_t size;
    void (*finalize)(void *self); /* or NULL */
} object_class;

/* The first member of every object. They are malloc'd, so the sanitizers see one that is released
 * too often or too seldom. */
struct object {
    const object_class *kind;
    atomic_int references;
};

/* A selector is one of these. Each method checks its receiver's class. */
typedef struct method {
    void (*function)(void);
    const char *name;
} method;
#define METHOD(function, name)                                                                     \
    { (void (*)(void))(function), name }
/* Each ends with an entry that has no name. */
extern const method device_methods[], library_methods[], queue_methods[];

void *object_new(const object_class *kind);
void *object_retain(void *self);
/* `self` may be NULL. */
void object_release(void *self);
void *object_autorelease(void *self);
/* Returns `self`, which must be of that class. */
void *object_expect(void *self, const object_class *kind);

/* Both are autoreleased. */
object *string_from(const char *text);
object *error_from(int64_t code, const char *text);
const char *string_text(object *string);

/* ---- device.c ---- */

enum { GPU_THREADS = 1024, GPU_LOCAL_BYTES = 32768 };

typedef struct buffer {
    object head;
    void *contents;
    uint64_t length;
} buffer;

extern const object_class device_class, buffer_class;

/* ---- library.c ---- */

enum { MOST_CONSTANTS = 64 };

typedef struct pipeline {
    object head;
    const emulated_kernel *kernel;
    const emulated_constant *constants;
    unsigned values[MOST_CONSTANTS];
    uint64_t most_threads, own_local_bytes;
} pipeline;

extern const object_class options_class, values_class, pipeline_class;

/* ---- threads.c ---- */

typedef struct dispatch {
    const pipeline *state;
    uintptr_t buffers[EMULATED_INDICES];
    uint64_t local_bytes[EMULATED_INDICES], grid[3], threads;
} dispatch;

/* Whether all that has no defined order runs from last to first. */
bool threads_run_backwards(void);
/* One at a time. */
void threads_run(const dispatch *work);

#endif
