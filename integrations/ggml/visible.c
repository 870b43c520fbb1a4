/* The cards that the user has left visible to llama.cpp, by the variables of its own back ends. */
#include "device.h"

#include <dlfcn.h>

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
