/* `packmul exec`: runs a program with the llama.cpp plug-in loaded into it. */
#include "commands.h"
#include "plugin_path.h"
#include "report.h"
#include "shared.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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
