#include "temporary.h"

#include "report.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { MOST_ATTEMPTS = 100 };

/* Static, for the signal handler. */
static char temporary_path[PATH_MAX + 64];
static atomic_bool is_named;

void temporary_remove(void) {
    if (atomic_exchange(&is_named, false)) unlink(temporary_path);
}

static void remove_and_end(int number) {
    if (is_named) unlink(temporary_path);
    signal(number, SIG_DFL);
    raise(number);
}

static void remove_on_signals(void) {
    static const int fatal[] = {SIGHUP,  SIGINT,  SIGQUIT, SIGTERM, SIGPIPE, SIGALRM, SIGUSR1,
                                SIGUSR2, SIGXCPU, SIGABRT, SIGBUS,  SIGSEGV, SIGILL,  SIGFPE};
    for (size_t i = 0; i < COUNT_OF(fatal); i++) {
        struct sigaction current, ours = {.sa_handler = remove_and_end};
        /* A signal that is ignored, as under nohup, or that has a handler is left as it is. */
        if (sigaction(fatal[i], NULL, &current) == 0 && current.sa_handler == SIG_DFL)
            sigaction(fatal[i], &ours, NULL);
    }
}

static int folder_length(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? (int)(slash + 1 - path) : 0;
}

/* Gives a free name beside `target` to the file `existing`, or else to a new one. */
static int claim_name(const char *target, const char *existing, mode_t mode) {
    remove_on_signals();
    for (int attempt = 0; attempt < MOST_ATTEMPTS; attempt++) {
        snprintf(temporary_path, sizeof temporary_path, "%.*s.packmul-%ld-%d.tmp",
                 folder_length(target), target, (long)getpid(), attempt);
        is_named = true;
        int result = existing
                         ? linkat(AT_FDCWD, existing, AT_FDCWD, temporary_path, AT_SYMLINK_FOLLOW)
                         : open(temporary_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
        if (result >= 0) return result;
        is_named = false;
        if (errno != EEXIST) break;
    }
    return -1;
}

int temporary_create(const char *target, mode_t mode) {
#ifdef O_TMPFILE
    /* A file with no name vanishes even after SIGKILL. Not every file system has them. */
    if (access("/proc/self/fd", X_OK) == 0) {
        char folder[PATH_MAX + 2];
        snprintf(folder, sizeof folder, "%.*s.", folder_length(target), target);
        int descriptor = open(folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
        if (descriptor >= 0) return descriptor;
    }
#endif
    return claim_name(target, NULL, mode);
}

bool temporary_rename(int descriptor, const char *target) {
    char nameless[32];
    snprintf(nameless, sizeof nameless, "/proc/self/fd/%d", descriptor);
    if (!is_named && claim_name(target, nameless, 0) < 0) return false;
    if (rename(temporary_path, target) != 0) return false;
    is_named = false;
    return true;
}
