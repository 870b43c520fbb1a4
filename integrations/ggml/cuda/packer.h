/* Has the card pack weights where they lie. The host would need many cores to keep up with a
 * loader. The card's lock must be held. */
#ifndef PLUGIN_CUDA_PACKER_H
#define PLUGIN_CUDA_PACKER_H

#include "card.h"

/* It starts with only `stream` set. */
typedef struct packer {
    CUstream stream;
    pm_buffer *scratch;
} packer;

/* Compiles the kernel for the weight's type. A failure only leaves the packing to the host. */
void packer_compile(card *own, const ggml_tensor *weight);
/* Like storage_pack(). Nothing else may use the weight until packer_finish(). */
pm_status packer_add(packer *self, storage *home, const ggml_tensor *weight, pm_error *error);
/* Waits for the weights. It must follow, also after a failure. */
pm_status packer_finish(packer *self, pm_error *error);

#endif
