#include "plugin_path.h"

#include "commands.h"
#include "report.h"
#include "shared.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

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

int plugin_path_find(char path[PATH_MAX]) {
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
