// Activations as signed bytes, for integer dot products.

// A block's largest magnitude becomes this. Blocks carry that magnitude and not its 127th part,
// which could underflow, so results are divided by it at the end.
const float LARGEST_BYTE = 127;

// The smallest normal float keeps the reciprocal finite.
float block_peak(uint peak) { return uintBitsToFloat(max(peak, 0x00800000u)); }

// In a quad's order.
int round_to_bytes(vec4 values, float inverse_peak) {
    // The last place of 1.5 * 2^23 is worth 1, so the addition rounds and leaves the byte in place.
    precise vec4 rounded = fma(values * inverse_peak, vec4(LARGEST_BYTE), vec4(12582912.0));
    uvec4 bits = floatBitsToUint(rounded);
    uint even = bitfieldInsert(bits.x, bits.z, 8, 8), odd = bitfieldInsert(bits.y, bits.w, 8, 8);
    return int(bitfieldInsert(even, odd, 16, 16));
}

int dot_run(ivec4 a, ivec4 b, int sum) {
    UNROLL for (uint i = 0; i < 4; i++) sum += dotPacked4x8EXT(a[i], b[i]);
    return sum;
}

int sum_run(ivec4 bytes) { return dot_run(bytes, ivec4(0x01010101), 0); }
