/* Asynchronous copies, and barriers in shared memory. A copy spoils its target when it is issued,
 * and lands only when a thread cannot go on without it. */
#include "machine.h"

#include <string.h>

/* ---- cp.async ---- */

enum { COPY_BYTES = 16 };

void emulated_copy_async(void *target, const void *source, bool exists) {
    BEGIN("cp.async");
    check_shared(target, COPY_BYTES, COPY_BYTES);
    if (exists) check_global(source, COPY_BYTES, COPY_BYTES, false);
    memset(target, POISON, COPY_BYTES);
    *QUEUE_PUSH(current->copies) =
        (async_copy){target, exists ? source : NULL, current->copy_groups};
}

void emulated_commit_copies(void) { current->copy_groups++; }

void emulated_wait_for_copies(unsigned pending) {
    static const char zeros[COPY_BYTES];
    size_t landed = 0;
    for (; landed < current->copies.count; landed++) {
        const async_copy *copy = &current->copies.entries[landed];
        if (current->copy_groups - copy->group <= pending) break;
        memcpy(copy->target, copy->source ? copy->source : zeros, COPY_BYTES);
    }
    if (landed) QUEUE_REMOVE(current->copies, 0, landed);
}

/* ---- mbarrier ---- */

enum { BARRIER_SIGNATURE = 0x5a5, MOST_ARRIVALS = (1 << 14) - 1, MOST_BYTES = (1 << 20) - 1 };

typedef struct __attribute__((packed, may_alias)) mbarrier {
    unsigned signature : 12, parity : 1, is_published : 1, arrivals : 14, pending : 14;
    signed bytes : 22;
} mbarrier;
_Static_assert(sizeof(mbarrier) == 8, "a barrier has 64 bits");

/* The barriers that each thread has made since its last fence. */
typedef struct new_barrier {
    mbarrier *barrier;
    const thread *maker;
} new_barrier;
static QUEUE(new_barrier) unpublished;

static mbarrier *barrier_in(const block *owner, const void *place) {
    mbarrier *found = (mbarrier *)(owner->shared + check_shared(place, 8, 8));
    EXPECT(found->signature == BARRIER_SIGNATURE, "the barrier in block %u is not initialized",
           owner->index);
    return found;
}

static void end_complete_phase(block *owner, mbarrier *self) {
    if (self->pending || self->bytes) return;
    self->parity ^= 1U;
    self->pending = self->arrivals;
    wake(owner, self);
}

static void arrive(block *owner, mbarrier *self) {
    EXPECT(self->pending, "a barrier's phase gets more than its %u arrivals", self->arrivals);
    self->pending--;
    end_complete_phase(owner, self);
}

void emulated_barrier_init(void *barrier, unsigned arrivals) {
    BEGIN("mbarrier.init");
    check_shared(barrier, 8, 8);
    EXPECT(arrivals >= 1 && arrivals <= MOST_ARRIVALS, "a barrier for %u arrivals", arrivals);
    unsigned count = arrivals & MOST_ARRIVALS;
    *(mbarrier *)barrier =
        (mbarrier){.signature = BARRIER_SIGNATURE, .arrivals = count, .pending = count};
    *QUEUE_PUSH(unpublished) = (new_barrier){barrier, current};
}

void emulated_publish_barriers(void) {
    BEGIN_SM_90("fence.mbarrier_init");
    for (size_t i = unpublished.count; i-- > 0;) {
        if (unpublished.entries[i].maker != current) continue;
        unpublished.entries[i].barrier->is_published = true;
        QUEUE_REMOVE(unpublished, i, 1);
    }
}

void emulated_barrier_arrive(void *barrier, unsigned expected_bytes) {
    BEGIN_SM_90("mbarrier.arrive");
    block *owner = current->warp->block;
    mbarrier *self = barrier_in(owner, barrier);
    EXPECT(self->bytes + (int64_t)expected_bytes <= MOST_BYTES, "a barrier expects too many bytes");
    self->bytes += (int)expected_bytes;
    arrive(owner, self);
}

void emulated_barrier_arrive_at(void *barrier, unsigned rank) {
    BEGIN_SM_90("mbarrier.arrive.shared::cluster");
    block *owner = block_at(rank);
    mbarrier *self = barrier_in(owner, barrier);
    EXPECT(self->is_published || owner == current->warp->block, "the barrier is not published");
    arrive(owner, self);
}

/* A thread that is overtaken by a second phase waits on, as it does on a card. */
void emulated_barrier_wait(void *barrier, unsigned parity) {
    BEGIN_SM_90("mbarrier.try_wait");
    EXPECT(parity <= 1, "%u is no parity", parity);
    while (barrier_in(current->warp->block, barrier)->parity == parity) wait_at(barrier);
}

/* ---- cp.async.bulk.tensor ---- */

typedef struct bulk_copy {
    tensor_map map;
    int column, row;
    block *owner;
    unsigned offset;
    mbarrier *barrier;
    const block *issuer;
} bulk_copy;
static QUEUE(bulk_copy) bulk_copies;

static unsigned box_bytes(const tensor_map *map) {
    return map->box_rows * map->box_columns * map->element_bytes;
}

/* Sets the columns of the box, from `first` to `end`, that the tensor has in this row of it, and
 * returns the address of the first. */
static const char *row_source(const bulk_copy *copy, unsigned row, size_t *first, size_t *end) {
    const tensor_map *map = &copy->map;
    int64_t at = (int64_t)copy->row + row, from = copy->column < 0 ? 0 : copy->column;
    int64_t to = (int64_t)copy->column + map->box_columns;
    if (to > (int64_t)map->columns) to = (int64_t)map->columns;
    *first = *end = 0;
    if (at < 0 || at >= (int64_t)map->rows || from >= to) return NULL;
    *first = (size_t)(from - copy->column) * map->element_bytes;
    *end = (size_t)(to - copy->column) * map->element_bytes;
    return (const char *)map->address + (uint64_t)at * map->row_bytes + from * map->element_bytes;
}

void emulated_copy_box(void *target, const void *map, int column, int row, void *barrier,
                       bool multicasts, unsigned ranks) {
    BEGIN_SM_90("cp.async.bulk.tensor");
    bulk_copy copy = {.column = column, .row = row, .issuer = current->warp->block};
    memcpy(&copy.map, map, sizeof copy.map);
    EXPECT(copy.map.signature == TENSOR_MAP_SIGNATURE, "the tensor map was never encoded");
    EXPECT(column * (int64_t)copy.map.element_bytes % 16 == 0,
           "misaligned address: a box starts at column %d", column);
    copy.offset = check_shared(target, box_bytes(&copy.map), 128);
    for (unsigned i = 0; i < copy.map.box_rows; i++) {
        size_t first, end;
        const char *source = row_source(&copy, i, &first, &end);
        if (source) check_global(source, end - first, 1, false);
    }
    if (!multicasts) ranks = 1U << copy.issuer->rank;
    EXPECT(ranks, "a multicast goes to no block");
    for (; ranks; ranks &= ranks - 1) {
        copy.owner = block_at((unsigned)__builtin_ctz(ranks));
        copy.barrier = barrier_in(copy.owner, barrier);
        EXPECT(copy.barrier->is_published, "the barrier is not published");
        memset(copy.owner->shared + copy.offset, POISON, box_bytes(&copy.map));
        *QUEUE_PUSH(bulk_copies) = copy;
    }
}

/* A swizzle permutes pieces of 16 bytes by the bits of their address from the seventh on. */
static void land(const bulk_copy *copy) {
    unsigned row_bytes = copy->map.box_columns * copy->map.element_bytes;
    unsigned mask = copy->map.swizzle_bytes ? copy->map.swizzle_bytes - 16 : 0;
    for (unsigned i = 0; i < copy->map.box_rows; i++) {
        char values[256 * sizeof(uint64_t)];
        size_t first, end;
        const char *source = row_source(copy, i, &first, &end);
        memset(values, 0, row_bytes);
        if (source) memcpy(values + first, source, end - first);
        for (unsigned j = 0; j < row_bytes; j += 16) {
            unsigned offset = copy->offset + i * row_bytes + j;
            memcpy(copy->owner->shared + (offset ^ (offset >> 3 & mask)), values + j, 16);
        }
    }
    REQUIRE(copy->barrier->signature == BARRIER_SIGNATURE,
            "a barrier was overwritten before its bulk copy landed, in %s", running->name);
    copy->barrier->bytes -= (int)box_bytes(&copy->map);
    end_complete_phase(copy->owner, copy->barrier);
}

bool land_bulk_copy(void) {
    for (size_t i = 0; i < bulk_copies.count; i++) {
        const bulk_copy *copy = &bulk_copies.entries[i];
        if (!is_awaited(copy->owner, copy->barrier)) continue;
        land(copy);
        QUEUE_REMOVE(bulk_copies, i, 1);
        return true;
    }
    return false;
}

void check_copies_at_exit(const block *ended) {
    for (size_t i = 0; i < bulk_copies.count; i++)
        EXPECT(bulk_copies.entries[i].owner != ended,
               "the block exits before a bulk copy from block %u has landed in it",
               bulk_copies.entries[i].issuer->index);
    for (size_t i = unpublished.count; i-- > 0;)
        if (unpublished.entries[i].maker->warp->block == ended) QUEUE_REMOVE(unpublished, i, 1);
}
