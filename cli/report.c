#include "report.h"

#include "progress.h"
#include "text.h"

#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

/* The library may log from any thread. */
static atomic_bool had_error;

PRINTF_LIKE(2, 0)
static void print_line(pm_log_level level, const char *format, va_list arguments) {
    static const char *const labels[] = {"error", "warning", "info", "debug"};
    char message[8192];
    vsnprintf(message, sizeof message, format, arguments);
    if (level == PM_LOG_ERROR) had_error = true;
    flockfile(stderr);
    progress_clear();
    fprintf(stderr, "packmul: %s: ", labels[level < PM_LOG_DEBUG ? level : PM_LOG_DEBUG]);
    print_escaped(stderr, message);
    fputc('\n', stderr);
    funlockfile(stderr);
}

void report(pm_log_level level, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line(level, format, arguments);
    va_end(arguments);
}

void report_usage(const char *command, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line(PM_LOG_ERROR, format, arguments);
    va_end(arguments);
    fprintf(stderr, "Try 'packmul %s%s--help'.\n", command ? command : "", command ? " " : "");
}

bool report_had_error(void) { return had_error; }

int report_finish(int status) {
    progress_clear();
    if (fflush(stdout) != 0)
        report(PM_LOG_ERROR, "cannot write to standard output: %s", strerror(errno));
    else if (ferror(stdout))
        report(PM_LOG_ERROR, "cannot write to standard output");
    return status == STATUS_OK && had_error ? STATUS_FAILED : status;
}
