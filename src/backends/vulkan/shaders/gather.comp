// PM_JOB_GATHER, which decodes chosen rows of the weights, as for an embedding.
//
// Grid:   Its first axis counts the rows of y, and its second has a thread for each chunk of a row.
// Reads:  `ids` has one id for each row of y, which counts through all matrices, gather_rows in
//         each. W holds m of each matrix's rows, from gather_first_row on.
// Writes: It writes k elements of Y_TYPE to each row of y, which needs only its elements'
//         alignment.
// Edges:  An id that names no row gives zeros. The row of y stays as it is if the id names a row
//         that W does not hold.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"
#include "weights.glsl"
#include "epilogue.glsl"
#include "../../gpu/quotient.h"

void main() {
    fill_code_table(false);
    uint chunk = workgroup().y * THREADS + gl_LocalInvocationIndex;
    uint id = Words(advance(arguments.ids, workgroup().x, arguments.ids_stride, 2)).at[0];
    uint matrix = id / arguments.gather_rows,
         row = id % arguments.gather_rows - arguments.gather_first_row;
    bool names_a_row = int(id) >= 0 && matrix < arguments.matrices;
    if (chunk >= chunk_count() || (names_a_row && row >= arguments.m)) return;
    if (!names_a_row) matrix = row = 0;

    uint pair = row / BAND_ROWS * BAND_PAIRS + row % BAND_PAIRS;
    bool is_second = row % BAND_ROWS >= BAND_PAIRS;
    Packet packet = load_packet(find_pair(find_matrix(matrix), pair, 0), chunk);
    Scales scales = packet_scales(packet, pair % BAND_PAIRS);
    float stored = is_second ? scales.scale.y : scales.scale.x, factor = matrix_factor(matrix);
    precise float scale = stored * factor;
    precise float offset = (is_second ? scales.offset.y : scales.offset.x) * factor;
    if (DIVIDES != 0)
        scale = uintBitsToFloat(quotient_bits(floatBitsToUint(stored), floatBitsToUint(factor)));
    Address y = find_y(Token(workgroup().x, 0));
    UNROLL for (uint vec4_index = 0; vec4_index < 4; vec4_index++) {
        mat2x4 both = code_values(packet, vec4_index);
        // These are the operations of pm_strip_values(). None may be fused, so that the bits are
        // the same.
        precise vec4 values = is_second ? both[1] : both[0];
        if (LIFTS_SCALES) values *= is_second ? scales.code_unit.y : scales.code_unit.x;
        if (!DENSE || FACTOR_STRIDE != 0) values *= scale;
        if (HAS_OFFSET != 0) values += offset;
        UNROLL for (uint i = 0; i < 4; i++) {
            uint column = chunk * CHUNK_COLUMNS + 4 * vec4_index + i;
            if (column < arguments.k) store_float(Y_TYPE, y, column, names_a_row ? values[i] : 0);
        }
    }
}
