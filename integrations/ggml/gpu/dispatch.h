/* The ops around the products, as dispatches of the plug-in's kernels. */
#ifndef PLUGIN_DISPATCH_H
#define PLUGIN_DISPATCH_H

#include "fusion.h"
#include "gpu.h"

typedef union any_arguments {
    Arguments common;
    MixArguments mix;
    RopeArguments rope;
    AttentionArguments attention;
} any_arguments;

_Static_assert(sizeof(any_arguments) <= 128, "Vulkan promises no more push constants");

enum { LONGEST_GRID = 65535 }; /* along one axis: all that Vulkan promises */

typedef struct dispatch {
    const char *name; /* for the profile */
    kernel kernel;
    any_arguments arguments;
    uint32_t grid[3];
    double operations; /* of arithmetic, where they outweigh the bytes */
} dispatch;

/* ---- Each family of ops says which nodes it supports, and describes a fusion's dispatch. ---- */

/* elements.c */
uint32_t map_variant(const gg_tensor *node); /* ABSENT if there is none */
bool map_supports(const gg_tensor *node);
dispatch map_dispatch(const capabilities *can, const gg_tensor *node);
bool move_supports(const gg_tensor *node);
dispatch move_dispatch(const capabilities *can, const gg_tensor *node);
dispatch mix_dispatch(const capabilities *can, const fusion *fused);

/* rows.c: norms, sums, softmax, sorting and routing */
bool rows_supports(const gg_tensor *node);
dispatch rows_dispatch(const capabilities *can, const fusion *fused);

/* rope.c */
bool rope_supports(const gg_tensor *node);
dispatch rope_dispatch(const capabilities *can, const fusion *fused);

/* attention.c. With splits, the first dispatch writes to `partials` and a second one joins them. */
enum { PARTIALS_BYTES = 10 << 20 };
bool attention_supports(const capabilities *can, const gg_tensor *node);
bool attention_is_split(const capabilities *can, const gg_tensor *node);
dispatch attention_dispatch(const capabilities *can, const gg_tensor *node, const char *partials);
dispatch attention_join_dispatch(const capabilities *can, const gg_tensor *node,
                                 const char *partials);

/* ---- dispatch.c: what the families share ---- */

/* Whether 32 bits hold its strides and the count of its elements. True for NULL. */
bool is_addressable(const gg_tensor *tensor);
/* The quantized types of blocks.glsl. */
bool has_cache_blocks(const gg_tensor *tensor);
/* Whether its rows are dense, and start at multiples of so many bytes. */
bool is_aligned(const gg_tensor *tensor, size_t bytes);
/* Whether kernels can move it four elements at a time. True for NULL. */
bool goes_in_fours(const gg_tensor *tensor);

static inline uint64_t address_of(const gg_tensor *tensor) {
    return tensor ? (uintptr_t)tensor->data : 0;
}

static inline uint32_t type_of(const gg_tensor *tensor) {
    return tensor ? (uint32_t)tensor->type : ABSENT;
}

Operand operand_of(const gg_tensor *tensor);
/* y's shape, and b's as the other. `b` may be NULL. */
Arguments arguments_of(const gg_tensor *y, const gg_tensor *a, const gg_tensor *b);
void copy_shape(uint32_t shape[GG_AXES], const gg_tensor *tensor);

/* With constants that no kernel minds, and about so many threads in a workgroup. */
dispatch start_dispatch(const capabilities *can, const char *name, shader which, uint64_t threads);
void set_grid(dispatch *self, uint64_t workgroups);

#endif
