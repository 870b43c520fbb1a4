// The kernels of the jobs other than products. Their operands need only the alignment of their
// elements, and k is free.

// Metal may fuse a product with a later sum. It cannot once the product has been an integer and
// met a value that is not known to be zero.
INLINE float4 kept_apart(thread const Call &call, float4 product) {
    return as_type<float4>(as_type<uint4>(product) | uint4(call.args->k >> 31));
}

// PM_JOB_GATHER, which decodes chosen rows of the weights, as for an embedding.
//
// Grid:   Its first axis has a thread for each chunk of a row, and its second counts the rows of y.
// Reads:  `ids` has one id for each row of y, which counts through all matrices, gather_rows in
//         each. W holds m of each matrix's rows, from gather_first_row on.
// Writes: It writes k elements of Y_TYPE to each row of y.
// Edges:  An id that names no row gives zeros. The row of y stays as it is if the id names a row
//         that W does not hold.
kernel void gather_rows(KERNEL_PARAMETERS) {
    const Call call = THIS_CALL;
    constant Arguments *args = call.args;
    fill_table(call);
    uint chunk = call.group.x * call.threads + call.number, id = call.ids[call.group.y];
    uint expert = id / args->gather_rows, row = id % args->gather_rows - args->gather_first_row;
    bool names_a_row = id < 0x80000000U && expert < args->matrices;
    if (chunk >= divide_up(args->k, CHUNK_COLUMNS) || (names_a_row && row >= args->m)) return;
    if (!names_a_row) expert = row = 0;

    bool is_second = row % BAND_ROWS >= BAND_PAIRS;
    Pair pair = find_pair(call, expert, is_second ? row - BAND_PAIRS : row);
    Packet packet = load_packet(call, pair, chunk / STEP_CHUNKS, chunk % STEP_CHUNKS);
    float stored = is_second ? packet.scale.y : packet.scale.x;
    float factor = matrix_factor(call, expert), scale = stored * factor;
    float offset = (is_second ? packet.offset.y : packet.offset.x) * factor;
    if (DIVIDES != 0)
        scale = as_type<float>(quotient_bits(as_type<uint>(stored), as_type<uint>(factor)));
    device uchar *y = find_y(call, make_token(call.group.y, 0U));
    UNROLL for (uint vec4_index = 0; vec4_index < CHUNK_COLUMNS / 4U; vec4_index++) {
        PairVec4 both = code_values(call, pair, packet, vec4_index);
        // These are the operations of pm_strip_values(), so that the bits are the same.
        float4 values = is_second ? both.second : both.first;
        if (!is_dense() || OWN_FACTORS != 0) values *= scale;
        if (HAS_OFFSET != 0) values = kept_apart(call, values) + kept_apart(call, float4(offset));
        UNROLL for (uint i = 0; i < 4U; i++) {
            uint column = packet.column + 4U * vec4_index + i;
            if (column < args->k) store_float(Y_TYPE, y, column, names_a_row ? values[i] : 0.0f);
        }
    }
}

INLINE float nearest_int8(float value) { return fmin(fmax(rint(value), -128.0f), 127.0f); }

// Returns ExecuTorch's scale and zero point, which spread 255 intervals over the token's range
// after extending it to hold 0. All threads of the threadgroup must call this.
INLINE float2 token_qparams(thread const Call &call, device const uchar *x) {
    const float degenerate_scale = 0.1f, smallest_scale = 6.1e-5f;
    float low = 0.0f, high = 0.0f;
    for (uint column = call.number; column < call.args->k; column += call.threads) {
        low = fmin(low, load_float(X_TYPE, x, column));
        high = fmax(high, load_float(X_TYPE, x, column));
    }
    call.floats[2U * call.number] = low;
    call.floats[2U * call.number + 1U] = high;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint i = 0; i < call.threads; i++) {
        low = fmin(low, call.floats[2U * i]);
        high = fmax(high, call.floats[2U * i + 1U]);
    }
    float scale = (high - low) / 255.0f;
    if (scale < FLT_MIN) scale = degenerate_scale;
    if (scale < smallest_scale) {
        low *= smallest_scale / scale;
        scale = smallest_scale;
    }
    return float2(scale, nearest_int8(-128.0f - low / scale));
}

// PM_JOB_ROUND, which rounds x to int8 values and back.
//
// Grid:   It is tokens by batches, so a threadgroup takes one token.
// Reads:  x is rows of X_TYPE. A static rounding's parameters are `factor` and `zero_point`.
// Writes: y receives the rounded rows as f32. A NaN stays a NaN.
kernel void round_rows(KERNEL_PARAMETERS) {
    const Call call = THIS_CALL;
    Token token = make_token(call.group.x, call.group.y);
    device const uchar *x = find_x(call, token);
    float2 qparams = float2(call.args->factor, float(call.args->zero_point));
    if (ROUNDING == ROUNDING_PER_TOKEN) qparams = token_qparams(call, x);
    float inverse = 1.0f / qparams.x;
    for (uint column = call.number; column < call.args->k; column += call.threads) {
        float value = load_float(X_TYPE, x, column);
        float rounded = qparams.x * (nearest_int8(rint(value * inverse) + qparams.y) - qparams.y);
        store_float(TYPE_F32, find_y(call, token), column, isnan(value) ? value : rounded);
    }
}

INLINE device const uint *find_order(thread const Call &call, Token token) {
    constant Arguments *args = call.args;
    uint chosen = token.batch;
    if (EXPERTS != EXPERTS_NONE) chosen = call.ids[ulong(token.row) * args->ids_stride + chosen];
    uint expert = min(chosen / args->repeat, args->matrices - 1U);
    return (device const uint *)(call.w + expert * args->w_matrix_stride);
}

// PM_JOB_COPY, which copies rows of X_TYPE from x to y on the same grid. With PERMUTATION it is one
// of the two jobs that permute, whose orders are in W.
kernel void copy_rows(KERNEL_PARAMETERS) {
    const Call call = THIS_CALL;
    Token token = make_token(call.group.x, call.group.y);
    device const uchar *x = find_x(call, token);
    device uchar *y = find_y(call, token);
    device const uint *order = PERMUTATION != 0 ? find_order(call, token) : call.ids;
    for (uint column = call.number; column < call.args->k; column += call.threads) {
        uint source = PERMUTATION == PERMUTATION_FORWARD ? order[column] : column;
        uint target = PERMUTATION == PERMUTATION_BACK ? order[column] : column;
        if (X_TYPE == TYPE_F32)
            ((device uint *)y)[target] = ((device const uint *)x)[source];
        else
            ((device ushort *)y)[target] = ((device const ushort *)x)[source];
    }
}
