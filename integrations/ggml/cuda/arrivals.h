/* The weights of one buffer that a loader writes in pieces, as llama.cpp does unless it maps the
 * file. Stock writes the pieces, since even a copy of them would slow the loader down by half. A
 * thread then fetches each complete weight and packs it, while the next one arrives. The card's
 * lock must be held. */
#ifndef PLUGIN_CUDA_ARRIVALS_H
#define PLUGIN_CUDA_ARRIVALS_H

#include "card.h"

/* It starts with only `home` set, and needs end_arrivals() before that is destroyed. */
typedef struct arrivals {
    storage *home;
    const char *next_piece; /* its address, if a weight is under way */
    const ggml_backend *sender;
    pthread_t packer;
    bool is_packing;

    /* The rest belongs to the packer while it is packing. */
    ggml_backend_buffer *room; /* for the plain bytes of the largest weight so far */
    char *plain;
    uint64_t offset, size, rows;
    pm_weight *packed;
    pm_status status;
    pm_error error;
} arrivals;

/* Whether the piece is the last of a weight that has come in order, and through one back end. */
bool completes_weight(arrivals *self, const ggml_tensor *weight, const ggml_backend *backend,
                      size_t offset, size_t size);
/* The packer must be idle, and the weight's plain bytes on the card. Nothing may touch them before
 * one of the two waits below, which also pass a failure on to the card. */
pm_status start_packing(arrivals *self, const ggml_tensor *weight, pm_error *error);
void wait_for_packing(arrivals *self);
/* This one also frees the memory that only a loader needs. */
void end_arrivals(arrivals *self);

#endif
