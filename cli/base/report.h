/* Errors, messages and progress on stderr, and the exit status. Messages are escaped for the
 * terminal. */
#ifndef CLI_BASE_REPORT_H
#define CLI_BASE_REPORT_H

#include "packmul.h"

#include <stdbool.h>
#include <stdint.h>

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

/* Errors that the caller may count, or pass over, travel as pm_error. This returns from the caller
 * unless `call` gives PM_OK. */
#define PASS_ON(call)                                                                              \
    do {                                                                                           \
        pm_status passed_status = (call);                                                          \
        if (passed_status != PM_OK) return passed_status;                                          \
    } while (0)

void error_print(pm_error *error, pm_status status, const char *format, ...) PRINTF_LIKE(3, 4);

/* Macros, so that analysers see the status returned. */
#define REFUSE(error, status, ...) (error_print(error, status, __VA_ARGS__), (status))
#define OUT_OF_MEMORY(error) REFUSE(error, PM_ERROR_HOST_MEMORY, "out of memory for the test data")

static inline uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }
static inline uint64_t larger(uint64_t a, uint64_t b) { return a > b ? a : b; }
static inline uint64_t divide_up(uint64_t a, uint64_t b) { return a / b + (a % b != 0); }

/* Seconds on a clock that never jumps. */
double seconds_now(void);

/* Draws a bar, but only if stderr is a terminal and the work takes a while. */
void progress_show(const char *label, uint64_t done, uint64_t total);
/* The same, but without a terminal it prints a line every few seconds. */
void progress_show_or_log(const char *label, uint64_t done, uint64_t total);
/* progress_show() as a pm_progress_fn, whose user pointer is the label. */
bool progress_callback(void *label, uint64_t done, uint64_t total);
/* Erases the bar. Call it before printing to stdout; the next progress_show() draws it again. */
void progress_clear(void);

#endif
