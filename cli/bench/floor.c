/* The device's floor: the least time of a product, and the best rates that products reach on it. */
#include "arena.h"
#include "base/report.h"
#include "base/workers.h"
#include "contest.h"
#include "results.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* Pieces are huge pages, as the library's weights are. Several sweeps hide the threads' start. */
enum { PIECE = 2 << 20, PIECES = PM_TIMER_COLD_BYTES / PIECE, SWEEPS = 2, LINE = 64, AHEAD = 512 };

/* Memory delivers several streams faster than one. They are not a power of two apart, or they would
 * meet in the same sets of the caches. */
enum { STREAMS = 4, STREAM = PIECE / STREAMS - 17 * LINE };

typedef struct reading {
    const char *memory;
    bool fetches; /* some processors do better with their own prefetching alone */
} reading;

static void read_piece(void *argument, size_t index) {
    const reading pass = *(const reading *)argument;
    const char *piece = pass.memory + index % PIECES * PIECE;
    for (const char *at = piece; at < piece + STREAM; at += LINE) {
        for (size_t i = 0; i < STREAMS; i++) {
            if (pass.fetches) __builtin_prefetch(at + i * STREAM + AHEAD);
            (void)*(const volatile char *)(at + i * STREAM);
        }
    }
}

double measure_read_bandwidth(void) {
    char *memory = aligned_alloc(PIECE, PM_TIMER_COLD_BYTES);
    if (!memory) return NAN;
#ifdef MADV_HUGEPAGE
    madvise(memory, PM_TIMER_COLD_BYTES, MADV_HUGEPAGE);
#endif
    memset(memory, 1, PM_TIMER_COLD_BYTES);
    double best = INFINITY;
    for (int sample = 0; sample < METHOD_SAMPLES; sample++) {
        double start = seconds_now();
        workers_run((size_t)SWEEPS * PIECES, read_piece, &(reading){memory, sample % 2});
        best = fmin(best, seconds_now() - start);
    }
    free(memory);
    return (double)SWEEPS * PIECES * STREAMS * STREAM / best;
}

typedef struct probe {
    const char *format;
    uint64_t m, n, k;
} probe;

enum { LAUNCH, READING, ARITHMETIC, PROBES };

static const probe GPU_PROBES[PROBES] = {
    {"f32", 1, 1, 32}, {"f16", 8192, 1, 8192}, {"q8_0", 4096, 2048, 4096}};
static const probe CPU_PROBES[PROBES] = {
    {"f32", 1, 1, 32}, {"f16", 2048, 1, 4096}, {"q8_0", 1024, 256, 1024}};
static const probe SOFTWARE_PROBES[PROBES] = {
    {"f32", 1, 1, 32}, {"f16", 256, 1, 1024}, {"q8_0", 256, 64, 256}};

/* Its time is NaN after a failure. */
static result_row time_probe(session *on, const probe *shape) {
    result_row row = {.item = {.format = PM_INIT(pm_format_info),
                               .m = shape->m,
                               .n = shape->n,
                               .k = shape->k,
                               .batch = 1},
                      .time = NAN};
    standings result = {0};
    pm_error error = {.message = "its output is wrong"};
    if (pm_format_describe(shape->format, &row.item.format, &error) == PM_OK &&
        contest_run(on, &row.item, &result, &error) == PM_OK && result.routes)
        row.time = entrant_times(result.entrants).median * 1e6;
    if (isnan(row.time)) report(PM_LOG_WARNING, "cannot measure the floor: %s", error.message);
    row.weight_bytes = result.usage.weight_bytes;
    row.operations = result.usage.operations;
    free(result.entrants);
    session_drop_stocks(on, 0);
    return row;
}

/* Every product keeps a tenth of its time for its work, or noise would give absurd rates. */
static void lower_launch(device_floor *floor, double time) {
    if (time > 0) floor->launch = fmin(floor->launch, time * 0.9);
}

static void raise_rates(device_floor *floor, const result_row *row, double time) {
    double seconds = (time - floor->launch) * 1e-6;
    floor->bytes_per_second = fmax(floor->bytes_per_second, row->weight_bytes / seconds);
    floor->operations_per_second = fmax(floor->operations_per_second, row->operations / seconds);
}

void floor_measure(session *on, results *run) {
    const probe *probes = is_real_gpu(on)                    ? GPU_PROBES
                          : on->device.kind == PM_DEVICE_CPU ? CPU_PROBES
                                                             : SOFTWARE_PROBES;
    session plain = *on;
    session_set_times(&plain, on->seconds, on->warmup, 0);
    plain.ggml = NULL;
    plain.routes = NULL;
    plain.flags = 0;
    result_row rows[PROBES];
    for (size_t i = 0; i < PROBES; i++) {
        progress_show("the floor", i, PROBES);
        rows[i] = time_probe(&plain, &probes[i]);
        progress_clear();
        if (isnan(rows[i].time)) return;
    }
    device_floor *floor = &run->floor;
    floor->launch = rows[LAUNCH].time;
    floor->bytes_per_second = fmax(on->read_bandwidth, 0);
    for (size_t i = READING; i < PROBES; i++) lower_launch(floor, rows[i].time);
    for (size_t i = 0; i < run->count; i++)
        lower_launch(floor, fmin(run->rows[i].time, run->rows[i].peer_time));
    for (size_t i = READING; i < PROBES; i++) raise_rates(floor, &rows[i], rows[i].time);
    for (size_t i = 0; i < run->count; i++)
        raise_rates(floor, &run->rows[i], fmin(run->rows[i].time, run->rows[i].peer_time));
}

void floor_report(const device_floor *floor, json_writer *json) {
    bool measured = floor->bytes_per_second > 0;
    if (json && !measured) json_put_null(json, "floor");
    if (!measured) return;
    if (!json) {
        printf("\nThe floor: %.3g us a product, plus the weights at %.4g GB/s or the arithmetic at "
               "%.3g TFLOPS.\n",
               floor->launch, floor->bytes_per_second / 1e9, floor->operations_per_second / 1e12);
        return;
    }
    json_begin_object(json, "floor");
    json_put_number(json, "launch_microseconds", floor->launch);
    json_put_number(json, "gigabytes_per_second", floor->bytes_per_second / 1e9);
    json_put_number(json, "teraflops", floor->operations_per_second / 1e12);
    json_end_object(json);
}
