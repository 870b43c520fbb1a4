#include "card.h"

static card cards[MAX_STOCK_DEVICES];
static size_t card_count;

card *add_card(void) { return card_count < COUNT(cards) ? &cards[card_count++] : NULL; }

card *card_of(const ggml_backend_device *dev) {
    card *self = cards;
    while (self->dev != dev) self++;
    return self;
}

card *card_of_buft(const ggml_backend_buffer_type *buft) {
    card *self = cards;
    while (self->buft != buft) self++;
    return self;
}

pm_status wait_for_products(card *self, pm_error *error) {
    for (const wrapped_backend *each = self->backends; each; each = each->next) {
        if (each->stream) CU_TRY(StreamSynchronize(each->stream), "finish a graph");
    }
    return PM_OK;
}

void card_give_up(card *self, const pm_error *reason) {
    if (atomic_exchange(&self->has_given_up, true)) return;
    self->epoch++;
    fprintf(stderr, "packmul: %s leaves everything to llama.cpp's CUDA back end: %.*s\n",
            self->base.name, (int)strcspn(reason->message, "\n"), reason->message);
}

bool card_enter(card *self) {
    pm_error error;
    pthread_mutex_lock(&self->base.lock);
    if (self->base.context) return true;
    if (!self->has_given_up) {
        if (device_open(&self->base, &error) == PM_OK) return true;
        card_give_up(self, &error);
    }
    device_leave(&self->base);
    return false;
}
