/* The GPU and its buffers. By default it is an M1 Max. */
#include "emulator.h"

#include <stdlib.h>
#include <string.h>

#define BUFFER_BYTES ((uint64_t)1 << 32)

static void finalize_buffer(void *self) { free(((buffer *)self)->contents); }

const object_class device_class = {"MTLDevice", sizeof(object), NULL};
const object_class buffer_class = {"MTLBuffer", sizeof(buffer), finalize_buffer};
static const object_class architecture_class = {"MTLArchitecture", sizeof(object), NULL};
static const object_class array_class = {"NSArray", sizeof(object), NULL};

object *MTLCopyAllDevices(void);
object *MTLCopyAllDevices(void) { return object_new(&array_class); }

static uint64_t array_count(object *self) {
    object_expect(self, &array_class);
    return emulator_number("GPUS", 1);
}

static object *array_element(object *self, const method *selector, uint64_t index) {
    REQUIRE(index < array_count(self), "%s is beyond the array's end", selector->name);
    return object_autorelease(object_new(&device_class));
}

static object *name_of(object *self) {
    if (self && self->kind == &architecture_class)
        return string_from(emulator_text("ARCHITECTURE", "applegpu_g13s"));
    object_expect(self, &device_class);
    return string_from("Emulated Apple GPU");
}

static object *architecture_of(object *self) {
    object_expect(self, &device_class);
    REQUIRE(emulator_number("MACOS", 14) >= 14, "unrecognized selector architecture");
    return object_autorelease(object_new(&architecture_class));
}

static bool supports_family(object *self, const method *selector, int64_t family) {
    enum { APPLE = 1000, MAC_2 = 2002 };
    object_expect(self, &device_class);
    REQUIRE(family == MAC_2 || (family > APPLE && family < APPLE + 10), "%s got no known family",
            selector->name);
    return family == MAC_2 || family <= APPLE + (int64_t)emulator_number("FAMILY", 7);
}

static uint64_t working_set_bytes(object *self) {
    object_expect(self, &device_class);
    return 4 * BUFFER_BYTES;
}

static uint64_t buffer_bytes(object *self) {
    object_expect(self, &device_class);
    return BUFFER_BYTES;
}

static uint64_t local_bytes(object *self) {
    object_expect(self, &device_class);
    return GPU_LOCAL_BYTES;
}

/* It has its exact size, for ASan, and starts as NaNs unless it is large. */
static buffer *new_buffer(object *self, const method *selector, uint64_t length, uint64_t options) {
    enum { ALIGNMENT = 256, MOST_FILLED = 1 << 24 };
    object_expect(self, &device_class);
    REQUIRE(length > 0 && length <= BUFFER_BYTES, "%s got a length out of range", selector->name);
    REQUIRE(options == 0, "only shared, tracked buffers are emulated");
    void *contents;
    if (length > emulator_number("MEMORY", BUFFER_BYTES) ||
        posix_memalign(&contents, ALIGNMENT, length) != 0)
        return NULL;
    if (length <= MOST_FILLED) memset(contents, 0xff, length);
    buffer *made = object_new(&buffer_class);
    made->contents = contents;
    made->length = length;
    return made;
}

static void *contents_of(object *self) {
    return ((buffer *)object_expect(self, &buffer_class))->contents;
}

const method device_methods[] = {
    METHOD(array_count, "count"),
    METHOD(array_element, "objectAtIndex:"),
    METHOD(name_of, "name"),
    METHOD(architecture_of, "architecture"),
    METHOD(supports_family, "supportsFamily:"),
    METHOD(working_set_bytes, "recommendedMaxWorkingSetSize"),
    METHOD(buffer_bytes, "maxBufferLength"),
    METHOD(local_bytes, "maxThreadgroupMemoryLength"),
    METHOD(new_buffer, "newBufferWithLength:options:"),
    METHOD(contents_of, "contents"),
    {0},
};
