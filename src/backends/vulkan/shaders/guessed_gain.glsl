// Narrowing activations to f16 inside the fragment kernel, before their size is known.
//
// The kernel multiplies with the usual gain, and notes whether it suited each token. If one
// overflowed or sank toward the subnormals, the workgroup finds its true gain and multiplies again.
// So extreme inputs cost twice the time, and ordinary ones no dispatch of their own.

const uint SUITED_WORDS = (TILE_TOKENS + 31) / 32;
shared uint suited_tokens[SUITED_WORDS]; // a bit for each that has a large enough element
shared uint overflowed, true_amax;

float x_prescales[OWN_TOKENS];
uint x_bits[OWN_TOKENS]; // every bit that a narrowed activation has had

// A workgroup has at least a thread for each token.
void guess_prescales() {
    UNROLL for (uint t = 0; t < OWN_TOKENS; t++) {
        x_prescales[t] = USUAL_PRESCALE;
        x_bits[t] = 0;
    }
    if (gl_LocalInvocationIndex < TILE_TOKENS)
        token_prescales[gl_LocalInvocationIndex] = USUAL_PRESCALE;
    if (gl_LocalInvocationIndex < SUITED_WORDS) suited_tokens[gl_LocalInvocationIndex] = 0;
    if (gl_LocalInvocationIndex == 0) overflowed = 0;
    barrier();
}

uvec4 to_f16(Vec8 vec8, uint own) {
    if (!CONVERTS_X) return vec8.low;
    uvec4 halves = to_f16(vec8, x_prescales[own]);
    x_bits[own] |= halves.x | halves.y | halves.z | halves.w;
    return halves;
}

// The workgroup finds a token's true peak, and returns whether its gain had to change.
bool correct_prescale(uint token) {
    barrier();
    if (gl_LocalInvocationIndex == 0) true_amax = 0;
    barrier();
    Address row = find_x(tile_token(token));
    float amax = 0;
    for (uint column = gl_LocalInvocationIndex; column < arguments.k; column += THREADS)
        amax = max(amax, abs(load_float(X_TYPE, row, column)));
    shared_max(true_amax, floatBitsToUint(amax));
    barrier();
    float prescale = token_prescale_for(uintBitsToFloat(true_amax));
    if (gl_LocalInvocationIndex == 0) token_prescales[token] = prescale;
    return prescale != USUAL_PRESCALE;
}

// An activation that overflowed has spoilt every sum of its token, so one row fragment shows it.
void note_overflow() {
    uint largest = 0;
    UNROLL for (uint t = 0; t < TOKEN_FRAGMENTS; t++) {
        UNROLL for (uint e = 0; e < sums[0].length(); e++)
            largest = max(largest, floatBitsToUint(sums[t * ROW_FRAGMENTS][e]) << 1);
    }
    if (largest >= 0xff000000u) shared_max(overflowed, 1);
}

void report_guess() {
    UNROLL for (uint word = 0; word < SUITED_WORDS; word++) {
        uint suited = 0;
        UNROLL for (uint t = 0; t < OWN_TOKENS; t++) {
            bool in_word = SUITED_WORDS == 1 || own_token(t) / 32 == word;
            if (in_word && (x_bits[t] & LARGE_ENOUGH) != 0) suited |= 1u << own_token(t) % 32;
        }
        shared_or(suited_tokens[word], suited);
    }
    barrier();
}

uint doubtful_tokens(uint word) {
    uint count = tile_token_count - min(32 * word, tile_token_count);
    return (overflowed != 0 ? ~0u : ~suited_tokens[word]) & (count >= 32 ? ~0u : (1u << count) - 1);
}

// Whether the sums stand. If not, the gains are now the true ones.
bool guess_held() {
    report_guess();
    uint any_doubt = 0;
    UNROLL for (uint word = 0; word < SUITED_WORDS; word++) any_doubt |= doubtful_tokens(word);
    if (any_doubt == 0) return true;

    bool changed = false;
    [[dont_unroll]] for (uint token = 0; token < tile_token_count; token++) {
        if ((doubtful_tokens(token / 32) >> token % 32 & 1) != 0)
            changed = correct_prescale(token) || changed;
    }
    barrier();
    UNROLL for (uint t = 0; t < OWN_TOKENS; t++) x_prescales[t] = token_prescales[own_token(t)];
    return !changed;
}
