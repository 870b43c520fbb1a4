/* The time of a pass through a model. */
#include "base/report.h"
#include "results.h"

#include <inttypes.h>
#include <stdlib.h>

static double total_time(const result_row *row) { return row->time * (double)row->item.uses; }

static int longest_first(const void *a, const void *b) {
    double left = total_time(a), right = total_time(b);
    return (left < right) - (left > right);
}

/* A head that was timed for one token alone serves every pass. */
static bool takes_part(const results *run, const result_row *row, uint64_t n) {
    if (!results_is_main(run, row)) return false;
    if (row->item.n == n) return true;
    bool alone = row->item.is_head && row->item.n == 1;
    for (const result_row *other = run->rows; other < run->rows + run->count; other++)
        alone = alone && !(other->item.n == n && other->item.tensor == row->item.tensor);
    return alone;
}

static void put_pass(json_writer *json, uint64_t n, const results *pass, double total) {
    json_begin_object(json, NULL);
    json_put_count(json, "tokens", n);
    json_put_number(json, "microseconds", total);
    json_begin_array(json, "shapes");
    for (const result_row *row = pass->rows; row < pass->rows + pass->count; row++) {
        json_begin_object(json, NULL);
        case_put_shape(json, &row->item, row->item.n);
        json_put_count(json, "count", row->item.uses);
        json_put_number(json, "microseconds", row->time);
        json_put_number(json, "share", total_time(row) / total);
        json_put_text(json, "route", row->route);
        json_end_object(json);
    }
    json_end_array(json);
    json_end_object(json);
}

static void print_pass(uint64_t n, const results *pass, double total) {
    printf("\nThe model's products for %" PRIu64
           " token%s: %.3f ms, or %.1f tokens/s with no other work\n",
           n, n == 1 ? "" : "s", total / 1e3, (double)n / total * 1e6);
    printf(CASE_SHAPE_HEADING " %7s %10s %10s %6s  route\n", "count", "us", "total ms", "share");
    for (const result_row *row = pass->rows; row < pass->rows + pass->count; row++) {
        case_print_shape(&row->item);
        printf(" %7" PRIu64, row->item.uses);
        print_number(10, row->time);
        printf(" %10.3f %5.1f%%  %s\n", total_time(row) / 1e3, 100 * total_time(row) / total,
               row->route);
    }
}

static void report_pass(const results *run, uint64_t n, json_writer *json) {
    results pass = {0};
    double total = 0;
    for (const result_row *row = run->rows; row < run->rows + run->count; row++)
        if (takes_part(run, row, n) && results_add(&pass, row) == STATUS_OK)
            total += total_time(row);
    if (!pass.count) return;
    qsort(pass.rows, pass.count, sizeof *pass.rows, longest_first);
    if (json)
        put_pass(json, n, &pass, total);
    else
        print_pass(n, &pass, total);
    free(pass.rows);
}

/* A sum that lacks a case would flatter the model. */
static bool is_whole(const results *run, uint64_t n) {
    for (const result_row *row = run->rows; row < run->rows + run->count; row++)
        if (row->item.n == n && !(row->time > 0) && (row->chosen || !row->route[0])) return false;
    return true;
}

void model_report(const results *run, json_writer *json) {
    if (json) json_begin_array(json, "passes");
    for (const result_row *row = run->rows; row < run->rows + run->count; row++) {
        const result_row *first = run->rows;
        while (first->item.n != row->item.n) first++;
        if (first == row && is_whole(run, row->item.n)) report_pass(run, row->item.n, json);
    }
    if (json) json_end_array(json);
}
