// Narrowing activations to f16 inside the fragment kernel, before their size is known.
//
// The kernel multiplies with a gain that suits ordinary activations, and notes each token's peak. If a
// token overflowed or sank toward the subnormals, the workgroup finds its true gain and multiplies
// again. So extreme inputs cost twice the time, and ordinary ones no dispatch of their own.

// It suits peaks from 2^-11 to 4094.
const float GUESSED_GAIN = 16;
// Below this peak, the subnormals' step of 2^-24 would show in a sum over a long k.
const float LEAST_PEAK = 1.0 / 128, GREATEST_PEAK = 65504;

// A workgroup has at least a thread for each token.
void guess_gains() {
    UNROLL for (uint t = 0; t < LANE_TOKENS; t++) x_gains[t] = GUESSED_GAIN;
    if (gl_LocalInvocationIndex < TILE_TOKENS) {
        token_gains[gl_LocalInvocationIndex] = GUESSED_GAIN;
        token_peaks[gl_LocalInvocationIndex] = 0;
    }
    if (gl_LocalInvocationIndex == 0) guess_failed = 0;
    barrier();
}

bool suits(uint peak) {
    return peak >= floatBitsToUint(LEAST_PEAK) && peak <= floatBitsToUint(GREATEST_PEAK);
}

// The workgroup finds one token's true peak. Zeros and non-finite values need no second try.
void measure_gain(uint token) {
    barrier();
    if (gl_LocalInvocationIndex == 0) token_peaks[token] = 0;
    barrier();
    Address row = find_x(tile_token(token));
    uint peak = 0;
    for (uint column = gl_LocalInvocationIndex; column < arguments.k; column += THREADS)
        peak = max(peak, floatBitsToUint(abs(load_float(X_TYPE, row, column))));
    shared_max(token_peaks[token], peak);
    barrier();
    peak = token_peaks[token];
    if (gl_LocalInvocationIndex == 0 && peak != 0 && peak < 0x7f800000u) {
        token_gains[token] = gain_for(peak);
        guess_failed = 1;
    }
}

// Whether the sums stand. If not, the gains are now the true ones.
bool guess_held() {
    UNROLL for (uint t = 0; t < LANE_TOKENS; t++) {
        uint token = first_token + t * TOKEN_CLASSES;
        uint peak = floatBitsToUint(float(max(x_peaks[t].x, x_peaks[t].y)));
        // Once any lane has seen a peak large enough, only an overflow is news.
        uint seen = atomicLoad(token_peaks[token], gl_ScopeWorkgroup, 0, 0);
        bool is_news = seen < floatBitsToUint(LEAST_PEAK) || peak > floatBitsToUint(GREATEST_PEAK);
        if (row_team == 0 && token < tile_token_count && is_news) shared_max(token_peaks[token], peak);
    }
    barrier();
    bool all_suit = true;
    UNROLL for (uint token = 0; token < TILE_TOKENS; token++)
        all_suit = all_suit && (token >= tile_token_count || suits(token_peaks[token]));
    if (all_suit) return true;

    [[dont_unroll]] for (uint token = 0; token < tile_token_count; token++) {
        if (!suits(token_peaks[token])) measure_gain(token);
    }
    barrier();
    UNROLL for (uint t = 0; t < LANE_TOKENS; t++) x_gains[t] = token_gains[first_token + t * TOKEN_CLASSES];
    return guess_failed == 0;
}
