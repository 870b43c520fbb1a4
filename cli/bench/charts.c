#include "charts.h"

#include <inttypes.h>
#include <math.h>

typedef struct label {
    char text[256];
} label;

/* The shape's row with the least n above `n`, or NULL. */
static const result_row *next_point(const results *run, const result_row *shape, uint64_t n) {
    const result_row *next = NULL;
    for (const result_row *row = run->rows; row < run->rows + run->count; row++)
        if (row->item.n > n && (!next || row->item.n < next->item.n) &&
            cases_share_shape(&row->item, &shape->item) && results_is_main(run, row))
            next = row;
    return next;
}

static bool leads_shape(const results *run, const result_row *row) {
    return results_is_main(run, row) && next_point(run, row, 0) == row;
}

bool chart_starts_at(const results *run, const result_row *row) {
    if (!leads_shape(run, row)) return false;
    if (next_point(run, row, row->item.n)) return true;
    for (const result_row *other = run->rows; other < run->rows + run->count; other++)
        if (leads_shape(run, other) && next_point(run, other, other->item.n)) return false;
    return true;
}

static label name_shape(const bench_case *item) {
    label name;
    bool plain = item->batch <= 1 && !item->experts;
    snprintf(name.text, sizeof name.text, "%s, m = %" PRIu64 ", k = %" PRIu64 "%s%s%s",
             item->format.name, item->m, item->k,
             plain           ? ""
             : item->experts ? ", experts "
                             : ", batch ",
             plain ? "" : case_batch(item).text, case_outliers_note(item));
    return name;
}

static double time_of(const results *run, const result_row *row, series kind) {
    return kind == SERIES_OURS   ? row->time
           : kind == SERIES_PEER ? row->peer_time
                                 : floor_time(&run->floor, row);
}

static label tip_for(const results *run, const result_row *row, series kind) {
    label tip;
    snprintf(tip.text, sizeof tip.text, "%.120s, n = %" PRIu64 ": %.1f µs by %.64s",
             name_shape(&row->item).text, row->item.n, time_of(run, row, kind),
             kind == SERIES_OURS ? row->route : run->peer);
    return tip;
}

static void add_legend(plot *chart, const results *run) {
    plot_legend(chart, SERIES_OURS, "packmul");
    if (run->peer[0]) plot_legend(chart, SERIES_PEER, run->peer);
    if (run->floor.bytes_per_second > 0) plot_legend(chart, SERIES_FLOOR, "measured floor");
}

/* The floor first, so that the others lie over it. */
static const series BACK_TO_FRONT[] = {SERIES_FLOOR, SERIES_PEER, SERIES_OURS};

void chart_times(FILE *stream, const results *run, const result_row *first, int top) {
    plot chart = {.stream = stream, .x_counts = true};
    label title = name_shape(&first->item);
    for (const result_row *row = first; row; row = next_point(run, first, row->item.n)) {
        axis_include(&chart.x, (double)row->item.n);
        for (series kind = SERIES_OURS; kind <= SERIES_FLOOR; kind++)
            axis_include(&chart.y, time_of(run, row, kind));
    }
    label x_name;
    snprintf(x_name.text, sizeof x_name.text, "tokens (n) on %.60s", run->device);
    plot_begin(&chart, top, title.text, x_name.text, "µs for one product (lower is better)");
    add_legend(&chart, run);
    for (size_t i = 0; i < sizeof BACK_TO_FRONT / sizeof *BACK_TO_FRONT; i++) {
        series kind = BACK_TO_FRONT[i];
        for (const result_row *row = first; row; row = next_point(run, first, row->item.n))
            plot_line_to(&chart, (double)row->item.n, time_of(run, row, kind));
        plot_end_line(&chart, kind);
        for (const result_row *row = first; row && kind != SERIES_FLOOR;
             row = next_point(run, first, row->item.n))
            plot_mark(&chart, kind, (double)row->item.n, time_of(run, row, kind),
                      tip_for(run, row, kind).text);
    }
    plot_end(&chart);
}

static double intensity(const result_row *row) { return row->operations / row->weight_bytes; }

static double teraflops(const results *run, const result_row *row, series kind) {
    return row->operations / time_of(run, row, kind) / 1e6;
}

static double roof(const device_floor *floor, double operations_per_byte) {
    return fmin(floor->operations_per_second, floor->bytes_per_second * operations_per_byte) / 1e12;
}

static void draw_roof(plot *chart, const device_floor *floor) {
    if (!(floor->bytes_per_second > 0)) return;
    double start = fmax(chart->x.least, chart->y.least * 1e12 / floor->bytes_per_second);
    double corners[] = {start, fmax(start, floor->operations_per_second / floor->bytes_per_second),
                        chart->x.most};
    for (size_t i = 0; i < 3; i++) plot_line_to(chart, corners[i], roof(floor, corners[i]));
    plot_end_line(chart, SERIES_FLOOR);
}

void chart_roofline(FILE *stream, const results *run) {
    plot chart = {.stream = stream};
    const device_floor *floor = &run->floor;
    if (floor->bytes_per_second > 0)
        axis_include(&chart.x, floor->operations_per_second / floor->bytes_per_second);
    axis_include(&chart.y, floor->operations_per_second / 1e12);
    for (const result_row *row = run->rows; row < run->rows + run->count; row++) {
        if (!results_is_main(run, row)) continue;
        axis_include(&chart.x, intensity(row));
        for (series kind = SERIES_OURS; kind <= SERIES_PEER; kind++)
            axis_include(&chart.y, teraflops(run, row, kind));
    }
    if (!(chart.x.least > 0 && chart.y.least > 0)) return;
    plot_begin(&chart, 0, "Roofline", "operations for each byte of weights",
               "TFLOPS (higher is better)");
    add_legend(&chart, run);
    draw_roof(&chart, floor);
    for (size_t i = 1; i < sizeof BACK_TO_FRONT / sizeof *BACK_TO_FRONT; i++) {
        series kind = BACK_TO_FRONT[i];
        for (const result_row *row = run->rows; row < run->rows + run->count; row++)
            if (results_is_main(run, row))
                plot_mark(&chart, kind, intensity(row), teraflops(run, row, kind),
                          tip_for(run, row, kind).text);
    }
    plot_end(&chart);
}
