/* Compiled kernels, kept by the hash of their text. */
#include "emulation.h"

#include <fcntl.h>
#include <inttypes.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static cached_path cached(uint64_t hash, const char *extension) {
    cached_path found;
    snprintf(found.text, sizeof found.text, "%s/%016" PRIx64 ".%s", EMULATOR_CACHE, hash,
             extension);
    return found;
}

static uint64_t hash_of(const char *text, uint64_t hash) {
    for (; *text; text++) hash = (hash ^ (unsigned char)*text) * 0x100000001b3;
    return hash;
}

/* The compiler must not load the emulator, and with it ASan. */
static char **without_preloading(void) {
    size_t count = 0;
    while (environ[count]) count++;
    char **kept = calloc(count + 1, sizeof *kept), **next = kept;
    REQUIRE(kept, "out of memory");
    for (size_t i = 0; i < count; i++)
        if (strncmp(environ[i], "LD_PRELOAD=", strlen("LD_PRELOAD=")) != 0) *next++ = environ[i];
    return kept;
}

static void compile(const char *text, const char *command, uint64_t hash) {
    cached_path source = cached(hash, "source"), unfinished = cached(hash, "new");
    FILE *file = fopen(source.text, "we");
    REQUIRE(file && fputs(text, file) >= 0 && fclose(file) == 0, "cannot write %s", source.text);
    char *words[] = {"/bin/sh", "-c", (char *)command, "sh", source.text, unfinished.text, NULL};
    char **variables = without_preloading();
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, cached(hash, "log").text,
                                     O_WRONLY | O_CREAT | O_TRUNC, 0644);
    pid_t child;
    int status;
    REQUIRE(posix_spawn(&child, words[0], &actions, NULL, words, variables) == 0 &&
                waitpid(child, &status, 0) == child,
            "cannot run %s", command);
    posix_spawn_file_actions_destroy(&actions);
    free(variables);
    if (status == 0) rename(unfinished.text, cached(hash, "so").text);
}

static void read_report(uint64_t hash, char *report, size_t size) {
    FILE *file = fopen(cached(hash, "log").text, "re");
    REQUIRE(file, "the compiler left no report");
    report[fread(report, 1, size - 1, file)] = '\0';
    fclose(file);
}

/* Tests run side by side, and the lock lets only the first of them compile. */
bool cache_compile(const char *text, const char *command, cached_path *compiled, char *report,
                   size_t size) {
    uint64_t hash = hash_of(text, hash_of(command, EMULATOR_SIGNATURE));
    *compiled = cached(hash, "so");
    mkdir(EMULATOR_CACHE, 0755);
    int lock = open(cached(hash, "lock").text, O_RDWR | O_CREAT | O_CLOEXEC, 0644);
    REQUIRE(lock >= 0 && flock(lock, LOCK_EX) == 0, "cannot lock a file in %s", EMULATOR_CACHE);
    if (access(compiled->text, R_OK) != 0) compile(text, command, hash);
    bool exists = access(compiled->text, R_OK) == 0;
    if (!exists) read_report(hash, report, size);
    close(lock);
    return exists;
}
