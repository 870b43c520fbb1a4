/* The weights of one buffer that a loader writes in pieces, as llama.cpp does unless it maps the
 * file. Stock writes the pieces, since even a copy of them would slow the loader down by half. A
 * thread then fetches each complete weight and packs it, while the next one arrives. The card's
 * lock must be held. */
#ifndef PLUGIN_CUDA_ARRIVALS_H
#define PLUGIN_CUDA_ARRIVALS_H

#include "card.h"

typedef struct arrivals arrivals;

/* NULL if there is no memory. */
arrivals *arrivals_create(card *own);
void arrivals_destroy(arrivals *self);

/* Whether the piece is the last of a weight that has come in order, and through one back end. */
bool completes_weight(arrivals *self, const ggml_tensor *weight, const ggml_backend *backend,
                      size_t offset, size_t size);
/* The packer must be idle, and the weight's plain bytes on the card. Nothing may touch them before
 * one of the two waits below, which also pass a failure on to the card. */
pm_status start_packing(arrivals *self, storage *home, const ggml_tensor *weight, pm_error *error);
void wait_for_packing(arrivals *self);
/* This one also frees the memory that only a loader needs. */
void end_arrivals(arrivals *self);

#endif
