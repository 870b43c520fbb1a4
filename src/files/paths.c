#include "files/paths.h"

#include "core/error.h"
#include "files/shown.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

enum { DIGITS = 5 };

const char *pm_path_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

bool pm_has_suffix(const char *text, const char *suffix) {
    size_t length = strlen(text), suffix_length = strlen(suffix);
    return length >= suffix_length && strcasecmp(text + length - suffix_length, suffix) == 0;
}

bool pm_path_exists(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0;
}

static pm_status join(const char *head, size_t length, const char *name, pm_path *path,
                      pm_error *error) {
    bool slash = length && head[length - 1] != '/';
    if (length + slash + strlen(name) >= sizeof path->text)
        return PM_FAIL(error, PM_ERROR_IO, "the path of '%s' is longer than %zu bytes",
                       pm_show(name).text, sizeof path->text - 1);
    memmove(path->text, head, length);
    if (slash) path->text[length++] = '/';
    memcpy(path->text + length, name, strlen(name) + 1);
    return PM_OK;
}

pm_status pm_path_inside(const char *folder, const char *name, pm_path *path, pm_error *error) {
    return join(folder, strlen(folder), name, path, error);
}

pm_status pm_path_beside(const char *neighbour, const char *name, pm_path *path, pm_error *error) {
    return join(neighbour, (size_t)(pm_path_name(neighbour) - neighbour), name, path, error);
}

bool pm_path_follow(pm_path *path) {
    pm_path target;
    ssize_t length = readlink(path->text, target.text, sizeof target.text - 1);
    if (length <= 0) return false;
    target.text[length] = '\0';
    return pm_path_beside(target.text[0] == '/' ? "" : path->text, target.text, path, NULL) ==
           PM_OK;
}

static bool read_digits(const char *text, unsigned *number) {
    *number = 0;
    for (int at = 0; at < DIGITS; at++) {
        if (text[at] < '0' || text[at] > '9') return false;
        *number = *number * 10 + (unsigned)(text[at] - '0');
    }
    return true;
}

bool pm_shard_name_parse(const char *path, pm_shard_name *name) {
    const char *start = pm_path_name(path);
    bool found = false;
    for (const char *of = strstr(start, "-of-"); of; of = strstr(of + 1, "-of-")) {
        pm_shard_name here;
        if (of - start < DIGITS || !read_digits(of - DIGITS, &here.number) ||
            !read_digits(of + 4, &here.count) || here.number > here.count)
            continue;
        here.number_at = (size_t)(of - DIGITS - path);
        *name = here;
        found = true;
    }
    return found;
}

void pm_shard_renumber(pm_path *path, const pm_shard_name *name, unsigned number) {
    for (size_t at = DIGITS; at-- > 0; number /= 10)
        path->text[name->number_at + at] = (char)('0' + number % 10);
}

void pm_shard_range(pm_path *path, const pm_shard_name *name, unsigned *first, unsigned *last) {
    pm_shard_renumber(path, name, 0);
    *first = pm_path_exists(path->text) ? 0 : 1;
    pm_shard_renumber(path, name, name->count);
    *last = *first == 0 && !pm_path_exists(path->text) ? name->count - 1 : name->count;
}

void pm_path_make_folders(pm_path folder) {
    for (char *slash = folder.text; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(folder.text, 0700);
        *slash = '/';
    }
    mkdir(folder.text, 0700);
}
