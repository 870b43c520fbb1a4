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
enum { PIECE = 2 << 20, PIECES = METHOD_BYTES / PIECE, SWEEPS = 2, LINE = 64, AHEAD = 512 };

/* Memory delivers several streams faster than one. They are not a power of two apart, or they would
 * meet in the same sets of the caches. */
enum { STREAMS = 4, STREAM = PIECE / STREAMS - 17 * LINE };

typedef struct reading {
    const char *memory;
    bool fetches; /* some processors do better with their own prefetching alone */
} reading;

static void read_piece(void *argument, size_t index) {
    const reading way = *(const reading *)argument;
    const char *piece = way.memory + index % PIECES * PIECE;
    for (const char *at = piece; at < piece + STREAM; at += LINE) {
        for (size_t i = 0; i < STREAMS; i++) {
            if (way.fetches) __builtin_prefetch(at + i * STREAM + AHEAD);
            (void)*(const volatile char *)(at + i * STREAM);
        }
    }
}

double measure_read_bandwidth(void) {
    char *memory = aligned_alloc(PIECE, METHOD_BYTES);
    if (!memory) return NAN;
#ifdef MADV_HUGEPAGE
    madvise(memory, METHOD_BYTES, MADV_HUGEPAGE);
#endif
    memset(memory, 1, METHOD_BYTES);
    double best = INFINITY;
    for (int sample = 0; sample < METHOD_SAMPLES; sample++) {
        double start = seconds_now();
        workers_run((size_t)SWEEPS * PIECES, read_piece, &(reading){memory, sample % 2});
        best = fmin(best, seconds_now() - start);
    }
    free(memory);
    return (double)SWEEPS * PIECES * STREAMS * STREAM / best;
}
