// Narrowing activations to f16 inside the fragment kernel, before their size is known.
//
// The kernel multiplies with a gain that suits ordinary activations, and notes each token's peak. If a
// token overflowed or sank toward the subnormals, the workgroup finds its true gain and multiplies
// again. So extreme inputs cost twice the time, and ordinary ones no dispatch of their own.

// It suits peaks from 2^-11 to 4094.
const float GUESSED_GAIN = 16;
// An f16 of 2^-7 or more has one of these bits. Under a lower peak, the subnormals' step of 2^-24 would
// show in a sum over a long k.
const uint LARGE_ENOUGH = 0x60006000u;

// Bit t: token t has a large enough element. So a tile has at most 64 tokens.
shared uint suited_tokens[2];
shared uint overflowed, true_peak;

// A workgroup has at least a thread for each token.
void guess_gains() {
    UNROLL for (uint t = 0; t < LANE_TOKENS; t++) x_gains[t] = GUESSED_GAIN;
    if (gl_LocalInvocationIndex < TILE_TOKENS) token_gains[gl_LocalInvocationIndex] = GUESSED_GAIN;
    if (gl_LocalInvocationIndex == 0) suited_tokens[0] = suited_tokens[1] = overflowed = 0;
    barrier();
}

// The workgroup finds a token's true peak, and returns whether its gain had to change. That depends on
// the token alone, so its result does not depend on its neighbours.
bool correct_gain(uint token) {
    barrier();
    if (gl_LocalInvocationIndex == 0) true_peak = 0;
    barrier();
    Address row = find_x(tile_token(token));
    uint peak = 0;
    for (uint column = gl_LocalInvocationIndex; column < arguments.k; column += THREADS)
        peak = max(peak, floatBitsToUint(abs(load_float(X_TYPE, row, column))));
    shared_max(true_peak, peak);
    barrier();
    peak = true_peak;
    uint narrowed = packFloat2x16(f16vec2(uintBitsToFloat(peak) * GUESSED_GAIN));
    bool suited = (narrowed & LARGE_ENOUGH) != 0 && (narrowed & 0x7fffu) < 0x7c00u;
    // No gain helps zeros, an infinity or a NaN.
    if (suited || peak == 0 || peak >= 0x7f800000u) return false;
    if (gl_LocalInvocationIndex == 0) token_gains[token] = gain_for(peak);
    return true;
}

// Whether the sums stand. If not, the gains are now the true ones.
bool guess_held() {
    // An activation that overflowed has spoilt every sum of its token, so one row fragment shows it.
    uint largest = 0;
    UNROLL for (uint t = 0; t < TOKEN_FRAGMENTS; t++) {
        UNROLL for (uint e = 0; e < sums[0].length(); e++)
            largest = max(largest, floatBitsToUint(sums[t * ROW_FRAGMENTS][e]) << 1);
    }
    if (largest >= 0xff000000u) shared_max(overflowed, 1);
    uvec2 suited = uvec2(0);
    UNROLL for (uint t = 0; t < LANE_TOKENS; t++) {
        uint token = first_token + t * TOKEN_CLASSES, bit = (x_bits[t] & LARGE_ENOUGH) != 0 ? 1u << token % 32 : 0;
        suited |= TILE_TOKENS <= 32 || token < 32 ? uvec2(bit, 0) : uvec2(0, bit);
    }
    UNROLL for (uint word = 0; word < divide_up(TILE_TOKENS, 32); word++) {
        uint all_lanes = subgroupOr(suited[word]);
        if (subgroupElect()) shared_or(suited_tokens[word], all_lanes);
    }
    barrier();
    suited = overflowed != 0 ? uvec2(0) : uvec2(suited_tokens[0], suited_tokens[1]);
    uint first_unsuited = suited.x != ~0u ? findLSB(~suited.x) : suited.y != ~0u ? 32 + findLSB(~suited.y) : 64;
    if (first_unsuited >= tile_token_count) return true;

    bool changed = false;
    [[dont_unroll]] for (uint token = first_unsuited; token < tile_token_count; token++) {
        if (((token < 32 ? suited.x : suited.y) >> token % 32 & 1) == 0) changed = correct_gain(token) || changed;
    }
    barrier();
    UNROLL for (uint t = 0; t < LANE_TOKENS; t++) x_gains[t] = token_gains[first_token + t * TOKEN_CLASSES];
    return !changed;
}
