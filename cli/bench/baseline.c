/* Sets a run against an earlier one. */
#include "base/report.h"
#include "ratio.h"
#include "results.h"

#include <math.h>
#include <string.h>

typedef enum change { SAME, FASTER, SLOWER } change;

static const char *const CHANGE_NAMES[] = {"same", "faster", "slower"};

/* A case's main row is set against its main row, whatever their routes. Others go by route. */
static const result_row *counterpart(const results *old, const results *run,
                                     const result_row *row) {
    bool is_main = results_is_main(run, row);
    for (const result_row *other = old->rows; other < old->rows + old->count; other++) {
        if (other->item.n != row->item.n || !cases_share_shape(&other->item, &row->item)) continue;
        if (is_main ? results_is_main(old, other)
                    : other->time > 0 && !strcmp(other->route, row->route))
            return other;
    }
    return NULL;
}

/* fmin() and fmax() pass over quartiles that are unknown. */
static bool is_slower(const result_row *row, const result_row *than, double tolerance) {
    return row->time > than->time * (1 + tolerance / 100) &&
           fmin(row->low, row->time) > fmax(than->high, than->time);
}

static void put_change(json_writer *json, const result_row *before, const result_row *row,
                       change kind) {
    json_begin_object(json, NULL);
    case_put_shape(json, &row->item, row->item.n);
    json_put_text(json, "route", row->route);
    json_put_text(json, "old_route", before->route);
    json_put_number(json, "microseconds", row->time);
    json_put_number(json, "old_microseconds", before->time);
    json_put_number(json, "speedup", before->time / row->time);
    json_put_text(json, "verdict", CHANGE_NAMES[kind]);
    json_end_object(json);
}

static void print_change(const result_row *before, const result_row *row, change kind) {
    double slowdown = row->time / before->time;
    case_print_shape(&row->item);
    print_number(10, before->time);
    print_number(10, row->time);
    if (kind == SAME)
        printf("  no difference\n");
    else
        printf("  %.2f× %s\n", fmax(slowdown, 1 / slowdown),
               kind == FASTER ? "faster" : "slower: a regression");
}

static void begin(const results *old, const results *run, double tolerance, json_writer *json) {
    if (strcmp(old->device, run->device) != 0 || strcmp(old->precision, run->precision) != 0 ||
        old->batch_invariant != run->batch_invariant)
        report(PM_LOG_WARNING, "the baseline is of another device or setting: %s, precision %s%s",
               old->device, old->precision, old->batch_invariant ? ", batch-invariant" : "");
    if (!json) {
        printf("\nAgainst the baseline:\n" CASE_SHAPE_HEADING " %10s %10s\n", "old us", "us");
        return;
    }
    json_begin_object(json, "baseline");
    json_put_text(json, "version", old->version);
    json_put_number(json, "tolerance_percent", tolerance);
    json_begin_array(json, "results");
}

int baseline_report(const results *old, const results *run, double tolerance, json_writer *json) {
    ratio_summary speedups = NO_RATIOS;
    size_t unmatched = 0, regressions = 0;
    begin(old, run, tolerance, json);
    for (const result_row *row = run->rows; row < run->rows + run->count; row++) {
        const result_row *before = row->time > 0 ? counterpart(old, run, row) : NULL;
        unmatched += !before;
        if (!before) continue;
        change kind = is_slower(row, before, tolerance)   ? SLOWER
                      : is_slower(before, row, tolerance) ? FASTER
                                                          : SAME;
        regressions += kind == SLOWER;
        ratio_summary_add(&speedups, before->time / row->time);
        if (json)
            put_change(json, before, row, kind);
        else
            print_change(before, row, kind);
    }
    size_t matched = speedups.count;
    if (json) {
        json_end_array(json);
        json_put_number(json, "mean_speedup", speedups.mean);
        json_put_count(json, "regressions", regressions);
        json_put_count(json, "unmatched", unmatched);
        json_end_object(json);
    } else if (matched) {
        printf("\nGeometric mean of the old time over the new: %.2f× in %zu of %zu rows.\n",
               speedups.mean, matched, matched + unmatched);
    }
    fflush(stdout);
    if (!matched) return FAIL("the baseline has a time for none of these cases");
    return regressions ? FAIL("%zu of %zu rows regressed", regressions, matched) : STATUS_OK;
}
