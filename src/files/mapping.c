#include "files/mapping.h"

#include "core/error.h"
#include "core/numbers.h"
#include "files/paths.h"
#include "files/shown.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

/* Without O_NONBLOCK, opening a FIFO would wait for a writer. */
enum { OPEN_FLAGS = O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY };

static struct timespec written_at(const struct stat *status) {
#ifdef __APPLE__
    return status->st_mtimespec;
#else
    return status->st_mtim;
#endif
}

/* Linux stamps files with a clock that ticks as seldom as every 10 ms. A write in the same tick as
 * the last one would leave the stamp as it is, so a file that new is given time to age. */
static void outwait_tick(const struct stat *status) {
    const double tick = 0.011;
    struct timespec now, then = written_at(status);
    clock_gettime(CLOCK_REALTIME, &now);
    double age = difftime(now.tv_sec, then.tv_sec) + (double)(now.tv_nsec - then.tv_nsec) * 1e-9;
    if (age < 0 || age >= tick) return;
    struct timespec rest = {.tv_nsec = (long)((tick - age) * 1e9)};
    while (nanosleep(&rest, &rest) != 0 && errno == EINTR) continue;
}

static bool exists_with_suffix(const char *path, const char *suffix) {
    pm_path other;
    int length = snprintf(other.text, sizeof other.text, "%s%s", path, suffix);
    return length < (int)sizeof other.text && pm_path_exists(other.text);
}

static pm_status refuse_missing(const char *path, pm_error *error) {
    static const char *const partial[] = {".part", ".crdownload", ".download", ".incomplete",
                                          ".downloadInProgress"};
    if (pm_path_exists(path))
        return PM_FAIL(error, PM_ERROR_NOT_FOUND, "'%s' is a link to a file that does not exist",
                       pm_show(path).text);
    for (size_t i = 0; i < PM_COUNT(partial); i++) {
        if (exists_with_suffix(path, partial[i]))
            return PM_FAIL(error, PM_ERROR_NOT_FOUND,
                           "'%s' does not exist, but a %s file does: the download is incomplete",
                           pm_show(path).text, partial[i]);
    }
    if (strstr(path, "://"))
        return PM_FAIL(error, PM_ERROR_NOT_FOUND, "'%s' is a URL: download the model first",
                       pm_show(path).text);
    return PM_FAIL(error, PM_ERROR_NOT_FOUND, "'%s' does not exist", pm_show(path).text);
}

static pm_status refuse_system(const char *action, const char *path, int code, pm_error *error) {
    pm_status status = code == ENOMEM ? PM_ERROR_HOST_MEMORY : PM_ERROR_IO;
    return PM_FAIL(error, status, "cannot %s '%s': %s", action, pm_show(path).text, strerror(code));
}

static pm_status map_descriptor(int descriptor, pm_mapping *mapping, pm_error *error) {
    const char *path = mapping->path;
    struct stat status;
    if (fstat(descriptor, &status) != 0) return refuse_system("read", path, errno, error);
    if (S_ISDIR(status.st_mode))
        return PM_FAIL(error, PM_ERROR_BAD_FILE, "'%s' is a folder, not a file",
                       pm_show(path).text);
    if (!S_ISREG(status.st_mode))
        return PM_FAIL(error, PM_ERROR_IO,
                       "'%s' is a %s, but a model must be a regular file, as it is memory-mapped",
                       pm_show(path).text, S_ISFIFO(status.st_mode) ? "pipe" : "device");
    if (status.st_size == 0)
        return PM_FAIL(error, PM_ERROR_BAD_FILE, "'%s' is empty: the download may be incomplete",
                       pm_show(path).text);
    /* aria2 gives the file its full size at once, so its control file is the only sign. */
    if (exists_with_suffix(path, ".aria2"))
        return PM_FAIL(error, PM_ERROR_BAD_FILE,
                       "'%s' is an incomplete download: its .aria2 control file is still there",
                       pm_show(path).text);
    if ((uint64_t)status.st_size > SIZE_MAX) return refuse_system("map", path, EFBIG, error);
    void *bytes = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (bytes == MAP_FAILED) return refuse_system("map", path, errno, error);
    mapping->bytes = bytes;
    mapping->size = (size_t)status.st_size;
    mapping->opened = status;
    outwait_tick(&status);
    return PM_OK;
}

static pm_status keep_names(pm_mapping *mapping, pm_error *error) {
    const char *path = mapping->path;
    char *location = realpath(path, NULL);
    /* A file with no name of its own, such as /proc/self/fd/3, is found the way it was opened. */
    if (!location && errno != ENOMEM) location = strdup(path);
    mapping->location = location;
    mapping->path = strdup(path);
    if (mapping->path && mapping->location) return PM_OK;
    pm_mapping_close(mapping);
    return refuse_system("open", path, ENOMEM, error);
}

pm_status pm_mapping_open(const char *path, pm_mapping *mapping, pm_error *error) {
    *mapping = (pm_mapping){.path = path};
    int descriptor = open(path, OPEN_FLAGS);
    if (descriptor < 0)
        return errno == ENOENT ? refuse_missing(path, error)
                               : refuse_system("open", path, errno, error);
    pm_status status = map_descriptor(descriptor, mapping, error);
    close(descriptor);
    return status == PM_OK ? keep_names(mapping, error) : status;
}

void pm_mapping_close(const pm_mapping *mapping) {
    munmap((void *)mapping->bytes, mapping->size);
    free((void *)mapping->path);
    free((void *)mapping->location);
}

static bool is_mapped_file(const pm_mapping *mapping, const struct stat *status) {
    return status->st_dev == mapping->opened.st_dev && status->st_ino == mapping->opened.st_ino;
}

static pm_status refuse_changed(const pm_mapping *mapping, pm_error *error) {
    return PM_FAIL(error, PM_ERROR_BAD_FILE,
                   "'%s' has changed since the model was opened: open it again",
                   pm_show(mapping->path).text);
}

pm_status pm_mapping_check(const pm_mapping *mapping, pm_error *error) {
    struct stat status;
    if (stat(mapping->location, &status) != 0 || !is_mapped_file(mapping, &status)) return PM_OK;
    struct timespec now = written_at(&status), then = written_at(&mapping->opened);
    bool is_same = status.st_size == mapping->opened.st_size && now.tv_sec == then.tv_sec &&
                   now.tv_nsec == then.tv_nsec;
    return is_same ? PM_OK : refuse_changed(mapping, error);
}

pm_reader pm_reader_open(const pm_mapping *mapping) {
    int descriptor = open(mapping->location, OPEN_FLAGS);
    struct stat status;
    if (descriptor >= 0 && (fstat(descriptor, &status) != 0 || !is_mapped_file(mapping, &status))) {
        close(descriptor);
        descriptor = -1;
    }
    return (pm_reader){mapping, descriptor};
}

pm_status pm_reader_copy(const pm_reader *reader, const void *start, size_t size, void *target,
                         pm_error *error) {
    enum { LONGEST_READ = 1 << 30 }; /* macOS refuses one of 2 GiB. */
    if (reader->descriptor < 0) {
        memcpy(target, start, size);
        return PM_OK;
    }
    size_t offset = (size_t)((const unsigned char *)start - reader->mapping->bytes);
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(reader->descriptor, (char *)target + done,
                            pm_min(size - done, LONGEST_READ), (off_t)(offset + done));
        if (got == 0) return refuse_changed(reader->mapping, error);
        if (got < 0 && errno != EINTR)
            return refuse_system("read", reader->mapping->path, errno, error);
        if (got > 0) done += (size_t)got;
    }
    return PM_OK;
}

void pm_reader_close(const pm_reader *reader) {
    if (reader->descriptor >= 0) close(reader->descriptor);
}

void pm_mapping_drop_pages(const pm_mapping *mapping, const void *start, size_t size) {
    size_t first = (uintptr_t)start - (uintptr_t)mapping->bytes;
    if (first >= mapping->size || size == 0) return;
    size_t end = first + pm_min(size, mapping->size - first);
    /* Rounding outwards is safe, since the pages are clean. */
    first -= first % (size_t)sysconf(_SC_PAGESIZE);
    madvise((void *)(mapping->bytes + first), end - first, MADV_DONTNEED);
}

void pm_report_incomplete(const pm_mapping *mapping, const char *part, uint64_t needed,
                          pm_error *error) {
    pm_set_error(
        error, PM_ERROR_BAD_FILE,
        "'%s' is incomplete or damaged: it has %zu bytes, but its %s needs at least %" PRIu64
        "; was the download cut short?",
        pm_show(mapping->path).text, mapping->size, part, needed);
}
