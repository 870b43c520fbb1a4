// What the delta net and Mamba's scan share. Their states are [sequence][head][head_rows] rows of
// ROW_LENGTH f32, which do not depend on each other. A row stays in registers for all tokens.
//
// Grid:   THREADS_PER_ROW adjacent lanes take a row, and its pieces of VEC_SIZE columns in turn.
// Writes: y as f32: an output for each row, as [sequence][token][head][head_rows], and then
//         `snapshots` states. Snapshot s is the state s tokens before the end, if there was one.
// Needs:  THREADS_PER_ROW * VEC_SIZE divides ROW_LENGTH. If VEC_SIZE is 4, all rows of that length
//         are aligned to 16 bytes.
// Edges:  Lanes past the last row repeat it and store nothing, so that all take part in shuffles.

const uint PIECES = ROW_LENGTH / (THREADS_PER_ROW * VEC_SIZE);

vec4 state[PIECES];
uint lane, row_in_head, head, sequence;
uint state_row; // among all of one snapshot
bool has_row;

void find_row() {
    Recurrence sizes = arguments.recurrence;
    uint thread = gl_SubgroupID * SUBGROUP_SIZE + gl_SubgroupInvocationID;
    uint row = workgroup_index() * (THREADS / THREADS_PER_ROW) + thread / THREADS_PER_ROW;
    lane = thread % THREADS_PER_ROW;
    state_row = min(row, sizes.head_rows * sizes.heads * sizes.sequences - 1);
    has_row = row == state_row;
    row_in_head = state_row % sizes.head_rows;
    head = state_row / sizes.head_rows % sizes.heads;
    sequence = state_row / sizes.head_rows / sizes.heads;
}

uint column_of(uint piece) { return (piece * THREADS_PER_ROW + lane) * VEC_SIZE; }

vec4 load_piece(Address row, uint piece) {
    if (VEC_SIZE == 4) return load_vec4(F32, row, column_of(piece));
    return vec4(load_scalar(F32, row, column_of(piece)));
}

void load_state(Address states, uint row) {
    UNROLL for (uint i = 0; i < PIECES; i++)
        state[i] = load_piece(states + uint64_t(row) * (4 * ROW_LENGTH), i);
}

// All lanes of a row get the same bits.
float sum_over_row(vec4 values) {
    float sum = sum_of(values);
    UNROLL for (uint bit = 1; bit < THREADS_PER_ROW; bit *= 2) sum += subgroupShuffleXor(sum, bit);
    return sum;
}

// It counts the heads of all tokens and sequences, as the arrays with a number for each do.
uint head_index(uint token) {
    return (sequence * arguments.recurrence.tokens + token) * arguments.recurrence.heads + head;
}

void store_snapshot(uint snapshot) {
    Recurrence sizes = arguments.recurrence;
    uint rows = sizes.head_rows * sizes.heads * sizes.sequences;
    Address row =
        sizes.y + uint64_t(rows * sizes.tokens + (snapshot * rows + state_row) * ROW_LENGTH) * 4;
    UNROLL for (uint i = 0; i < PIECES; i++) {
        if (has_row && VEC_SIZE == 4) store_vec4(F32, row, column_of(i), state[i]);
        if (has_row && VEC_SIZE == 1) store_scalar(F32, row, column_of(i), state[i].x);
    }
}

// The caller stores snapshot 0 after its loop.
void finish_token(uint token, float result) {
    Recurrence sizes = arguments.recurrence;
    uint place = head_index(token) * sizes.head_rows + row_in_head, age = sizes.tokens - 1 - token;
    if (has_row && lane == 0) Floats(sizes.y + uint64_t(place) * 4).at[0] = result;
    if ((FLAGS & KEEPS_SNAPSHOTS) != 0 && age > 0 && age < sizes.snapshots) store_snapshot(age);
}
