// The fragment kernel's main loop where each lane loads its own activations. It has no barrier,
// which suits few tokens.
//
// Without X_AHEAD, a haul's loads all go out at its start and other subgroups hide the wait. With
// it, weights run a haul ahead and activations that many pieces, in a ring.

const uint HAUL_PIECES = W_STEPS * PASS_PIECES, RING = X_AHEAD == 0 ? HAUL_PIECES : X_AHEAD;
Eight pieces[RING * PIECE_EIGHTS];

// The one that this team takes next: in the same chain, or else the first of its next round.
uint next_haul(uint haul) {
    bool ends_chain = ROUNDS > 1 && haul + K_CHAINS >= hauls.y;
    return existing_haul(ends_chain ? haul % K_CHAINS + K_TEAMS : haul + K_CHAINS);
}

// Pieces past the haul's own are those of this team's next.
void load_piece(uint haul, uint piece) {
    uint pass = piece % HAUL_PIECES / PASS_PIECES, part = piece % PASS_PIECES / TOKEN_FRAGMENTS;
    if (piece >= HAUL_PIECES) haul = next_haul(haul);
    UNROLL for (uint i = 0; i < PIECE_EIGHTS; i++) {
        uint own = piece % TOKEN_FRAGMENTS * B_LINES + i / PART_EIGHTS;
        pieces[piece % RING * PIECE_EIGHTS + i] =
            load_activations(own, haul, pass, x_run, part * PART_EIGHTS + i % PART_EIGHTS);
    }
}

// Not a function: with one, NVIDIA's compiler leaves the loop around it rolled.
#define MULTIPLY_PIECES(haul, pass, part)                                                          \
    UNROLL for (uint t = 0; t < TOKEN_FRAGMENTS; t++) {                                            \
        uint piece = (pass * PARTS + part) * TOKEN_FRAGMENTS + t;                                  \
        UNROLL for (uint i = 0; i < PIECE_EIGHTS; i++)                                             \
            piece_halves[i] = narrow_eight(pieces[piece % RING * PIECE_EIGHTS + i],                \
                                           t * B_LINES + i / PART_EIGHTS);                         \
        if (X_AHEAD != 0) load_piece(haul, piece + X_AHEAD);                                       \
        multiply_piece(t);                                                                         \
    }

#if FENCED
// Where the sums leave few registers, the compiler sinks the loads that run ahead unless a fence
// follows them. This is a variant because the other tiles lose a third to it even as dead code.
void multiply_part(uint haul, uint pass, uint part) {
    decode_part(pass, part);
    if (X_AHEAD != 0 && part == PARTS - 1) {
        load_slots(next_haul(haul), pass);
        subgroupBarrier();
    }
    MULTIPLY_PIECES(haul, pass, part)
}

// Written out, since a loop around the fence would stay rolled.
void multiply_pass(uint haul, uint pass) {
    multiply_part(haul, pass, 0);
    if (PARTS > 1) multiply_part(haul, pass, 1);
}
#else
void multiply_pass(uint haul, uint pass) {
    UNROLL for (uint part = 0; part < PARTS; part++) {
        decode_part(pass, part);
        if (X_AHEAD != 0 && part == PARTS - 1) load_slots(next_haul(haul), pass);
        MULTIPLY_PIECES(haul, pass, part)
    }
}
#endif

void load_haul(uint haul) {
    EACH_STEP(load_slots, haul)
    UNROLL for (uint piece = 0; piece < RING; piece++) load_piece(haul, piece);
}

void start_hauls() {
    if (X_AHEAD != 0) load_haul(existing_haul(hauls.x + k_team));
    // Without a fence here, NVIDIA's compiler merges these loads with those that run ahead, and
    // puts them all at the top of the loop.
    subgroupBarrier();
    fill_code_table(false);
}

void multiply_hauls(uint first) {
    // With one exit at the top, the compiler cannot sink the loads that run ahead below it.
    [[dont_unroll]] for (uint haul = first; haul < hauls.y; haul += K_CHAINS) {
        if (X_AHEAD == 0) load_haul(haul);
        EACH_STEP(multiply_pass, haul)
    }
}
