#include "bandwidth.h"

#include "problem/basics.h"
#include "problem/workers.h"
#include "progress.h"
#include "timing.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* Pieces are huge pages, as the library's weights are. Several sweeps hide the threads' start. */
enum { PIECE = 2 << 20, PIECES = METHOD_BYTES / PIECE, SWEEPS = 2, LINE = 64, AHEAD = 2048 };

static void read_piece(void *memory, size_t index) {
    const volatile char *piece = (char *)memory + index % PIECES * PIECE;
    for (size_t at = 0; at < PIECE; at += LINE) {
        if (at + AHEAD < PIECE) __builtin_prefetch((const char *)piece + at + AHEAD);
        (void)piece[at];
    }
}

double measure_read_bandwidth(size_t threads) {
    char *memory = aligned_alloc(PIECE, METHOD_BYTES);
    if (!memory) return NAN;
#ifdef MADV_HUGEPAGE
    madvise(memory, METHOD_BYTES, MADV_HUGEPAGE);
#endif
    memset(memory, 1, METHOD_BYTES);
    double best = INFINITY;
    for (int sample = 0; sample < METHOD_SAMPLES; sample++) {
        double start = seconds_now();
        workers_run(threads, (size_t)SWEEPS * PIECES, read_piece, memory);
        best = fmin(best, seconds_now() - start);
    }
    free(memory);
    return (double)SWEEPS * METHOD_BYTES / best;
}
