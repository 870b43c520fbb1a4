// Converts activations to f16 for fragment.comp, each token with its own prescale.
//
// Grid:   It is tokens by batches, so a workgroup takes one token.
// Reads:  x is rows of X_TYPE. With EXPERTS_BY_LIST, `ids` holds each slot's place from list.comp.
// Writes: y receives the prepared blocks of interface.h. With EXPERTS_BY_LIST each list has a
//         block, and the token is copied to the places of `repeat` slots.
// Needs:  y is aligned to 16 bytes, and x only to its elements. ROUNDING needs an f32 x and
//         WHOLE_STEPS.
// Edges:  Zeros pad k to a multiple of PREPARED_COLUMNS. A block's unused tokens are not written.
#version 460
#extension GL_GOOGLE_include_directive : require
#define WIDE_ADDRESSES 1
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_shader_subgroup_arithmetic : require

#include "common.glsl"
#include "epilogue.glsl"
#include "rounding.glsl"
#include "token_prescale.glsl"

#define HELD_VEC8S PREFETCH

// The token is needed twice, to find its amax and to convert it. Each thread keeps its first
// HELD_VEC8S vec8s in registers in between. WHOLE_STEPS means here that those are all of the token,
// and that k needs no padding.
Vec8 held[HELD_VEC8S];
shared uint subgroup_amaxes[THREADS / STEP_CHUNKS];

// This compares the floats as bits, because NVIDIA reduces integers in one instruction.
float workgroup_amax(float own) {
    uint amax = subgroupMax(floatBitsToUint(own));
    if (gl_SubgroupInvocationID == 0) subgroup_amaxes[gl_SubgroupID] = amax;
    barrier();
    for (uint i = gl_SubgroupInvocationID; i < gl_NumSubgroups; i += gl_SubgroupSize)
        amax = max(amax, subgroup_amaxes[i]);
    return uintBitsToFloat(subgroupMax(amax));
}

// The vec8s are numbered as they lie in x. Each is the first or the second half of one lane's
// chunk.
uint half_of(uint index) {
    return (COLUMN_ORDER == ORDER_CHUNKS ? index : index / STEP_CHUNKS) % 2;
}
uint lane_of(uint index) {
    return (COLUMN_ORDER == ORDER_CHUNKS ? index / 2 : index) % STEP_CHUNKS;
}

// Returns where a vec8 goes in the block, relative to its token's first.
uint place_of(uint index) {
    return index / 8 * PREPARED_STEP_VEC8S + half_of(index) * TILE_TOKENS * STEP_CHUNKS +
           lane_of(index);
}

Vec8 load_place(Address row, uint index, bool inside) {
    uint chunk = index / 8 * STEP_CHUNKS + lane_of(index);
    return load_x(row, first_column(chunk) + half_of(index) * VEC8_GAP, 0, inside);
}

uint vec8_count() { return prepared_steps(arguments.k) * (STEP_COLUMNS / 8); }

// Returns the thread's first vec8 that it does not hold in registers.
uint first_unheld() {
    return WHOLE_STEPS != 0 ? vec8_count() : gl_LocalInvocationIndex + HELD_VEC8S * THREADS;
}

void store_token(Address row, float prescale, uint place, uint batch) {
    uint thread = gl_LocalInvocationIndex, token = place % TILE_TOKENS;
    Address block = find_y(Token(place / TILE_TOKENS, batch));
    OutWords4 vec8s = OutWords4(advance(block, 16 * (token * STEP_CHUNKS + place_of(thread))));
    UNROLL for (uint i = 0; i < HELD_VEC8S; i++) {
        if (thread + i * THREADS < vec8_count())
            vec8s.at[place_of(i * THREADS)] = to_f16(held[i], prescale);
    }
    for (uint i = first_unheld(); i < vec8_count(); i += THREADS)
        vec8s.at[place_of(i - thread)] = to_f16(load_place(row, i, false), prescale);
    uint first_prescale = prepared_steps(arguments.k) * PREPARED_STEP_VEC8S * 4;
    if (thread == 0) store_float(TYPE_F32, block, first_prescale + token, prescale);
}

// With ROUNDING, x is f32 and all of it is held.
void round_held() {
    QParams qparams = static_qparams();
    if (ROUNDING == ROUNDING_PER_TOKEN) {
        clear_range();
        vec2 range = vec2(0);
        UNROLL for (uint i = 0; i < HELD_VEC8S; i++) range = extend_range(range, held[i]);
        qparams = token_qparams(range);
    }
    UNROLL for (uint i = 0; i < HELD_VEC8S; i++) held[i] = fake_quantize(held[i], qparams);
}

void main() {
    Address row = find_x(Token(workgroup().x, workgroup().y));
    UNROLL for (uint i = 0; i < HELD_VEC8S; i++)
        held[i] = load_place(row, min(gl_LocalInvocationIndex + i * THREADS, vec8_count() - 1),
                             WHOLE_STEPS != 0);
    if (ROUNDING != 0) round_held();
    uint slot = workgroup().x * arguments.batch + workgroup().y;
    uint place = EXPERTS == EXPERTS_BY_LIST ? Words(arguments.ids).at[slot] : workgroup().x;
    float prescale = 1;
    if (X_TYPE != TYPE_F16) {
        float amax = 0;
        for (uint i = first_unheld(); i < vec8_count(); i += THREADS)
            amax = max(amax, amax_of(load_place(row, i, false)));
        UNROLL for (uint i = 0; i < HELD_VEC8S; i++) amax = max(amax, amax_of(held[i]));
        prescale = token_prescale_for(workgroup_amax(amax));
    }
    store_token(row, prescale, place, workgroup().y);
    for (uint i = 1; EXPERTS == EXPERTS_BY_LIST && i < arguments.repeat; i++)
        store_token(row, prescale, Words(arguments.ids).at[slot + i], 0);
}
