/* FLASH_ATTN_EXT: the choice of kernel, of its tile of queries, and of the splits of the KV
 * cache. */
#ifndef PLUGIN_ATTENTION_H
#define PLUGIN_ATTENTION_H

#include "dispatch.h"

bool attention_uses_matrix_units(const capabilities *caps, const ggml_tensor *node);
/* NULL if it has none. Of the node's sources, the second dispatch reads only these. */
const ggml_tensor *attention_sinks(const ggml_tensor *node);

/* With splits, the first dispatch writes up to workspace_bytes to `partials`, and a second one
 * combines them. */
bool attention_supports(const capabilities *caps, const ggml_tensor *node);
bool attention_is_split(const capabilities *caps, const ggml_tensor *node);
dispatch attention_dispatch(const capabilities *caps, const ggml_tensor *node,
                            const char *partials);
dispatch attention_reduce_dispatch(const capabilities *caps, const ggml_tensor *node,
                                   const char *partials);

#endif
