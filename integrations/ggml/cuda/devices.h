/* Puts the plug-in into the tables of stock's CUDA devices. */
#ifndef PLUGIN_CUDA_DEVICES_H
#define PLUGIN_CUDA_DEVICES_H

#include "card.h"

/* Wraps the cards that `wanted` names: "cuda" for all, or a list such as "cuda:0,cuda:2". */
pm_status wrap_cards(ggml_backend_reg *stock, const char *wanted, pm_error *error);

#endif
