/* Device memory, copies and tensor maps. */
#include "driver.h"

#include <stdlib.h>
#include <string.h>

/* The rest of a larger allocation stays untouched, and so takes none of the host's memory. */
enum { ALIGNMENT = 256, MOST_POISONED_BYTES = 64 << 20 };

typedef struct allocation {
    object head;
    span place;
} allocation;

span memory_around(uintptr_t address, const void *owner) {
    if (emulator_number("HOST_MEMORY", 0)) return (span){1, UINTPTR_MAX - 1};
    span found = {0};
    EACH (allocation, each, OBJECT_MEMORY) {
        if (each->head.owner == owner && each->place.start <= address &&
            each->place.start > found.start)
            found = each->place;
    }
    return found;
}

static uint64_t free_bytes(void) {
    uint64_t used = 0;
    EACH (allocation, each, OBJECT_MEMORY) {
        if (each->head.owner->device == current_context()->device) used += each->place.bytes;
    }
    return used < card_memory() ? card_memory() - used : 0;
}

EXPORT(cuMemGetInfo_v2, size_t *available, size_t *total) {
    ENTER_CONTEXT();
    *available = free_bytes();
    *total = card_memory();
    return 0;
}

EXPORT(cuMemAlloc_v2, uint64_t *address, size_t size) {
    ENTER_CONTEXT();
    check_capture_mode();
    RULE(size, "the size is 0");
    void *memory;
    if (size > free_bytes() || posix_memalign(&memory, ALIGNMENT, size) != 0)
        return CUDA_ERROR_OUT_OF_MEMORY;
    memset(memory, POISON, size < MOST_POISONED_BYTES ? size : MOST_POISONED_BYTES);
    allocation *self = object_new(OBJECT_MEMORY, sizeof *self);
    self->place = (span){(uintptr_t)memory, size};
    *address = self->place.start;
    return 0;
}

EXPORT(cuMemFree_v2, uint64_t address) {
    ENTER_TO_FINISH();
    check_capture_mode();
    finish_all_streams();
    EACH (allocation, each, OBJECT_MEMORY) {
        if (each->place.start != address) continue;
        object_end(object_at(each, OBJECT_MEMORY));
        free((void *)address);
        return entered;
    }
    RULE(!address, "%p is no allocation", (void *)address);
    return entered;
}

EXPORT(cuMemHostAlloc, void **host, size_t size, unsigned flags) {
    ENTER_CONTEXT();
    check_capture_mode();
    RULE(size && !flags, "the size is 0, or there are flags, which are not emulated");
    if (posix_memalign(host, ALIGNMENT, size) != 0) return CUDA_ERROR_OUT_OF_MEMORY;
    allocation *self = object_new(OBJECT_PINNED_MEMORY, sizeof *self);
    self->place = (span){(uintptr_t)memset(*host, POISON, size), size};
    return 0;
}

static allocation *pinned_around(const void *host) {
    EACH (allocation, each, OBJECT_PINNED_MEMORY) {
        if (span_holds(each->place, (uintptr_t)host, 1)) return each;
    }
    return NULL;
}

EXPORT(cuMemFreeHost, void *host) {
    ENTER_TO_FINISH();
    check_capture_mode();
    finish_all_streams();
    allocation *self = pinned_around(host);
    RULE(self && self->place.start == (uintptr_t)host, "%p is no pinned allocation", host);
    object_end(self);
    free(host);
    return entered;
}

EXPORT(cuPointerGetAttribute, void *value, int attribute, uint64_t address) {
    enum { MEMORY_TYPE = 2, HOST = 1 };
    ENTER();
    RULE(attribute == MEMORY_TYPE, "only the type of the host's memory is emulated");
    if (!pinned_around((void *)address)) return CUDA_ERROR_INVALID_VALUE;
    *(unsigned *)value = HOST;
    return 0;
}

static void *device_bytes(uint64_t address, size_t size) {
    RULE(!size || span_holds(memory_around(address, current_context()), address, size),
         "%zu bytes at %p are outside the context's allocations", size, (void *)address);
    return (void *)address;
}

/* A pageable source may be reused at once, although the copy is not done. A pinned one is read only
 * when it is. */
static void upload(uint64_t target, const void *source, size_t size, stream *queue) {
    const allocation *pinned = pinned_around(source);
    void *staged = NULL;
    if (pinned) {
        RULE(span_holds(pinned->place, (uintptr_t)source, size), "it reads past pinned memory");
    } else {
        RULE(!stream_is_capturing(queue), "a graph would keep the address of pageable memory");
        staged = malloc(size + 1);
        REQUIRE(staged, "out of memory");
        source = memcpy(staged, source, size);
    }
    stream_add(queue, (operation){.kind = DO_COPY,
                                  .target = device_bytes(target, size),
                                  .source = source,
                                  .staged = staged,
                                  .bytes = size});
}

static void add_copy(void *target, uint64_t source, size_t size, stream *queue) {
    stream_add(queue, (operation){.kind = DO_COPY,
                                  .target = target,
                                  .source = device_bytes(source, size),
                                  .bytes = size});
}

EXPORT(cuMemcpyHtoDAsync_v2, uint64_t target, const void *source, size_t size, stream *queue) {
    ENTER_CONTEXT();
    upload(target, source, size, stream_at(queue));
    return 0;
}

EXPORT(cuMemcpyHtoD_v2, uint64_t target, const void *source, size_t size) {
    ENTER_CONTEXT();
    check_capture_mode();
    stream_finish(stream_at(NULL));
    upload(target, source, size, stream_at(NULL));
    return 0;
}

EXPORT(cuMemcpyDtoHAsync_v2, void *target, uint64_t source, size_t size, stream *queue) {
    ENTER_CONTEXT();
    add_copy(target, source, size, stream_at(queue));
    return 0;
}

EXPORT(cuMemcpyDtoH_v2, void *target, uint64_t source, size_t size) {
    ENTER_CONTEXT();
    check_capture_mode();
    add_copy(target, source, size, stream_at(NULL));
    stream_finish(stream_at(NULL));
    return 0;
}

EXPORT(cuMemcpyDtoDAsync_v2, uint64_t target, uint64_t source, size_t size, stream *queue) {
    ENTER_CONTEXT();
    add_copy(device_bytes(target, size), source, size, stream_at(queue));
    return 0;
}

EXPORT(cuMemsetD8Async, uint64_t target, unsigned char value, size_t size, stream *queue) {
    ENTER_CONTEXT();
    stream_add(stream_at(queue), (operation){.kind = DO_FILL,
                                             .target = device_bytes(target, size),
                                             .bytes = size,
                                             .value = value});
    return 0;
}

EXPORT(cuTensorMapEncodeTiled, void *map, unsigned type, uint32_t rank, void *address,
       const uint64_t *sizes, const uint64_t *stride_bytes, const uint32_t *box,
       const uint32_t *steps, int interleave, unsigned swizzle, unsigned promotion, int fill) {
    static const uint32_t element_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};
    ENTER_CONTEXT();
    RULE(card_at(current_context()->device)->architecture >= 90, "the card has no tensor maps");
    RULE(type < 10 && rank == 2 && steps[0] == 1 && steps[1] == 1 && !interleave && swizzle <= 3 &&
             promotion <= 3 && !fill,
         "only plain matrices with zeros around them are emulated");
    RULE((uintptr_t)map % 64 == 0, "the map is not aligned to 64 bytes");
    RULE((uintptr_t)address % 16 == 0, "the address is not aligned to 16 bytes");
    for (uint32_t i = 0; i < rank; i++) {
        RULE(sizes[i] >= 1 && sizes[i] <= 1ULL << 32, "size %u is not from 1 to 2^32", i);
        RULE(box[i] >= 1 && box[i] <= 256, "the box's size %u is not from 1 to 256", i);
    }
    uint32_t swizzle_bytes = swizzle ? 16U << swizzle : 0, width = box[0] * element_bytes[type];
    RULE(stride_bytes[0] % 16 == 0 && stride_bytes[0] < 1ULL << 40,
         "the stride is no multiple of 16 under 2^40");
    RULE(stride_bytes[0] >= sizes[0] * element_bytes[type], "the stride is shorter than a row");
    RULE(width % 16 == 0, "a row of the box is no multiple of 16 bytes");
    RULE(!swizzle || width <= swizzle_bytes, "the box is wider than its swizzle");
    RULE(!swizzle || width == swizzle_bytes, "a box narrower than its swizzle is not emulated");
    memset(map, 0, 128);
    *(tensor_map *)map = (tensor_map){.signature = TENSOR_MAP_SIGNATURE,
                                      .address = (uintptr_t)address,
                                      .columns = sizes[0],
                                      .rows = sizes[1],
                                      .row_bytes = stride_bytes[0],
                                      .element_bytes = element_bytes[type],
                                      .box_columns = box[0],
                                      .box_rows = box[1],
                                      .swizzle_bytes = swizzle_bytes};
    return 0;
}
