#include "output.h"

#include "lists.h"
#include "report.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/types.h>
#include <unistd.h>

static const char *name_of(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

typedef struct folder_path {
    char text[PATH_MAX];
} folder_path;

/* It ends in a dot: "." or "a/b/.". */
static folder_path folder_of(const char *path) {
    folder_path folder;
    snprintf(folder.text, sizeof folder.text, "%.*s.", (int)(name_of(path) - path), path);
    return folder;
}

/* ---- One temporary file, which does not outlive a failure or a signal ---- */

enum { MOST_ATTEMPTS = 100 };

/* Static, for the signal handler. */
static char temporary_path[PATH_MAX + 64];
static atomic_bool is_named;

/* Does nothing after a successful temporary_rename(). */
static void temporary_remove(void) {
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

/* Gives a free name beside `target` to the file `existing`, or else to a new one. */
static int claim_name(const char *target, const char *existing, mode_t mode) {
    remove_on_signals();
    for (int attempt = 0; attempt < MOST_ATTEMPTS; attempt++) {
        snprintf(temporary_path, sizeof temporary_path, "%spackmul-%ld-%d.tmp",
                 folder_of(target).text, (long)getpid(), attempt);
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

/* A descriptor for a file in the folder of `target`, or -1. The umask applies to `mode`. */
static int temporary_create(const char *target, mode_t mode) {
#ifdef O_TMPFILE
    /* A file with no name vanishes even after SIGKILL. Not every file system has them. */
    if (access("/proc/self/fd", X_OK) == 0) {
        int descriptor = open(folder_of(target).text, O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
        if (descriptor >= 0) return descriptor;
    }
#endif
    return claim_name(target, NULL, mode);
}

static bool temporary_rename(int descriptor, const char *target) {
    char nameless[32];
    snprintf(nameless, sizeof nameless, "/proc/self/fd/%d", descriptor);
    if (!is_named && claim_name(target, nameless, 0) < 0) return false;
    if (rename(temporary_path, target) != 0) return false;
    is_named = false;
    return true;
}

/* ---- Outputs ---- */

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

/* Finds the name that writing to `path` would replace or create, and returns 0 or an errno. It
 * follows links by hand, since realpath() refuses one whose target does not exist yet. */
static int follow_links(const char *path, char target[PATH_MAX]) {
    char link[PATH_MAX];
    if (snprintf(target, PATH_MAX, "%s", path) >= PATH_MAX) return ENAMETOOLONG;
    for (int links = 0; links < MOST_LINKS; links++) {
        ssize_t length = names_descriptor(target) ? -1 : readlink(target, link, sizeof link);
        if (length <= 0) return 0;
        size_t kept = link[0] != '/' ? (size_t)(name_of(target) - target) : 0;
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
    int code = follow_links(path, output->target);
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

/* ---- What an output must not replace ---- */

static const char MODEL_NAMES[] = "*.gguf,*.safetensors,*.safetensors.index.json,*.onnx,*.pte,*.pt,"
                                  "*.pth,*.ckpt,*pytorch_model*.bin";
/* Such files need the others of their folder: a configuration, a tokenizer and so on. */
static const char FOLDER_MODEL_NAMES[] =
    "*.safetensors,*.safetensors.index.json,pytorch_model*.bin";

/* Ollama and Hugging Face's cache keep models under their hashes, so a name does not tell. */
static const struct {
    size_t offset, length;
    const char *bytes;
} MODEL_MARKS[] = {
    {0, 4, "GGUF"},       /* GGUF */
    {4, 5, "\0\0\0\0{"},  /* safetensors: the upper half of the header's length, then the header */
    {0, 4, "PK\x03\x04"}, /* a PyTorch checkpoint */
    {4, 4, "ET12"},       /* an ExecuTorch program */
};

typedef struct existing_file {
    const char *path;
    char resolved[PATH_MAX];
    struct stat status;
    char start[32]; /* zeros where it cannot be read */
} existing_file;

static bool same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static bool find_status(const char *path, int dash_means, struct stat *status) {
    return (strcmp(path, "-") == 0 ? fstat(dash_means, status) : stat(path, status)) == 0;
}

/* False unless it is a regular file. Pipes and terminals hold nothing that could be lost. */
static bool find_existing(const char *path, existing_file *file) {
    *file = (existing_file){.path = strcmp(path, "-") == 0 ? "/dev/stdout" : path};
    if (!find_status(path, STDOUT_FILENO, &file->status) || !S_ISREG(file->status.st_mode))
        return false;
    if (!realpath(file->path, file->resolved)) file->resolved[0] = '\0';
    int descriptor = open(file->path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return true;
    if (pread(descriptor, file->start, sizeof file->start, 0) < 0) file->start[0] = '\0';
    close(descriptor);
    return true;
}

static bool is_model(const existing_file *file) {
    for (size_t i = 0; i < COUNT_OF(MODEL_MARKS); i++)
        if (memcmp(file->start + MODEL_MARKS[i].offset, MODEL_MARKS[i].bytes,
                   MODEL_MARKS[i].length) == 0)
            return true;
    return list_matches(MODEL_NAMES, file->path) || list_matches(MODEL_NAMES, file->resolved);
}

/* Whether the folder holds the file, or a link to it, and also a name that matches `company`. */
static bool folder_holds(const char *path, const existing_file *file, const char *company) {
    DIR *folder = opendir(path);
    if (!folder) return false;
    bool has_file = false, has_company = false;
    for (const struct dirent *entry; !(has_file && has_company) && (entry = readdir(folder));) {
        struct stat member;
        has_company = has_company || list_matches(company, entry->d_name);
        has_file = has_file || (fstatat(dirfd(folder), entry->d_name, &member, 0) == 0 &&
                                same_file(&member, &file->status));
    }
    closedir(folder);
    return has_file && has_company;
}

static bool is_in_model_folder_of(const char *path, const existing_file *file) {
    return folder_holds(folder_of(path).text, file, FOLDER_MODEL_NAMES);
}

static int check_existing(const file_argument *output, const file_argument *files, size_t count) {
    existing_file file;
    const char *path = output->path;
    if (!find_existing(path, &file)) return STATUS_OK;
    if (is_model(&file))
        return FAIL("%s would replace the model file '%s'", output->name, file.path);
    /* A command may be run twice with its output in a model's folder. */
    bool is_expendable = file.status.st_size == 0 || strcmp(path, "-") == 0 ||
                         strncmp(file.start, output->writes, strlen(output->writes)) == 0;
    bool is_member = !is_expendable && (is_in_model_folder_of(path, &file) ||
                                        is_in_model_folder_of(file.resolved, &file));
    for (const file_argument *input = files; input < files + count; input++) {
        struct stat source;
        if (input->writes || !find_status(input->path, STDIN_FILENO, &source)) continue;
        if (same_file(&source, &file.status))
            return FAIL("%s would replace '%s', which is read as %s", output->name, file.path,
                        input->name);
        if (is_expendable) continue;
        if (S_ISDIR(source.st_mode) && folder_holds(input->path, &file, "*"))
            return FAIL("%s would replace '%s', a file of the folder that is read as %s",
                        output->name, file.path, input->name);
        is_member = is_member || is_in_model_folder_of(input->path, &file);
    }
    if (!is_member) return STATUS_OK;
    return FAIL("%s would replace '%s', a file of a model's folder", output->name, file.path);
}

/* Neither need exist yet, and either may be a link to where the other will be. */
static bool is_same_output(const char *first, const char *second) {
    char a[PATH_MAX], b[PATH_MAX];
    struct stat a_status, b_status;
    if (stat(first, &a_status) == 0 && !S_ISREG(a_status.st_mode)) return false;
    return follow_links(first, a) == 0 && follow_links(second, b) == 0 &&
           strcmp(name_of(a), name_of(b)) == 0 && stat(folder_of(a).text, &a_status) == 0 &&
           stat(folder_of(b).text, &b_status) == 0 && same_file(&a_status, &b_status);
}

int output_check_overwrites(const file_argument *files, size_t count) {
    for (const file_argument *output = files; output < files + count; output++) {
        if (!output->writes) continue;
        TRY(check_existing(output, files, count));
        for (const file_argument *other = files; other < output; other++)
            if (other->writes && is_same_output(other->path, output->path))
                return FAIL("%s would replace '%s', which %s writes", output->name, output->path,
                            other->name);
    }
    return STATUS_OK;
}
