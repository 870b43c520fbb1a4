// GATED_DELTA_NET; recurrence.glsl has the rest of the contract. For each token, row j of a head
// decays by exp(gate), moves along k by beta * (v[j] - row . k), and gives row . q / sqrt(length).
//
// Reads:  All is f32. q, k and v have dense rows. Head h takes head h % key_heads of q and k.
//         beta is contiguous, with a number for each head of each token. So is the gate, which has
//         a whole row there with DECAYS_BY_COLUMN.
#version 460
#extension GL_GOOGLE_include_directive : require
#extension GL_KHR_shader_subgroup_shuffle : require

#include "common.glsl"

layout(push_constant) uniform Push { DeltaNetArguments arguments; };

#include "recurrence.glsl"

const bool BY_COLUMN = (FLAGS & DECAYS_BY_COLUMN) != 0;
const uint GATE_PIECES = BY_COLUMN ? PIECES : 1;

#define ROW_OF(operand, stride, head, sequence)                                                    \
    (arguments.operand + uint64_t(head) * arguments.stride[0] +                                    \
     uint64_t(sequence) * arguments.stride[2])

// The next token waits in registers, so that its loads run beside this token's arithmetic.
vec4 next_q[PIECES], next_k[PIECES], next_gate[GATE_PIECES];
float next_v, next_beta;
Address first_q, first_k, first_v;

void prefetch(uint token) {
    uint64_t index = head_index(token);
    UNROLL for (uint i = 0; i < PIECES; i++) {
        next_q[i] = load_piece(first_q + uint64_t(token) * arguments.q_stride[1], i);
        next_k[i] = load_piece(first_k + uint64_t(token) * arguments.k_stride[1], i);
    }
    UNROLL for (uint i = 0; i < GATE_PIECES; i++)
        next_gate[i] = BY_COLUMN ? load_piece(arguments.gate + index * (4 * ROW_LENGTH), i)
                                 : vec4(Floats(arguments.gate + index * 4).at[0]);
    next_v = Floats(first_v + uint64_t(token) * arguments.v_stride[1]).at[row_in_head];
    next_beta = Floats(arguments.beta + index * 4).at[0];
}

void main() {
    find_row();
    uint key_head = head % arguments.key_heads;
    uint key_sequence = sequence / arguments.sequences_per_key;
    first_q = ROW_OF(q, q_stride, key_head, key_sequence);
    first_k = ROW_OF(k, k_stride, key_head, key_sequence);
    first_v = ROW_OF(v, v_stride, head, sequence);
    load_state(arguments.state, state_row);
    prefetch(0);

    uint tokens = arguments.recurrence.tokens;
    for (uint token = 0; token < tokens; token++) {
        vec4 q[PIECES], k[PIECES], decay[GATE_PIECES];
        UNROLL for (uint i = 0; i < PIECES; i++) q[i] = next_q[i], k[i] = next_k[i];
        UNROLL for (uint i = 0; i < GATE_PIECES; i++) decay[i] = exp(next_gate[i]);
        float v = next_v, beta = next_beta;
        if (token + 1 < tokens) prefetch(token + 1);

        vec4 recalled = vec4(0), result = vec4(0);
        UNROLL for (uint i = 0; i < PIECES; i++) {
            state[i] *= decay[i % GATE_PIECES];
            recalled += state[i] * k[i];
        }
        float delta = beta * (v - sum_over_row(recalled));
        UNROLL for (uint i = 0; i < PIECES; i++) {
            state[i] += delta * k[i];
            result += state[i] * q[i];
        }
        finish_token(token, sum_over_row(result) * inversesqrt(float(ROW_LENGTH)));
    }
    store_snapshot(0);
}
