#include "report.h"

#include "text.h"

#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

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

void error_print(pm_error *error, pm_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    error->status = status;
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
}

enum { BAR_WIDTH = 24, LABEL_START = BAR_WIDTH + sizeof "[] 100% " - 1 };
static const double QUIET_START = 0.25, REDRAW_INTERVAL = 0.1, LOG_INTERVAL = 10;

/* Guarded by the lock of stderr, since a log message from any thread erases the bar. */
static struct {
    bool started, enabled, visible;
    double next_draw, next_log;
} bar;

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static size_t terminal_width(void) {
    struct winsize size;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : 80;
}

/* A line that wraps could not be erased, so the label is cut to fit. */
static void draw(const char *label, double fraction) {
    size_t width = terminal_width();
    if (width <= LABEL_START) return;
    char shown[128];
    snprintf(shown, sizeof shown, "%s", label);
    for (size_t end = strlen(shown); print_escaped(NULL, shown) >= width - LABEL_START;)
        shown[--end] = '\0';
    char filled[BAR_WIDTH + 1] = {0};
    memset(filled, '#', (size_t)(fraction * BAR_WIDTH));
    fprintf(stderr, "\r[%-*s] %3d%% ", BAR_WIDTH, filled, (int)(fraction * 100));
    print_escaped(stderr, shown);
    fputs("\033[K", stderr);
    fflush(stderr);
    bar.visible = true;
}

void progress_show(const char *label, uint64_t done, uint64_t total) {
    double now = seconds_now();
    flockfile(stderr);
    if (!bar.started) {
        const char *terminal = getenv("TERM");
        bar.started = true;
        bar.enabled = isatty(STDERR_FILENO) && !(terminal && strcmp(terminal, "dumb") == 0);
        bar.next_draw = now + QUIET_START;
        bar.next_log = now + LOG_INTERVAL;
    }
    if (bar.enabled && now >= bar.next_draw) {
        draw(label, done < total ? (double)done / (double)total : 1);
        bar.next_draw = now + REDRAW_INTERVAL;
    }
    funlockfile(stderr);
}

void progress_show_or_log(const char *label, uint64_t done, uint64_t total) {
    flockfile(stderr);
    progress_show(label, done, total);
    if (!bar.enabled && seconds_now() >= bar.next_log) {
        fprintf(stderr, "packmul: info: %d%% done: %s\n", (int)(100 * done / total), label);
        bar.next_log = seconds_now() + LOG_INTERVAL;
    }
    funlockfile(stderr);
}

bool progress_callback(void *label, uint64_t done, uint64_t total) {
    progress_show(label, done, total);
    return true;
}

void progress_clear(void) {
    flockfile(stderr);
    if (bar.visible) {
        fputs("\r\033[K", stderr);
        fflush(stderr);
        bar.visible = false;
        bar.next_draw = 0;
    }
    funlockfile(stderr);
}
