// Sorts the slots by expert into lists of up to TILE_TOKENS, so that the product's workgroups have
// even shares however unevenly the tokens choose.
//
// Grid:   One workgroup does all the work.
// Reads:  `ids` has n rows of `batch` slots.
// Writes: y receives m lists, as interface.h lays them out. `extra` receives each slot's place,
//         which is its list times TILE_TOKENS plus its index there.
// Needs:  `matrices` is less than LIST_COUNTERS, and m is enough lists for any ids.
// Edges:  Slots that name no matrix are listed under the index `matrices`. Unused lists get a count
//         of 0.
//
// Neither the lists nor their slots come in a fixed order. That is harmless, because a token's
// result does not depend on its neighbours.
#version 460
#extension GL_GOOGLE_include_directive : require

#include "common.glsl"

// Each matrix has a counter, and so do the slots that name none. It holds first their count, and
// then their next free place.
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
