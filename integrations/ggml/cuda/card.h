/* A device of llama.cpp's own CUDA back end, called "stock" here, whose products the plug-in takes.
 *
 * Stock tells its own devices, buffers and back ends by their addresses and GUID. So the plug-in
 * offers no device of its own, and replaces some entries in the tables of stock's. All of those are
 * ggml's interface for back ends, and none of stock's contexts is looked into. */
#ifndef PLUGIN_CUDA_CARD_H
#define PLUGIN_CUDA_CARD_H

#include "common/storage.h"
#include "driver.h"

typedef struct adopted adopted;
typedef struct staging staging;
typedef struct wrapped_backend wrapped_backend;

typedef struct card {
    device base; /* of which `dev` is stock's table as it was */
    ggml_backend_device *dev;
    ggml_backend_buffer_type *buft;
    ggml_backend_buffer *(*stock_alloc_buffer)(ggml_backend_buffer_type *, size_t size);
    size_t (*stock_get_alloc_size)(ggml_backend_buffer_type *, const ggml_tensor *);
    /* Whether stock's pool of scratch memory may free what a captured graph still uses. */
    bool has_legacy_pool;
    atomic_bool has_given_up; /* stock then computes everything */

    /* The device's lock guards the rest. */
    adopted *buffers; /* those with packed weights */
    wrapped_backend *backends;
    uint64_t epoch; /* counts the changes to which weights are packed */
} card;

/* The start of what ggml gets in place of a back end of stock's. */
struct wrapped_backend {
    ggml_backend backend; /* a copy of stock's, with its GUID and its context */
    ggml_backend *stock;
    card *card;
    wrapped_backend *next; /* of the card's */
    CUstream stream;       /* for our kernels */
    staging *staging;      /* for uploads, from the first that needs it */
};

enum { MAX_STOCK_DEVICES = 16 };

/* NULL if there are that many already. */
card *add_card(void);

/* Both are asked only about wrapped cards. */
card *card_of(const ggml_backend_device *dev);
card *card_of_buft(const ggml_backend_buffer_type *buft);

/* Locks the card and opens it. If that fails, nothing is held, and the card has given up. */
bool card_enter(card *self);
/* Waits until no kernel of ours runs on the card. Its lock must be held. */
pm_status wait_for_products(card *self, pm_error *error);
/* Leaves all products to stock from now on, and says why. */
void card_give_up(card *self, const pm_error *reason);

#endif
