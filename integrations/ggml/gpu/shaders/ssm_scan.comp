// SSM_SCAN; recurrence.glsl has the rest of the contract. With step = softplus(dt), row j of a head
// decays for each token by exp(step * a), gains step * x[j] * b, and gives row . c.
//
// Reads:  All is f32 but `ids`, which names each sequence's first state in `states`, up to last_id.
//         Within a token, x, b and c are contiguous, and heads_per_group heads share a row of b and
//         of c. dt has a number for each head of each token. a has one for each head, or a whole
//         row with DECAYS_BY_COLUMN, as in Mamba-1.
#version 460
#extension GL_GOOGLE_include_directive : require
#extension GL_KHR_shader_subgroup_shuffle : require

#include "common.glsl"

layout(push_constant) uniform Push { SsmScanArguments arguments; };

#include "recurrence.glsl"

const bool BY_COLUMN = (FLAGS & DECAYS_BY_COLUMN) != 0;
const uint A_PIECES = BY_COLUMN ? PIECES : 1;

#define TOKEN_OF(operand, stride, token)                                                           \
    (arguments.operand + uint64_t(token) * arguments.stride[0] +                                   \
     uint64_t(sequence) * arguments.stride[1])

// The next token waits in registers, so that its loads run beside this token's arithmetic.
vec4 next_b[PIECES], next_c[PIECES];
float next_x, next_dt;

void prefetch(uint token) {
    uint group_offset = head / arguments.heads_per_group * (4 * ROW_LENGTH);
    UNROLL for (uint i = 0; i < PIECES; i++) {
        next_b[i] = load_piece(TOKEN_OF(b, b_stride, token) + group_offset, i);
        next_c[i] = load_piece(TOKEN_OF(c, c_stride, token) + group_offset, i);
    }
    next_x = Floats(TOKEN_OF(x, x_stride, token))
                 .at[head * arguments.recurrence.head_rows + row_in_head];
    next_dt = Floats(arguments.dt + uint64_t(head_index(token)) * 4).at[0];
}

void main() {
    find_row();
    prefetch(0);
    uint id = min(Words(arguments.ids).at[sequence], arguments.last_id);
    load_state(arguments.states,
               (id * arguments.recurrence.heads + head) * arguments.recurrence.head_rows +
                   row_in_head);
    vec4 a[A_PIECES];
    UNROLL for (uint i = 0; i < A_PIECES; i++)
        a[i] = BY_COLUMN ? load_piece(arguments.a + uint64_t(head) * (4 * ROW_LENGTH), i)
                         : vec4(Floats(arguments.a).at[head]);

    uint tokens = arguments.recurrence.tokens;
    for (uint token = 0; token < tokens; token++) {
        vec4 b[PIECES], c[PIECES], decay[A_PIECES];
        UNROLL for (uint i = 0; i < PIECES; i++) b[i] = next_b[i], c[i] = next_c[i];
        float time_step = softplus(vec4(next_dt)).x, scaled_x = next_x * time_step;
        if (token + 1 < tokens) prefetch(token + 1);

        UNROLL for (uint i = 0; i < A_PIECES; i++) decay[i] = exp(time_step * a[i]);
        vec4 result = vec4(0);
        UNROLL for (uint i = 0; i < PIECES; i++) {
            state[i] = state[i] * decay[i % A_PIECES] + scaled_x * b[i];
            result += state[i] * c[i];
        }
        finish_token(token, sum_over_row(result));
    }
    store_snapshot(0);
}
