/* Failing with a message, logging, and reading size-tagged structs. */
#ifndef PM_CORE_ERROR_H
#define PM_CORE_ERROR_H

#include "packmul.h"

#define PM_PRINTF(format_at, first_at) __attribute__((format(printf, format_at, first_at)))
#define PM_COUNT(array) (sizeof(array) / sizeof((array)[0]))

#define PM_TRY(call)                                                                               \
    do {                                                                                           \
        pm_status try_status = (call);                                                             \
        if (try_status != PM_OK) return try_status;                                                \
    } while (0)

void pm_set_error(pm_error *error, pm_status status, const char *format, ...) PM_PRINTF(3, 4);

/* `return PM_FAIL(error, status, "...")`. A macro, so that analysers see the status returned. */
#define PM_FAIL(error, status, ...) (pm_set_error(error, status, __VA_ARGS__), (status))

typedef struct pm_logger {
    pm_log_fn write;
    void *user;
} pm_logger;

void pm_log(const pm_logger *logger, pm_log_level level, const char *format, ...) PM_PRINTF(3, 4);

/* Copies a caller's size-tagged struct, from an older or a newer release, into ours. Fields that it
 * lacks become 0; fields that we lack must be 0. */
pm_status pm_struct_read(void *ours, size_t our_size, const void *theirs, const char *type,
                         pm_error *error);
/* Fills as much of a caller's size-tagged struct as both releases know. */
pm_status pm_struct_write(void *theirs, const void *ours, size_t our_size, const char *type,
                          pm_error *error);

/* Refuses bits beyond `known`, which a later release may have given a meaning. */
pm_status pm_flags_check(uint64_t flags, uint64_t known, const char *type, pm_error *error);

#define PM_READ_STRUCT(type, ours, theirs, error)                                                  \
    pm_struct_read(ours, sizeof(type), theirs, #type, error)
#define PM_WRITE_STRUCT(type, theirs, ours, error)                                                 \
    pm_struct_write(theirs, ours, sizeof(type), #type, error)

#endif
