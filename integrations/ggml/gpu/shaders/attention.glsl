// FLASH_ATTN_EXT: y = softmax(q k^T * scale + mask) v. This file holds the contract of both
// kernels, and their staging of keys and values, which pass through shared memory as f16.
//
// Grid:   x counts tiles of Q_TILE queries, y splits, and z the heads of the cache in all
//         sequences. A head's queries are its tokens times the GQA_RATIO query heads that share it.
//         A workgroup goes through one split of the positions, KV_TILE at a time.
// Reads:  q is f32, and the mask is f16. k and v are floats or the blocks of blocks.glsl. With
//         HAS_ROWS, all sequences share them, and `rows` is i32 [sequence][n_kv] with the row of
//         each position. A negative row must be masked. With HAS_SINKS, each query head has one
//         more f32 score, whose value is zero.
// Writes: y as contiguous f32 [sequence][token][head][V_HEAD_SIZE]. With IS_SPLIT, each row has
//         instead the sums and softmax state of every split, for attention_reduce.comp.
// Needs:  Head sizes are multiples of 8, and values have at most 512 columns. Rows of floats are
//         aligned to 16 bytes.
// Edges:  Queries and positions past the end repeat the last one, and are not stored or are masked.
//
// Scores are multiplied by log2(e), so that the softmax can use exp2().
#extension GL_KHR_memory_scope_semantics : require

#include "blocks.glsl"

layout(push_constant) uniform Push { AttentionArguments arguments; };

const uint MASKED_HALF = 0xfc00;

// These count vec8s of f16. The padding spreads a column over the banks of shared memory.
const uint K_VEC8S = K_HEAD_SIZE / 8, V_VEC8S = V_HEAD_SIZE / 8;
const uint K_STRIDE = K_VEC8S + 1, V_STRIDE = V_VEC8S + 1, V_OFFSET = KV_TILE * K_STRIDE;
const uint K_LOADS = (KV_TILE * K_VEC8S + THREADS - 1) / THREADS;
const uint V_LOADS = (KV_TILE * V_VEC8S + THREADS - 1) / THREADS;

shared uvec4 kv_tile[TILE_VEC8S];
// The next tile waits in registers, so that its loads run beside this tile's arithmetic.
uvec4 next_keys[K_LOADS], next_values[V_LOADS];

uint sequence() { return gl_WorkGroupID.z / N_HEAD_KV; }

uint kv_head() { return gl_WorkGroupID.z % N_HEAD_KV; }

uint first_position() { return gl_WorkGroupID.y * arguments.split_length; }

uint end_position() { return min(first_position() + arguments.split_length, arguments.n_kv); }

#define ADDRESS_OF(operand, stride, row, head)                                                     \
    (arguments.operand + uint64_t(row) * arguments.stride[0] +                                     \
     uint64_t(head) * arguments.stride[1] + uint64_t(sequence()) * arguments.stride[2])

// A query past the last one repeats it, and is not valid.
struct Query {
    uint token, head;
    bool is_valid;
};

Query query_at(uint row_in_block) {
    uint row = gl_WorkGroupID.x * Q_TILE + row_in_block, rows = arguments.tokens * GQA_RATIO;
    uint clamped = min(row, rows - 1);
    return Query(clamped / GQA_RATIO, kv_head() * GQA_RATIO + clamped % GQA_RATIO, row < rows);
}

Address query_address(Query query) { return ADDRESS_OF(q, q_stride, query.token, query.head); }

Address mask_address(Query query) { return ADDRESS_OF(mask, mask_stride, query.token, query.head); }

Address result_address(Query query) {
    uint row = (sequence() * arguments.tokens + query.token) * N_HEAD_KV * GQA_RATIO + query.head;
    if ((FLAGS & IS_SPLIT) == 0) return arguments.y + uint64_t(row) * (4 * V_HEAD_SIZE);
    return arguments.y +
           (row * gl_NumWorkGroups.y + gl_WorkGroupID.y) * 4 * (V_HEAD_SIZE + PARTIAL_EXTRA);
}

// ---- Prescales ----
//
// Other types hold numbers that overflow or vanish in f16. Such keys and values are multiplied by a
// power of two that brings the largest one so far near the top of its range, and the scores and
// sums make up for that.

// The bits of the largest key and value that the workgroup has seen.
shared uint key_amax, value_amax;
// The tile in shared memory has been multiplied by these. They can only fall from tile to tile.
float key_prescale = 1, value_prescale = 1;

// It gives a magnitude of these bits the exponent 14. Its inverse is a normal number too.
float prescale_for(uint bits) { return uintBitsToFloat(min(268 - (bits >> 23), 227u) << 23); }

// This is exact for a power of two, which a GPU's division need not be.
float inverse_of(float scale) { return uintBitsToFloat((254u << 23) - floatBitsToUint(scale)); }

// A position that holds an infinity or a NaN may be masked, and so must not spoil the others.
uint finite_amax(vec4 values) {
    uvec4 bits = floatBitsToUint(values) & 0x7fffffff;
    bits = mix(bits, uvec4(0), greaterThanEqual(bits, uvec4(0x7f800000)));
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

// For a quantized type it is a bound, from the block's scale and minimum alone.
uint vec8_amax(uint type, Address row, uint vec8) {
    if (!is_quantized(type))
        return max(finite_amax(load_vec4(type, row, 8 * vec8)),
                   finite_amax(load_vec4(type, row, 8 * vec8 + 4)));
    Address block = block_address(type, row, 8 * vec8);
    float largest_code = type == Q8_0 || type == IQ4_NL ? 128 : 32;
    float minimum = has_minimum(type) ? load_scalar(F16, block, 1) : 0;
    return finite_amax(vec4(abs(load_scalar(F16, block, 0)) * largest_code + abs(minimum)));
}

uvec4 convert_vec8(uint type, Address row, uint vec8, float scale) {
    uvec4 halves;
    UNROLL for (uint i = 0; i < 2; i++) {
        uint column = 8 * vec8 + 4 * i;
        vec4 values = scale * (is_quantized(type) ? dequantize_vec4(type, row, column)
                                                  : load_vec4(type, row, column));
        halves[2 * i] = packHalf2x16(values.xy);
        halves[2 * i + 1] = packHalf2x16(values.zw);
    }
    return halves;
}

// ---- Staging keys and values ----

Address first_key, first_value;

void start_kv_cache() {
    if (K_TYPE != F16 || V_TYPE != F16) {
        if (gl_LocalInvocationIndex == 0) key_amax = 0, value_amax = 0;
        barrier();
    }
    first_key = ADDRESS_OF(k, k_stride, 0, kv_head());
    first_value = ADDRESS_OF(v, v_stride, 0, kv_head());
}

// The column and row of the i-th vec8 that this thread loads, in a tile with rows of so many.
uvec2 load_coordinates(uint i, uint vec8s) {
    uint thread = gl_LocalInvocationIndex;
    if (THREADS % vec8s == 0) return uvec2(thread % vec8s, thread / vec8s + i * THREADS / vec8s);
    return uvec2((i * THREADS + thread) % vec8s, (i * THREADS + thread) / vec8s);
}

// Past the split it repeats the last position, which the caller masks.
uint64_t cache_row(uint position) {
    position = min(position, end_position() - 1);
    if ((FLAGS & HAS_ROWS) == 0) return position;
    int row = int(Words(arguments.rows).at[sequence() * arguments.n_kv + position]);
    return uint(clamp(row, 0, int(arguments.last_row)));
}

Address key_address(uint position) {
    return first_key + cache_row(position) * arguments.k_stride[0];
}

Address value_address(uint position) {
    return first_value + cache_row(position) * arguments.v_stride[0];
}

// Only an f16 cache is prefetched, since converting any other would wait for the load.
void prefetch_tile(uint first) {
    UNROLL for (uint i = 0; i < K_LOADS; i++) {
        uvec2 at = load_coordinates(i, K_VEC8S);
        if (K_TYPE == F16) next_keys[i] = Words4(key_address(first + at.y)).at[at.x];
    }
    UNROLL for (uint i = 0; i < V_LOADS; i++) {
        uvec2 at = load_coordinates(i, V_VEC8S);
        if (V_TYPE == F16) next_values[i] = Words4(value_address(first + at.y)).at[at.x];
    }
}

// A barrier must come between this and update_prescales().
void find_tile_amax(uint first) {
    uint key = 0, value = 0;
    UNROLL for (uint i = 0; i < K_LOADS; i++) {
        uvec2 at = load_coordinates(i, K_VEC8S);
        if (K_TYPE != F16 && at.y < KV_TILE)
            key = max(key, vec8_amax(K_TYPE, key_address(first + at.y), at.x));
    }
    UNROLL for (uint i = 0; i < V_LOADS; i++) {
        uvec2 at = load_coordinates(i, V_VEC8S);
        if (V_TYPE != F16 && at.y < KV_TILE)
            value = max(value, vec8_amax(V_TYPE, value_address(first + at.y), at.x));
    }
    if (K_TYPE != F16) key = subgroupMax(key);
    if (V_TYPE != F16) value = subgroupMax(value);
    if (K_TYPE != F16 && gl_SubgroupInvocationID == 0)
        atomicMax(key_amax, key, gl_ScopeWorkgroup, 0, 0);
    if (V_TYPE != F16 && gl_SubgroupInvocationID == 0)
        atomicMax(value_amax, value, gl_ScopeWorkgroup, 0, 0);
}

// The prescale of the accumulators, which lags behind value_prescale after a fully masked tile.
float acc_prescale = 0;

// It returns the factor that brings the accumulators to the prescale of this tile's values.
float update_acc_prescale() {
    if (V_TYPE == F16) return 1;
    float factor = acc_prescale != 0 ? value_prescale * inverse_of(acc_prescale) : 1;
    acc_prescale = value_prescale;
    return factor;
}

void update_prescales() {
    if (K_TYPE != F16) key_prescale = prescale_for(key_amax);
    if (V_TYPE != F16) value_prescale = prescale_for(value_amax);
}

void convert_tile(uint first) {
    update_prescales();
    UNROLL for (uint i = 0; i < K_LOADS; i++) {
        uvec2 at = load_coordinates(i, K_VEC8S);
        if (K_TYPE != F16 && (KV_TILE * K_VEC8S % THREADS == 0 || at.y < KV_TILE))
            kv_tile[at.y * K_STRIDE + at.x] =
                convert_vec8(K_TYPE, key_address(first + at.y), at.x, key_prescale);
    }
    UNROLL for (uint i = 0; i < V_LOADS; i++) {
        uvec2 at = load_coordinates(i, V_VEC8S);
        if (V_TYPE != F16 && (KV_TILE * V_VEC8S % THREADS == 0 || at.y < KV_TILE))
            kv_tile[V_OFFSET + at.y * V_STRIDE + at.x] =
                convert_vec8(V_TYPE, value_address(first + at.y), at.x, value_prescale);
    }
}

// It needs a barrier before and after.
void stage_tile(uint first) {
    UNROLL for (uint i = 0; i < K_LOADS; i++) {
        uvec2 at = load_coordinates(i, K_VEC8S);
        if (K_TYPE == F16 && (KV_TILE * K_VEC8S % THREADS == 0 || at.y < KV_TILE))
            kv_tile[at.y * K_STRIDE + at.x] = next_keys[i];
    }
    UNROLL for (uint i = 0; i < V_LOADS; i++) {
        uvec2 at = load_coordinates(i, V_VEC8S);
        if (V_TYPE == F16 && (KV_TILE * V_VEC8S % THREADS == 0 || at.y < KV_TILE))
            kv_tile[V_OFFSET + at.y * V_STRIDE + at.x] = next_values[i];
    }
    if (K_TYPE != F16 || V_TYPE != F16) convert_tile(first);
}

// ---- Strips ----
//
// A tile of long heads does not fit in shared memory. It then passes through in strips of
// STRIP_VEC8S vec8s, first the keys' and then the values'. STRIP_THREADS threads stage each one.

const bool IN_STRIPS = STRIP_VEC8S != 0;
const uint STRIP_WIDTH = IN_STRIPS ? STRIP_VEC8S : 8, STRIP_STRIDE = STRIP_WIDTH + 1;
const uint STRIP_LOADS = KV_TILE * STRIP_WIDTH / STRIP_THREADS;
const bool KEYS = true, VALUES = false;

uvec4 next_strip[STRIP_LOADS];

// From end_vec8 on, the strip repeats the last column.
void prefetch_strip(bool of_keys, uint first, uint first_vec8, uint end_vec8) {
    uint type = of_keys ? K_TYPE : V_TYPE;
    UNROLL for (uint i = 0; i < STRIP_LOADS; i++) {
        uint place = i * STRIP_THREADS + STRIP_THREAD, position = first + place / STRIP_WIDTH;
        uint vec8 = min(first_vec8 + place % STRIP_WIDTH, end_vec8 - 1);
        Address row = of_keys ? key_address(position) : value_address(position);
        if (type == F16)
            next_strip[i] = Words4(row).at[vec8];
        else
            next_strip[i] = convert_vec8(type, row, vec8, of_keys ? key_prescale : value_prescale);
    }
}

// Its threads need a barrier before and after.
void stage_strip(uint offset) {
    UNROLL for (uint i = 0; i < STRIP_LOADS; i++) {
        uint place = i * STRIP_THREADS + STRIP_THREAD;
        kv_tile[offset + place / STRIP_WIDTH * STRIP_STRIDE + place % STRIP_WIDTH] = next_strip[i];
    }
}

// ---- Scores and results ----

// It returns the bits of an f16.
uint load_mask(Address row, uint position) {
    if (position >= end_position()) return MASKED_HALF;
    return (FLAGS & HAS_MASK) != 0 ? uint(Shorts(row).at[position]) : 0;
}

vec4 score_of(Query query, vec4 dots, vec4 mask) {
    if ((FLAGS & HAS_ALIBI) != 0)
        mask *= alibi_slope(query.head, N_HEAD_KV * GQA_RATIO, uintBitsToFloat(MAX_BIAS));
    if (K_TYPE != F16) dots *= inverse_of(key_prescale);
    vec4 scaled = dots * arguments.scale;
    if ((FLAGS & HAS_SOFTCAP) != 0) scaled = arguments.softcap * safe_tanh(scaled);
    return max((scaled + mask) * LOG2_E, MASKED);
}

// A sink joins last, so that a large one cannot make the probabilities underflow in f16. The limit
// keeps the sum finite. With splits, attention_reduce.comp adds it.
float sink_weight(Query query, float row_max) {
    if ((FLAGS & (HAS_SINKS | IS_SPLIT)) != HAS_SINKS) return 0;
    return exp2(min(Floats(arguments.sinks).at[query.head] * LOG2_E - row_max, 120));
}

// The epilogue multiplies a row's accumulators by this. A fully masked row gives zeros.
float output_scale(float row_sum) {
    float scale = (FLAGS & IS_SPLIT) != 0 ? 1 : row_sum != 0 ? 1 / row_sum : 0;
    return V_TYPE != F16 && acc_prescale != 0 ? scale * inverse_of(acc_prescale) : scale;
}

void store_softmax_state(Query query, float row_max, float row_sum) {
    if ((FLAGS & IS_SPLIT) != 0 && query.is_valid)
        Floats4(result_address(query)).at[V_HEAD_SIZE / 4] = vec4(row_max, row_sum, 0, 0);
}
