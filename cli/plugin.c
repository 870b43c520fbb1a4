/* `packmul plugin-path` finds the llama.cpp plug-in that came with this command, and `packmul exec`
 * runs a program with it. */
#include "base/report.h"
#include "base/shared.h"
#include "commands.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef __APPLE__
#include <mach-o/dyld.h>
#endif

static const char PLUGIN[] = "libggml-packmul.so";
/* From the command's folder: in a build, after `cmake --install`, and in the Python package. */
static const char *const FOLDERS[] = {".", LIBRARIES_FROM_COMMAND, "../lib"};

static bool find_own_folder(char folder[PATH_MAX]) {
    char program[PATH_MAX] = "/proc/self/exe";
#ifdef __APPLE__
    if (_NSGetExecutablePath(program, &(uint32_t){sizeof program}) != 0) return false;
#endif
    if (!realpath(program, folder)) return false;
    *strrchr(folder, '/') = '\0';
    return true;
}

/* Gives an absolute path, and returns a status of report.h. */
static int plugin_path_find(char path[PATH_MAX]) {
    char folder[PATH_MAX], candidate[2 * PATH_MAX];
    if (!find_own_folder(folder))
        return FAIL("cannot tell where this program is: %s", strerror(errno));
    for (size_t i = 0; i < COUNT_OF(FOLDERS); i++) {
        snprintf(candidate, sizeof candidate, "%s/%s/%s", folder, FOLDERS[i], PLUGIN);
        if (realpath(candidate, path)) return STATUS_OK;
    }
    return FAIL("%s is neither in %s nor in %s/%s; `make` builds it, and `make install` or pip "
                "installs it with this command",
                PLUGIN, folder, folder, LIBRARIES_FROM_COMMAND);
}

int plugin_path_command(int argc, char **argv) {
    shared_options shared = {0};
    const command_spec command = {
        .name = "plugin-path",
        .usage = "[options]",
        .description = "Print the absolute path of the llama.cpp plug-in that came with this "
                       "command, for GGML_BACKEND_PATH.",
        .examples = "packmul plugin-path\n"
                    "GGML_BACKEND_PATH=$(packmul plugin-path) llama-bench -m model.gguf",
        .shared = &shared,
        .shared_mask = SHARED_JSON,
    };
    int status;
    if (!options_parse(&command, argc, argv, &status)) return status;

    char path[PATH_MAX];
    TRY(plugin_path_find(path));
    if (shared.json) {
        json_writer json = {.stream = stdout};
        json_begin_object(&json, NULL);
        json_put_text(&json, "path", path);
        json_end_object(&json);
    } else {
        puts(path); /* Not escaped, since a program will open it. */
    }
    return STATUS_OK;
}

/* It lies beside the plug-in, and has ggml load that. */
static const char PRELOADED[] = "libpackmul-preload.so";

/* As in a shell, and in env(1). */
enum { STATUS_CANNOT_RUN = 126, STATUS_NOT_FOUND = 127 };

/* Our entry goes last, since a sanitizer's library must stay first. */
static int append_to(const char *variable, const char *entry) {
    const char *before = getenv(variable);
    char *list;
    if (asprintf(&list, "%s%s%s", before ? before : "", before && *before ? ":" : "", entry) < 0)
        return FAIL("no memory for $%s", variable);
    int failed = setenv(variable, list, 1);
    free(list);
    return failed ? FAIL("cannot set $%s: %s", variable, strerror(errno)) : STATUS_OK;
}

/* $LD_PRELOAD ends a path at a space, and $LD_LIBRARY_PATH does not. Both end one at a colon. */
static int preload_from(const char *folder) {
    char path[PATH_MAX + sizeof PRELOADED];
    snprintf(path, sizeof path, "%s/%s", folder, PRELOADED);
    if (access(path, R_OK) != 0) return FAIL("cannot read %s: %s", path, strerror(errno));
    if (strchr(path, ':'))
        return FAIL("cannot preload %s, since its path has a colon; install it elsewhere", path);
    if (!strchr(path, ' ')) return append_to("LD_PRELOAD", path);
    TRY(append_to("LD_LIBRARY_PATH", folder));
    return append_to("LD_PRELOAD", PRELOADED);
}

/* Preloading reaches every program with a shared ggml. $GGML_BACKEND_PATH also has ggml load the
 * plug-in again whenever it loads its own back ends again, and lets the plug-in say why it cannot
 * serve a static ggml. It holds only one path, so a back end of the user's keeps it. */
static int set_variables(void) {
    char path[PATH_MAX];
    TRY(plugin_path_find(path));
    if (setenv("GGML_BACKEND_PATH", path, 0) != 0)
        return FAIL("cannot set $GGML_BACKEND_PATH: %s", strerror(errno));
    *strrchr(path, '/') = '\0';
    return preload_from(path);
}

int exec_command(int argc, char **argv) {
    const char *program = NULL;
    const option_spec options[] = {{.name = "PROGRAM",
                                    .help = "The program to run. Its own arguments follow it.",
                                    .text = &program,
                                    .required = true}};
    shared_options shared = {0};
    const command_spec command = {
        .name = "exec",
        .usage = "[--] PROGRAM [ARGUMENT...]",
        .description =
            "Run a program that uses llama.cpp, with the plug-in loaded into it and into "
            "the programs that it starts. The plug-in prints a line when it starts work. "
            "PACKMUL_DEVICE chooses its devices. The exit status is the program's.",
        .examples = "packmul exec -- llama-server -m model.gguf\n"
                    "PACKMUL_DEVICE=cpu packmul exec -- python chat.py",
        .options = options,
        .option_count = COUNT_OF(options),
        .shared = &shared,
    };
    /* The words after the program's name are not ours to read. */
    int name_at = argc > 1 && strcmp(argv[1], "--") == 0 ? 2 : 1, status;
    if (!options_parse(&command, name_at < argc ? name_at + 1 : argc, argv, &status)) return status;

    TRY(set_variables());
    execvp(program, argv + name_at);
    int cause = errno;
    report(PM_LOG_ERROR, "cannot run %s: %s", program, strerror(cause));
    return cause == ENOENT ? STATUS_NOT_FOUND : STATUS_CANNOT_RUN;
}
