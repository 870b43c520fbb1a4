/* A dispatch's threads, as fibers. Each runs until it must wait for others, so one that reads what
 * another writes, with no barrier between, goes wrong in one of the two orders. A SIMD-group runs
 * all the way to the next threadgroup barrier before the next one starts.
 *
 * This file is built without sanitizers, since it switches stacks. */
#include "emulator.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <xmmintrin.h>

/* A sanitizer's report needs a deep stack. The odd size keeps the tops out of one cache set. */
enum { STACK_BYTES = (256 << 10) + 4288 };

typedef struct fiber {
    emulated_thread thread;
    void *stack_pointer;
    struct fiber *next; /* to run when this one stops */
    emulated_stop stop;
    const char *file;
    unsigned line;
} fiber;

emulated_thread *emulated_current;
static fiber fibers[GPU_THREADS], scheduler;
static const emulated_kernel *kernel;
static bool backwards;
static char ignored_file[64];
static unsigned ignored_line;

static void go(fiber *from, fiber *to) {
    emulated_current = &to->thread;
    fiber_switch(&from->stack_pointer, to->stack_pointer);
}

void emulated_wait(emulated_stop stop, const char *file, unsigned line) {
    if (line == ignored_line && file && strcmp(file, ignored_file) == 0) return;
    fiber *self = (fiber *)emulated_current;
    self->stop = stop;
    self->file = file;
    self->line = line;
    go(self, self->next);
}

static void serve(void) {
    for (;;) {
        kernel->run();
        emulated_wait(STOP_END, NULL, 0);
    }
}

static void start(fiber *self) {
    char *stack = mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(stack != MAP_FAILED, "out of memory");
    self->stack_pointer = fiber_start(stack + STACK_BYTES - (self - fibers) % 32 * 128, serve);
}

static void check_together(const fiber *a, const fiber *b) {
    REQUIRE(a->stop == b->stop && a->line == b->line && a->file == b->file,
            "%s: threads diverge: thread %u is at %s:%u, and thread %u at %s:%u", kernel->name,
            a->thread.number, a->file ? a->file : "the end", a->line, b->thread.number,
            b->file ? b->file : "the end", b->line);
}

static void exchange(fiber *lanes, size_t count) {
    REQUIRE(count == EMULATED_LANES, "%s: a SIMD-group is not whole", kernel->name);
    bool sums = lanes->stop == STOP_SIMD_SUM;
    __m128 values[EMULATED_LANES];
    for (size_t i = 0; i < count; i++) values[i] = _mm_loadu_ps(lanes[i].thread.values);
    for (size_t half = count / 2; sums && half > 0; half /= 2)
        for (size_t i = 0; i < half; i++) values[i] += values[i + half];
    for (size_t i = 0; i < count; i++) {
        unsigned mask = lanes[i].thread.mask;
        REQUIRE(sums || (mask == lanes->thread.mask && mask < count), "%s: bad mask", kernel->name);
        _mm_storeu_ps(lanes[i].thread.values, values[sums ? 0 : i ^ mask]);
    }
}

/* Up to a threadgroup barrier, or the end. */
static void run_simd_group(fiber *lanes, size_t count) {
    for (;;) {
        go(&scheduler, backwards ? &lanes[count - 1] : lanes);
        for (size_t i = 1; i < count; i++) {
            check_together(lanes, &lanes[i]);
            REQUIRE(lanes[i].thread.history == lanes->thread.history,
                    "%s: a SIMD-group's threads disagree on a matrix operation", kernel->name);
        }
        if (lanes->stop == STOP_END || lanes->stop == STOP_GROUP_BARRIER) return;
        if (lanes->stop != STOP_SIMD_BARRIER) exchange(lanes, count);
    }
}

static void run_group(size_t threads) {
    size_t simd_groups = (threads + EMULATED_LANES - 1) / EMULATED_LANES;
    do {
        for (size_t i = 0; i < simd_groups; i++) {
            size_t first = (backwards ? simd_groups - 1 - i : i) * EMULATED_LANES;
            run_simd_group(&fibers[first],
                           threads - first < EMULATED_LANES ? threads - first : EMULATED_LANES);
        }
        for (size_t i = 1; i < simd_groups; i++)
            check_together(fibers, &fibers[i * EMULATED_LANES]);
    } while (fibers->stop != STOP_END);
}

static void prepare_fibers(const dispatch *work, void *const *locals) {
    for (size_t i = 0; i < work->threads; i++) {
        fiber *self = &fibers[i];
        if (!self->stack_pointer) start(self);
        self->thread = (emulated_thread){.threads = (unsigned)work->threads, .number = (unsigned)i};
        memcpy(self->thread.buffers, work->buffers, sizeof work->buffers);
        memcpy(self->thread.locals, locals, sizeof self->thread.locals);
        bool is_last = backwards ? i % EMULATED_LANES == 0
                                 : (i + 1) % EMULATED_LANES == 0 || i + 1 == work->threads;
        self->next = is_last ? &scheduler : backwards ? self - 1 : self + 1;
    }
}

bool threads_run_backwards(void) { return emulator_number("BACKWARDS", 0); }

static void read_settings(void) {
    const char *ignored = emulator_text("IGNORED_BARRIER", ""), *colon = strchr(ignored, ':');
    snprintf(ignored_file, sizeof ignored_file, "%.*s", colon ? (int)(colon - ignored) : 0,
             ignored);
    ignored_line = colon ? (unsigned)strtoul(colon + 1, NULL, 10) : 0;
    backwards = threads_run_backwards();
}

/* Threadgroup memory has its exact size, for ASan, and starts as NaNs for every threadgroup. */
static void run_grid(const dispatch *work, void *const *locals) {
    uint64_t groups = work->grid[0] * work->grid[1] * work->grid[2];
    for (uint64_t i = 0; i < groups; i++) {
        uint64_t index = backwards ? groups - 1 - i : i, line = index / work->grid[0];
        unsigned place[3] = {(unsigned)(index % work->grid[0]), (unsigned)(line % work->grid[1]),
                             (unsigned)(line / work->grid[1])};
        for (size_t j = 0; j < work->threads; j++)
            memcpy(fibers[j].thread.group, place, sizeof place);
        for (size_t j = 0; j < EMULATED_INDICES; j++)
            if (locals[j]) memset(locals[j], 0xff, work->local_bytes[j]);
        run_group(work->threads);
    }
}

void threads_run(const dispatch *work) {
    /* Apple's GPUs flush subnormal f32s, both operands and results. */
    enum { FLUSH_SUBNORMALS = 0x8040 };
    read_settings();
    kernel = work->state->kernel;
    for (const emulated_constant *each = work->state->constants; each->name; each++)
        *each->value = work->state->values[each->index];
    void *locals[EMULATED_INDICES] = {0};
    for (size_t i = 0; i < EMULATED_INDICES; i++) {
        if (work->local_bytes[i]) locals[i] = malloc(work->local_bytes[i]);
        REQUIRE(locals[i] || !work->local_bytes[i], "out of memory");
    }
    prepare_fibers(work, locals);
    unsigned control = _mm_getcsr();
    _mm_setcsr(control | FLUSH_SUBNORMALS);
    run_grid(work, locals);
    _mm_setcsr(control);
    for (size_t i = 0; i < EMULATED_INDICES; i++) free(locals[i]);
}
