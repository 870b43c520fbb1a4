#include "disk.h"

#include "fault.h"

#include <errno.h>
#include <signal.h>
#include <unistd.h>

bool disk_faults_kill;

#define WRAPPER(result, name, parameters)                                                          \
    result __real_##name parameters;                                                               \
    result __wrap_##name parameters;                                                               \
    result __wrap_##name parameters

static int suffer(void) {
    if (disk_faults_kill) raise(SIGKILL);
    errno = ENOSPC;
    return -1;
}

WRAPPER(ssize_t, write, (int descriptor, const void *bytes, size_t size)) {
    if (!fault_strikes(DISK_FAULT, "write")) return __real_write(descriptor, bytes, size);
    __real_write(descriptor, bytes, size / 2);
    return suffer();
}

WRAPPER(int, fsync, (int descriptor)) {
    return fault_strikes(DISK_FAULT, "fsync") ? suffer() : __real_fsync(descriptor);
}

WRAPPER(int, rename, (const char *from, const char *to)) {
    return fault_strikes(DISK_FAULT, "rename") ? suffer() : __real_rename(from, to);
}
