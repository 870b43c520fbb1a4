#include "floor.h"

#include "contest.h"
#include "progress.h"
#include "report.h"

#include <math.h>
#include <stdlib.h>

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
static result_row time_probe(const bench_settings *settings, const probe *shape) {
    result_row row = {.item = {.format = PM_INIT(pm_format_info),
                               .m = shape->m,
                               .n = shape->n,
                               .k = shape->k,
                               .batch = 1},
                      .time = NAN};
    stock weights = {0};
    standings result = {0};
    pm_error error = {.message = "its output is wrong"};
    if (pm_format_describe(shape->format, &row.item.format, &error) == PM_OK &&
        contest_run(settings, &row.item, &weights, &result, &error) == PM_OK && result.routes)
        row.time = entrant_seconds(result.entrants) * 1e6;
    if (isnan(row.time)) report(PM_LOG_WARNING, "cannot measure the floor: %s", error.message);
    row.weight_bytes = result.usage.weight_bytes;
    row.operations = result.usage.operations;
    free(result.entrants);
    stock_release(&weights, settings);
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

void floor_measure(const bench_settings *settings, results *run) {
    const probe *probes = is_real_gpu(settings)                    ? GPU_PROBES
                          : settings->device.kind == PM_DEVICE_CPU ? CPU_PROBES
                                                                   : SOFTWARE_PROBES;
    bench_settings plain = *settings;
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
    floor->bytes_per_second = fmax(settings->read_bandwidth, 0);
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
