/* Finds the consecutive nodes that one product or one kernel can compute. */
#ifndef PLUGIN_FUSION_H
#define PLUGIN_FUSION_H

#include "product.h"

enum { MAX_MEMBERS = 24 }; /* the sum of 21 experts and a gated one, with a residual */

/* The nodes that one dispatch or one product computes, which may be a single one. */
typedef struct fusion {
    /* Consecutive among the nodes that have work. Only the outputs are written to memory. */
    const ggml_tensor *members[MAX_MEMBERS];
    size_t count;
    int end; /* the index of the node after them */

    const ggml_tensor *main;  /* the member whose op chooses the kernel */
    const ggml_tensor *input; /* what the first member starts from */
    const ggml_tensor *result, *second_result;
    /* Whether `result` may have an input's memory, element on element; and whether ggml then gives
     * it no other input's, since each later member overwrites one of its sources. */
    bool may_replace_inputs, works_in_place;

    product product;             /* if `main` is one */
    const ggml_tensor *norm;     /* a member before a ROPE */
    const ggml_tensor *scale;    /* that a norm, a function or each expert is multiplied by */
    const ggml_tensor *residual; /* that is added to the experts' sum, a norm or a convolution */
    const ggml_tensor *gate;     /* that a scaled norm, or the shared expert, is multiplied by */
    const ggml_tensor *shared;   /* the result of an expert that all tokens use */
    const ggml_tensor *clamp;    /* a member, if the chosen experts' weights are normalized */
} fusion;

/* What a kind of device can fuse. Products have the same patterns on all. */
typedef struct fusion_rules {
    bool (*has_kernel)(device *, const ggml_tensor *node); /* whether it may be a member */
    /* For other patterns, or both NULL: the most members of one that starts at this node, and a
     * function that fills in a fusion if all of its members form one. */
    size_t (*longest_pattern)(const ggml_tensor *first);
    bool (*match)(fusion *);
} fusion_rules;

/* The longest fusion that starts at this node, which has work and a kernel. Once the nodes have
 * memory, it also makes sure that no output lies on an input. */
fusion fuse(device *own, const fusion_rules *rules, const ggml_cgraph *graph, int index);

/* For ggml's graph_optimize. It keeps a fusion's result from getting the memory of its inputs. */
void protect_fusions(device *own, const fusion_rules *rules, ggml_cgraph *graph);

/* How many nodes of the whole graph read the tensor, also beyond our part of it; -1 if unknown. */
int count_uses(const ggml_cgraph *graph, const ggml_tensor *tensor);

/* ---- For writing patterns ---- */

/* The members in turn. */
typedef struct reader {
    const fusion *fusion;
    size_t taken;
} reader;

/* The next member if it has this op, or else NULL. */
const ggml_tensor *take(reader *self, op wanted);
bool is_done(const reader *self);

/* The node that computes what a view shows, or the leaf that holds it. */
const ggml_tensor *origin_of(const ggml_tensor *tensor);
/* Whether a tensor is a member, or a view of one. */
bool is_inside(const fusion *self, const ggml_tensor *tensor);
/* Whether a view shows all elements of a tensor, in their order. */
bool is_reshape_of(const ggml_tensor *view, const ggml_tensor *tensor);
bool is_one_row(const ggml_tensor *tensor);
/* What an ADD or a MUL combines with `tensor`, into f32 of that shape; or NULL. */
const ggml_tensor *other_operand(const fusion *self, const ggml_tensor *node,
                                 const ggml_tensor *tensor);

/* ---- Dependencies, which go by addresses, since ggml reuses memory with no edge in the graph ----
 */

enum { MAX_ACCESSES = 128 };

typedef struct accesses {
    struct {
        range bytes;
        bool writes;
    } list[MAX_ACCESSES];
    size_t count;
} accesses;

void add_access(accesses *self, range bytes, bool writes);
/* The result comes first. */
void find_accesses(const fusion *fused, accesses *found);
/* Whether a step is independent of the earlier ones. It then joins them, and otherwise replaces
 * them. */
bool is_independent(accesses *earlier, const accesses *step);

#endif
