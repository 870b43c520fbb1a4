#include "attention.h"

enum { Q, K, V, MASK, SINKS, ROWS, KNOWN_SOURCES };
enum {
    PARAM_SCALE,
    PARAM_MAX_BIAS,
    PARAM_LOGIT_SOFTCAP,
    KNOWN_PARAMETERS = 5
}; /* then a precision, and a hint */

enum {
    MAX_WHOLE_HEAD = 256, /* that a thread's or a warp's registers hold */
    MAX_KEY = 768,        /* that the kernels take in strips */
    MAX_VALUE = 512,
    REDUCE_THREADS = 256,
    SCALAR_THREADS = 4 * KV_TILE,
    AMAX_BYTES = 16, /* of shared memory, for the largest key and value, with padding */
    /* Two for each core of the largest GPUs, which is what their registers hold. On a smaller GPU
     * the further splits cost little. */
    ENOUGH_WORKGROUPS = 256
};

typedef struct plan {
    shader shader;
    uint32_t threads, rows; /* of a workgroup; no rows if no kernel fits */
    uint32_t tile_bytes;    /* of shared memory for keys and values */
    uint32_t strip_vec8s;   /* 0 if that holds whole heads */
    uint32_t blocks, splits, split_length;
} plan;

static uint64_t queries_per_kv_head(const ggml_tensor *node) {
    const ggml_tensor *q = node->src[Q];
    return (uint64_t)(q->ne[1] * (q->ne[2] / node->src[K]->ne[2]));
}

static uint64_t positions_of(const ggml_tensor *node) {
    return (uint64_t)(node->src[ROWS] ? node->src[ROWS]->ne[0] : node->src[K]->ne[1]);
}

/* A padded row of f16 in shared memory. */
static uint32_t padded_row_bytes(int64_t columns) { return 2 * (uint32_t)columns + 16; }

static bool has_short_heads(const ggml_tensor *node) {
    return node->src[K]->ne[0] <= MAX_WHOLE_HEAD && node->src[V]->ne[0] <= MAX_WHOLE_HEAD;
}

static uint32_t tile_bytes(const ggml_tensor *node) {
    return KV_TILE *
           (padded_row_bytes(node->src[K]->ne[0]) + padded_row_bytes(node->src[V]->ne[0]));
}

/* Subgroups that would have no rows take a part of the values' columns, if those divide evenly. */
static uint32_t trim_rows(const capabilities *caps, const ggml_tensor *node, uint32_t rows) {
    for (int64_t fragments = node->src[V]->ne[0] / caps->mma_n;
         fragments % 2 == 0 && rows > caps->mma_m && queries_per_kv_head(node) <= rows / 2;
         fragments /= 2)
        rows /= 2;
    return rows;
}

/* The shared memory for a query's scores, probabilities and correction on matrix units. */
enum { BYTES_PER_QUERY = 4 * KV_TILE + 16 + 2 * KV_TILE + 16 + 8 };

/* For few rows too, since all threads load the tiles, and loading is then all that takes time. */
static plan choose_coopmat_kernel(const capabilities *caps, const ggml_tensor *node) {
    if (!caps->mma_m || !has_short_heads(node) || node->src[K]->ne[0] % caps->mma_k != 0 ||
        node->src[V]->ne[0] % caps->mma_n != 0)
        return (plan){0};
    for (uint32_t subgroups = 4; subgroups >= 2; subgroups /= 2) {
        uint32_t rows = subgroups * caps->mma_m, threads = subgroups * caps->subgroup_size;
        if (rows * padded_row_bytes(node->src[Q]->ne[0]) <= tile_bytes(node) &&
            threads <= caps->max_threads &&
            tile_bytes(node) + rows * BYTES_PER_QUERY <= caps->shared_bytes)
            return (plan){.shader = SHADER_ATTENTION_COOPMAT,
                          .threads = threads,
                          .rows = trim_rows(caps, node, rows),
                          .tile_bytes = tile_bytes(node)};
    }
    return (plan){0};
}

/* Each subgroup's part of the tile holds its columns of the queries first, and then its strips. */
static plan choose_coopmat_strips(const capabilities *caps, const ggml_tensor *node) {
    enum { SUBGROUPS = 4, WIDE_STRIP = 64, NARROW_STRIP = 32 };
    int64_t key = node->src[K]->ne[0], value = node->src[V]->ne[0];
    uint32_t threads = SUBGROUPS * caps->subgroup_size;
    if (!caps->mma_m || key % (SUBGROUPS * caps->mma_k) != 0 ||
        value % (SUBGROUPS * caps->mma_n) != 0 || threads > caps->max_threads)
        return (plan){0};
    for (uint32_t columns = WIDE_STRIP; columns >= NARROW_STRIP; columns /= 2) {
        uint32_t bytes =
            SUBGROUPS * (uint32_t)max_u64(KV_TILE * padded_row_bytes(columns),
                                          caps->mma_m * padded_row_bytes(key / SUBGROUPS));
        if (bytes + SUBGROUPS * caps->mma_m * BYTES_PER_QUERY <= caps->shared_bytes)
            return (plan){.shader = SHADER_ATTENTION_COOPMAT,
                          .threads = threads,
                          .rows = caps->mma_m,
                          .tile_bytes = bytes,
                          .strip_vec8s = columns / 8};
    }
    return (plan){0};
}

static plan choose_scalar_kernel(const capabilities *caps, const ggml_tensor *node,
                                 bool in_strips) {
    enum { MIN_ROWS = SCALAR_THREADS / KV_TILE, MAX_ROWS = 4 * MIN_ROWS, STRIP = 4 * KV_TILE };
    if (SCALAR_THREADS > caps->max_threads || (!in_strips && !has_short_heads(node)))
        return (plan){0};
    uint32_t bytes = in_strips ? KV_TILE * padded_row_bytes(STRIP) : tile_bytes(node);
    uint64_t bytes_of_a_row =
        sizeof(float) * ((uint64_t)node->src[Q]->ne[0] + (uint64_t)2 * KV_TILE);
    for (uint32_t rows = MAX_ROWS; rows >= MIN_ROWS; rows /= 2) {
        bool is_wasteful = rows > MIN_ROWS && queries_per_kv_head(node) <= rows / 2;
        if (!is_wasteful && bytes + AMAX_BYTES + rows * bytes_of_a_row <= caps->shared_bytes)
            return (plan){.shader = SHADER_ATTENTION_SCALAR,
                          .threads = SCALAR_THREADS,
                          .rows = rows,
                          .tile_bytes = bytes,
                          .strip_vec8s = in_strips ? STRIP / 8 : 0};
    }
    return (plan){0};
}

static dispatch start_reduce(const capabilities *caps) {
    return start_dispatch(caps, "attention's splits", SHADER_ATTENTION_REDUCE, REDUCE_THREADS);
}

static plan make_plan(const capabilities *caps, const ggml_tensor *node) {
    plan self = choose_coopmat_kernel(caps, node);
    if (!self.rows) self = choose_coopmat_strips(caps, node);
    if (!self.rows) self = choose_scalar_kernel(caps, node, false);
    if (!self.rows) self = choose_scalar_kernel(caps, node, true);
    if (!self.rows || nelements(node) == 0) return self;
    const ggml_tensor *k = node->src[K];
    self.blocks = (uint32_t)divide_up(queries_per_kv_head(node), self.rows);
    uint64_t workgroups = max_u64((uint64_t)(self.blocks * k->ne[2] * node->ne[3]), 1);
    uint64_t split_bytes = sizeof(float) * (uint64_t)(nrows(node) * (node->ne[0] + PARTIAL_EXTRA));
    uint64_t splits =
        max_u64(min_u64(ENOUGH_WORKGROUPS / workgroups, caps->workspace_bytes / split_bytes), 1);
    if (start_reduce(caps).kernel.constants[THREADS] < node->ne[0] / 4) splits = 1;
    self.split_length = (uint32_t)divide_up(positions_of(node), splits * KV_TILE) * KV_TILE;
    self.splits = (uint32_t)divide_up(positions_of(node), self.split_length);
    return self;
}

static bool is_readable_cache(const ggml_tensor *cache, int64_t max_columns) {
    return cache->ne[0] % 8 == 0 && cache->ne[0] > 0 && cache->ne[0] <= max_columns &&
           cache->ne[1] > 0 &&
           (has_cache_blocks(cache) || (is_float(cache) && is_aligned(cache, 16)));
}

static bool is_readable_mask(const ggml_tensor *mask, const ggml_tensor *q) {
    return mask->type == GGML_TYPE_F16 && has_contiguous_rows(mask) &&
           (mask->ne[2] == 1 || mask->ne[2] == q->ne[2]) &&
           (mask->ne[3] == 1 || mask->ne[3] == q->ne[3]);
}

bool attention_supports(const capabilities *caps, const ggml_tensor *node) {
    const ggml_tensor *q = node->src[Q], *k = node->src[K], *v = node->src[V],
                      *mask = node->src[MASK], *sinks = node->src[SINKS], *rows = node->src[ROWS];
    if (!has_at_most(node, KNOWN_SOURCES, KNOWN_PARAMETERS) || node->type != GGML_TYPE_F32 ||
        q->type != GGML_TYPE_F32 || !is_aligned(q, 16) || !is_readable_cache(k, MAX_KEY) ||
        !is_readable_cache(v, MAX_VALUE) || k->ne[2] != v->ne[2] ||
        (mask && !is_readable_mask(mask, q)) || (sinks && !has_contiguous_rows(sinks)) ||
        (rows && (!mask || !is_contiguous(rows) || rows->ne[0] == 0)))
        return false;
    plan self = make_plan(caps, node);
    return self.rows && self.blocks <= MAX_GRID && k->ne[2] * node->ne[3] <= MAX_GRID;
}

bool attention_uses_matrix_units(const capabilities *caps, const ggml_tensor *node) {
    return make_plan(caps, node).shader == SHADER_ATTENTION_COOPMAT;
}

const ggml_tensor *attention_sinks(const ggml_tensor *node) { return node->src[SINKS]; }

bool attention_is_split(const capabilities *caps, const ggml_tensor *node) {
    return make_plan(caps, node).splits > 1;
}

static AttentionArguments describe(const ggml_tensor *node, const plan *chosen) {
    const ggml_tensor *q = node->src[Q], *k = node->src[K];
    float softcap = op_param_f32(node, PARAM_LOGIT_SOFTCAP);
    AttentionArguments arguments = {.y = address_of(node),
                                    .q = address_of(q),
                                    .k = address_of(k),
                                    .v = address_of(node->src[V]),
                                    .mask = address_of(node->src[MASK]),
                                    .sinks = address_of(node->src[SINKS]),
                                    .rows = address_of(node->src[ROWS]),
                                    .tokens = (uint32_t)q->ne[1],
                                    .n_kv = (uint32_t)positions_of(node),
                                    .last_row = (uint32_t)k->ne[1] - 1,
                                    .split_length = chosen->split_length,
                                    .scale = op_param_f32(node, PARAM_SCALE) /
                                             (softcap != 0 ? softcap : 1),
                                    .softcap = softcap};
    copy_strides(arguments.q_stride, q);
    copy_strides(arguments.k_stride, k);
    copy_strides(arguments.v_stride, node->src[V]);
    copy_strides(arguments.mask_stride, node->src[MASK]);
    return arguments;
}

dispatch attention_dispatch(const capabilities *caps, const ggml_tensor *node,
                            const char *partials) {
    const ggml_tensor *k = node->src[K], *v = node->src[V], *mask = node->src[MASK];
    plan chosen = make_plan(caps, node);
    dispatch self = start_dispatch(caps, "attention", chosen.shader, chosen.threads);
    uint32_t *constants = self.kernel.constants;
    constants[K_TYPE] = type_of(k);
    constants[V_TYPE] = type_of(v);
    constants[K_HEAD_SIZE] = (uint32_t)k->ne[0];
    constants[V_HEAD_SIZE] = (uint32_t)v->ne[0];
    constants[Q_TILE] = chosen.rows;
    constants[N_HEAD_KV] = (uint32_t)k->ne[2];
    constants[GQA_RATIO] = (uint32_t)(node->ne[1] / k->ne[2]);
    constants[MAX_BIAS] = (uint32_t)node->op_params[PARAM_MAX_BIAS];
    constants[TILE_VEC8S] = chosen.tile_bytes / 16;
    constants[STRIP_VEC8S] = chosen.strip_vec8s;
    constants[MMA_M] = caps->mma_m;
    constants[MMA_N] = caps->mma_n;
    constants[MMA_K] = caps->mma_k;
    self.arguments.attention = describe(node, &chosen);
    constants[FLAGS] =
        (mask ? HAS_MASK : 0) |
        (mask && is_aligned(mask, 16) && positions_of(node) % KV_TILE == 0 ? MASK_IS_ALIGNED : 0) |
        (self.arguments.attention.softcap != 0 ? HAS_SOFTCAP : 0) |
        (node->src[SINKS] ? HAS_SINKS : 0) | (node->src[ROWS] ? HAS_ROWS : 0) |
        (op_param_f32(node, PARAM_MAX_BIAS) > 0 ? HAS_ALIBI : 0) |
        (chosen.splits > 1 ? IS_SPLIT : 0);
    if (chosen.splits > 1) self.arguments.attention.y = (uintptr_t)partials;
    self.grid[0] = chosen.blocks;
    self.grid[1] = chosen.splits;
    self.grid[2] = (uint32_t)(k->ne[2] * node->ne[3]);
    self.operations =
        2.0 * (double)nrows(node) * (double)positions_of(node) * (double)(k->ne[0] + v->ne[0]);
    return self;
}

dispatch attention_reduce_dispatch(const capabilities *caps, const ggml_tensor *node,
                                   const char *partials) {
    dispatch self = start_reduce(caps);
    self.kernel.constants[V_HEAD_SIZE] = (uint32_t)node->ne[0];
    self.kernel.constants[FLAGS] = node->src[SINKS] ? HAS_SINKS : 0;
    self.arguments.reduce = (ReduceArguments){.y = address_of(node),
                                              .partials = (uintptr_t)partials,
                                              .sinks = address_of(node->src[SINKS]),
                                              .splits = make_plan(caps, node).splits,
                                              .heads = (uint32_t)node->ne[1]};
    /* Only a grid that is far from full is split, so this one needs no second axis. */
    set_grid(&self, (uint64_t)nrows(node));
    return self;
}
