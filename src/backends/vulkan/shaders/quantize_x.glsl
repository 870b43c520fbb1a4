// Quantizes activations to signed bytes, for integer dot products.
//
// One byte for each element does not suffice. Real activations have outliers, which leave few bits
// to the rest of their block. So the vector kernel gives every element two bytes, and the tiled
// kernel gives a second byte to the blocks that have an outlier. Both depend on one token alone, so
// its bits do not depend on the other tokens.

// The last place of 1.5 * 2^23 is worth 1, so adding it rounds and leaves the integer in place.
const float ROUNDER = 12582912;

int dot_chunk(ivec4 a, ivec4 b, int sum) {
    UNROLL for (uint i = 0; i < 4; i++) sum += dotPacked4x8EXT(a[i], b[i]);
    return sum;
}

// ---- Two bytes for every element: 256 times the high one, plus the low one.

const float LARGEST_SHORT = 127 * 256;

// Takes the bits of a chunk's amax. The lower bound keeps the scale a normal float.
float short_scale(uint largest) {
    return uintBitsToFloat(max(largest, 0x08000000u)) * (1 / LARGEST_SHORT);
}

// The bytes come out in a quad's order. The low bytes are signed too, so 128 is added before the
// high bytes are taken.
void round_to_shorts(vec4 values, float inverse_scale, out int highs, out int lows) {
    precise vec4 rounded = fma(values, vec4(inverse_scale), vec4(ROUNDER + 128));
    uvec4 bits = floatBitsToUint(rounded);
    uint first = bitfieldInsert(bits.x, bits.y, 16, 16);
    uint second = bitfieldInsert(bits.z, bits.w, 16, 16);
    highs = int((first >> 8 & 0x00ff00ffu) | (second & 0xff00ff00u));
    lows = int(((first & 0x00ff00ffu) | (second << 8 & 0xff00ff00u)) ^ 0x80808080u);
}

int dot_shorts(ivec4 codes, ivec4 highs, ivec4 lows, int sum) {
    return 256 * dot_chunk(codes, highs, 0) + dot_chunk(codes, lows, sum);
}

// ---- One byte for every element, and one for its remainder if the block has an outlier.

// A block is 32 elements, and its amax is quantized to this. A block carries its amax and not amax
// / 127, which could underflow, so the results are divided by 127 at the end.
const float LARGEST_BYTE = 127;

// The lowest bits of an amax hold a shift: the remainders' own amax is smaller by that power of
// two. They are 0 for a block without remainders, and otherwise change the amax by less than 4e-6.
const uint SHIFT_BITS = 31;

// The smallest normal float keeps the reciprocal finite.
float block_amax(uint largest) { return uintBitsToFloat(max(largest & ~SHIFT_BITS, 0x00800000u)); }

bool has_remainder(float amax) { return (floatBitsToUint(amax) & SHIFT_BITS) != 0; }

float remainder_amax(float amax) {
    return amax * uintBitsToFloat(127 - (floatBitsToUint(amax) & SHIFT_BITS) << 23);
}

// Takes the largest and the smallest amax among a block's four vec8s. They differ tenfold in about
// one of 50,000 blocks of Gaussian data, and in a tenth of a real model's blocks.
bool has_outlier(uint largest, uint smallest) {
    return uintBitsToFloat(largest) * 0.1 > uintBitsToFloat(smallest);
}

// The bytes come out in a quad's order.
int round_to_bytes(vec4 values, float inverse_amax) {
    precise vec4 rounded = fma(values * inverse_amax, vec4(LARGEST_BYTE), vec4(ROUNDER));
    uvec4 bits = floatBitsToUint(rounded);
    uint even = bitfieldInsert(bits.x, bits.z, 8, 8), odd = bitfieldInsert(bits.y, bits.w, 8, 8);
    return int(bitfieldInsert(even, odd, 16, 16));
}

// Returns what round_to_bytes() rounded away, as a fraction of the amax.
vec4 remainder_of(vec4 values, float inverse_amax, int bytes) {
    vec4 rounded = vec4(bitfieldExtract(bytes, 0, 8), bitfieldExtract(bytes, 16, 8),
                        bitfieldExtract(bytes, 8, 8), bytes >> 24);
    return fma(rounded, vec4(-1 / LARGEST_BYTE), values * inverse_amax);
}

// Puts the shift for a block's largest remainder into its amax, and returns the inverse of the
// remainders' amax. A NaN's shift does not matter, because the block's amax is then not finite
// either.
float note_remainder(inout float amax, uint largest_remainder) {
    uint shift = clamp(126 - (largest_remainder >> 23), 1, SHIFT_BITS);
    amax = uintBitsToFloat(floatBitsToUint(amax) | shift);
    return uintBitsToFloat(127 + shift << 23);
}

int sum_chunk(ivec4 bytes) { return dot_chunk(bytes, ivec4(0x01010101), 0); }
