#include "backends/vulkan/tile.h"

#include <stdlib.h>
#include <string.h>

static const pm_vk_family families[] = {
    {"vector_f32", PM_VK_VECTOR, .precision = PM_PRECISION_F32},
    {"vector_i8", PM_VK_VECTOR, .precision = PM_PRECISION_INT8},
    {"rowwise", PM_VK_ROWWISE_DOT, .precision = PM_PRECISION_F32},
    {"tiled_f32", PM_VK_TILED, .precision = PM_PRECISION_F32},
    {"tiled_i8", PM_VK_TILED, .precision = PM_PRECISION_INT8},
    {"fragment", PM_VK_MATRIX, PM_PRECISION_INT8, .prepares = true},
    {"fragment_f16", PM_VK_MATRIX, PM_PRECISION_F16, .prepares = true},
    {"fenced", PM_VK_MATRIX, PM_PRECISION_INT8, .prepares = true, .fences = true},
    {"fenced_f16", PM_VK_MATRIX, PM_PRECISION_F16, .prepares = true, .fences = true},
    {"direct", PM_VK_MATRIX, .precision = PM_PRECISION_INT8},
    {"direct_f16", PM_VK_MATRIX, .precision = PM_PRECISION_F16},
    {"staged_direct", PM_VK_MATRIX, PM_PRECISION_INT8, .stages = true},
    {"staged_direct_f16", PM_VK_MATRIX, PM_PRECISION_F16, .stages = true},
    {"shallow", PM_VK_SHALLOW_MATRIX, .precision = PM_PRECISION_F16},
};

/* The kernels unroll their epilogues by hand, up to this many stores. */
enum { MOST_FRAGMENT_STORES = 8, MOST_VECTOR_TOKENS = 8 };
enum { LARGEST_NUMBER = 64 };

static bool read_number(const char **text, const char *prefix, uint32_t least, uint32_t *number) {
    size_t length = strlen(prefix);
    if (strncmp(*text, prefix, length) != 0 || (*text)[length] < '0' || (*text)[length] > '9')
        return false;
    char *end;
    unsigned long value = strtoul(*text + length, &end, 10);
    *text = end;
    *number = (uint32_t)value;
    return value >= least && value <= LARGEST_NUMBER;
}

/* `number` stays as it is if the text does not start with the prefix. */
static bool read_option(const char **text, const char *prefix, uint32_t *number) {
    return strncmp(*text, prefix, strlen(prefix)) != 0 || read_number(text, prefix, 2, number);
}

static bool read_options(const char *text, pm_vk_kernel *kernel) {
    VALUE(EPILOGUE_FRAGMENTS) = VALUE(SPLIT_K) = 1;
    VALUE(K_PARTITIONS) = VALUE(WARPS_K);
    return read_option(&text, ".e", &VALUE(EPILOGUE_FRAGMENTS)) &&
           read_option(&text, ".c", &VALUE(K_PARTITIONS)) &&
           read_option(&text, ".k", &VALUE(SPLIT_K)) && !*text;
}

/* R and T go to LANE_PAIRS and LANE_TOKENS as they are, for the family to interpret. */
static bool read_numbers(const char *text, pm_vk_kernel *kernel) {
    return read_number(&text, ".", 1, &VALUE(LANE_PAIRS)) &&
           read_number(&text, "x", 1, &VALUE(LANE_TOKENS)) &&
           read_number(&text, ".", 1, &VALUE(WARPS_M)) &&
           read_number(&text, "x", 1, &VALUE(WARPS_N)) &&
           read_number(&text, "x", 1, &VALUE(WARPS_K)) &&
           read_number(&text, ".w", 1, &VALUE(K_TILE_STEPS)) &&
           read_number(&text, "x", 0, &VALUE(PREFETCH)) && read_options(text, kernel);
}

static uint32_t warp_count(const pm_vk_kernel *kernel) {
    return VALUE(WARPS_M) * VALUE(WARPS_N) * VALUE(WARPS_K);
}

static const char *shape_vector(const pm_vk_device *device, pm_vk_tile *tile) {
    pm_vk_kernel *kernel = &tile->kernel;
    VALUE(THREADS) = WARP_THREADS * warp_count(kernel);
    VALUE(TILE_ROWS) = BAND_ROWS * VALUE(LANE_PAIRS) * VALUE(WARPS_M);
    VALUE(TILE_TOKENS) = VALUE(LANE_TOKENS);
    bool subgroups = pm_vk_has(device, PM_FEATURE_SUBGROUP) &&
                     VALUE(THREADS) % device->physical.description.subgroup_size == 0;
    if (tile->family->precision == PM_PRECISION_INT8)
        kernel->shader = subgroups ? PM_VK_VECTOR_I8_SUBGROUPS : PM_VK_VECTOR_I8;
    else
        kernel->shader = subgroups ? PM_VK_VECTOR_F32_SUBGROUPS : PM_VK_VECTOR_F32;
    VALUE(WARP_IN_SUBGROUP) =
        subgroups && device->physical.description.subgroup_size >= WARP_THREADS;
    VALUE(STAGE_CHUNKS) = WARP_THREADS;
    if (pm_vk_shared_bytes(kernel) > device->base.limits.shared) VALUE(STAGE_CHUNKS) /= 2;
    if (VALUE(TILE_TOKENS) > MOST_VECTOR_TOKENS) return "it has too many tokens";
    return VALUE(WARPS_N) != 1 ? "a vector kernel has one warp along the tokens" : NULL;
}

static const char *shape_rowwise(const pm_vk_device *device, pm_vk_kernel *kernel) {
    kernel->shader = PM_VK_ROWWISE;
    VALUE(THREADS) = WARP_THREADS * VALUE(WARPS_K);
    VALUE(TILE_ROWS) = VALUE(LANE_PAIRS);
    VALUE(TILE_TOKENS) = VALUE(LANE_TOKENS);
    if (!pm_vk_has(device, PM_FEATURE_SUBGROUP) ||
        VALUE(THREADS) % device->physical.description.subgroup_size)
        return "it needs whole subgroups";
    if (VALUE(WARPS_M) * VALUE(WARPS_N) * VALUE(SPLIT_K) != 1)
        return "its warps all lie along k, in one workgroup";
    return VALUE(TILE_ROWS) * VALUE(TILE_TOKENS) > VALUE(THREADS)
               ? "it has fewer threads than outputs"
               : NULL;
}

static const char *shape_tiled(pm_vk_tile *tile) {
    pm_vk_kernel *kernel = &tile->kernel;
    kernel->shader =
        tile->family->precision == PM_PRECISION_INT8 ? PM_VK_TILED_I8 : PM_VK_TILED_F32;
    uint32_t rows = VALUE(LANE_PAIRS);
    VALUE(LANE_PAIRS) = rows / 2;
    VALUE(THREADS) = warp_count(kernel);
    VALUE(TILE_ROWS) = rows * VALUE(WARPS_M);
    VALUE(TILE_TOKENS) = VALUE(LANE_TOKENS) * VALUE(WARPS_N);
    if (VALUE(WARPS_K) != 1) return "a tiled kernel has one thread along k";
    return rows % 4 || VALUE(LANE_TOKENS) % 4 ? "a thread's rows and tokens come in fours" : NULL;
}

/* `constants` points at an operand's seven constants, which start at A_LINES or B_LINES. */
static void set_order(const pm_vk_operand_order *order, uint32_t *constants) {
    constants[0] = order->lines;
    constants[A_LINE_PERIOD - A_LINES] = order->line_period;
    constants[A_COLUMN_PERIOD - A_LINES] = order->column_period;
    memcpy(&constants[A_ORDER_0 - A_LINES], order->places, sizeof order->places);
}

static const char *shape_matrix(const pm_vk_device *device, pm_vk_tile *tile) {
    if (!pm_vk_has(device, PM_FEATURE_MATRIX)) return "the device has no matrix units in use";
    pm_vk_kernel *kernel = &tile->kernel;
    const pm_vk_fragment_order *order = &device->order;
    pm_vk_fragment_shape shape = device->physical.fragment;
    uint32_t row_fragments = VALUE(LANE_PAIRS), token_fragments = VALUE(LANE_TOKENS);
    kernel->shader = tile->family->stages   ? PM_VK_FRAGMENT_STAGED
                     : tile->family->fences ? PM_VK_FRAGMENT_FENCED
                                            : PM_VK_FRAGMENT;
    VALUE(EXACT) = tile->family->precision == PM_PRECISION_F16;
    VALUE(UNFUSED_F16) = order->unfused_f16;
    VALUE(X_STAGED) = tile->family->stages;
    VALUE(X_PREPARED) = tile->family->prepares;
    VALUE(THREADS) = device->physical.description.subgroup_size * warp_count(kernel);
    VALUE(LANE_PAIRS) = row_fragments * order->weights.lines / 2;
    VALUE(LANE_TOKENS) = token_fragments * order->tokens.lines;
    VALUE(TILE_ROWS) = row_fragments * shape.rows * VALUE(WARPS_M);
    VALUE(TILE_TOKENS) = token_fragments * shape.tokens * VALUE(WARPS_N);
    VALUE(FRAGMENT_ROWS) = shape.rows;
    VALUE(FRAGMENT_TOKENS) = shape.tokens;
    VALUE(FRAGMENT_DEPTH) = shape.depth;
    VALUE(LANE_COLUMNS) = order->columns;
    VALUE(B_SETS) = order->tokens.sets;
    set_order(&order->weights, &VALUE(A_LINES));
    set_order(&order->tokens, &VALUE(B_LINES));

    if (shape.depth / order->columns != STEP_CHUNKS) VALUE(K_TILE_STEPS) = 1;
    if (row_fragments * order->weights.lines % 2) return "a lane's rows come in pairs";
    /* Lavapipe's lanes hold 8 lines of each fragment, and larger tiles take it minutes to compile.
     */
    if (order->columns == 1 && row_fragments * token_fragments * VALUE(K_TILE_STEPS) > 2)
        return "a lane would hold too many lines";
    if (token_fragments % VALUE(EPILOGUE_FRAGMENTS))
        return "its epilogue's rounds do not divide its token fragments";
    bool stores_in_rounds = tile->family->structure == PM_VK_MATRIX;
    uint32_t stores = token_fragments / (stores_in_rounds ? VALUE(EPILOGUE_FRAGMENTS) : 1);
    if (stores > MOST_FRAGMENT_STORES) return "it has too many token fragments";
    return VALUE(THREADS) < VALUE(TILE_TOKENS) ? "it has fewer threads than tokens" : NULL;
}

static const char *shape_shallow(const pm_vk_device *device, pm_vk_tile *tile) {
    pm_vk_kernel *kernel = &tile->kernel;
    uint32_t warp_rows = VALUE(LANE_PAIRS) * device->physical.fragment.rows;
    const char *obstacle = shape_matrix(device, tile);
    if (obstacle) return obstacle;
    kernel->shader = PM_VK_SHALLOW;
    VALUE(TILE_ROWS) *= VALUE(PREFETCH);
    VALUE(PREFETCH) = 0;
    if (VALUE(WARPS_K) * VALUE(SPLIT_K) != 1 || !VALUE(TILE_ROWS))
        return "a shallow kernel has one warp along k, and at least one block of rows";
    return warp_rows * VALUE(FRAGMENT_TOKENS) % (4 * device->physical.description.subgroup_size)
               ? "a lane's outputs come in fours"
               : NULL;
}

static const char *shape_by_structure(const pm_vk_device *device, pm_vk_tile *tile) {
    switch (tile->family->structure) {
    case PM_VK_VECTOR: return shape_vector(device, tile);
    case PM_VK_ROWWISE_DOT: return shape_rowwise(device, &tile->kernel);
    case PM_VK_TILED: return shape_tiled(tile);
    case PM_VK_SHALLOW_MATRIX: return shape_shallow(device, tile);
    case PM_VK_MATRIX: break;
    }
    return shape_matrix(device, tile);
}

static const char *shape_tile(const pm_vk_device *device, pm_vk_tile *tile) {
    const pm_vk_kernel *kernel = &tile->kernel;
    if (pm_vk_uses_integer_dot(tile->family) && !pm_vk_has(device, PM_FEATURE_INTEGER_DOT))
        return "the device has no integer dot product in use";
    if (4 % VALUE(K_TILE_STEPS)) return "a k tile has 1, 2 or 4 steps";
    pm_vk_structure structure = tile->family->structure;
    if (VALUE(K_PARTITIONS) != VALUE(WARPS_K) &&
        (structure != PM_VK_MATRIX || tile->family->stages || VALUE(SPLIT_K) > 1 ||
         VALUE(K_PARTITIONS) % VALUE(WARPS_K)))
        return "it cannot divide k into that many partitions";
    const char *obstacle = shape_by_structure(device, tile);
    if (obstacle) return obstacle;
    if (structure != PM_VK_ROWWISE_DOT && VALUE(TILE_ROWS) % BAND_ROWS)
        return "its rows are not whole bands";
    if (VALUE(THREADS) > device->base.limits.threads) return "it has too many threads";
    if (pm_vk_shared_bytes(kernel) > device->base.limits.shared)
        return "it needs too much shared memory";
    return NULL;
}

pm_status pm_vk_tile_read(const pm_vk_device *device, const char *name, pm_vk_tile *tile,
                          const char **obstacle, pm_error *error) {
    size_t length = strcspn(name, ".");
    *tile = (pm_vk_tile){.kernel.constants[TABLE_COPIES] = 1};
    for (size_t i = 0; i < PM_COUNT(families); i++) {
        if (strlen(families[i].name) == length && strncmp(families[i].name, name, length) == 0)
            tile->family = &families[i];
    }
    if (!tile->family || !read_numbers(name + length, &tile->kernel))
        return PM_FAIL(error, PM_ERROR_ARGUMENT,
                       "\"%.64s\" spells no Vulkan route, as fragment.2x8.4x1x2.w2x8 does", name);
    *obstacle = shape_tile(device, tile);
    return PM_OK;
}

static uint64_t own_shared_words(const pm_vk_kernel *kernel) {
    uint64_t rows = VALUE(TILE_ROWS), tokens = VALUE(TILE_TOKENS);
    uint64_t staged = 10 * (uint64_t)VECTOR_STAGED_CHUNKS + 2; /* and the range of a token */
    switch ((pm_vk_shader)kernel->shader) {
    case PM_VK_VECTOR_F32: return VECTOR_PARTIAL_WORDS((uint64_t)STEP_CHUNKS, 1);
    case PM_VK_VECTOR_F32_SUBGROUPS: return VECTOR_PARTIAL_WORDS(1, tokens);
    case PM_VK_VECTOR_I8: return staged + VECTOR_PARTIAL_WORDS((uint64_t)STEP_CHUNKS, 1);
    case PM_VK_VECTOR_I8_SUBGROUPS: return staged + VECTOR_PARTIAL_WORDS(1, tokens);
    case PM_VK_ROWWISE: return (uint64_t)ROWWISE_PARTIAL_WORDS;
    case PM_VK_TILED_F32: return TILED_FLOAT_WORDS(rows) + TILED_FLOAT_WORDS(tokens);
    /* A token has bytes and their remainders, and each scale takes two words. */
    case PM_VK_TILED_I8:
        return (rows + 2 * tokens) * (TILED_BYTE_COLUMNS / 4) + (rows + tokens) * 2 * TILED_SCALES;
    case PM_VK_FRAGMENT:
    case PM_VK_FRAGMENT_FENCED:
    case PM_VK_FRAGMENT_STAGED: return (uint64_t)FRAGMENT_SMEM_WORDS + rows + 2 * tokens;
    case PM_VK_SHALLOW:
        return (uint64_t)4 * VALUE(K_STEPS) * PREPARED_STEP_VEC8S + tokens +
               (uint64_t)SHALLOW_SUMS_WORDS;
    default: return 0;
    }
}

uint64_t pm_vk_shared_bytes(const pm_vk_kernel *kernel) {
    enum { PADDING_WORDS = 16 }; /* between arrays, for their alignment */
    uint64_t tables = (uint64_t)TABLE_WORDS + (uint64_t)STAGED_CODEBOOK_WORDS;
    return 4 * (own_shared_words(kernel) + tables + TOKEN_LIST_WORDS + PADDING_WORDS);
}
