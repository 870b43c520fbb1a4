#include "plan/cache.h"

#include "core/handle.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { LARGEST_FILE = 16 << 20, LOCK_TRIES = 2000, LOCK_PAUSE_NANOSECONDS = 1000000 };

void pm_cache_open(pm_cache *cache, const pm_device *device, const char *folder) {
    cache->device = device;
    snprintf(cache->folder.text, sizeof cache->folder.text, "%s", folder);
}

/* "nvidia-h100-80gb-hbm3.plans". Devices whose names give the same one share the file. */
static pm_status locate_file(const pm_cache *cache, const char *suffix, pm_path *path,
                             pm_error *error) {
    enum { LONGEST_STEM = 96 };
    char name[LONGEST_STEM + 32];
    size_t length = 0;
    for (const char *c = cache->device->description.name; *c && length < LONGEST_STEM; c++) {
        char lower = (char)(*c >= 'A' && *c <= 'Z' ? *c - 'A' + 'a' : *c);
        if ((lower >= 'a' && lower <= 'z') || (lower >= '0' && lower <= '9'))
            name[length++] = lower;
        else if (length > 0 && name[length - 1] != '-')
            name[length++] = '-';
    }
    if (length > 0 && name[length - 1] == '-') length--;
    snprintf(name + length, sizeof name - length, "%s%s", length ? "" : "device", suffix);
    return pm_path_inside(cache->folder.text, name, path, error);
}

static pm_status system_error(pm_error *error) {
    return PM_FAIL(error, PM_ERROR_IO, "%s", strerror(errno));
}

static pm_status read_all(int descriptor, char **text, pm_error *error) {
    struct stat file;
    if (fstat(descriptor, &file) != 0) return system_error(error);
    if (!S_ISREG(file.st_mode)) return PM_FAIL(error, PM_ERROR_IO, "it is not a plain file");
    if (file.st_size > LARGEST_FILE)
        return PM_FAIL(error, PM_ERROR_BAD_FILE, "it is far too large");
    size_t size = (size_t)file.st_size;
    *text = calloc(size + 1, 1);
    if (!*text) return PM_NO_MEMORY(error, "saved plans");
    for (size_t done = 0; done < size;) {
        ssize_t got = read(descriptor, *text + done, size - done);
        if (got == 0) break;
        if (got < 0 && errno != EINTR) return system_error(error);
        if (got > 0) done += (size_t)got;
    }
    if (strlen(*text) < size) return PM_FAIL(error, PM_ERROR_BAD_FILE, "it is not text");
    return pm_document_check(*text, error);
}

/* The text is NULL after a failure, and if there is no file. */
static pm_status read_file(const char *path, char **text, pm_error *error) {
    *text = NULL;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return errno == ENOENT || errno == ENOTDIR ? PM_OK : system_error(error);
    pm_status status = read_all(descriptor, text, error);
    close(descriptor);
    if (status == PM_OK) return PM_OK;
    free(*text);
    *text = NULL;
    return status;
}

void pm_cache_load(const pm_cache *cache, pm_plan_list *plans, pm_trust *trust) {
    const pm_logger *log = &cache->device->settings->log;
    pm_path path;
    if (!cache->folder.text[0] || locate_file(cache, ".plans", &path, NULL) != PM_OK) return;
    pm_reading reading = {.plans = plans, .trust = trust};
    pm_error error;
    char *text;
    pm_status status = read_file(path.text, &text, &error);
    if (text) status = pm_document_read(cache->device, text, &reading, &error);
    if (status != PM_OK)
        pm_log(log, PM_LOG_WARNING, "passing over %s: %s", path.text, error.message);
    else if (reading.damaged_lines)
        pm_log(log, PM_LOG_WARNING, "passing over %zu damaged line%s of %s", reading.damaged_lines,
               reading.damaged_lines == 1 ? "" : "s", path.text);
    if (text && plans)
        pm_log(log, PM_LOG_INFO,
               "%s: %zu plans in use, %zu for routes that are not here, %zu for another driver, "
               "build or set of features",
               path.text, plans->count, reading.unknown_routes, reading.foreign_plans);
    free(text);
}

/* Not for ever, as its holder may be a stopped process. A file system without locks does without:
 * writes stay atomic, and at worst the other's news are lost. */
static pm_status take_lock(int descriptor, bool *locked, pm_error *error) {
    for (int tries = 0; tries < LOCK_TRIES; tries++) {
        *locked = flock(descriptor, LOCK_EX | LOCK_NB) == 0;
        if (*locked || errno != EWOULDBLOCK) return PM_OK;
        nanosleep(&(struct timespec){.tv_nsec = LOCK_PAUSE_NANOSECONDS}, NULL);
    }
    return PM_FAIL(error, PM_ERROR_IO, "another process keeps it locked");
}

static pm_status write_all(int descriptor, const char *text, pm_error *error) {
    /* A write past `ulimit -f` would end the process with a signal. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && strlen(text) > limit.rlim_cur)
        return PM_FAIL(error, PM_ERROR_IO, "%s", strerror(EFBIG));
    for (size_t left = strlen(text); left > 0;) {
        ssize_t put = write(descriptor, text, left);
        if (put < 0 && errno != EINTR) return system_error(error);
        if (put > 0) text += put, left -= (size_t)put;
    }
    return fsync(descriptor) == 0 || errno == EINVAL ? PM_OK : system_error(error);
}

/* Under the lock all drafts have one name, so that those of killed processes do not pile up. */
static pm_status replace_file(const pm_cache *cache, bool locked, const char *path,
                              const char *text, pm_error *error) {
    pm_path draft;
    PM_TRY(locate_file(cache, locked ? ".draft" : ".XXXXXX", &draft, error));
    if (locked) unlink(draft.text);
    int descriptor = locked ? open(draft.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600)
                            : mkostemp(draft.text, O_CLOEXEC);
    if (descriptor < 0) return system_error(error);
    pm_status status = write_all(descriptor, text, error);
    if (close(descriptor) != 0 && status == PM_OK) status = system_error(error);
    if (status == PM_OK && rename(draft.text, path) != 0) status = system_error(error);
    if (status != PM_OK) unlink(draft.text);
    return status;
}

/* A damaged file is replaced. One of a later version, or that cannot be read, is left alone. */
static pm_status update_file(const pm_cache *cache, bool locked, const pm_news *news,
                             pm_error *error) {
    pm_path path;
    char *text, *updated = NULL;
    PM_TRY(locate_file(cache, ".plans", &path, error));
    pm_status status = read_file(path.text, &text, error);
    if (status == PM_OK || status == PM_ERROR_BAD_FILE)
        status = pm_document_update(cache->device, text, news, &updated, error);
    if (status == PM_OK) status = replace_file(cache, locked, path.text, updated, error);
    if (status == PM_OK) pm_log(&cache->device->settings->log, PM_LOG_INFO, "saved %s", path.text);
    free(text);
    free(updated);
    return status;
}

static pm_status save(const pm_cache *cache, const pm_news *news, pm_error *error) {
    pm_path path;
    PM_TRY(locate_file(cache, ".lock", &path, error));
    pm_path_make_folders(cache->folder);
    int lock = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0600);
    if (lock < 0) return system_error(error);
    bool locked;
    pm_status status = take_lock(lock, &locked, error);
    if (status == PM_OK) status = update_file(cache, locked, news, error);
    /* A child that was forked meanwhile would keep the lock past the closing. */
    flock(lock, LOCK_UN);
    close(lock);
    return status;
}

void pm_cache_save(pm_cache *cache, const pm_news *news) {
    pm_error error;
    if (!cache->folder.text[0] || save(cache, news, &error) == PM_OK) return;
    /* A self-check that is not remembered costs milliseconds, and is not worth a warning. */
    bool matters = news->plans.count > 0 && !atomic_exchange(&cache->told_unwritable, true);
    pm_log(&cache->device->settings->log, matters ? PM_LOG_WARNING : PM_LOG_INFO,
           "cannot save %s in %s: %s", news->finding ? "the self-check's result" : "plans",
           cache->folder.text, error.message);
}
