// What both attention kernels share. A workgroup takes ROWS queries of one head of the cache, which
// are the tokens times the query heads that share it, through one span of the positions. Keys and
// values pass through shared memory as f16, a TILE of positions at a time.
//
// The grid is blocks of rows, by splits, by heads of the cache in all sequences. Scores are in
// units of log 2. A_TYPE is that of the keys, and B_TYPE that of the values.
#extension GL_KHR_memory_scope_semantics : require

#include "blocks.glsl"

layout(push_constant) uniform Push { AttentionArguments arguments; };

const uint MASKED_HALF = 0xfc00;

// In eights of halves. The padding spreads a column over the banks.
const uint K_EIGHTS = LENGTH / 8, V_EIGHTS = OTHER_LENGTH / 8;
const uint K_PITCH = K_EIGHTS + 1, V_PITCH = V_EIGHTS + 1, FIRST_VALUE = TILE * K_PITCH;
const uint K_LOADS = (TILE * K_EIGHTS + THREADS - 1) / THREADS;
const uint V_LOADS = (TILE * V_EIGHTS + THREADS - 1) / THREADS;
const uint TILES_SIZE = TILE * (K_PITCH + V_PITCH);

shared uvec4 tiles[TILES_SIZE];
// The next tile waits in registers, so that its loads run beside this tile's arithmetic.
uvec4 next_keys[K_LOADS], next_values[V_LOADS];

uint sequence() { return gl_WorkGroupID.z / arguments.kv_heads; }

uint kv_head() { return gl_WorkGroupID.z % arguments.kv_heads; }

uint first_position() { return gl_WorkGroupID.y * arguments.span; }

uint end_position() { return min(first_position() + arguments.span, arguments.positions); }

#define FIND(operand, stride, row, head)                                                           \
    (arguments.operand + uint64_t(row) * arguments.stride[0] +                                     \
     uint64_t(head) * arguments.stride[1] + uint64_t(sequence()) * arguments.stride[2])

// Past the last row, it repeats that one and is not real.
struct Query {
    uint token, head;
    bool is_real;
};

Query query_at(uint row_in_block) {
    uint row = gl_WorkGroupID.x * ROWS + row_in_block, rows = arguments.tokens * arguments.group;
    uint inside = min(row, rows - 1);
    return Query(inside / arguments.group, kv_head() * arguments.group + inside % arguments.group,
                 row < rows);
}

Address find_query(Query query) { return FIND(q, q_stride, query.token, query.head); }

Address find_mask(Query query) { return FIND(mask, mask_stride, query.token, query.head); }

Address find_result(Query query) {
    uint row =
        (sequence() * arguments.tokens + query.token) * arguments.kv_heads * arguments.group +
        query.head;
    if ((FLAGS & IS_SPLIT) == 0) return arguments.y + uint64_t(row) * (4 * OTHER_LENGTH);
    return arguments.y +
           (row * arguments.splits + gl_WorkGroupID.y) * 4 * (OTHER_LENGTH + PARTIAL_EXTRA);
}

// ---- The range of f16 ----
//
// Other types hold numbers that overflow or vanish in f16. Such keys and values are multiplied by a
// power of two that brings the largest one so far near the top of its range, and the scores and sums
// make up for that.

// The bits of the largest key and value that the workgroup has seen.
shared uint largest_key, largest_value;
// What the tile in shared memory has been multiplied by. They only fall from tile to tile.
float key_scale = 1, value_scale = 1;

// It gives a magnitude of these bits the exponent 14. Its inverse is a normal number too.
float scale_for(uint bits) { return uintBitsToFloat(min(268 - (bits >> 23), 227u) << 23); }

// This is exact for a power of two, which a GPU's division need not be.
float inverse_of(float scale) { return uintBitsToFloat((254u << 23) - floatBitsToUint(scale)); }

// A position that holds an infinity or a NaN may be masked, and so must not spoil the others.
uint finite_magnitude(vec4 values) {
    uvec4 bits = floatBitsToUint(values) & 0x7fffffff;
    bits = mix(bits, uvec4(0), greaterThanEqual(bits, uvec4(0x7f800000)));
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

// For a quantized type it is a bound, from the block's scale and minimum alone.
uint magnitude_of_eight(uint type, Address row, uint eight) {
    if (!is_quantized(type))
        return max(finite_magnitude(load_four(type, row, 8 * eight)),
                   finite_magnitude(load_four(type, row, 8 * eight + 4)));
    Address block = find_block(type, row, 8 * eight);
    float largest_code = type == Q8_0 || type == IQ4_NL ? 128 : 32;
    float minimum = has_minimum(type) ? load_one(F16, block, 1) : 0;
    return finite_magnitude(vec4(abs(load_one(F16, block, 0)) * largest_code + abs(minimum)));
}

uvec4 convert_eight(uint type, Address row, uint eight, float scale) {
    uvec4 halves;
    UNROLL for (uint i = 0; i < 2; i++) {
        uint column = 8 * eight + 4 * i;
        vec4 four = scale * (is_quantized(type) ? dequantize_four(type, row, column)
                                                : load_four(type, row, column));
        halves[2 * i] = packHalf2x16(four.xy);
        halves[2 * i + 1] = packHalf2x16(four.zw);
    }
    return halves;
}

// ---- Tiles ----

Address first_key, first_value;

void find_cache() {
    if (A_TYPE != F16 || B_TYPE != F16) {
        if (gl_LocalInvocationIndex == 0) largest_key = 0, largest_value = 0;
        barrier();
    }
    first_key = FIND(k, k_stride, 0, kv_head());
    first_value = FIND(v, v_stride, 0, kv_head());
}

// Where a thread's i-th eight of a tile lies, in rows of so many.
uvec2 own_place(uint i, uint eights) {
    uint thread = gl_LocalInvocationIndex;
    if (THREADS % eights == 0) return uvec2(thread % eights, thread / eights + i * THREADS / eights);
    return uvec2((i * THREADS + thread) % eights, (i * THREADS + thread) / eights);
}

// Past the span they repeat the last position, which the caller masks.
Address find_key(uint position) {
    return first_key + uint64_t(min(position, end_position() - 1)) * arguments.k_stride[0];
}

Address find_value(uint position) {
    return first_value + uint64_t(min(position, end_position() - 1)) * arguments.v_stride[0];
}

// Only an f16 cache is fetched ahead. Any other has to be waited for to convert it.
void fetch_tile(uint first) {
    UNROLL for (uint i = 0; i < K_LOADS; i++) {
        uvec2 at = own_place(i, K_EIGHTS);
        if (A_TYPE == F16) next_keys[i] = Words4(find_key(first + at.y)).at[at.x];
    }
    UNROLL for (uint i = 0; i < V_LOADS; i++) {
        uvec2 at = own_place(i, V_EIGHTS);
        if (B_TYPE == F16) next_values[i] = Words4(find_value(first + at.y)).at[at.x];
    }
}

// Before the barrier that publish_tile() follows.
void measure_tile(uint first) {
    uint key = 0, value = 0;
    UNROLL for (uint i = 0; i < K_LOADS; i++) {
        uvec2 at = own_place(i, K_EIGHTS);
        if (A_TYPE != F16 && at.y < TILE)
            key = max(key, magnitude_of_eight(A_TYPE, find_key(first + at.y), at.x));
    }
    UNROLL for (uint i = 0; i < V_LOADS; i++) {
        uvec2 at = own_place(i, V_EIGHTS);
        if (B_TYPE != F16 && at.y < TILE)
            value = max(value, magnitude_of_eight(B_TYPE, find_value(first + at.y), at.x));
    }
    if (A_TYPE != F16) key = subgroupMax(key);
    if (B_TYPE != F16) value = subgroupMax(value);
    if (A_TYPE != F16 && gl_SubgroupInvocationID == 0)
        atomicMax(largest_key, key, gl_ScopeWorkgroup, 0, 0);
    if (B_TYPE != F16 && gl_SubgroupInvocationID == 0)
        atomicMax(largest_value, value, gl_ScopeWorkgroup, 0, 0);
}

// The value_scale that the sums so far are in. Tiles that no row sees leave it behind.
float sum_scale = 0;

// What brings the sums to the scale of this tile's values.
float rescale_sums() {
    if (B_TYPE == F16) return 1;
    float factor = sum_scale != 0 ? value_scale * inverse_of(sum_scale) : 1;
    sum_scale = value_scale;
    return factor;
}

void convert_tile(uint first) {
    if (A_TYPE != F16) key_scale = scale_for(largest_key);
    if (B_TYPE != F16) value_scale = scale_for(largest_value);
    UNROLL for (uint i = 0; i < K_LOADS; i++) {
        uvec2 at = own_place(i, K_EIGHTS);
        if (A_TYPE != F16 && (TILE * K_EIGHTS % THREADS == 0 || at.y < TILE))
            tiles[at.y * K_PITCH + at.x] =
                convert_eight(A_TYPE, find_key(first + at.y), at.x, key_scale);
    }
    UNROLL for (uint i = 0; i < V_LOADS; i++) {
        uvec2 at = own_place(i, V_EIGHTS);
        if (B_TYPE != F16 && (TILE * V_EIGHTS % THREADS == 0 || at.y < TILE))
            tiles[FIRST_VALUE + at.y * V_PITCH + at.x] =
                convert_eight(B_TYPE, find_value(first + at.y), at.x, value_scale);
    }
}

// Between two barriers.
void publish_tile(uint first) {
    UNROLL for (uint i = 0; i < K_LOADS; i++) {
        uvec2 at = own_place(i, K_EIGHTS);
        if (A_TYPE == F16 && (TILE * K_EIGHTS % THREADS == 0 || at.y < TILE))
            tiles[at.y * K_PITCH + at.x] = next_keys[i];
    }
    UNROLL for (uint i = 0; i < V_LOADS; i++) {
        uvec2 at = own_place(i, V_EIGHTS);
        if (B_TYPE == F16 && (TILE * V_EIGHTS % THREADS == 0 || at.y < TILE))
            tiles[FIRST_VALUE + at.y * V_PITCH + at.x] = next_values[i];
    }
    if (A_TYPE != F16 || B_TYPE != F16) convert_tile(first);
}

// As the bits of an f16.
uint load_mask(Address row, uint position) {
    if (position >= end_position()) return MASKED_HALF;
    return (FLAGS & HAS_MASK) != 0 ? uint(Shorts(row).at[position]) : 0;
}

vec4 score_of(vec4 dots, vec4 mask) {
    if (A_TYPE != F16) dots *= inverse_of(key_scale);
    vec4 scaled = dots * arguments.scale;
    if ((FLAGS & HAS_CAP) != 0) scaled = arguments.cap * safe_tanh(scaled);
    return max((scaled + mask) * LOG2_E, MASKED);
}

// What a row's sums are multiplied by on the way out. A row that sees nothing gives zeros.
float result_gain(float total) {
    float gain = (FLAGS & IS_SPLIT) != 0 ? 1 : total != 0 ? 1 / total : 0;
    return B_TYPE != F16 && sum_scale != 0 ? gain * inverse_of(sum_scale) : gain;
}

void store_weights(Query query, float peak, float total) {
    if ((FLAGS & IS_SPLIT) != 0 && query.is_real)
        Floats4(find_result(query)).at[OTHER_LENGTH / 4] = vec4(peak, total, 0, 0);
}
