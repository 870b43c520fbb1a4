/* A second way in. If llama.cpp's back ends are linked to it, most of its programs read
 * $GGML_BACKEND_PATH only when an option names a device. With $LD_PRELOAD we announce ourselves. */
#include "host.h"

#include <dlfcn.h>

static bool is_preloaded(void) {
    const char *preloaded = getenv("LD_PRELOAD");
    Dl_info place;
    if (!preloaded || !dladdr(&ggml, &place)) return false;
    const char *slash = strrchr(place.dli_fname, '/');
    return strstr(preloaded, slash ? slash + 1 : place.dli_fname);
}

/* A program without ggml, such as a shell on the way to llama.cpp, is left alone. */
__attribute__((constructor)) static void announce(void) {
    void (*add)(gg_registry *), (*load_all)(void);
    size_t (*count)(void);
    if (!is_preloaded() || !host_look_up(NULL, "ggml_backend_register", (void *)&add) ||
        !host_look_up(NULL, "ggml_backend_load_all", (void *)&load_all) ||
        !host_look_up(NULL, "ggml_backend_reg_count", (void *)&count))
        return;
    /* llama.cpp loads its own only if it finds none. */
    if (count() == 0) load_all();
    gg_registry *registry = ggml_backend_init();
    if (registry) add(registry);
}
