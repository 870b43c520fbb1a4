/* What sparse attention chooses its positions with: their scores, and the mask of the best. */
#include "ops.h"

/* ---- LIGHTNING_INDEXER ---- */

enum { Q, K, WEIGHTS, MASK };

static bool indexer_supports(const ggml_tensor *node) {
    enum { MAX_KEY = 128 }; /* that a thread keeps in registers */
    const ggml_tensor *q = node->src[Q], *k = node->src[K], *mask = node->src[MASK];
    return has_at_most(node, MASK + 1, 0) && is_contiguous(node) && q->type == GGML_TYPE_F32 &&
           fits_vec4(q) && q->ne[0] > 0 && q->ne[0] <= MAX_KEY &&
           (has_cache_blocks(k) || (is_float(k) && fits_vec4(k))) &&
           has_contiguous_rows(node->src[WEIGHTS]) && mask->type == GGML_TYPE_F16 &&
           has_contiguous_rows(mask);
}

static dispatch indexer_dispatch(const capabilities *caps, const fusion *fused) {
    const ggml_tensor *y = fused->main, *q = y->src[Q], *k = y->src[K], *mask = y->src[MASK];
    dispatch self = start_dispatch(caps, "LIGHTNING_INDEXER", SHADER_INDEXER, 64);
    self.kernel.constants[K_TYPE] = type_of(k);
    self.kernel.constants[K_HEAD_SIZE] = (uint32_t)k->ne[0];
    IndexerArguments *arguments = &self.arguments.indexer;
    *arguments = (IndexerArguments){.y = address_of(y),
                                    .q = address_of(q),
                                    .k = address_of(k),
                                    .weights = address_of(y->src[WEIGHTS]),
                                    .mask = address_of(mask),
                                    .n_kv = (uint32_t)y->ne[0],
                                    .heads = (uint32_t)q->ne[1],
                                    .tokens = (uint32_t)q->ne[2],
                                    .sequences = (uint32_t)q->ne[3],
                                    .masks = (uint32_t)mask->ne[3]};
    copy_strides(arguments->q_stride, q);
    copy_strides(arguments->k_stride, k);
    copy_strides(arguments->weight_stride, y->src[WEIGHTS]);
    copy_strides(arguments->mask_stride, mask);
    set_grid(&self,
             divide_up(arguments->n_kv, self.kernel.constants[THREADS]) * (uint64_t)nrows(y));
    self.operations = 2.0 * (double)nelements(y) * (double)(q->ne[0] * q->ne[1]);
    return self;
}

const op_family indexer_family = {indexer_supports, indexer_dispatch};

/* ---- TOP_K_MASK ---- */

enum { DENSE_MASK, CHOICES, SCORES, BLOCKS, EXTRA, MASK_SOURCES };

static bool top_k_mask_supports(const ggml_tensor *node) {
    for (int i = CHOICES; i < MASK_SOURCES; i++) {
        if (node->src[i] && !is_contiguous(node->src[i])) return false;
    }
    return has_at_most(node, MASK_SOURCES, 0) && is_float(node) && is_contiguous(node) &&
           has_contiguous_rows(node->src[DENSE_MASK]);
}

static dispatch top_k_mask_dispatch(const capabilities *caps, const fusion *fused) {
    const ggml_tensor *y = fused->main, *scores = y->src[SCORES], *blocks = y->src[BLOCKS],
                      *extra = y->src[EXTRA];
    dispatch self =
        start_dispatch(caps, "TOP_K_MASK", SHADER_TOP_K_MASK, y->ne[0] > 1024 ? 1024 : 256);
    self.kernel.constants[Y_TYPE] = type_of(y);
    TopKMaskArguments *arguments = &self.arguments.top_k_mask;
    *arguments = (TopKMaskArguments){.y = address_of(y),
                                     .top_k = address_of(y->src[CHOICES]),
                                     .scores = address_of(scores),
                                     .blocks = address_of(blocks),
                                     .extra = address_of(extra),
                                     .mask = operand_of(y->src[DENSE_MASK]),
                                     .count = (uint32_t)nrows(y),
                                     .k = (uint32_t)y->src[CHOICES]->ne[0],
                                     .candidates = (uint32_t)(blocks   ? blocks->ne[1]
                                                              : scores ? scores->ne[0]
                                                                       : y->ne[0]),
                                     .block_size = blocks ? (uint32_t)blocks->ne[0] : 1,
                                     .extra_count = extra ? (uint32_t)extra->ne[0] : 0};
    copy_shape(arguments->shape, y);
    copy_shape(arguments->mask_shape, y->src[DENSE_MASK]);
    set_grid(&self, arguments->count);
    return self;
}

const op_family top_k_mask_family = {top_k_mask_supports, top_k_mask_dispatch};
