/* A run's charts, and the page or the picture that shows them. */
#include "base/output.h"
#include "base/report.h"
#include "plot.h"
#include "results.h"

#include <inttypes.h>
#include <math.h>
#include <sys/stat.h>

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

/* Whether a plot of time against n starts with this row: it is its shape's first, and the shape has
 * several n, or no shape has. */
static bool chart_starts_at(const results *run, const result_row *row) {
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

static void chart_times(FILE *stream, const results *run, const result_row *first, int top) {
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

/* For a run with at least one time. */
static void chart_roofline(FILE *stream, const results *run) {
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

static const char STYLE[] =
    "body{font:15px/1.45 system-ui,sans-serif;color:#222;background:#fff;max-width:1160px;"
    "margin:2em auto;padding:0 1em}h1{font-size:1.5em}h2{font-size:1.15em;margin-top:1.8em}"
    "svg{max-width:100%;height:auto}div{overflow-x:auto}"
    "table{border-collapse:collapse;font-variant-numeric:tabular-nums;white-space:nowrap}"
    "th,td{padding:.2em .7em;text-align:right;border-bottom:1px solid #e4e4e4}"
    "th:nth-child(-n+2),td:nth-child(-n+2),th:last-child,td:last-child{text-align:left}";

static void begin_svg(FILE *stream, size_t plots) {
    size_t height = plots * PLOT_HEIGHT;
    fprintf(stream,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%zu\" viewBox=\"0 0 "
            "%d %zu\">\n",
            PLOT_WIDTH, height, PLOT_WIDTH, height);
}

static size_t count_charts(const results *run) {
    size_t count = 0;
    for (size_t i = 0; i < run->count; i++) count += chart_starts_at(run, &run->rows[i]);
    return count;
}

static void write_picture(FILE *stream, const results *run) {
    int top = 0;
    begin_svg(stream, count_charts(run));
    for (const result_row *row = run->rows; row < run->rows + run->count; row++) {
        if (!chart_starts_at(run, row)) continue;
        chart_times(stream, run, row, top);
        top += PLOT_HEIGHT;
    }
    fputs("</svg>\n", stream);
}

static void write_around(FILE *stream, const char *before, const char *text, const char *after) {
    fputs(before, stream);
    write_markup(stream, text);
    fputs(after, stream);
}

static void write_cell(FILE *stream, double value, const char *suffix) {
    int decimals = value < 0.1 ? 4 : value < 1 ? 3 : value < 10 ? 2 : value < 1000 ? 1 : 0;
    if (value > 0)
        fprintf(stream, "<td>%.*f%s", decimals, value, suffix);
    else
        fputs("<td>–", stream);
}

static void write_row(FILE *stream, const results *run, const result_row *row) {
    const bench_case *item = &row->item;
    write_around(stream, "<tr><td>", item->class_name, "");
    write_around(stream, "<td>", item->format.name, case_outliers_note(item));
    fprintf(stream, "<td>%" PRIu64 "<td>%" PRIu64 "<td>%" PRIu64 "<td>%s", item->m, item->n,
            item->k, case_batch(item).text);
    write_cell(stream, row->time, row->cut ? "~" : "");
    write_cell(stream, floor_time(&run->floor, row), "");
    write_cell(stream, row->weight_bytes / row->time / 1e3, "");
    write_cell(stream, row->operations / row->time / 1e6, "");
    if (run->peer[0]) {
        write_cell(stream, row->peer_time, "");
        write_cell(stream, row->peer_time / row->time, "×");
    }
    write_around(stream, "<td>", row->route, "\n");
}

static void write_table(FILE *stream, const results *run) {
    bool any_cut = false;
    fputs("<h2>All results</h2>\n<div><table>\n<tr><th>class<th>type<th>m<th>n<th>k<th>batch<th>µs"
          "<th>floor µs<th>GB/s<th>TFLOPS",
          stream);
    if (run->peer[0]) write_around(stream, "<th>", run->peer, " µs<th>speed-up");
    fputs("<th>route\n", stream);
    for (const result_row *row = run->rows; row < run->rows + run->count; row++) {
        write_row(stream, run, row);
        any_cut = any_cut || row->cut;
    }
    fputs("</table></div>\n", stream);
    if (any_cut) fputs("<p>~ Timed with fewer products, copies or samples than usual.\n", stream);
}

static void write_introduction(FILE *stream, const results *run) {
    write_around(stream, "<h1>packmul on ", run->device, "</h1>\n");
    write_around(stream, "<p>packmul ", run->version, ", ");
    write_around(stream, "driver ", run->driver, ", ");
    write_around(stream, "precision ", run->precision,
                 run->batch_invariant ? ", batch-invariant.\n" : ".\n");
    fputs("y[n][m] = x[n][k] · W[m][k]<sup>T</sup> on cold weights, each output verified.\n",
          stream);
    if (run->floor.bytes_per_second > 0)
        fprintf(
            stream,
            "<p>The floor is %.3g µs a product, plus the weights at %.4g GB/s or the arithmetic at "
            "%.3g TFLOPS, whichever takes longer: the best that this device reached in this run.\n",
            run->floor.launch, run->floor.bytes_per_second / 1e9,
            run->floor.operations_per_second / 1e12);
}

static void write_page(FILE *stream, const results *run) {
    fputs("<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n"
          "<meta name=\"viewport\" content=\"width=device-width,initial-scale=1\">\n",
          stream);
    write_around(stream, "<title>packmul on ", run->device, "</title>\n");
    fprintf(stream, "<style>%s</style>\n", STYLE);
    write_introduction(stream, run);
    fputs("<h2>Plots</h2>\n", stream);
    for (const result_row *row = run->rows; row < run->rows + run->count; row++) {
        if (!chart_starts_at(run, row)) continue;
        begin_svg(stream, 1);
        chart_times(stream, run, row, 0);
        fputs("</svg>\n", stream);
    }
    begin_svg(stream, 1);
    chart_roofline(stream, run);
    fputs("</svg>\n", stream);
    write_table(stream, run);
    fputs("</html>\n", stream);
}

static int write_file(const results *run, const char *path,
                      void (*write)(FILE *, const results *)) {
    if (!count_charts(run)) return FAIL("there is no time to plot in '%s'", path);
    output_file output;
    int status = output_open(path, &output);
    if (status == STATUS_OK) write(output.stream, run);
    if (status == STATUS_OK)
        status = ferror(output.stream) ? FAIL("cannot write '%s'", path) : output_commit(&output);
    output_close(&output);
    return status;
}

int page_check_path(const char *path) {
    if (output_is_stdout(path))
        return FAIL_USAGE("bench", "'%s' is standard output, where the report goes: name a file",
                          path);
    /* To open a pipe and close it again would end it. */
    struct stat file;
    if (stat(path, &file) == 0 && !S_ISREG(file.st_mode) && !S_ISDIR(file.st_mode))
        return STATUS_OK;
    output_file output;
    int status = output_open(path, &output);
    output_close(&output);
    return status;
}

int page_write_html(const results *run, const char *path) {
    return write_file(run, path, write_page);
}

int page_write_svg(const results *run, const char *path) {
    return write_file(run, path, write_picture);
}
