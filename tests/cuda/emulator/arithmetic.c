/* Instructions on bits and small floats. */
#include "machine.h"

#include <float.h>
#include <immintrin.h>
#include <math.h>
#include <string.h>

/* The highest bit of a selector's nibble asks for the byte's sign in all eight bits. */
unsigned emulated_permute(unsigned low, unsigned high, unsigned selector) {
    uint64_t bytes = (uint64_t)high << 32 | low;
    unsigned result = 0;
    for (unsigned i = 0; i < 4; i++, selector >>= 4) {
        unsigned byte = bytes >> 8 * (selector & 7) & 0xff;
        result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
    }
    return result;
}

static __m128 to_floats(unsigned halves) { return _mm_cvtph_ps(_mm_cvtsi32_si128((int)halves)); }

static unsigned to_halves(__m128 values) {
    return (unsigned)_mm_cvtsi128_si32(_mm_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

/* The product is exact in f32. The sum is rounded to odd, after which a second rounding gives what
 * a single one would. */
unsigned emulated_half2_fma(unsigned a, unsigned b, unsigned c) {
    __m128 product = to_floats(a) * to_floats(b), addend = to_floats(c), sum = product + addend;
    __m128 part = sum - product, error = (product - (sum - part)) + (addend - part);
    __m128i inexact = (__m128i)_mm_cmp_ps(error, _mm_setzero_ps(), _CMP_NEQ_OQ);
    __m128i too_large = _mm_srai_epi32((__m128i)_mm_xor_ps(error, sum), 31) & inexact;
    __m128i truncated = _mm_add_epi32((__m128i)sum, too_large);
    return to_halves((__m128)(truncated | _mm_srli_epi32(inexact, 31)));
}

float emulated_half_to_float(unsigned half) { return to_floats(half)[0]; }

unsigned emulated_floats_to_half2(float low, float high) {
    return to_halves((__m128){low, high, 0, 0});
}

static unsigned to_bfloat(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if ((bits & 0x7fffffff) > 0x7f800000) return 0x7fff;
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

unsigned emulated_floats_to_bfloat2(float low, float high) {
    return to_bfloat(low) | to_bfloat(high) << 16;
}

static float flushed(float value) { return fabsf(value) < FLT_MIN ? copysignf(0, value) : value; }

float emulated_reciprocal(float value) { return flushed(1 / flushed(value)); }
