/* The way in through $LD_PRELOAD. ggml reads $GGML_BACKEND_PATH only when a program has it search
 * for back ends, which most programs skip if some are linked to it.
 *
 * This file is part of the plug-in, and is also all of the small library that `packmul exec`
 * preloads. That one has ggml load the plug-in from beside it. So a shell or Python on the way to
 * llama.cpp gets no OpenMP runtime, which would take the place of the program's own, and which pins
 * the process to one core if $OMP_PROC_BIND is set. */
#include "common/abi.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static bool has_tried;

/* Gives the plug-in's path, unless this library was not preloaded. */
static bool find_plugin(char path[PATH_MAX]) {
    const char *preloaded = getenv("LD_PRELOAD");
    Dl_info place;
    if (!preloaded || !dladdr(&has_tried, &place)) return false;
    const char *slash = strrchr(place.dli_fname, '/'), *name = slash ? slash + 1 : place.dli_fname;
    if (!strstr(preloaded, name)) return false;
#ifdef PLUGIN_FILE
    snprintf(path, PATH_MAX, "%.*s" PLUGIN_FILE, (int)(name - place.dli_fname), place.dli_fname);
#else
    snprintf(path, PATH_MAX, "%s", place.dli_fname);
#endif
    return true;
}

/* It goes through ggml's own loader, which checks the number of the plug-in's interface. */
static void load_once(void *library) {
    if (has_tried) return;
    has_tried = true;
    ggml_backend_reg *(*reg_by_name)(const char *) = dlsym(library, "ggml_backend_reg_by_name");
    ggml_backend_reg *(*load)(const char *) = dlsym(library, "ggml_backend_load");
    char path[PATH_MAX];
    if (reg_by_name && load && find_plugin(path) && !reg_by_name(PLUGIN_NAME)) load(path);
}

/* A program may open llama.cpp after it has started, as Python does. Its ggml is then not among the
 * global symbols, but can be found through the caller's library. */
static void *open_ggml(const char *symbol, const void *caller) {
    Dl_info place;
    if (dlsym(RTLD_NEXT, symbol) || !dladdr(caller, &place)) return RTLD_NEXT;
    return dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
}

static void close_ggml(void *library) {
    if (library && library != RTLD_NEXT) dlclose(library);
}

/* llama.cpp counts its back ends before it loads a model, which is our only chance in such a
 * program. */
size_t ggml_backend_reg_count(void) {
    void *library = open_ggml(__func__, __builtin_return_address(0));
    size_t (*their_count)(void) = library ? dlsym(library, __func__) : NULL;
    size_t count = 0;
    if (their_count && their_count != ggml_backend_reg_count) {
        /* With none so far, llama.cpp is about to load its own, and would not if it found ours. */
        if (their_count() > 0) load_once(library);
        count = their_count();
    }
    close_ggml(library);
    return count;
}

/* A card that we have wrapped also answers to the name that it had, such as CUDA0. */
ggml_backend_device *ggml_backend_dev_by_name(const char *name) {
    void *library = open_ggml(__func__, __builtin_return_address(0));
    ggml_backend_device *(*by_name)(const char *) = library ? dlsym(library, __func__) : NULL;
    ggml_backend_device *found = NULL;
    if (by_name && by_name != ggml_backend_dev_by_name && !(found = by_name(name)) &&
        strncasecmp(name, STOCK_CUDA, strlen(STOCK_CUDA)) == 0) {
        char ours[32];
        snprintf(ours, sizeof ours, PLUGIN_NAME "%s", name + strlen(STOCK_CUDA));
        found = by_name(ours);
        if (found && strcmp(found->reg->get_name(found->reg), STOCK_CUDA) != 0) found = NULL;
    }
    close_ggml(library);
    return found;
}

/* ggml's own tools never count, and read $GGML_BACKEND_PATH instead; this serves them if it names
 * another file or none. A program without ggml is left alone. */
__attribute__((constructor)) static void load_at_start(void) {
    const char *named = getenv("GGML_BACKEND_PATH");
    void (*load_all)(void) = dlsym(RTLD_DEFAULT, "ggml_backend_load_all");
    size_t (*dev_count)(void) = dlsym(RTLD_DEFAULT, "ggml_backend_dev_count");
    char path[PATH_MAX];
    if (!load_all || !dev_count || !find_plugin(path) || (named && strcmp(named, path) == 0))
        return;
    if (dev_count() == 0) load_all();
    load_once(RTLD_DEFAULT);
}
