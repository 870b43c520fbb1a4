/* The way in through $LD_PRELOAD. ggml reads $GGML_BACKEND_PATH only when a program has it search
 * for back ends, which most programs skip if some are linked to it. */
#include "device.h"

#include <dlfcn.h>

/* Our own file if it was preloaded, or else NULL. */
static const char *preloaded_path(void) {
    const char *preloaded = getenv("LD_PRELOAD");
    Dl_info place;
    if (!preloaded || !dladdr(&ggml, &place)) return NULL;
    const char *slash = strrchr(place.dli_fname, '/');
    return strstr(preloaded, slash ? slash + 1 : place.dli_fname) ? place.dli_fname : NULL;
}

/* ggml's own loader checks the number of our interface, which registering directly would skip. */
static void load_into(void *library) {
    const char *path = plugin_was_loaded() ? NULL : preloaded_path();
    gg_reg *(*load)(const char *);
    if (path && host_look_up(library, "ggml_backend_load", (void *)&load)) load(path);
}

/* llama.cpp counts its back ends before it loads a model. That is our only chance in a program
 * which opens llama.cpp after it has started, as Python does. While the count is 0, llama.cpp is
 * still to load its own, and would not if it found ours. */
size_t ggml_backend_reg_count(void) {
    const char *name = "ggml_backend_reg_count";
    void *library = NULL, *next = dlsym(RTLD_NEXT, name);
    if (!next) library = host_open_library_of(__builtin_return_address(0));
    if (library) next = dlsym(library, name);
    size_t (*their_count)(void) = (size_t(*)(void))next;
    size_t count = 0;
    if (their_count && their_count != ggml_backend_reg_count) {
        if (their_count() > 0) load_into(library);
        count = their_count();
    }
    if (library) dlclose(library);
    return count;
}

/* ggml's own tools never count, and read $GGML_BACKEND_PATH instead; this serves them if it is not
 * set. A program without ggml, such as a shell on the way to llama.cpp, is left alone. */
__attribute__((constructor)) static void load_at_start(void) {
    const char *own = preloaded_path(), *named = getenv("GGML_BACKEND_PATH");
    void (*load_all)(void);
    size_t (*dev_count)(void);
    if (!own || (named && strcmp(named, own) == 0) ||
        !host_look_up(NULL, "ggml_backend_load_all", (void *)&load_all) ||
        !host_look_up(NULL, "ggml_backend_dev_count", (void *)&dev_count))
        return;
    if (dev_count() == 0) load_all();
    load_into(NULL);
}
