/* llama.cpp gives a card to the first back end that lists it, which is its own Vulkan or CUDA, and
 * where it cannot tell that two devices are one card it splits the model between them. */
#include "device.h"

#include <dlfcn.h>
#include <strings.h>

static bool is_one_of_ours(gg_device *theirs, device *devices, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (strcmp(theirs->description(theirs), devices[i].description) == 0) return true;
    }
    /* Only now, as asking for properties opens the device. */
    gg_device_properties other = {0}, own = {0};
    theirs->properties(theirs, &other);
    for (size_t i = 0; i < count && other.bus_id; i++) {
        devices[i].theirs.properties(&devices[i].theirs, &own);
        if (own.bus_id && strcasecmp(own.bus_id, other.bus_id) == 0) return true;
    }
    return false;
}

/* If it has a card that we do not offer, it is needed, and keeps all of its cards. */
static bool is_rival(gg_registry *other, device *devices, size_t count) {
    if (strcmp(other->name(other), "RPC") == 0) return false;
    size_t theirs = other->device_count(other), shared = 0;
    for (size_t i = 0; i < theirs; i++) {
        gg_device *card = other->device(other, i);
        bool is_gpu =
            card->type(card) == GG_DEVICE_GPU || card->type(card) == GG_DEVICE_INTEGRATED_GPU;
        shared += is_gpu && is_one_of_ours(card, devices, count);
    }
    if (shared > 0 && shared < theirs)
        ggml.log(GG_LOG_WARNING,
                 "packmul: the %s back end has other cards too, so llama.cpp will prefer it. "
                 "Choose with --device Packmul0\n",
                 other->name(other));
    return shared > 0 && shared == theirs;
}

/* A back end cannot be told to stop its threads, so its code has to stay. */
static void keep_loaded(const gg_registry *other) {
    Dl_info place;
    void *library = dladdr(other, &place)
                        ? dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE)
                        : NULL;
    if (library) dlclose(library);
}

void unload_rivals(device *devices, size_t count) {
    if (!ggml.registry_count || switch_is_on("PACKMUL_KEEP_BACKENDS")) return;
    for (size_t i = ggml.registry_count(); i-- > 0;) {
        gg_registry *other = ggml.registry_at(i);
        if (other == devices->theirs.registry || !is_rival(other, devices, count)) continue;
        ggml.log(GG_LOG_INFO,
                 "packmul: taking the place of the %s back end; PACKMUL_KEEP_BACKENDS=1 keeps it\n",
                 other->name(other));
        keep_loaded(other);
        ggml.unload(other);
    }
}
