/* Runs of a graph's nodes that one kernel or one product computes. */
#ifndef PLUGIN_FUSION_H
#define PLUGIN_FUSION_H

#include "product.h"

enum { MOST_MEMBERS = 24 }; /* a mix of 22 experts and a residual */

typedef struct fusion {
    /* Consecutive among the nodes that have work. Only the outputs are written to memory. */
    const gg_tensor *members[MOST_MEMBERS];
    size_t count;
    int end; /* the index of the node after them */

    const gg_tensor *main;  /* the member whose op chooses the kernel */
    const gg_tensor *input; /* what the first member starts from */
    const gg_tensor *result, *second_result;
    /* An input whose memory `result` may have, element on element. */
    const gg_tensor *replaceable;

    product product;           /* if `main` is one */
    const gg_tensor *norm;     /* a member before a ROPE */
    const gg_tensor *scale;    /* that a norm, or each expert, is multiplied by */
    const gg_tensor *residual; /* that is added to the mixed experts */
    const gg_tensor *clamp;    /* a member, if the chosen experts' weights are normalized */
} fusion;

/* The longest run that starts at this node, which has work and a kernel. Once the nodes have
 * memory, it also makes sure that no output lies on an input. */
fusion fuse(device *own, const gg_graph *graph, int index);

/* How many nodes of the whole graph read the tensor, also beyond our part of it; -1 if unknown. */
int count_uses(const gg_graph *graph, const gg_tensor *tensor);

/* Whether a tensor is a member, or a view of one. */
bool is_inside(const fusion *self, const gg_tensor *tensor);

/* patterns.c */
/* The most members that a pattern from this node on can have. */
size_t longest_pattern(const gg_tensor *first);
/* Fills in a fusion of all of its members, if they form a pattern. */
bool match_pattern(device *own, fusion *self);

/* The node that computes what a view shows, or the leaf that holds it. */
static inline const gg_tensor *origin_of(const gg_tensor *tensor) {
    while (is_passive(tensor) && op_of(tensor) != OP_NONE) tensor = tensor->src[0];
    return tensor;
}

#endif
