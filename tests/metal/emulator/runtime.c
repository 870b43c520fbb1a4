/* The Objective-C runtime, and Foundation's strings and errors. */
#include "emulator.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *object_new(const object_class *kind) {
    object *self = calloc(1, kind->size);
    REQUIRE(self, "out of memory");
    self->kind = kind;
    self->references = 1;
    return self;
}

void *object_retain(void *self) {
    REQUIRE(self, "retain was sent to nil");
    ((object *)self)->references++;
    return self;
}

void object_release(void *self) {
    object *head = self;
    if (!head || --head->references > 0) return;
    if (head->kind->finalize) head->kind->finalize(self);
    free(self);
}

/* Any method may autorelease, so every message needs a pool. */
enum { POOL_ROOM = 256 };
static _Thread_local void *pooled[POOL_ROOM];
static _Thread_local size_t pooled_count;

void *object_expect(void *self, const object_class *kind) {
    REQUIRE(pooled_count, "a message went to %s with no autorelease pool in place", kind->name);
    REQUIRE(self && ((object *)self)->kind == kind, "expected %s, and got %s", kind->name,
            self ? ((object *)self)->kind->name : "nil");
    return self;
}

void *object_autorelease(void *self) {
    REQUIRE(pooled_count && pooled_count < POOL_ROOM, "there is no pool, or it is never drained");
    return pooled[pooled_count++] = self;
}

void *objc_autoreleasePoolPush(void);
void *objc_autoreleasePoolPush(void) {
    REQUIRE(pooled_count < POOL_ROOM, "pools are pushed and never popped");
    pooled[pooled_count] = NULL;
    return &pooled[pooled_count++];
}

void objc_autoreleasePoolPop(void *pool);
void objc_autoreleasePoolPop(void *pool) {
    while (&pooled[pooled_count] > (void **)pool) object_release(pooled[--pooled_count]);
}

/* ---- Strings and errors --------------------------------------------------------------------- */

typedef struct message {
    object head;
    char *text;
    int64_t code;
} message;

static void finalize_message(void *self) { free(((message *)self)->text); }

static const object_class string_class = {"NSString", sizeof(message), finalize_message};
static const object_class error_class = {"NSError", sizeof(message), finalize_message};

static object *message_from(const object_class *kind, int64_t code, const char *text) {
    message *self = object_new(kind);
    self->text = strdup(text);
    self->code = code;
    return object_autorelease(self);
}

object *string_from(const char *text) { return message_from(&string_class, 0, text); }
object *error_from(int64_t code, const char *text) {
    return message_from(&error_class, code, text);
}

const char *string_text(object *string) {
    return ((message *)object_expect(string, &string_class))->text;
}

static object *string_with(const object_class *kind, const method *selector, const char *text,
                           uint64_t encoding) {
    REQUIRE(kind == &string_class && encoding == 4, "%s takes UTF-8", selector->name);
    return string_from(text);
}

static object *error_description(object *self) {
    return string_from(((message *)object_expect(self, &error_class))->text);
}

static int64_t error_code(object *self) {
    return ((message *)object_expect(self, &error_class))->code;
}

/* ---- Classes and selectors ------------------------------------------------------------------ */

static const object_class process_class = {"NSProcessInfo", sizeof(object), NULL};

static object *process_info(const object_class *kind) {
    REQUIRE(kind == &process_class, "processInfo was sent to %s", kind->name);
    return object_autorelease(object_new(kind));
}

typedef struct system_version {
    int64_t major, minor, patch;
} system_version;

static bool system_is_at_least(object *self, const method *selector, system_version version) {
    object_expect(self, &process_class);
    REQUIRE(version.minor == 0 && version.patch == 0, "%s got a strange version", selector->name);
    return (int64_t)emulator_number("MACOS", 14) >= version.major;
}

static object *system_name(object *self) {
    object_expect(self, &process_class);
    char name[64];
    snprintf(name, sizeof name, "Version %s.0 (emulated)", emulator_text("MACOS", "14"));
    return string_from(name);
}

static object *class_new(const object_class *kind) {
    REQUIRE(kind == &options_class || kind == &values_class, "new was sent to %s", kind->name);
    return object_new(kind);
}

static const method own_methods[] = {
    METHOD(object_retain, "retain"),
    METHOD(object_release, "release"),
    METHOD(class_new, "new"),
    METHOD(string_with, "stringWithCString:encoding:"),
    METHOD(string_text, "UTF8String"),
    METHOD(error_description, "localizedDescription"),
    METHOD(error_code, "code"),
    METHOD(process_info, "processInfo"),
    METHOD(system_is_at_least, "isOperatingSystemAtLeastVersion:"),
    METHOD(system_name, "operatingSystemVersionString"),
    {0},
};

const object_class *objc_getClass(const char *name);
const object_class *objc_getClass(const char *name) {
    const object_class *known[] = {&string_class, &process_class, &options_class, &values_class, 0};
    for (const object_class **kind = known; *kind; kind++)
        if (strcmp((*kind)->name, name) == 0) return *kind;
    emulator_fault("there is no class %s", name);
}

const method *sel_registerName(const char *name);
const method *sel_registerName(const char *name) {
    const method *lists[] = {queue_methods, own_methods, device_methods, library_methods, NULL};
    for (const method **list = lists; *list; list++)
        for (const method *each = *list; each->name; each++)
            if (strcmp(each->name, name) == 0) return each;
    emulator_fault("unrecognized selector %s", name);
}

/* Like the real one, it leaves all arguments where the caller's cast put them. A method with none
 * of its own need not declare the selector. */
__asm__(".pushsection .text\n"
        ".globl objc_msgSend\n"
        ".type objc_msgSend, @function\n"
        "objc_msgSend: jmp *(%rsi)\n"
        ".popsection");
