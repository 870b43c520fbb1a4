// The fragment kernel's main loop where the subgroups of a k team share their activations, which
// spares experts a dispatch to gather them. They load and narrow each part together, two parts
// ahead, and pass it through one half of `exchange` while they multiply from the other.

const uint PART_QUADS = TILE_TOKENS * TOKEN_QUADS, HAUL_PARTS = W_STEPS * PARTS;

Eight loaded[OWN_TOKENS];
uint buffer_in_use;

// Parts past the haul's own are those of this team's next hauls.
void load_part(uint haul, uint part) {
    haul = existing_haul(haul + part / HAUL_PARTS * K_TEAMS);
    UNROLL for (uint i = 0; i < OWN_TOKENS; i++) {
        uint in_token = own_quad(TEAM_THREADS % TOKEN_QUADS == 0 ? 0 : i) % TOKEN_QUADS;
        uint eight = part % PARTS * PART_EIGHTS + in_token % PART_EIGHTS;
        loaded[i] =
            load_activations(i, haul, part % HAUL_PARTS / PARTS, in_token / PART_EIGHTS, eight);
    }
}

// All teams go through the same barriers, so one that has run out of hauls multiplies by zeros.
void stage_part(uint haul, uint part, uint target) {
    bool is_idle = EVEN_TEAMS == 0 && haul + part / HAUL_PARTS * K_TEAMS >= hauls.y;
    UNROLL for (uint i = 0; i < OWN_TOKENS; i++) {
        uvec4 halves = narrow_eight(loaded[i], i);
        if (PART_QUADS % TEAM_THREADS == 0 || own_quad(i) < PART_QUADS)
            exchange[(2 * k_team + target) * PART_QUADS + own_quad(i)] =
                is_idle ? uvec4(0) : halves;
    }
}

void multiply_part(uint haul, uint pass, uint part) {
    uint source = PARTS == 2 ? part : buffer_in_use;
    stage_part(haul, pass * PARTS + part + 1, source ^ 1);
    load_part(haul, pass * PARTS + part + 2);
    subgroupBarrier(); // holds the loads up here, well ahead of their use
    decode_part(pass, part);
    uint first =
        (2 * k_team + source) * PART_QUADS + first_token * TOKEN_QUADS + x_run * PART_EIGHTS;
    UNROLL for (uint t = 0; t < TOKEN_FRAGMENTS; t++) {
        UNROLL for (uint i = 0; i < PIECE_EIGHTS; i++) {
            uint token = (t * B_LINES + i / PART_EIGHTS) * TOKEN_CLASSES;
            piece_halves[i] = exchange[first + token * TOKEN_QUADS + i % PART_EIGHTS];
        }
        multiply_piece(t);
    }
    buffer_in_use = source ^ 1;
    barrier();
}

// Not a loop, which NVIDIA's compiler would leave rolled because of the barrier.
void multiply_pass(uint haul, uint pass) {
    multiply_part(haul, pass, 0);
    if (PARTS > 1) multiply_part(haul, pass, 1);
}

void start_hauls() {
    uint first = hauls.x + k_team;
    load_part(first, 0);
    EACH_STEP(load_slots, existing_haul(first))
    fill_code_table(false);
    stage_part(first, 0, buffer_in_use = 0);
    load_part(first, 1);
    barrier();
}

// Each team has one chain here, and all go on as long as the first team does.
void multiply_hauls(uint first) {
    [[dont_unroll]] for (uint round = hauls.x; round < hauls.y; round += K_TEAMS) {
        UNROLL for (uint i = 0; i < W_STEPS * LANE_PAIRS; i++) current_slots[i] = slots[i];
        EACH_STEP(load_slots, existing_haul(round + k_team + K_TEAMS))
        subgroupBarrier();
        EACH_STEP(multiply_pass, round + k_team)
    }
}
