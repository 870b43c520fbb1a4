// The fragment kernel's main loop where the subgroups of a k team share their activations, which
// spares experts a dispatch to gather them. They load and narrow each part together, two parts
// ahead, and pass it through one half of `exchange` while they multiply from the other.

const uint STAGE_VEC8S = TILE_TOKENS * TOKEN_VEC8S, K_TILE_K_SLICES = K_TILE_STEPS * K_SLICES;

Vec8 loaded[OWN_TOKENS];
uint buffer_in_use;

// Parts past the haul's own are those of this team's next hauls.
void load_k_slice(uint k_tile, uint k_slice) {
    k_tile = clamp_k_tile(k_tile + k_slice / K_TILE_K_SLICES * WARPS_K);
    UNROLL for (uint i = 0; i < OWN_TOKENS; i++) {
        uint in_token = own_vec8(STAGING_THREADS % TOKEN_VEC8S == 0 ? 0 : i) % TOKEN_VEC8S;
        uint vec8_index = k_slice % K_SLICES * K_SLICE_VEC8S + in_token % K_SLICE_VEC8S;
        loaded[i] = load_activations(i, k_tile, k_slice % K_TILE_K_SLICES / K_SLICES,
                                     in_token / K_SLICE_VEC8S, vec8_index);
    }
}

// All teams go through the same barriers, so one that has run out of hauls multiplies by zeros.
void stage_k_slice(uint k_tile, uint k_slice, uint target) {
    bool is_idle = EVEN_K_TILES == 0 && k_tile + k_slice / K_TILE_K_SLICES * WARPS_K >= k_tiles.y;
    UNROLL for (uint i = 0; i < OWN_TOKENS; i++) {
        uvec4 halves = to_f16(loaded[i], i);
        if (STAGE_VEC8S % STAGING_THREADS == 0 || own_vec8(i) < STAGE_VEC8S)
            smem[(2 * warp_k + target) * STAGE_VEC8S + own_vec8(i)] =
                is_idle ? uvec4(0) : halves;
    }
}

void multiply_k_slice(uint k_tile, uint k_block, uint k_slice) {
    uint source = K_SLICES == 2 ? k_slice : buffer_in_use;
    stage_k_slice(k_tile, k_block * K_SLICES + k_slice + 1, source ^ 1);
    load_k_slice(k_tile, k_block * K_SLICES + k_slice + 2);
    subgroupBarrier(); // holds the loads up here, well ahead of their use
    decode_k_slice(k_block, k_slice);
    uint first =
        (2 * warp_k + source) * STAGE_VEC8S + first_token * TOKEN_VEC8S + x_chunk * K_SLICE_VEC8S;
    UNROLL for (uint t = 0; t < TOKEN_FRAGMENTS; t++) {
        UNROLL for (uint i = 0; i < X_FRAG_VEC8S; i++) {
            uint token = (t * B_LINES + i / K_SLICE_VEC8S) * TOKEN_CLASSES;
            x_frag_f16[i] = smem[first + token * TOKEN_VEC8S + i % K_SLICE_VEC8S];
        }
        multiply_x_frag(t);
    }
    buffer_in_use = source ^ 1;
    barrier();
}

// Not a loop, which NVIDIA's compiler would leave rolled because of the barrier.
void multiply_k_block(uint k_tile, uint k_block) {
    multiply_k_slice(k_tile, k_block, 0);
    if (K_SLICES > 1) multiply_k_slice(k_tile, k_block, 1);
}

void prologue() {
    uint first = k_tiles.x + warp_k;
    load_k_slice(first, 0);
    UNROLL_K_TILE(load_packets, clamp_k_tile(first))
    fill_code_table(false);
    stage_k_slice(first, 0, buffer_in_use = 0);
    load_k_slice(first, 1);
    barrier();
}

// Each team has one chain here, and all go on as long as the first team does.
void main_loop(uint first) {
    [[dont_unroll]] for (uint first_k_tile = k_tiles.x; first_k_tile < k_tiles.y;
                         first_k_tile += WARPS_K) {
        UNROLL for (uint i = 0; i < K_TILE_STEPS * LANE_PAIRS; i++) current_packets[i] = packets[i];
        UNROLL_K_TILE(load_packets, clamp_k_tile(first_k_tile + warp_k + WARPS_K))
        subgroupBarrier();
        UNROLL_K_TILE(multiply_k_block, first_k_tile + warp_k)
    }
}
