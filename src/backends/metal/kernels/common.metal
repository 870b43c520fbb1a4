// The constants and parameters of every kernel, and rows of floats in memory.

#define DECLARE_CONSTANT(number, name) constant uint name [[function_constant(number)]];
CONSTANTS(DECLARE_CONSTANT)

// clang-format off
#define KERNEL_PARAMETERS \
    device const uchar *w_buffer [[buffer(BIND_W)]], \
    device const uchar *x_buffer [[buffer(BIND_X)]], \
    device uchar *y_buffer [[buffer(BIND_Y)]], \
    device const uchar *bias_buffer [[buffer(BIND_BIAS)]], \
    device const uchar *extra_buffer [[buffer(BIND_EXTRA)]], \
    device const uchar *ids_buffer [[buffer(BIND_IDS)]], \
    constant Arguments *arguments [[buffer(BIND_ARGUMENTS)]], \
    threadgroup float4 *local_floats [[threadgroup(LOCAL_FLOATS)]], \
    threadgroup half2 *local_table [[threadgroup(LOCAL_TABLE)]], \
    threadgroup float4 *local_weights [[threadgroup(LOCAL_WEIGHTS)]], \
    uint3 group_position [[threadgroup_position_in_grid]], \
    uint3 group_size [[threads_per_threadgroup]], \
    uint thread_number [[thread_index_in_threadgroup]], \
    uint simd_number [[simdgroup_index_in_threadgroup]], \
    uint lane_number [[thread_index_in_simdgroup]]

#define THIS_CALL \
    {arguments, \
     w_buffer + arguments->offsets[BIND_W], \
     x_buffer + arguments->offsets[BIND_X], \
     y_buffer + arguments->offsets[BIND_Y], \
     bias_buffer + arguments->offsets[BIND_BIAS], \
     extra_buffer + arguments->offsets[BIND_EXTRA], \
     (device const uint *)(ids_buffer + arguments->offsets[BIND_IDS]), \
     (threadgroup float *)local_floats, local_table, local_weights, \
     group_position + uint3(arguments->first_group[0], arguments->first_group[1], \
                            arguments->first_group[2]), \
     group_size.x, thread_number, simd_number, lane_number}
// clang-format on

// A Call holds one thread's arguments and position. Every kernel starts with `const Call call =
// THIS_CALL;`.
struct Call {
    constant Arguments *args;
    device const uchar *w;
    device const uchar *x;
    device uchar *y;
    device const uchar *bias;
    device const uchar *extra;
    device const uint *ids;
    threadgroup float *floats;
    threadgroup half2 *table;
    threadgroup float4 *weights;
    uint3 group;
    uint threads, number, simd_number, lane;
};

INLINE uint type_bytes(uint type) { return type == TYPE_F32 ? 4U : 2U; }

// Converts the two f16s or bf16s in a word.
INLINE float2 to_f32(uint type, uint halves) {
    if (type == TYPE_F16) return float2(as_type<half2>(halves));
    return as_type<float2>(uint2(halves << 16, halves & 0xffff0000U));
}

INLINE float load_float(uint type, device const uchar *row, uint column) {
    if (type == TYPE_F32) return ((device const float *)row)[column];
    return to_f32(type, uint(((device const ushort *)row)[column])).x;
}

// Metal has bfloat only from version 3.1.
INLINE ushort to_bf16(float value) {
    uint bits = as_type<uint>(value);
    return ushort(isnan(value) ? 0x7fc0U : (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

INLINE void store_float(uint type, device uchar *row, uint column, float value) {
    if (type == TYPE_F32)
        ((device float *)row)[column] = value;
    else if (type == TYPE_F16)
        ((device half *)row)[column] = half(value);
    else
        ((device ushort *)row)[column] = to_bf16(value);
}

// Past the row's end these two read its last elements again, and select zeros without a branch.
INLINE float4 load_aligned_vec4(uint type, device const uchar *row, uint column, uint k) {
    uint inside = IN_BOUNDS != 0 ? column : min(column, k - 4U);
    float4 values;
    if (type == TYPE_F32) {
        values = ((device const float4 *)row)[inside / 4U];
    } else {
        uint2 halves = ((device const uint2 *)row)[inside / 4U];
        values = float4(to_f32(type, halves.x), to_f32(type, halves.y));
    }
    return inside == column ? values : float4(0.0f);
}

INLINE float4 load_any_vec4(uint type, device const uchar *row, uint column, uint k) {
    float4 values = float4(0.0f);
    UNROLL for (uint i = 0; i < 4U; i++) {
        float value = load_float(type, row, min(column + i, k - 1U));
        values[i] = column + i < k ? value : 0.0f;
    }
    return values;
}

// Loads four elements as f32, with zeros past k. `column` must be a multiple of four.
INLINE float4 load_vec4(uint type, uint aligned, device const uchar *row, uint column, uint k) {
    if (aligned != 0) return load_aligned_vec4(type, row, column, k);
    return load_any_vec4(type, row, column, k);
}

INLINE float matrix_factor(thread const Call &call, uint index) {
    if (OWN_FACTORS == 0) return call.args->factor;
    device const float *factors = (device const float *)(call.w + call.args->factors_offset);
    return factors[ulong(index) * call.args->factor_stride];
}

struct Token {
    uint row, batch;
};

INLINE Token make_token(uint row, uint batch) {
    Token token = {row, batch};
    return token;
}

INLINE ulong row_offset(uint type, Token token, uint row_stride, uint batch_stride) {
    return (ulong(token.row) * row_stride + ulong(token.batch) * batch_stride) * type_bytes(type);
}

INLINE device const uchar *find_x(thread const Call &call, Token token) {
    return call.x + row_offset(X_TYPE, token, call.args->x_stride, call.args->x_batch_stride);
}

INLINE device uchar *find_y(thread const Call &call, Token token) {
    return call.y + row_offset(Y_TYPE, token, call.args->y_stride, call.args->y_batch_stride);
}
