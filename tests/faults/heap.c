#include "heap.h"

#include "fault.h"

#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* AddressSanitizer allocates before it is ready to check anything. */
#define UNCHECKED __attribute__((no_sanitize("address", "undefined")))
#define CALLER __builtin_return_address(0)

#define DECLARE_NEXT(result, name, parameters)                                                     \
    result __libc_##name parameters;                                                               \
    __attribute__((weak)) result __interceptor_##name parameters
#define NEXT(name) (__interceptor_##name ? __interceptor_##name : __libc_##name)

DECLARE_NEXT(void *, malloc, (size_t));
DECLARE_NEXT(void *, calloc, (size_t, size_t));
DECLARE_NEXT(void *, realloc, (void *, size_t));
DECLARE_NEXT(void *, memalign, (size_t, size_t));
DECLARE_NEXT(void, free, (void *));

/* The linker's bounds of this program's code, which has the static library in it. */
extern const char __executable_start[], etext[];

static _Thread_local heap_scope watched;
static _Thread_local bool spared;

/* Addresses are inverted, or LeakSanitizer would take the list for a reference. */
static struct {
    uintptr_t inverted;
    size_t size;
} live[1 << 14];
static size_t live_count;

void heap_watch(heap_scope scope) {
    watched = scope;
    live_count = 0;
}

size_t heap_live_bytes(void) {
    size_t bytes = 0;
    for (size_t i = 0; i < live_count; i++) bytes += live[i].size;
    return bytes;
}

/* json-c does not survive every failed allocation while it parses. The library asks for all of that
 * memory beforehand, and that request does fail here. */
void *__real_json_tokener_parse_ex(void *tokener, const char *text, int size);
void *__wrap_json_tokener_parse_ex(void *tokener, const char *text, int size);
void *__wrap_json_tokener_parse_ex(void *tokener, const char *text, int size) {
    spared = true;
    void *root = __real_json_tokener_parse_ex(tokener, text, size);
    spared = false;
    return root;
}

UNCHECKED static bool is_watched(const char *caller) {
    return watched == HEAP_ALL_CODE ||
           (watched == HEAP_OWN_CODE && caller >= __executable_start && caller < etext);
}

UNCHECKED static bool fails(const char *caller, const char *call) {
    if (!is_watched(caller) || spared || !fault_strikes(HEAP_FAULT, call)) return false;
    errno = ENOMEM;
    return true;
}

UNCHECKED static void *listed(const char *caller, void *block, size_t size) {
    if (!block || !is_watched(caller)) return block;
    if (live_count == sizeof live / sizeof *live) abort();
    live[live_count].inverted = ~(uintptr_t)block;
    live[live_count++].size = size;
    return block;
}

UNCHECKED static void unlist(uintptr_t block) {
    for (size_t i = watched ? live_count : 0; i-- > 0;) {
        if (live[i].inverted != ~block) continue;
        live[i] = live[--live_count];
        return;
    }
}

UNCHECKED void *malloc(size_t size) {
    return fails(CALLER, "malloc") ? NULL : listed(CALLER, NEXT(malloc)(size), size);
}

UNCHECKED void *calloc(size_t nmemb, size_t size) {
    return fails(CALLER, "calloc") ? NULL : listed(CALLER, NEXT(calloc)(nmemb, size), nmemb * size);
}

UNCHECKED void *realloc(void *ptr, size_t size) {
    if (fails(CALLER, "realloc")) return NULL;
    unlist((uintptr_t)ptr);
    return listed(CALLER, NEXT(realloc)(ptr, size), size);
}

UNCHECKED static void *allocate_aligned(const char *caller, size_t alignment, size_t size) {
    return fails(caller, "memalign") ? NULL : listed(caller, NEXT(memalign)(alignment, size), size);
}

UNCHECKED void *aligned_alloc(size_t alignment, size_t size) {
    return allocate_aligned(CALLER, alignment, size);
}

UNCHECKED int posix_memalign(void **memptr, size_t alignment, size_t size) {
    *memptr = allocate_aligned(CALLER, alignment, size);
    return *memptr ? 0 : ENOMEM;
}

/* AddressSanitizer's own versions of these two would not come through malloc(). */
UNCHECKED static char *copy_text(const char *caller, const char *text, size_t length) {
    if (fails(caller, "strdup")) return NULL;
    char *copy = listed(caller, NEXT(calloc)(length + 1, 1), length + 1);
    return copy ? memcpy(copy, text, length) : NULL;
}

UNCHECKED char *strdup(const char *s) { return copy_text(CALLER, s, strlen(s)); }

UNCHECKED char *strndup(const char *string, size_t n) {
    return copy_text(CALLER, string, strnlen(string, n));
}

UNCHECKED void free(void *ptr) {
    unlist((uintptr_t)ptr);
    NEXT(free)(ptr);
}
