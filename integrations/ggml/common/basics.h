/* Small tools for all of the plug-in, which sees only the library's public header. */
#ifndef PLUGIN_BASICS_H
#define PLUGIN_BASICS_H

#include "packmul.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

#define TRY(call)                                                                                  \
    do {                                                                                           \
        pm_status tried = (call);                                                                  \
        if (tried != PM_OK) return tried;                                                          \
    } while (0)

/* `error` is never NULL in the plug-in. */
#define FAIL(error, code, ...)                                                                     \
    (snprintf((error)->message, sizeof(error)->message, __VA_ARGS__), (error)->status = (code),    \
     (code))
#define NO_MEMORY(error, what) FAIL(error, PM_ERROR_HOST_MEMORY, "no memory for %s", what)

static inline uint64_t min_u64(uint64_t a, uint64_t b) { return a < b ? a : b; }
static inline uint64_t max_u64(uint64_t a, uint64_t b) { return a > b ? a : b; }
static inline uint64_t divide_up(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

static inline double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* Whether the variable is set to something other than "" or "0". */
static inline bool env_is_set(const char *variable) {
    const char *value = getenv(variable);
    return value && *value && strcmp(value, "0") != 0;
}

/* Whether two PCI addresses are the same. Libraries differ in case, and in the domain's digits. */
static inline bool is_same_bus_id(const char *a, const char *b) {
    char *rest_of_a, *rest_of_b;
    return *a && strtoul(a, &rest_of_a, 16) == strtoul(b, &rest_of_b, 16) &&
           strcasecmp(rest_of_a, rest_of_b) == 0;
}

/* Bytes from `first` up to `end`. */
typedef struct range {
    const char *first, *end;
} range;

static inline bool ranges_overlap(range a, range b) { return a.first < b.end && b.first < a.end; }

#endif
