// Finds a workgroup's tile of a product. This file has the main() of every product kernel: it sets
// matrix_index, first_row and tile_token_count, and then calls the kernel's multiply_tile().
//
// The grid depends on EXPERTS:
//
//     NONE, BY_SLOT  token tiles x row tiles x (batches * SPLIT_K)
//     BY_MATRIX      ranges of slots x row tiles x (matrices + 1)
//     BY_LIST        1 x row tiles x lists, so that the unused lists come last
//
// A slot whose id names no matrix gets a product of zero, which still goes through the epilogue.
// With BY_MATRIX, the grid's extra layer does that.

uint matrix_index, first_row;
uint tile_token_count; // from 1 to TILE_TOKENS

shared Token listed_slots[TILE_TOKENS];
shared uint found_count;

uint batch_index() { return BATCHED != 0 ? workgroup().z / SPLIT_K : 0; }

// Returns the block of prepared activations that holds this tile's tokens.
Token prepared_block() {
    if (EXPERTS == EXPERTS_BY_LIST) return Token(workgroup().z, 0);
    return Token(workgroup().x, batch_index());
}

Token token_at(uint index) {
    if (EXPERTS >= EXPERTS_BY_MATRIX) return listed_slots[index];
    uint first = workgroup().x * (EXPERTS == EXPERTS_BY_SLOT ? 1 : TILE_TOKENS);
    return Token(first + index, batch_index());
}

// Tokens past the tile's last read that one again, and are never stored.
Token tile_token(uint index) {
    return token_at(TILE_TOKENS == 1 ? 0 : min(index, tile_token_count - 1));
}

// Returns where a token's results go. With SPLIT_K, each split writes its partial sums to a batch
// of its own.
Token output_token(uint index) {
    Token token = token_at(index);
    if (SPLIT_K > 1) token.batch = workgroup().z;
    return token;
}

// Returns the range [x, y) of k tiles that this workgroup takes, out of `count`.
uvec2 k_range(uint count) {
    if (SPLIT_K == 1) return uvec2(0, count);
    uint each = divide_up(count, SPLIT_K), first = workgroup().z % SPLIT_K * each;
    return uvec2(first, min(first + each, count));
}

void multiply_tile();

void compute_tile() {
    if (EXPERTS == EXPERTS_NONE || matrix_index < arguments.matrices) {
        multiply_tile();
        return;
    }
    for (uint i = gl_LocalInvocationIndex; i < tile_token_count * TILE_ROWS; i += THREADS)
        store_output(tile_token(i / TILE_ROWS), matrix_index, first_row + i % TILE_ROWS, 0);
}

uint expert_of(Token token) {
    uint id = Words(advance(arguments.ids, token.row, arguments.ids_stride, 2)).at[token.batch];
    return min(id, arguments.matrices);
}

// Bit i of the result says whether slot first + i * THREADS names this workgroup's matrix.
uint find_slots(uint first, uint end) {
    const uint AT_ONCE = 8; // loads in flight
    bool gapless = arguments.ids_stride == arguments.batch;
    uint found = 0;
    for (uint i = 0; first + i * THREADS < end; i += AT_ONCE) {
        uint ids[AT_ONCE];
        UNROLL for (uint j = 0; j < AT_ONCE; j++) {
            uint slot = min(first + (i + j) * THREADS, end - 1), row = 0;
            if (!gapless) row = slot / arguments.batch;
            ids[j] = expert_of(Token(row, slot - row * arguments.batch));
        }
        UNROLL for (uint j = 0; j < AT_ONCE; j++) {
            if (ids[j] == matrix_index && first + (i + j) * THREADS < end) found |= 1u << (i + j);
        }
    }
    return found;
}

// The slots land in tiles in no fixed order, which is harmless: a token's result does not depend on
// its neighbours.
void compute_expert() {
    uint range = workgroup().x * arguments.repeat, first = range + gl_LocalInvocationIndex;
    if (gl_LocalInvocationIndex == 0) found_count = 0;
    uint found = find_slots(first, min(range + arguments.repeat, arguments.n * arguments.batch));
    barrier();
    uint place = found == 0 ? 0 : shared_add(found_count, bitCount(found));
    barrier();
    uint total = found_count;
    for (uint done = 0; done < total; done += TILE_TOKENS) {
        for (; found != 0 && place < done + TILE_TOKENS; found &= found - 1) {
            uint slot = first + findLSB(found) * THREADS;
            listed_slots[place++ - done] = Token(slot / arguments.batch, slot % arguments.batch);
        }
        tile_token_count = min(total - done, TILE_TOKENS);
        barrier();
        compute_tile();
        barrier();
    }
}

// Entries past the count are copied too, unused, so that no load waits for another.
void read_list() {
    Words2 list = Words2(advance(arguments.ids, workgroup().z, LIST_ENTRIES, 3));
    uvec2 head = list.at[0];
    for (uint i = gl_LocalInvocationIndex; i < TILE_TOKENS; i += THREADS)
        listed_slots[i] = Token(list.at[1 + i].x, list.at[1 + i].y);
    matrix_index = head.x;
    tile_token_count = head.y;
    barrier();
}

void main() {
    first_row = workgroup().y * TILE_ROWS;
    if (EXPERTS == EXPERTS_BY_MATRIX) {
        matrix_index = workgroup().z;
        compute_expert();
        return;
    }
    if (EXPERTS == EXPERTS_BY_LIST) {
        read_list();
        if (tile_token_count == 0) return;
    } else if (EXPERTS == EXPERTS_BY_SLOT) {
        tile_token_count = 1;
        matrix_index = expert_of(tile_token(0));
    } else {
        tile_token_count = min(arguments.n - workgroup().x * TILE_TOKENS, TILE_TOKENS);
        matrix_index = arguments.repeat == 1 ? batch_index() : batch_index() / arguments.repeat;
    }
    compute_tile();
}
