#include "progress.h"

#include "text.h"

#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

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
