// A trial: 8-bit integer fragments on the resident layout, to compare with fragment.comp. It takes
// NVIDIA's 16 x 8 x 32 and its element order for granted, and 4- or 6-bit codes with k in whole steps.
//
// A product must lie in one group, so a lane takes one word of each run, not a whole run. Groups of 16
// take a half-empty product each. Without X_PREPARED this is the pass that rounds x, to
// [step][token][word of a run][run], and then [step][block of 32][token] of the peak and the sum.
#version 460
#extension GL_GOOGLE_include_directive : require
#define WIDE_ADDRESSES 1
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int32 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_shader_subgroup_shuffle : require

#include "common.glsl"
#include "weights.glsl"
#include "output.glsl"
#include "bytes.glsl"

#define Weights coopmat<int8_t, gl_ScopeSubgroup, 16, 32, gl_MatrixUseA>
#define Tokens coopmat<int8_t, gl_ScopeSubgroup, 32, 8, gl_MatrixUseB>
#define Dots coopmat<int, gl_ScopeSubgroup, 16, 8, gl_MatrixUseAccumulator>

const uint RM = LANE_PAIRS + 1 - X_PREPARED, RN = LANE_TOKENS + 1 - X_PREPARED, STEP_QUADS = TILE_TOKENS * 5;
shared float staged[FRAGMENT_SUMS_WORDS + 1];
vec4 sums[RM * RN];

void round_x() {
    uint run = workgroup().y * THREADS + gl_LocalInvocationIndex, token = workgroup().x % TILE_TOKENS;
    Address row = find_x(Token(workgroup().x, 0)), block = find_y(Token(workgroup().x / TILE_TOKENS, 0));
    vec4 values[4];
    uint peak_bits = 0;
    UNROLL for (uint i = 0; i < 4; i++) {
        values[i] = four_of(X_TYPE, load_x(row, 2 * run + i / 2), i % 2);
        peak_bits = max(peak_bits, peak_of(values[i]));
    }
    float peak = block_peak(max(peak_bits, subgroupShuffleXor(peak_bits, 1)));
    ivec4 bytes;
    UNROLL for (uint i = 0; i < 4; i++) bytes[i] = round_to_bytes(values[i], 1 / peak);
    int sum = sum_run(bytes);
    sum += subgroupShuffleXor(sum, 1);
    if (run >= run_count()) return;
    uint first = run / 4 * STEP_QUADS;
    UNROLL for (uint i = 0; i < 4; i++) OutWords(block).at[4 * (first + 4 * token + i) + run % 4] = bytes[i];
    OutWords2(block).at[2 * (first + 4 * TILE_TOKENS) + run / 2 % 2 * TILE_TOKENS + token] =
        floatBitsToUint(vec2(peak, peak * sum));
}

Weights as_weights(uvec2 first, uvec2 second) {
    uvec4 words = (TRICK & 2) == 0 ? uvec4(first.x, second.x, first.y, second.y) : uvec4(first, second);
    Weights weights;
    UNROLL for (uint e = 0; e < 16; e++) weights[e] = unpack8(int(words[e / 4]))[e % 4];
    return weights;
}

void store_fragment(uint t, uint row_team, uint k_team) {
    uint lane = gl_SubgroupInvocationID;
    barrier();
    UNROLL for (uint i = 0; i < 4 * RM; i++) {
        uint row = (row_team * RM + i / 4) * 16 + lane / 4 + i / 2 % 2 * 8;
        staged[(k_team * 8 + lane % 4 * 2 + i % 2) * FRAGMENT_SUMS_STRIDE + row] = sums[t * RM + i / 4][i % 4];
    }
    barrier();
    for (uint i = gl_LocalInvocationIndex; i < 8 * TILE_ROWS; i += THREADS) {
        uint token = workgroup().x * TILE_TOKENS + 8 * t + i / TILE_ROWS;
        float sum = 0;
        UNROLL for (uint team = 0; team < K_TEAMS; team++)
            sum += staged[(team * 8 + i / TILE_ROWS) * FRAGMENT_SUMS_STRIDE + i % TILE_ROWS];
        if (token < arguments.n)
            store_output(Token(token, 0), 0, workgroup().y * TILE_ROWS + i % TILE_ROWS, sum / LARGEST_BYTE);
    }
}

void main() {
    if (X_PREPARED == 0) {
        round_x();
        return;
    }
    const uint GROUP_RUNS = GROUP == 16 ? 1 : 2;
    uint lane = gl_SubgroupInvocationID, word = lane % 4;
    uint row_team = gl_SubgroupID % ROW_TEAMS, k_team = gl_SubgroupID / ROW_TEAMS;
    Pair pairs[RM];
    UNROLL for (uint r = 0; r < RM; r++)
        pairs[r] = find_pair(arguments.w, (workgroup().y * ROW_TEAMS + row_team) * RM * 8 + lane / 4, 8 * r);
    UNROLL for (uint i = 0; i < RM * RN; i++) sums[i] = vec4(0);
    Address block = advance(arguments.x, workgroup().x, arguments.x_stride, 2);

    [[dont_unroll]] for (uint step = k_team; step < step_count(); step += K_TEAMS) {
        Words4 x = Words4(advance(block, 16 * (step * STEP_QUADS + lane)));
        Words4 blocks = Words4(advance(block, 16 * (step * STEP_QUADS + 4 * TILE_TOKENS + word)));
        UNROLL for (uint run = 0; run < 4; run += GROUP_RUNS) {
            Weights weights[RM];
            Scales scales[RM];
            UNROLL for (uint r = 0; r < RM; r++) {
                uvec2 codes[2] = uvec2[2](uvec2(0), uvec2(0));
                UNROLL for (uint i = 0; i < GROUP_RUNS; i++) {
                    uint at = step * step_bytes(BITS);
                    uint low = load_words(pairs[r].band, 1, at + lane / 4 * 64 + 4 * word, 16 * (run + i)).x;
                    codes[i] = uvec2(low, low >> 4) & 0x0f0f0f0fu;
                    if (BITS != 6) continue;
                    uint high = load_words(pairs[r].band, 1, at + lane / 4 * 32 + word / 2 * 4, 512 + 8 * (run + i)).x;
                    high >>= word % 2 * 4;
                    codes[i] |= uvec2(high << 4, high << 2) & 0x30303030u;
                    codes[i] = (codes[i] + 0x60606060u) ^ 0x80808080u;
                }
                weights[r] = as_weights(codes[0], codes[1]);
                scales[r] = slot_scales(load_slot(pairs[r], step, 0, run), pairs[r].index);
            }
            UNROLL for (uint t = 0; t < RN; t++) {
                uvec4 bytes = x.at[32 * t];
                vec4 peaks = uintBitsToFloat(blocks.at[run / 2 * TILE_TOKENS / 2 + 4 * t]);
                Tokens tokens;
                UNROLL for (uint e = 0; e < 8; e++) tokens[e] = unpack8(int(bytes[(run + e / 4) % 4]))[e % 4];
                UNROLL for (uint r = 0; r < RM; r++) {
                    Dots dots = coopMatMulAdd(weights[r], tokens, Dots(0));
                    vec4 values = vec4(dots[0], dots[1], dots[2], dots[3]);
                    if ((TRICK & 4) != 0) values = values.xzyw;
                    sums[t * RM + r] += values * scales[r].scale.xxyy * peaks.xzxz;
                    if (HAS_OFFSET != 0) sums[t * RM + r] += scales[r].offset.xxyy * peaks.ywyw;
                }
            }
        }
    }
#define STORE(t) if (t < RN) store_fragment(t % RN, row_team, k_team);
    STORE(0) STORE(1) STORE(2) STORE(3) STORE(4) STORE(5) STORE(6) STORE(7)
}
