// A threadgroup's share of a product, and the epilogue on the way out.
//
// The grid is tiles of tokens, or lists, by tiles of rows by batches times SPLITS.

struct Share {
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

INLINE Share find_share(thread const Call &call) {
    constant Arguments *args = call.args;
    Share share;
    share.first_row = call.group.y * ROWS;
    share.split = call.group.z % SPLITS;
    share.first = make_token(call.group.x * TOKENS, call.group.z / SPLITS);
    share.list = call.ids + (EXPERTS == EXPERTS_BY_LIST ? ulong(call.group.x) * list_words(TOKENS)
                                                        : ulong(0));
    if (EXPERTS == EXPERTS_BY_LIST) {
        share.expert = share.list[0];
        share.tokens = share.list[1];
    } else {
        share.expert = expert_of(call, share.first);
        share.tokens = min(args->n - share.first.row, uint(TOKENS));
    }
    return share;
}

// A slot that names no expert points at the first one's weights, and takes none of their columns.
INLINE bool has_weights(thread const Call &call, thread const Share &share) {
    return EXPERTS == EXPERTS_NONE || share.expert < call.args->matrices;
}

INLINE uint weights_of(thread const Call &call, thread const Share &share) {
    return has_weights(call, share) ? share.expert : 0U;
}

INLINE uint columns_of(thread const Call &call, thread const Share &share) {
    return has_weights(call, share) ? uint(call.args->k) : 0U;
}

// Tokens past the share's last read that one again, and are never stored.
INLINE Token token_of(thread const Share &share, uint wanted) {
    uint index = min(wanted, share.tokens - 1U);
    if (EXPERTS != EXPERTS_BY_LIST) return make_token(share.first.row + index, share.first.batch);
    return make_token(share.list[2U + 2U * index], share.list[3U + 2U * index]);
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
    // In this form exp() cannot overflow.
    float decay = exp(-fabs(extra));
    return value * (extra * (extra >= 0.0f ? 1.0f : decay) / (1.0f + decay));
}

// The sum for a token and a row of the share. Each split has batches of its own.
INLINE void store_sum(thread const Call &call, thread const Share &share, uint index, uint tile_row,
                      float sum) {
    uint row = share.first_row + tile_row;
    if (index >= share.tokens || row >= call.args->m) return;
    Token token = token_of(share, index);
    float factor = matrix_factor(call, weights_of(call, share));
    // Written as a fused operation, the product cannot be fused with the bias for some tiles only.
    float value = apply_epilogue(call, token, share.expert, row, fma(sum, factor, 0.0f));
    token.batch += share.split * call.args->batch;
    store_float(Y_TYPE, find_y(call, token), row, value);
}

// Adds up call.floats, which holds [part][token][row]. The threadgroup calls this together.
INLINE void store_parts(thread const Call &call, thread const Share &share, uint parts) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint i = call.number; i < share.tokens * ROWS; i += call.threads) {
        float sum = 0.0f;
        for (uint part = 0; part < parts; part++) sum += call.floats[part * TOKENS * ROWS + i];
        store_sum(call, share, i / ROWS, i % ROWS, sum);
    }
}
