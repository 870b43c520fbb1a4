#include "output.h"

#include "report.h"
#include "temporary.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_LINKS = 40 };

static int refuse(const output_file *output, int code) {
    return FAIL("cannot write '%s': %s", output->path, strerror(code));
}

bool output_is_stdout(const char *path) {
    if (strcmp(path, "-") == 0) return true;
    struct stat file, standard;
    return strcmp(path, "/dev/null") != 0 && stat(path, &file) == 0 &&
           fstat(STDOUT_FILENO, &standard) == 0 && file.st_dev == standard.st_dev &&
           file.st_ino == standard.st_ino;
}

/* Such a name stands for an open file, which must be written and not replaced. */
static bool names_descriptor(const char *path) {
    return strncmp(path, "/dev/fd/", 8) == 0 ||
           (strncmp(path, "/proc/", 6) == 0 && strstr(path, "/fd/"));
}

/* Follows links by hand, since realpath() refuses one whose target does not exist yet. */
int output_follow_links(const char *path, char target[PATH_MAX]) {
    char link[PATH_MAX];
    if (snprintf(target, PATH_MAX, "%s", path) >= PATH_MAX) return ENAMETOOLONG;
    for (int links = 0; links < MOST_LINKS; links++) {
        ssize_t length = names_descriptor(target) ? -1 : readlink(target, link, sizeof link);
        if (length <= 0) return 0;
        const char *slash = strrchr(target, '/');
        size_t kept = slash && link[0] != '/' ? (size_t)(slash + 1 - target) : 0;
        if (kept + (size_t)length >= PATH_MAX) return ENAMETOOLONG;
        memcpy(target + kept, link, (size_t)length);
        target[kept + (size_t)length] = '\0';
    }
    return ELOOP;
}

static int adopt(output_file *output, int descriptor) {
    if (descriptor < 0) return refuse(output, errno);
    output->stream = fdopen(descriptor, "wb");
    if (output->stream) return STATUS_OK;
    int code = errno;
    close(descriptor);
    return refuse(output, code);
}

static int open_directly(output_file *output, int descriptor) {
    output->target[0] = '\0';
    TRY(adopt(output, descriptor));
    if (isatty(descriptor)) return FAIL("'%s' is a terminal: name a file or a pipe", output->path);
    return STATUS_OK;
}

/* Only root may give a file away, but its group can often be kept. If not, that group's rights must
 * not pass to another. */
static void copy_permissions(int descriptor, const struct stat *old) {
    bool same_group = fchown(descriptor, old->st_uid, old->st_gid) == 0 ||
                      fchown(descriptor, (uid_t)-1, old->st_gid) == 0;
    fchmod(descriptor, old->st_mode & (same_group ? 0777 : 0707));
}

static int open_replacement(output_file *output, const struct stat *old) {
    if (access(output->target, W_OK) != 0) return refuse(output, errno);
    int descriptor = temporary_create(output->target, 0600);
    if (descriptor < 0)
        return FAIL("cannot replace '%s', as no file can be created in its folder: %s",
                    output->path, strerror(errno));
    copy_permissions(descriptor, old);
    return adopt(output, descriptor);
}

int output_open(const char *path, output_file *output) {
    *output = (output_file){.path = strcmp(path, "-") == 0 ? "standard output" : path};
    /* Past `ulimit -f`, a write then fails with a message. */
    signal(SIGXFSZ, SIG_IGN);
    if (!*path) return refuse(output, ENOENT);
    if (output_is_stdout(path)) return open_directly(output, dup(STDOUT_FILENO));
    int code = output_follow_links(path, output->target);
    if (code) return refuse(output, code);
    struct stat old;
    if (stat(output->target, &old) != 0)
        return errno == ENOENT ? adopt(output, temporary_create(output->target, 0666))
                               : refuse(output, errno);
    if (S_ISREG(old.st_mode) && !names_descriptor(output->target))
        return open_replacement(output, &old);
    return open_directly(output, open(path, O_WRONLY | O_TRUNC | O_NOCTTY | O_CLOEXEC));
}

int output_write(output_file *output, const void *data, size_t size) {
    return fwrite(data, 1, size, output->stream) == size ? STATUS_OK : refuse(output, errno);
}

int output_commit(output_file *output) {
    if (fflush(output->stream) != 0) return refuse(output, errno);
    if (!output->target[0]) return STATUS_OK;
    /* Network file systems report a full disk only now, and a crash must not leave an empty file.
     */
    int descriptor = fileno(output->stream);
    if (fsync(descriptor) != 0 && errno != EINVAL && errno != ENOTSUP) return refuse(output, errno);
    return temporary_rename(descriptor, output->target) ? STATUS_OK : refuse(output, errno);
}

void output_close(output_file *output) {
    if (output->stream) fclose(output->stream);
    output->stream = NULL;
    temporary_remove();
}
