#include "devices.h"

#include "weights.h"
#include "wrapper.h"

#include <dlfcn.h>

/* ---- ggml_backend_device_i ---- */

static const char *get_name(ggml_backend_device *dev) { return card_of(dev)->base.name; }

static ggml_backend *init_backend(ggml_backend_device *dev, const char *parameters) {
    card *self = card_of(dev);
    ggml_backend *stock = self->base.dev.init_backend(dev, parameters);
    return stock ? wrap_backend(self, stock) : NULL;
}

/* ---- Wrapping ---- */

static void count_epoch(device *own) { ((card *)own)->epoch++; }

static const device_kind cuda_kind = {.find_storage = find_storage, .drop_recordings = count_epoch};

static bool is_preloaded(void) {
    Dl_info place;
    void *first = dlsym(RTLD_DEFAULT, "ggml_backend_dev_by_name");
    const char *slash = first && dladdr(first, &place) ? strrchr(place.dli_fname, '/') : NULL;
    return slash && strstr(slash, "packmul");
}

/* A preloaded plug-in gives a device both names, in preload.c. Otherwise a device keeps stock's
 * name if the program's options use that. */
static bool options_name_stock_devices(void) {
    static const char *const variables[] = {"LLAMA_ARG_DEVICE", "MTMD_BACKEND_DEVICE"};
    bool is_named = false;
    for (size_t i = 0; i < COUNT(variables); i++) {
        const char *value = getenv(variables[i]);
        is_named |= value && strcasestr(value, "CUDA");
    }
    FILE *arguments = fopen("/proc/self/cmdline", "re");
    char *argument = NULL;
    for (size_t size = 0; arguments && getdelim(&argument, &size, '\0', arguments) > 0;) {
        for (char *rest, *word = strtok_r(argument, ",/", &rest); word && !strchr(word, '.');
             word = strtok_r(NULL, ",/", &rest))
            is_named |= strncasecmp(word, "CUDA", 4) == 0 && word[4] &&
                        !word[4 + strspn(word + 4, "0123456789")];
    }
    free(argument);
    if (arguments) fclose(arguments);
    return is_named;
}

static bool is_built_without_virtual_memory(ggml_backend_reg *stock) {
    ggml_backend_get_features_t *get_features =
        (ggml_backend_get_features_t *)stock->get_proc_address(stock, GET_FEATURES);
    for (const ggml_backend_feature *each = get_features ? get_features(stock) : NULL;
         each && each->name; each++) {
        if (strcmp(each->name, "NO_VMM") == 0) return true;
    }
    return false;
}

static void wrap_card(ggml_backend_reg *stock, size_t index, int ordinal, bool keeps_name) {
    ggml_backend_device *dev = stock->get_device(stock, index);
    if (dev->init_backend == init_backend) return;
    card *self = add_card();
    if (!self) return;
    *self = (card){
        .base = {.dev = *dev, .kind = &cuda_kind, .lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP},
        .dev = dev,
        .buft = dev->get_buffer_type(dev)};
    snprintf(self->base.name, sizeof self->base.name, "Packmul%zu", index);
    if (keeps_name) snprintf(self->base.name, sizeof self->base.name, "%s", dev->get_name(dev));
    snprintf(self->base.id, sizeof self->base.id, "cuda:%d", ordinal);
    int has_virtual_memory = 0;
    cu.DeviceGetAttribute(&has_virtual_memory,
                          CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, ordinal);
    self->has_legacy_pool = !has_virtual_memory || is_built_without_virtual_memory(stock);
    wrap_buffer_type(self);
    dev->get_name = get_name;
    dev->init_backend = init_backend;
}

/* Sets a bit for each card in a list such as "cuda:0,cuda:2". */
static pm_status parse_cards(const char *wanted, int count, uint64_t *chosen, pm_error *error) {
    *chosen = strcmp(wanted, "cuda") == 0 ? UINT64_MAX : 0;
    for (const char *id = wanted; *id && *chosen != UINT64_MAX; id += *id == ',') {
        const char *digits = id + strlen("cuda:");
        char *end = NULL;
        long ordinal = strncmp(id, "cuda:", strlen("cuda:")) ? -1 : strtol(digits, &end, 10);
        if (ordinal < 0 || ordinal >= count || ordinal >= MAX_CARDS || end == digits ||
            (*end && *end != ','))
            return FAIL(error, PM_ERROR_NO_DEVICE,
                        "PACKMUL_DEVICE names \"%.*s\". With CUDA it takes cuda, or cards from "
                        "cuda:0 to cuda:%d",
                        (int)min_u64(strcspn(id, ","), 64), id, count - 1);
        *chosen |= 1ULL << ordinal;
        id = end;
    }
    return PM_OK;
}

pm_status wrap_cards(ggml_backend_reg *stock, const char *wanted, pm_error *error) {
    int count = 0;
    uint64_t chosen;
    TRY(driver_open(error));
    CU_TRY(DeviceGetCount(&count), "count its cards");
    TRY(parse_cards(wanted, count, &chosen, error));
    /* With this, stock spreads a layer over several streams, and fails if it gets only a part. */
    unsetenv("GGML_CUDA_GRAPH_OPT");
    bool keeps_names = !is_preloaded() && options_name_stock_devices();
    for (size_t i = 0; i < stock->get_device_count(stock); i++) {
        /* $GGML_CUDA_DEVICES may ask for more devices than cards, which then take turns. */
        int ordinal = (int)i % (int)max_u64((uint64_t)count, 1);
        if (chosen >> ordinal & 1) wrap_card(stock, i, ordinal, keeps_names);
    }
    return PM_OK;
}
