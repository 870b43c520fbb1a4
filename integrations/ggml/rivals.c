/* llama.cpp gives a card to the first back end that lists it, which is its own Vulkan or CUDA, and
 * where it cannot tell that two devices are one card it splits the model between them. So our cards
 * are taken out of the other back ends' lists. */
#include "device.h"

#include <dlfcn.h>

typedef struct offer {
    device *devices;
    size_t count;
    bool are_named;
} offer;

/* One that we took when we were loaded before is still in its back end's list, but not in ggml's.
 */
static bool is_registered(const gg_device *theirs) {
    for (size_t i = 0; i < ggml.dev_count(); i++) {
        if (ggml.dev_get(i) == theirs) return true;
    }
    return false;
}

static bool is_a_card(gg_device *theirs) {
    int type = theirs->get_type(theirs);
    return (type == GG_DEVICE_GPU || type == GG_DEVICE_INTEGRATED_GPU) &&
           strcmp(theirs->reg->get_name(theirs->reg), "RPC") != 0;
}

/* The first of ours with this card's name, if both back ends have equally many of that name. */
static device *find_by_name(const offer *ours, gg_device *card) {
    const char *name = card->get_description(card);
    gg_reg *other = card->reg;
    device *found = NULL;
    int surplus = 0;
    for (size_t i = 0; i < other->get_device_count(other); i++) {
        gg_device *theirs = other->get_device(other, i);
        surplus += strcmp(theirs->get_description(theirs), name) == 0;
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
static device *find_same_card(const offer *ours, gg_device *card) {
    device *named = find_by_name(ours, card);
    if (named && !(ours->are_named && *named->bus_id)) return named;
    gg_device_props props = {0};
    card->get_props(card, &props);
    if (!props.device_id) return named;
    for (device *own = ours->devices; own < ours->devices + ours->count; own++) {
        if (is_same_bus_id(own->bus_id, props.device_id)) return own;
    }
    return NULL;
}

/* A back end cannot be told to stop its threads, so its code has to stay. */
static void keep_loaded(const gg_reg *other) {
    Dl_info place;
    void *library = dladdr(other, &place)
                        ? dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE)
                        : NULL;
    if (library) dlclose(library);
}

/* ggml can only unload a whole back end. If it has other cards too, they are registered again, with
 * ours between them, since options such as --tensor-split go by the order. */
static void replace(const offer *ours, gg_reg *other) {
    gg_device *cards[MOST_CARDS];
    size_t count = smaller(other->get_device_count(other), MOST_CARDS), shared = 0;
    for (size_t i = 0; i < count; i++) {
        cards[i] = other->get_device(other, i);
        device *own =
            is_a_card(cards[i]) && is_registered(cards[i]) ? find_same_card(ours, cards[i]) : NULL;
        if (!own) continue;
        cards[i] = &own->theirs;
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
    ggml.unload(ours->devices->theirs.reg); /* in case this is the second time that we are loaded */
    for (size_t i = 0; i < count; i++) ggml.device_register(cards[i]);
}

static bool is_among(const gg_reg *reg, gg_reg *const *list, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (list[i] == reg) return true;
    }
    return false;
}

void replace_rivals(device *devices, size_t count, bool are_named) {
    if (switch_is_on("PACKMUL_KEEP_BACKENDS")) return;
    /* They are listed first, since replacing one changes ggml's list of devices. */
    gg_reg *others[32];
    size_t other_count = 0;
    for (size_t i = 0; i < ggml.dev_count() && other_count < COUNT(others); i++) {
        gg_reg *reg = ggml.dev_get(i)->reg;
        if (reg && reg != devices->theirs.reg && !is_among(reg, others, other_count))
            others[other_count++] = reg;
    }
    offer ours = {devices, count, are_named};
    for (size_t i = 0; i < other_count; i++) replace(&ours, others[i]);
}
