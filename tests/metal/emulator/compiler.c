/* Runs compile.py on the very text that the library hands to Metal, and keeps the result. */
#include "emulator.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct path {
    char text[PATH_MAX];
} path;

static path cached(uint64_t hash, const char *extension) {
    path found;
    snprintf(found.text, sizeof found.text, "%s/%016" PRIx64 ".%s", EMULATOR_CACHE, hash,
             extension);
    return found;
}

/* To show that a fault is caught, a test can have one piece of the text replaced. */
static char *edited(const char *source) {
    const char *old = emulator_text("REPLACE", ""), *at = strstr(source, old);
    REQUIRE(at, "the source has no \"%s\" to replace", old);
    char *text;
    REQUIRE(asprintf(&text, "%.*s%s%s", (int)(at - source), source, emulator_text("BY", ""),
                     at + strlen(old)) >= 0,
            "out of memory");
    return text;
}

static uint64_t hash_of(const char *text) {
    uint64_t hash = EMULATOR_SIGNATURE;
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

static void compile(const char *text, uint64_t hash) {
    path source = cached(hash, "metal"), unfinished = cached(hash, "new");
    FILE *file = fopen(source.text, "we");
    REQUIRE(file && fputs(text, file) >= 0 && fclose(file) == 0, "cannot write %s", source.text);
    /* An edited text runs only briefly. */
    char *optimization = emulator_text("REPLACE", NULL) ? "-O0" : "-O2";
    char *words[] = {"python3",    "-B", EMULATOR_COMPILER, source.text, unfinished.text,
                     optimization, NULL};
    char **variables = without_preloading();
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, cached(hash, "log").text,
                                     O_WRONLY | O_CREAT | O_TRUNC, 0644);
    pid_t child;
    int status;
    REQUIRE(posix_spawnp(&child, words[0], &actions, NULL, words, variables) == 0 &&
                waitpid(child, &status, 0) == child,
            "cannot run %s", EMULATOR_COMPILER);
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
void *compiler_load(const char *source, char *report, size_t size) {
    char *text = edited(source);
    uint64_t hash = hash_of(text);
    path compiled = cached(hash, "so");
    mkdir(EMULATOR_CACHE, 0755);
    int lock = open(cached(hash, "lock").text, O_RDWR | O_CREAT | O_CLOEXEC, 0644);
    REQUIRE(lock >= 0 && flock(lock, LOCK_EX) == 0, "cannot lock a file in %s", EMULATOR_CACHE);
    if (access(compiled.text, R_OK) != 0) compile(text, hash);
    void *loaded = NULL;
    if (access(compiled.text, R_OK) == 0) {
        loaded = dlopen(compiled.text, RTLD_NOW);
        REQUIRE(loaded, "%s", dlerror());
    } else {
        read_report(hash, report, size);
    }
    close(lock);
    free(text);
    return loaded;
}
