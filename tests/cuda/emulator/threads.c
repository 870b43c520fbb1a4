/* A launch's threads, and the instructions at which they meet. A thread runs until it must wait,
 * and a warp until all its lanes must. Then the first warp that can run does, so that it gets as
 * far ahead of the others as the kernel lets it. The setting BACKWARDS reverses each of these
 * orders. */
#include "machine.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* The odd size keeps the tops of the stacks out of one cache set. */
enum { STACK_BYTES = (128 << 10) + 4288, SHARED_ROOM = 256 << 10 };

const launch *running;
thread *current;
static block blocks[CLUSTER_BLOCKS];
static unsigned cluster_living, at_cluster_sync;
static void *scheduler;
static bool backwards;

static unsigned warp_count(void) { return running->threads / WARP_LANES; }

static thread *thread_of(block *owner, unsigned number) {
    return &owner->warps[number / WARP_LANES].lanes[number % WARP_LANES];
}

void *queue_grow(void *entries, size_t count, size_t *room, size_t entry_bytes) {
    if (count < *room) return entries;
    *room = 2 * count + 8;
    entries = realloc(entries, *room * entry_bytes);
    REQUIRE(entries, "out of memory");
    return entries;
}

/* ---- Reports ---- */

static void describe(const thread *self) {
    fprintf(stderr, "thread %u of block %u, at %s:\n", self->number, self->warp->block->index,
            self->instruction);
    Dl_info found;
    char command[PATH_MAX + 128];
    if (!dladdr(self->site, &found)) return;
    snprintf(command, sizeof command, "LD_PRELOAD= addr2line -Cfips -e '%s' %tx >&2",
             found.dli_fname, (const char *)self->site - 1 - (const char *)found.dli_fbase);
    if (system(command) != 0) fprintf(stderr, "in %s\n", found.dli_fname);
}

void kernel_fault(const char *format, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    describe(current);
    emulator_fault("%s\nin %s, with %u blocks of %u threads in clusters of %u", text, running->name,
                   running->blocks, running->threads, running->cluster);
}

static _Noreturn void report_deadlock(void) {
    const thread *previous = NULL;
    for (unsigned rank = 0; rank < running->cluster; rank++)
        for (unsigned i = 0; i < running->threads; i++) {
            const thread *each = thread_of(&blocks[rank], i);
            if (!previous || each->site != previous->site) describe(each);
            previous = each;
        }
    emulator_fault("deadlock in %s", running->name);
}

/* ---- Switching ---- */

static thread *first_runnable(warp *owner) {
    uint32_t lanes = owner->runnable;
    return &owner->lanes[backwards ? 31 - __builtin_clz(lanes) : __builtin_ctz(lanes)];
}

static uint32_t lane_bit(const thread *self) { return 1U << self->number % WARP_LANES; }

static void yield(void) {
    thread *self = current;
    if (!self->warp->runnable) {
        fiber_switch(&self->stack_pointer, scheduler);
        return;
    }
    current = first_runnable(self->warp);
    if (current != self) fiber_switch(&self->stack_pointer, current->stack_pointer);
}

void warp_gather(void (*action)(warp *), uint64_t uniform) {
    warp *owner = current->warp;
    current->uniform = uniform;
    if (owner->gathered) {
        const thread *other = &owner->lanes[__builtin_ctz(owner->gathered)];
        if (other->instruction != current->instruction || other->uniform != uniform) {
            describe(other);
            kernel_fault("the lanes of a warp diverge");
        }
    }
    owner->gathered |= lane_bit(current);
    owner->runnable &= ~lane_bit(current);
    if (owner->gathered == UINT32_MAX) {
        if (action) action(owner);
        owner->gathered = 0;
        owner->runnable = UINT32_MAX;
    }
    yield();
}

static void suspend(const void *barrier) {
    current->awaited = barrier;
    current->warp->runnable &= ~lane_bit(current);
}

void wait_at(const void *barrier) {
    suspend(barrier);
    yield();
}

bool is_awaited(const block *owner, const void *barrier) {
    for (unsigned i = 0; i < running->threads; i++)
        if (owner->warps[i / WARP_LANES].lanes[i % WARP_LANES].awaited == barrier) return true;
    return false;
}

void wake(block *owner, const void *barrier) {
    for (unsigned i = 0; i < running->threads; i++) {
        thread *each = thread_of(owner, i);
        if (each->awaited != barrier) continue;
        each->awaited = NULL;
        each->warp->runnable |= lane_bit(each);
    }
}

block *block_at(unsigned rank) {
    EXPECT(rank < running->cluster, "the cluster has no block %u", rank);
    EXPECT(blocks[rank].living, "the cluster's block %u has exited", rank);
    return &blocks[rank];
}

/* ---- Instructions ---- */

unsigned emulated_thread_index(void) { return current->number; }
unsigned emulated_block_index(void) { return current->warp->block->index; }
unsigned emulated_block_threads(void) { return running->threads; }
char *emulated_shared_memory(void) { return current->warp->block->shared; }

void emulated_warp_sync(void) {
    BEGIN("bar.warp.sync");
    warp_gather(NULL, 0);
}

static unsigned exchange(void (*action)(warp *), unsigned value) {
    thread *self = current;
    self->value = value;
    warp_gather(action, 0);
    return self->value;
}

static void vote(warp *owner) {
    unsigned votes = 0;
    for (unsigned i = 0; i < WARP_LANES; i++) votes |= owner->lanes[i].value << i;
    for (unsigned i = 0; i < WARP_LANES; i++) owner->lanes[i].value = votes;
}

unsigned emulated_warp_ballot(bool is_for) {
    BEGIN("vote.sync");
    return exchange(vote, is_for);
}

static void find_largest(warp *owner) {
    unsigned largest = 0;
    for (unsigned i = 0; i < WARP_LANES; i++)
        if (owner->lanes[i].value > largest) largest = owner->lanes[i].value;
    for (unsigned i = 0; i < WARP_LANES; i++) owner->lanes[i].value = largest;
}

unsigned emulated_warp_max(unsigned value) {
    BEGIN("redux.sync");
    return exchange(find_largest, value);
}

static void shuffle(warp *owner) {
    unsigned values[WARP_LANES];
    for (unsigned i = 0; i < WARP_LANES; i++) values[i] = owner->lanes[i].value;
    for (unsigned i = 0; i < WARP_LANES; i++) owner->lanes[i].value = values[owner->lanes[i].lane];
}

unsigned emulated_warp_read(unsigned value, unsigned lane) {
    BEGIN("shfl.sync");
    current->lane = lane % WARP_LANES;
    return exchange(shuffle, value);
}

/* Neither barrier waits for threads that have exited. */
static void open_complete_barriers(block *owner) {
    if (owner->living && owner->at_block_sync == owner->living) {
        owner->at_block_sync = 0;
        wake(owner, &owner->at_block_sync);
    }
    if (cluster_living && at_cluster_sync == cluster_living) {
        at_cluster_sync = 0;
        for (unsigned rank = 0; rank < running->cluster; rank++)
            wake(&blocks[rank], &at_cluster_sync);
    }
}

static void meet(unsigned *arrivals) {
    ++*arrivals;
    suspend(arrivals);
    open_complete_barriers(current->warp->block);
    yield();
}

void emulated_block_sync(void) {
    BEGIN("bar.sync 0");
    meet(&current->warp->block->at_block_sync);
}

void emulated_cluster_sync(void) {
    BEGIN_SM_90("barrier.cluster");
    meet(&at_cluster_sync);
}

void emulated_threads_sync(unsigned threads) {
    BEGIN("bar.sync 1");
    EXPECT(threads % WARP_LANES == 0 && current->number < threads,
           "the barrier is for the first %u threads", threads);
    block *owner = current->warp->block;
    suspend(&owner->at_threads_sync);
    if (++owner->at_threads_sync == threads) {
        owner->at_threads_sync = 0;
        wake(owner, &owner->at_threads_sync);
    }
    yield();
}

/* ---- Launches ---- */

static void serve(void) {
    for (;;) {
        void *parameters[] = {(void *)running->parameters[0], (void *)running->parameters[1]};
        running->kernel->run(parameters);
        block *owner = current->warp->block;
        current->instruction = "its exit";
        current->site = NULL;
        suspend(NULL);
        cluster_living--;
        if (--owner->living == 0) {
            check_copies_at_exit(owner);
            check_warpgroups_at_exit(owner);
        }
        open_complete_barriers(owner);
        yield();
    }
}

static char *reserve(size_t bytes) {
    char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(memory != MAP_FAILED, "out of memory");
    return memory;
}

static void start_block(unsigned rank, unsigned index, char *stacks) {
    block *self = &blocks[rank];
    if (!self->shared) self->shared = reserve(SHARED_ROOM);
    memset(self->shared, POISON, running->shared_bytes);
    self->index = index;
    self->rank = rank;
    self->living = running->threads;
    for (unsigned i = 0; i < warp_count(); i++) {
        warp *each = &self->warps[i];
        each->block = self;
        each->runnable = UINT32_MAX;
        each->registers = registers_at_launch();
        each->has_fenced = false;
        each->history = 0;
    }
    for (unsigned i = 0; i < running->threads; i++) {
        thread *each = thread_of(self, i);
        char *top = stacks + (size_t)(rank * BLOCK_THREADS + i + 1) * STACK_BYTES;
        if (!each->stack_pointer) each->stack_pointer = fiber_start(top, serve);
        each->warp = &self->warps[i / WARP_LANES];
        each->number = i;
        each->has_waited_for_earlier_kernels = false;
        each->copies.count = 0;
    }
}

static warp *first_runnable_warp(void) {
    for (unsigned i = 0; i < running->cluster; i++) {
        block *owner = &blocks[backwards ? running->cluster - 1 - i : i];
        for (unsigned j = 0; j < warp_count(); j++) {
            warp *each = &owner->warps[backwards ? warp_count() - 1 - j : j];
            if (each->runnable) return each;
        }
    }
    return NULL;
}

static void run_cluster(void) {
    cluster_living = running->cluster * running->threads;
    while (cluster_living) {
        warp *next = first_runnable_warp();
        if (next) {
            current = first_runnable(next);
            fiber_switch(&scheduler, current->stack_pointer);
        } else if (!land_bulk_copy()) {
            report_deadlock();
        }
    }
}

void machine_run(const launch *work) {
    static char *stacks;
    const size_t stack_bytes = (size_t)CLUSTER_BLOCKS * BLOCK_THREADS * STACK_BYTES;
    if (!stacks) stacks = reserve(stack_bytes);
    running = work;
    backwards = emulator_number("BACKWARDS", 0);
    access_prepare((span){(uintptr_t)stacks, stack_bytes});
    for (unsigned done = 0; done < work->blocks; done += work->cluster) {
        unsigned first = backwards ? work->blocks - work->cluster - done : done;
        for (unsigned rank = 0; rank < work->cluster; rank++)
            start_block(rank, first + rank, stacks);
        run_cluster();
    }
}
