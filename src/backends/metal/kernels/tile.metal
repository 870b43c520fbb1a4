// Finds a threadgroup's tile of a product, and stores its results through the epilogue.
//
// The grid of every product is token tiles x row tiles x (batches * SPLIT_K). With EXPERTS_BY_LIST,
// the lists take the place of the token tiles.

struct Tile {
    uint expert; // the matrix, also without experts; `matrices` if a slot names none
    uint first_row;
    uint tokens; // up to TOKENS; 0 for a list that is left over
    uint split;
    Token first;
    device const uint *list;
};

INLINE uint expert_of(thread const Call &call, Token token) {
    constant Arguments *args = call.args;
    if (EXPERTS == EXPERTS_NONE) return token.batch / args->repeat;
    return min(call.ids[ulong(token.row) * args->ids_stride + token.batch], args->matrices);
}

INLINE Tile find_tile(thread const Call &call) {
    constant Arguments *args = call.args;
    Tile tile;
    tile.first_row = call.group.y * ROWS;
    tile.split = call.group.z % SPLIT_K;
    tile.first = make_token(call.group.x * TOKENS, call.group.z / SPLIT_K);
    tile.list = call.ids +
                (EXPERTS == EXPERTS_BY_LIST ? ulong(call.group.x) * list_words(TOKENS) : ulong(0));
    if (EXPERTS == EXPERTS_BY_LIST) {
        tile.expert = tile.list[0];
        tile.tokens = tile.list[1];
    } else {
        tile.expert = expert_of(call, tile.first);
        tile.tokens = min(args->n - tile.first.row, uint(TOKENS));
    }
    return tile;
}

// A slot that names no expert points at the first one's weights, and takes none of their columns.
INLINE bool has_weights(thread const Call &call, thread const Tile &tile) {
    return EXPERTS == EXPERTS_NONE || tile.expert < call.args->matrices;
}

INLINE uint weights_of(thread const Call &call, thread const Tile &tile) {
    return has_weights(call, tile) ? tile.expert : 0U;
}

INLINE uint columns_of(thread const Call &call, thread const Tile &tile) {
    return has_weights(call, tile) ? uint(call.args->k) : 0U;
}

// Tokens past the tile's last read that one again, and are never stored.
INLINE Token token_of(thread const Tile &tile, uint wanted) {
    uint index = min(wanted, tile.tokens - 1U);
    if (EXPERTS != EXPERTS_BY_LIST) return make_token(tile.first.row + index, tile.first.batch);
    return make_token(tile.list[2U + 2U * index], tile.list[3U + 2U * index]);
}

INLINE float apply_epilogue(thread const Call &call, Token token, uint expert, uint row,
                            float value) {
    constant Arguments *args = call.args;
    if (BIAS_TYPE != TYPE_ABSENT && expert < args->matrices) {
        ulong place = row_offset(BIAS_TYPE, make_token(expert, 0U), args->bias_stride, 0U);
        value += load_float(BIAS_TYPE, call.bias + place, row);
    }
    if (EPILOGUE == EPILOGUE_NONE) return value;
    ulong place = row_offset(EXTRA_TYPE, token, args->extra_stride, args->extra_batch_stride);
    float extra = load_float(EXTRA_TYPE, call.extra + place, row);
    if (EPILOGUE == EPILOGUE_ADD) return value + extra;
    return apply_glu(GLU_KIND, args->glu_limit > 0.0f, args->glu_limit, args->glu_alpha, value,
                     extra);
}

// Stores the sum for one token and one row of the tile. Each split writes to batches of its own.
INLINE void store_sum(thread const Call &call, thread const Tile &tile, uint index, uint tile_row,
                      float sum) {
    uint row = tile.first_row + tile_row;
    if (index >= tile.tokens || row >= call.args->m) return;
    Token token = token_of(tile, index);
    float factor = matrix_factor(call, weights_of(call, tile));
    // Written as a fused operation, the product cannot be fused with the bias for some tiles only.
    float value = apply_epilogue(call, token, tile.expert, row, fma(sum, factor, 0.0f));
    token.batch += tile.split * call.args->batch;
    store_float(Y_TYPE, find_y(call, token), row, value);
}

// Adds up call.floats, which holds [partial sum][token][row], and stores the totals. All threads of
// the threadgroup must call this.
INLINE void store_partials(thread const Call &call, thread const Tile &tile, uint partials) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint i = call.number; i < tile.tokens * ROWS; i += call.threads) {
        float sum = 0.0f;
        for (uint partial = 0; partial < partials; partial++)
            sum += call.floats[partial * TOKENS * ROWS + i];
        store_sum(call, tile, i / ROWS, i % ROWS, sum);
    }
}
