/* Messages on stderr, and the exit status. Messages are escaped for the terminal. */
#ifndef CLI_REPORT_H
#define CLI_REPORT_H

#include "packmul.h"

#define PRINTF_LIKE(format_at, first_at) __attribute__((format(printf, format_at, first_at)))
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

enum { STATUS_OK = 0, STATUS_FAILED = 1, STATUS_USAGE = 2 };

/* Returns from the caller unless `call` gives STATUS_OK. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        int try_status = (call);                                                                   \
        if (try_status != STATUS_OK) return try_status;                                            \
    } while (0)

/* Prints one line. After a PM_LOG_ERROR, the program cannot end with STATUS_OK. */
void report(pm_log_level level, const char *format, ...) PRINTF_LIKE(2, 3);
/* Prints an error and points to the help of `command`, which may be NULL. */
void report_usage(const char *command, const char *format, ...) PRINTF_LIKE(2, 3);

/* `return FAIL("...")`. Macros, so that analysers see the status returned. */
#define FAIL(...) (report(PM_LOG_ERROR, __VA_ARGS__), STATUS_FAILED)
#define FAIL_USAGE(command, ...) (report_usage(command, __VA_ARGS__), STATUS_USAGE)

/* The status for a library call: TRY(checked(pm_call(..., &error), &error)). */
static inline int checked(pm_status status, const pm_error *error) {
    return status == PM_OK ? STATUS_OK : FAIL("%s", error->message);
}

bool report_had_error(void);
/* The exit status for a command that returned `status`, once stdout is flushed. */
int report_finish(int status);

#endif
