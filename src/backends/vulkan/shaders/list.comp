// Sorts the slots by expert into lists of up to TILE_TOKENS, as interface.h lays them out, so that
// the product's workgroups have even shares however the tokens crowd. One workgroup does it all.
// y is the lists, m their count, and `extra` each slot's place in them.
//
// Neither the lists nor their slots come in a fixed order, which is harmless: a token's result does
// not depend on its neighbours.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"

// For each matrix, and for the slots that name none: their count, and then the next free place.
shared uint counters[LIST_COUNTERS];
shared uint list_count;

const uint AT_ONCE = 4; // loads in flight
uint matrices[AT_ONCE];

uint slot_count() { return arguments.n * arguments.batch; }

void load_ids(uint first) {
    UNROLL for (uint i = 0; i < AT_ONCE; i++) {
        uint slot = min(first + i * THREADS, slot_count() - 1), row = slot / arguments.batch;
        Address ids = advance(arguments.ids, row, arguments.ids_stride, 2);
        matrices[i] = min(Words(ids).at[slot - row * arguments.batch], arguments.matrices);
    }
}

OutWords2 find_list(uint list) { return OutWords2(advance(arguments.y, list, LIST_ENTRIES, 3)); }

void open_lists(uint matrix) {
    uint count = counters[matrix], lists = divide_up(count, TILE_TOKENS);
    uint first = shared_add(list_count, lists);
    counters[matrix] = first * TILE_TOKENS;
    for (uint i = 0; i < lists; i++)
        find_list(first + i).at[0] = uvec2(matrix, min(count - i * TILE_TOKENS, TILE_TOKENS));
}

void place_slot(uint slot, uint matrix) {
    uint place = shared_add(counters[matrix], 1);
    find_list(place / TILE_TOKENS).at[1 + place % TILE_TOKENS] =
        uvec2(slot / arguments.batch, slot % arguments.batch);
    OutWords(arguments.extra).at[slot] = place;
}

void main() {
    uint thread = gl_LocalInvocationIndex;
    for (uint matrix = thread; matrix <= arguments.matrices; matrix += THREADS)
        counters[matrix] = 0;
    if (thread == 0) list_count = 0;
    barrier();
    for (uint first = thread; first < slot_count(); first += AT_ONCE * THREADS) {
        load_ids(first);
        UNROLL for (uint i = 0; i < AT_ONCE; i++) {
            if (first + i * THREADS < slot_count()) shared_add(counters[matrices[i]], 1);
        }
    }
    barrier();
    for (uint matrix = thread; matrix <= arguments.matrices; matrix += THREADS) open_lists(matrix);
    barrier();
    for (uint list = list_count + thread; list < arguments.m; list += THREADS)
        find_list(list).at[0] = uvec2(0);
    for (uint first = thread; first < slot_count(); first += AT_ONCE * THREADS) {
        if (slot_count() > AT_ONCE * THREADS) load_ids(first);
        UNROLL for (uint i = 0; i < AT_ONCE; i++) {
            if (first + i * THREADS < slot_count()) place_slot(first + i * THREADS, matrices[i]);
        }
    }
}
