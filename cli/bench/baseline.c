#include "baseline.h"

#include "report.h"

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
    double ratio = row->time / before->time;
    case_print_shape(&row->item);
    print_number(10, before->time);
    print_number(10, row->time);
    if (kind == SAME)
        printf("  no difference\n");
    else
        printf("  %.2f× %s\n", fmax(ratio, 1 / ratio),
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
    size_t matched = 0, unmatched = 0, regressions = 0;
    double logarithms = 0;
    begin(old, run, tolerance, json);
    for (const result_row *row = run->rows; row < run->rows + run->count; row++) {
        const result_row *before = row->time > 0 ? counterpart(old, run, row) : NULL;
        unmatched += !before;
        if (!before) continue;
        change kind = is_slower(row, before, tolerance)   ? SLOWER
                      : is_slower(before, row, tolerance) ? FASTER
                                                          : SAME;
        matched++;
        regressions += kind == SLOWER;
        logarithms += log(before->time / row->time);
        if (json)
            put_change(json, before, row, kind);
        else
            print_change(before, row, kind);
    }
    double mean = matched ? exp(logarithms / (double)matched) : NAN;
    if (json) {
        json_end_array(json);
        json_put_number(json, "mean_speedup", mean);
        json_put_count(json, "regressions", regressions);
        json_put_count(json, "unmatched", unmatched);
        json_end_object(json);
    } else if (matched) {
        printf("\nGeometric mean of the old time over the new: %.2f× in %zu of %zu rows.\n", mean,
               matched, matched + unmatched);
    }
    fflush(stdout);
    if (!matched) return FAIL("the baseline has a time for none of these cases");
    return regressions ? FAIL("%zu of %zu rows regressed", regressions, matched) : STATUS_OK;
}
