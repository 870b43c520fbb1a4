/* Checks each of a kernel's loads and stores. */
#include "backends/cuda/kernels/interface.h"
#include "machine.h"

#include <dlfcn.h>
#include <string.h>

/* An address this near to shared memory is taken for a wrong one in it. */
enum { NEAR_SHARED = 4096 };

static span stacks, weights[MOST_PARTS], recent[2];

void access_prepare(span all_stacks) {
    pm_cuda_arguments arguments;
    memcpy(&arguments, running->parameters[0], sizeof arguments);
    stacks = all_stacks;
    for (size_t i = 0; i < MOST_PARTS; i++)
        weights[i] = arguments.parts[i].w ? memory_around(arguments.parts[i].w, running->context)
                                          : (span){0};
    recent[0] = recent[1] = (span){0};
}

static span shared_span(void) {
    return (span){(uintptr_t)current->warp->block->shared, running->shared_bytes};
}

unsigned check_shared(const void *place, size_t bytes, unsigned alignment) {
    uintptr_t offset = (uintptr_t)place - shared_span().start;
    EXPECT(span_holds(shared_span(), (uintptr_t)place, bytes),
           "%zu bytes at %td are outside the %u bytes of shared memory", bytes, (ptrdiff_t)offset,
           running->shared_bytes);
    EXPECT((offset & (alignment - 1)) == 0,
           "misaligned address: %zu in shared memory is no multiple of %u", (size_t)offset,
           alignment);
    return (unsigned)offset;
}

static bool is_allocated(uintptr_t address, size_t bytes) {
    if (span_holds(recent[0], address, bytes) || span_holds(recent[1], address, bytes)) return true;
    recent[1] = recent[0];
    recent[0] = memory_around(address, running->context);
    return span_holds(recent[0], address, bytes);
}

static bool is_in_weights(uintptr_t address, size_t bytes) {
    for (size_t i = 0; i < MOST_PARTS; i++) {
        if (span_holds(weights[i], address, bytes)) return true;
    }
    return false;
}

void check_global(const void *place, size_t bytes, unsigned alignment, bool writes) {
    uintptr_t address = (uintptr_t)place;
    EXPECT(is_allocated(address, bytes),
           "%zu bytes at %p are outside every allocation; the nearest has %zu bytes at %#zx", bytes,
           place, recent[0].bytes, (size_t)recent[0].start);
    EXPECT((address & (alignment - 1)) == 0, "misaligned address: %p is no multiple of %u", place,
           alignment);
    EXPECT(current->has_waited_for_earlier_kernels || (!writes && is_in_weights(address, bytes)),
           "the thread %s before wait_for_earlier_kernels()",
           writes ? "writes global memory" : "reads more than weights");
}

static bool is_in_kernel(const void *place) {
    Dl_info found, kernel;
    return dladdr(place, &found) && dladdr(running->kernel, &kernel) &&
           found.dli_fbase == kernel.dli_fbase;
}

static __attribute__((noinline)) void check(const void *place, size_t bytes, unsigned alignment,
                                            bool writes) {
    uintptr_t address = (uintptr_t)place;
    uintptr_t offset = address - shared_span().start;
    bool is_near = offset + NEAR_SHARED < running->shared_bytes + 2 * NEAR_SHARED;
    if (offset < running->shared_bytes || (is_near && !is_allocated(address, bytes)))
        check_shared(place, bytes, alignment);
    else if (is_allocated(address, bytes) || writes || !is_in_kernel(place))
        check_global(place, bytes, alignment, writes);
}

/* Kernels are compiled as for ThreadSanitizer, which calls these. The linker adds the prefix, so
 * that they never meet a real sanitizer's. A thread's stack stands for its registers. */
#define HOOK(name, count, alignment, writes, ...)                                                  \
    __attribute__((visibility("default"))) void __wrap___tsan_##name(__VA_ARGS__);                 \
    void __wrap___tsan_##name(__VA_ARGS__) {                                                       \
        if ((uintptr_t)place - stacks.start < stacks.bytes) return;                                \
        BEGIN((writes) ? "a store" : "a load");                                                    \
        check(place, count, alignment, writes);                                                    \
    }
#define HOOKS(bytes)                                                                               \
    HOOK(read##bytes, bytes, bytes, false, const void *place)                                      \
    HOOK(write##bytes, bytes, bytes, true, const void *place)
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
HOOK(read_range, bytes, 1, false, const void *place, size_t bytes)
HOOK(write_range, bytes, 1, true, const void *place, size_t bytes)

__attribute__((visibility("default"))) void __wrap___tsan_init(void);
void __wrap___tsan_init(void) {}

unsigned emulated_shared_address(const void *place) {
    BEGIN("cvta.to.shared");
    return check_shared(place, 0, 1);
}

void emulated_cluster_load(void *values, const void *place, unsigned bytes, unsigned rank) {
    BEGIN_SM_90("ld.shared::cluster");
    memcpy(values, block_at(rank)->shared + check_shared(place, bytes, bytes), bytes);
}

void emulated_wait_for_earlier_kernels(void) { current->has_waited_for_earlier_kernels = true; }
