// The fragment kernel's main loop where each lane loads its own activations. It has no barrier,
// which suits few tokens.
//
// Without PREFETCH, a haul's loads all go out at its start and other subgroups hide the wait. With
// it, weights run a haul ahead and activations that many pieces, in a ring.

const uint K_TILE_X_FRAGS = K_TILE_STEPS * K_BLOCK_X_FRAGS,
           RING = PREFETCH == 0 ? K_TILE_X_FRAGS : PREFETCH;
Vec8 x_frags[RING * X_FRAG_VEC8S];

// The one that this team takes next: in the same chain, or else the first of its next round.
uint next_k_tile(uint k_tile) {
    bool ends_partition = WARP_PARTITIONS > 1 && k_tile + K_PARTITIONS >= k_tiles.y;
    return clamp_k_tile(ends_partition ? k_tile % K_PARTITIONS + WARPS_K : k_tile + K_PARTITIONS);
}

// Pieces past the haul's own are those of this team's next.
void load_x_frag(uint k_tile, uint x_frag) {
    uint k_block = x_frag % K_TILE_X_FRAGS / K_BLOCK_X_FRAGS,
         k_slice = x_frag % K_BLOCK_X_FRAGS / TOKEN_FRAGMENTS;
    if (x_frag >= K_TILE_X_FRAGS) k_tile = next_k_tile(k_tile);
    UNROLL for (uint i = 0; i < X_FRAG_VEC8S; i++) {
        uint own = x_frag % TOKEN_FRAGMENTS * B_LINES + i / K_SLICE_VEC8S;
        x_frags[x_frag % RING * X_FRAG_VEC8S + i] = load_activations(
            own, k_tile, k_block, x_chunk, k_slice * K_SLICE_VEC8S + i % K_SLICE_VEC8S);
    }
}

// Not a function: with one, NVIDIA's compiler leaves the loop around it rolled.
#define MULTIPLY_X_FRAGS(k_tile, k_block, k_slice)                                                 \
    UNROLL for (uint t = 0; t < TOKEN_FRAGMENTS; t++) {                                            \
        uint x_frag = (k_block * K_SLICES + k_slice) * TOKEN_FRAGMENTS + t;                        \
        UNROLL for (uint i = 0; i < X_FRAG_VEC8S; i++)                                             \
            x_frag_f16[i] = to_f16(x_frags[x_frag % RING * X_FRAG_VEC8S + i],                      \
                                   t * B_LINES + i / K_SLICE_VEC8S);                               \
        if (PREFETCH != 0) load_x_frag(k_tile, x_frag + PREFETCH);                                 \
        multiply_x_frag(t);                                                                        \
    }

#if FENCED
// Where the sums leave few registers, the compiler sinks the loads that run ahead unless a fence
// follows them. This is a variant because the other tiles lose a third to it even as dead code.
void multiply_k_slice(uint k_tile, uint k_block, uint k_slice) {
    decode_k_slice(k_block, k_slice);
    if (PREFETCH != 0 && k_slice == K_SLICES - 1) {
        load_packets(next_k_tile(k_tile), k_block);
        subgroupBarrier();
    }
    MULTIPLY_X_FRAGS(k_tile, k_block, k_slice)
}

// Written out, since a loop around the fence would stay rolled.
void multiply_k_block(uint k_tile, uint k_block) {
    multiply_k_slice(k_tile, k_block, 0);
    if (K_SLICES > 1) multiply_k_slice(k_tile, k_block, 1);
}
#else
void multiply_k_block(uint k_tile, uint k_block) {
    UNROLL for (uint k_slice = 0; k_slice < K_SLICES; k_slice++) {
        decode_k_slice(k_block, k_slice);
        if (PREFETCH != 0 && k_slice == K_SLICES - 1) load_packets(next_k_tile(k_tile), k_block);
        MULTIPLY_X_FRAGS(k_tile, k_block, k_slice)
    }
}
#endif

void load_k_tile(uint k_tile) {
    UNROLL_K_TILE(load_packets, k_tile)
    UNROLL for (uint x_frag = 0; x_frag < RING; x_frag++) load_x_frag(k_tile, x_frag);
}

void prologue() {
    if (PREFETCH != 0) load_k_tile(clamp_k_tile(k_tiles.x + warp_k));
    // Without a fence here, NVIDIA's compiler merges these loads with those that run ahead, and
    // puts them all at the top of the loop.
    subgroupBarrier();
    fill_code_table(false);
}

void main_loop(uint first) {
    // With one exit at the top, the compiler cannot sink the loads that run ahead below it.
    [[dont_unroll]] for (uint k_tile = first; k_tile < k_tiles.y; k_tile += K_PARTITIONS) {
        if (PREFETCH == 0) load_k_tile(k_tile);
        UNROLL_K_TILE(multiply_k_block, k_tile)
    }
}
