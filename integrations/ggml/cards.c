#include "cards.h"

#include <dlfcn.h>

/* ---- Visible cards ---- */

/* Only a vendor's own library knows which cards its variable means: their numbers are not Vulkan's,
 * and the variable may hold UUIDs. The two libraries have the same three functions, and none of
 * those takes memory on a card. */
typedef struct vendor {
    uint32_t id;
    const char *variables[3];
    const char *library, *init, *get_count, *get_bus_id;
} vendor;

static const vendor vendors[] = {{0x10de,
                                  {"CUDA_VISIBLE_DEVICES"},
                                  "libcuda.so.1",
                                  "cuInit",
                                  "cuDeviceGetCount",
                                  "cuDeviceGetPCIBusId"},
                                 {0x1002,
                                  {"HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"},
                                  "libamdhip64.so",
                                  "hipInit",
                                  "hipGetDeviceCount",
                                  "hipDeviceGetPCIBusId"}};

/* If the library cannot say, no card of that vendor is known to be allowed. */
static int ask_vendor(const vendor *maker, const char *variable, const pm_device_info *card) {
    int (*init)(unsigned), (*get_count)(int *), (*get_bus_id)(char *, int length, int ordinal);
    /* It stays loaded, as it may have started threads. */
    void *library = dlopen(maker->library, RTLD_LAZY);
    if (!host_look_up(library, maker->init, (void *)&init) ||
        !host_look_up(library, maker->get_count, (void *)&get_count) ||
        !host_look_up(library, maker->get_bus_id, (void *)&get_bus_id)) {
        fprintf(stderr,
                "packmul: passing over %s: %s is set, and only %s can tell which cards it names. "
                "PACKMUL_DEVICE=%s takes this one anyway\n",
                card->name, variable, maker->library, card->id);
        return HIDDEN;
    }
    int count = 0;
    if (init(0) != 0 || get_count(&count) != 0) return HIDDEN; /* as when all are hidden */
    for (int ordinal = 0; ordinal < count; ordinal++) {
        char bus_id[32];
        if (get_bus_id(bus_id, sizeof bus_id, ordinal) == 0 && is_same_bus_id(card->bus_id, bus_id))
            return ordinal;
    }
    return HIDDEN;
}

static int position_for_vendor(const pm_device_info *card) {
    for (const vendor *maker = vendors; maker < vendors + COUNT(vendors); maker++) {
        for (const char *const *variable = maker->variables; *variable; variable++) {
            if (maker->id == card->vendor_id && getenv(*variable))
                return ask_vendor(maker, *variable, card);
        }
    }
    return 0;
}

/* The list has Vulkan's own numbers, like our ids, with commas or spaces between them. */
static int position_in(const char *list, const pm_device_info *card) {
    const char *colon = strchr(card->id, ':');
    for (int position = 0; colon; position++) {
        char *end;
        list += strspn(list, ", ");
        unsigned long number = strtoul(list, &end, 10);
        if (end == list) break;
        if (number == strtoul(colon + 1, NULL, 10)) return position;
        list = end;
    }
    return HIDDEN;
}

int visible_position(const pm_device_info *card) {
    const char *list = getenv("GGML_VK_VISIBLE_DEVICES");
    if (card->kind == PM_DEVICE_CPU) return 0;
    if (!list) return position_for_vendor(card);
    int position = position_in(list, card);
    return position == HIDDEN || position_for_vendor(card) == HIDDEN ? HIDDEN : position;
}

/* ---- Taking cards from other back ends ---- */

/* llama.cpp gives a card to the first back end that lists it, which is its own Vulkan or CUDA, and
 * where it cannot tell that two devices are one card it splits the model between them. So our cards
 * are taken out of the other back ends' lists. */
typedef struct offer {
    device *devices;
    size_t count;
    bool are_named;
} offer;

/* One that we took when we were loaded before is still in its back end's list, but not in ggml's.
 */
static bool is_registered(const ggml_backend_device *dev) {
    for (size_t i = 0; i < ggml.dev_count(); i++) {
        if (ggml.dev_get(i) == dev) return true;
    }
    return false;
}

static bool is_a_card(ggml_backend_device *dev) {
    int type = dev->get_type(dev);
    return (type == GGML_BACKEND_DEVICE_TYPE_GPU || type == GGML_BACKEND_DEVICE_TYPE_IGPU) &&
           strcmp(dev->reg->get_name(dev->reg), "RPC") != 0;
}

/* The first of ours with this card's name, if both back ends have equally many of that name. */
static device *find_by_name(const offer *ours, ggml_backend_device *card) {
    const char *name = card->get_description(card);
    ggml_backend_reg *other = card->reg;
    device *found = NULL;
    int surplus = 0;
    for (size_t i = 0; i < other->get_device_count(other); i++) {
        ggml_backend_device *dev = other->get_device(other, i);
        surplus += strcmp(dev->get_description(dev), name) == 0;
    }
    for (device *own = ours->devices + ours->count; own-- > ours->devices;) {
        if (own->is_repeated || strcmp(own->description, name) != 0) continue;
        found = own;
        surplus--;
    }
    return surplus == 0 ? found : NULL;
}

/* Our device on the same card, or NULL. Asking CUDA for a card's address takes memory on the card,
 * so names decide where they can: unless the user has named our cards, we have none that the other
 * back end's variable hides, and equally many of one name are then the same ones. */
static device *find_same_card(const offer *ours, ggml_backend_device *card) {
    device *named = find_by_name(ours, card);
    if (named && !(ours->are_named && *named->bus_id)) return named;
    ggml_backend_dev_props props = {0};
    card->get_props(card, &props);
    if (!props.device_id) return named;
    for (device *own = ours->devices; own < ours->devices + ours->count; own++) {
        if (is_same_bus_id(own->bus_id, props.device_id)) return own;
    }
    return NULL;
}

/* A back end cannot be told to stop its threads, so its code has to stay. */
static void keep_loaded(const ggml_backend_reg *other) {
    Dl_info place;
    void *library = dladdr(other, &place)
                        ? dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE)
                        : NULL;
    if (library) dlclose(library);
}

/* ggml can only unload a whole back end. If it has other cards too, they are registered again, with
 * ours between them, since options such as --tensor-split go by the order. */
static void replace(const offer *ours, ggml_backend_reg *other) {
    ggml_backend_device *cards[MAX_CARDS];
    size_t count = min_u64(other->get_device_count(other), MAX_CARDS), shared = 0;
    for (size_t i = 0; i < count; i++) {
        cards[i] = other->get_device(other, i);
        device *own =
            is_a_card(cards[i]) && is_registered(cards[i]) ? find_same_card(ours, cards[i]) : NULL;
        if (!own) continue;
        cards[i] = &own->dev;
        shared++;
        for (device *each = ours->devices; each < ours->devices + ours->count; each++) {
            if (strcmp(each->description, own->description) == 0)
                each->replaced = other->get_name(other);
        }
    }
    if (shared == 0) return;
    keep_loaded(other);
    ggml.unload(other);
    if (shared == count) return;
    ggml.unload(ours->devices->dev.reg); /* in case this is the second time that we are loaded */
    for (size_t i = 0; i < count; i++) ggml.device_register(cards[i]);
}

static bool is_among(const ggml_backend_reg *reg, ggml_backend_reg *const *list, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (list[i] == reg) return true;
    }
    return false;
}

void take_over_cards(device *devices, size_t count, bool are_named) {
    if (env_is_set("PACKMUL_KEEP_BACKENDS")) return;
    /* They are listed first, since replacing one changes ggml's list of devices. */
    ggml_backend_reg *others[32];
    size_t other_count = 0;
    for (size_t i = 0; i < ggml.dev_count() && other_count < COUNT(others); i++) {
        ggml_backend_reg *reg = ggml.dev_get(i)->reg;
        if (reg && reg != devices->dev.reg && !is_among(reg, others, other_count))
            others[other_count++] = reg;
    }
    offer ours = {devices, count, are_named};
    for (size_t i = 0; i < other_count; i++) replace(&ours, others[i]);
}
