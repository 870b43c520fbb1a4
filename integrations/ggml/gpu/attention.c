/* Flash attention: the choice of kernel, of its block of rows, and of the splits of the positions.
 */
#include "dispatch.h"

enum { Q, K, V, MASK };
enum { SOFTMAX_SCALE, ALIBI, LOGIT_CAP, KNOWN_PARAMETERS = 5 }; /* then a precision, and a hint */

enum {
    LONGEST_HEAD = 256, /* that attention_matrix.comp writes out */
    PLAIN_THREADS = 4 * TILE,
    LARGEST_BYTES = 16, /* of shared memory, for the largest key and value, with padding */
    /* Two for each core of the largest GPUs, which is what their registers hold. On a smaller GPU
     * the further splits cost little. */
    ENOUGH_WORKGROUPS = 256
};

typedef struct plan {
    shader shader;
    uint32_t threads, rows; /* of a workgroup; no rows if no kernel fits */
    uint32_t blocks, splits, span;
} plan;

static uint64_t rows_of_a_head(const gg_tensor *node) {
    const gg_tensor *q = node->src[Q];
    return (uint64_t)(q->ne[1] * (q->ne[2] / node->src[K]->ne[2]));
}

/* A padded row of f16 in shared memory. */
static uint64_t pitch(const gg_tensor *tensor) { return 2 * (uint64_t)tensor->ne[0] + 16; }

static uint64_t tile_bytes(const gg_tensor *node) {
    return TILE * (pitch(node->src[K]) + pitch(node->src[V]));
}

/* Subgroups that would have no rows take a part of the values' columns, if those divide evenly. */
static uint32_t trim_rows(const capabilities *can, const gg_tensor *node, uint32_t rows) {
    for (int64_t fragments = node->src[V]->ne[0] / can->fragment_columns;
         fragments % 2 == 0 && rows > can->fragment_rows && rows_of_a_head(node) <= rows / 2;
         fragments /= 2)
        rows /= 2;
    return rows;
}

/* For few rows too, since all threads load the tiles, and loading is then all that takes time. */
static plan choose_matrix_kernel(const capabilities *can, const gg_tensor *node) {
    enum { BYTES_OF_A_LINE = 4 * TILE + 16 + 2 * TILE + 16 + 8 }; /* scores, weights, a factor */
    if (!can->fragment_rows || node->src[K]->ne[0] % can->fragment_depth != 0 ||
        node->src[V]->ne[0] % can->fragment_columns != 0)
        return (plan){0};
    for (uint32_t subgroups = 4; subgroups >= 2; subgroups /= 2) {
        uint32_t rows = subgroups * can->fragment_rows, threads = subgroups * can->lanes;
        if (rows * pitch(node->src[Q]) <= tile_bytes(node) && threads <= can->most_threads &&
            tile_bytes(node) + (uint64_t)rows * BYTES_OF_A_LINE <= can->shared_bytes)
            return (plan){.shader = SHADER_ATTENTION_MATRIX,
                          .threads = threads,
                          .rows = trim_rows(can, node, rows)};
    }
    return (plan){0};
}

static plan choose_plain_kernel(const capabilities *can, const gg_tensor *node) {
    enum { FEWEST_ROWS = PLAIN_THREADS / TILE, MOST_ROWS = 4 * FEWEST_ROWS };
    uint64_t bytes_of_a_row = sizeof(float) * ((uint64_t)node->src[Q]->ne[0] + (uint64_t)2 * TILE);
    for (uint32_t rows = MOST_ROWS; rows >= FEWEST_ROWS; rows /= 2) {
        bool is_wasteful = rows > FEWEST_ROWS && rows_of_a_head(node) <= rows / 2;
        if (!is_wasteful &&
            tile_bytes(node) + LARGEST_BYTES + rows * bytes_of_a_row <= can->shared_bytes &&
            PLAIN_THREADS <= can->most_threads)
            return (plan){.shader = SHADER_ATTENTION_PLAIN, .threads = PLAIN_THREADS, .rows = rows};
    }
    return (plan){0};
}

static plan make_plan(const capabilities *can, const gg_tensor *node) {
    plan self = choose_matrix_kernel(can, node);
    if (!self.rows) self = choose_plain_kernel(can, node);
    if (!self.rows || element_count(node) == 0) return self;
    const gg_tensor *k = node->src[K];
    self.blocks = (uint32_t)divide_up(rows_of_a_head(node), self.rows);
    uint64_t workgroups = larger((uint64_t)(self.blocks * k->ne[2] * node->ne[3]), 1);
    uint64_t split_bytes =
        sizeof(float) * (uint64_t)(row_count(node) * (node->ne[0] + PARTIAL_EXTRA));
    uint64_t splits =
        larger(smaller(ENOUGH_WORKGROUPS / workgroups, PARTIALS_BYTES / split_bytes), 1);
    self.span = (uint32_t)divide_up((uint64_t)k->ne[1], splits * TILE) * TILE;
    self.splits = (uint32_t)divide_up((uint64_t)k->ne[1], self.span);
    return self;
}

static bool is_readable_cache(const gg_tensor *cache) {
    return cache->ne[0] % 8 == 0 && cache->ne[0] > 0 && cache->ne[0] <= LONGEST_HEAD &&
           cache->ne[1] > 0 &&
           (has_cache_blocks(cache) || (is_float(cache) && is_aligned(cache, 16)));
}

static bool is_readable_mask(const gg_tensor *mask, const gg_tensor *q) {
    return mask->type == GG_F16 && has_dense_rows(mask) &&
           (mask->ne[2] == 1 || mask->ne[2] == q->ne[2]) &&
           (mask->ne[3] == 1 || mask->ne[3] == q->ne[3]);
}

bool attention_supports(const capabilities *can, const gg_tensor *node) {
    const gg_tensor *q = node->src[Q], *k = node->src[K], *v = node->src[V],
                    *mask = node->src[MASK];
    if (!has_at_most(node, MASK + 1, KNOWN_PARAMETERS) || float_parameter(node, ALIBI) != 0 ||
        node->type != GG_F32 || q->type != GG_F32 || !is_aligned(q, 16) || !is_readable_cache(k) ||
        !is_readable_cache(v) || k->ne[2] != v->ne[2] || (mask && !is_readable_mask(mask, q)))
        return false;
    plan self = make_plan(can, node);
    return self.rows && self.blocks <= LONGEST_GRID && k->ne[2] * node->ne[3] <= LONGEST_GRID;
}

bool attention_is_split(const capabilities *can, const gg_tensor *node) {
    return make_plan(can, node).splits > 1;
}

static void copy_strides(uint32_t strides[3], const gg_tensor *tensor) {
    memcpy(strides, operand_of(tensor).stride + 1, 3 * sizeof *strides);
}

static AttentionArguments describe(const gg_tensor *node, const plan *chosen) {
    const gg_tensor *q = node->src[Q], *k = node->src[K];
    float cap = float_parameter(node, LOGIT_CAP);
    AttentionArguments arguments = {.y = address_of(node),
                                    .q = address_of(q),
                                    .k = address_of(k),
                                    .v = address_of(node->src[V]),
                                    .mask = address_of(node->src[MASK]),
                                    .tokens = (uint32_t)q->ne[1],
                                    .positions = (uint32_t)k->ne[1],
                                    .kv_heads = (uint32_t)k->ne[2],
                                    .group = (uint32_t)(q->ne[2] / k->ne[2]),
                                    .splits = chosen->splits,
                                    .span = chosen->span,
                                    .scale =
                                        float_parameter(node, SOFTMAX_SCALE) / (cap != 0 ? cap : 1),
                                    .cap = cap};
    copy_strides(arguments.q_stride, q);
    copy_strides(arguments.k_stride, k);
    copy_strides(arguments.v_stride, node->src[V]);
    copy_strides(arguments.mask_stride, node->src[MASK]);
    return arguments;
}

dispatch attention_dispatch(const capabilities *can, const gg_tensor *node, const char *partials) {
    const gg_tensor *k = node->src[K], *v = node->src[V], *mask = node->src[MASK];
    plan chosen = make_plan(can, node);
    dispatch self = start_dispatch(can, "attention", chosen.shader, chosen.threads);
    uint32_t *constants = self.kernel.constants;
    constants[A_TYPE] = type_of(k);
    constants[B_TYPE] = type_of(v);
    constants[LENGTH] = (uint32_t)k->ne[0];
    constants[OTHER_LENGTH] = (uint32_t)v->ne[0];
    constants[ROWS] = chosen.rows;
    constants[FRAGMENT_ROWS] = can->fragment_rows;
    constants[FRAGMENT_COLUMNS] = can->fragment_columns;
    constants[FRAGMENT_DEPTH] = can->fragment_depth;
    self.arguments.attention = describe(node, &chosen);
    constants[FLAGS] =
        (mask ? HAS_MASK : 0) |
        (mask && is_aligned(mask, 16) && k->ne[1] % TILE == 0 ? MASK_IS_ALIGNED : 0) |
        (self.arguments.attention.cap != 0 ? HAS_CAP : 0) | (chosen.splits > 1 ? IS_SPLIT : 0);
    if (chosen.splits > 1) self.arguments.attention.y = (uintptr_t)partials;
    self.grid[0] = chosen.blocks;
    self.grid[1] = chosen.splits;
    self.grid[2] = (uint32_t)(k->ne[2] * node->ne[3]);
    self.operations = 2.0 * (double)row_count(node) * (double)(k->ne[1] * (k->ne[0] + v->ne[0]));
    return self;
}

dispatch attention_join_dispatch(const capabilities *can, const gg_tensor *node,
                                 const char *partials) {
    plan chosen = make_plan(can, node);
    dispatch self = start_dispatch(can, "attention's splits", SHADER_ATTENTION_JOIN, LONGEST_HEAD);
    self.kernel.constants[OTHER_LENGTH] = (uint32_t)node->ne[0];
    self.arguments.attention = describe(node, &chosen);
    self.arguments.attention.q = (uintptr_t)partials;
    /* Only a grid that is far from full is split, so this one needs no second axis. */
    set_grid(&self, (uint64_t)row_count(node));
    return self;
}
