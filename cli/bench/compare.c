#include "compare.h"

#include "pairing.h"
#include "progress.h"
#include "report.h"

#include <math.h>

static const char *const SIDE_KEYS[] = {"a", "b"};

static void begin(const side sides[2], json_writer *json) {
    if (json) {
        json_begin_object(json, NULL);
        json_put_text(json, "version", pm_version());
    }
    for (size_t i = 0; i < 2; i++) {
        const bench_settings *settings = &sides[i].settings;
        if (json) {
            json_begin_object(json, SIDE_KEYS[i]);
            json_put_text(json, "name", sides[i].spelling);
            json_put_device(json, "device", &settings->device);
            json_put_text(json, "precision", precision_name(settings->precision));
            json_end_object(json);
            continue;
        }
        printf("%c: ", (int)('A' + i));
        print_escaped(stdout, sides[i].spelling);
        printf(", on %s (", settings->device.id);
        print_escaped(stdout, settings->device.name);
        printf("), precision %s\n", precision_name(settings->precision));
    }
    if (json)
        json_begin_array(json, "comparisons");
    else
        printf("\n" CASE_SHAPE_HEADING " %10s %10s %5s  %-22s %-22s\n", "A us", "B us", "pairs",
               "A/B (95% interval)", "A/A control");
}

static void put_result(json_writer *json, const bench_case *item, const pairing_result *result) {
    static const char *const verdicts[] = {"same", "faster", "slower"};
    json_begin_object(json, NULL);
    case_put_shape(json, item, item->n);
    for (size_t i = 0; i < 2; i++) {
        json_begin_object(json, SIDE_KEYS[i]);
        json_put_text(json, "route", result->routes[i]);
        json_put_number(json, "microseconds", result->seconds[i] * 1e6);
        json_end_object(json);
    }
    json_put_count(json, "pairs", result->pairs);
    ratio_put(json, "speedup", result->speedup);
    ratio_put(json, "control", result->control);
    json_put_text(json, "verdict", verdicts[ratio_judge(result->speedup, result->control)]);
    json_end_object(json);
}

static void print_result(const bench_case *item, const pairing_result *result) {
    ratio_verdict outcome = ratio_judge(result->speedup, result->control);
    double median = result->speedup.median;
    case_print_shape(item);
    for (size_t i = 0; i < 2; i++) print_number(10, result->seconds[i] * 1e6);
    printf(" %5zu ", result->pairs);
    ratio_print(result->speedup);
    ratio_print(result->control);
    if (outcome == RATIO_SAME)
        puts(" no difference");
    else
        printf(" %c is %.2f× faster\n", outcome == RATIO_ABOVE ? 'B' : 'A',
               fmax(median, 1 / median));
}

static void conclude(const ratio_summary *speedups, size_t failures, size_t skipped,
                     json_writer *json) {
    if (json) {
        json_end_array(json);
        json_put_number(json, "mean_speedup", ratio_summary_mean(speedups));
        json_put_number(json, "least_speedup", ratio_summary_least(speedups));
        json_put_number(json, "greatest_speedup", ratio_summary_greatest(speedups));
        json_put_count(json, "failures", failures);
        json_put_count(json, "skipped_cases", skipped);
        json_end_object(json);
    } else if (speedups->count > 1) {
        printf("\nB takes %.2f× A's time in the geometric mean of %zu cases, and from %.2f× to "
               "%.2f×.\n",
               1 / ratio_summary_mean(speedups), speedups->count, 1 / speedups->greatest,
               1 / speedups->least);
    }
}

static int compare_cases(side sides[2], const case_list *list, json_writer *json) {
    stock stocks[2] = {{.count = 0}, {.count = 0}};
    size_t failures = 0;
    ratio_summary speedups = {0};
    const bench_case *item = list->cases, *end = item + list->count;
    begin(sides, json);
    for (; item < end && settings_share_time(&sides->settings, 1, (size_t)(end - item)); item++) {
        pm_error error;
        pairing_result result;
        progress_show(item->format.name, (uint64_t)(item - list->cases), list->count);
        pm_status status = pairing_run(sides, item, stocks, &result, &error);
        progress_clear();
        failures += status != PM_OK;
        if (status == PM_OK) ratio_summary_add(&speedups, result.speedup.median);
        if (status != PM_OK)
            case_report(PM_LOG_ERROR, item, NULL, error.message);
        else if (json)
            put_result(json, item, &result);
        else
            print_result(item, &result);
        fflush(stdout);
        for (size_t i = 0; i < 2 && item + 1 < end && !cases_share_weights(item, item + 1); i++)
            stock_release(&stocks[i], &sides[i].settings);
    }
    for (size_t i = 0; i < 2; i++) stock_release(&stocks[i], &sides[i].settings);
    conclude(&speedups, failures, (size_t)(end - item), json);
    return failures ? STATUS_FAILED : STATUS_OK;
}

int compare_run(const shared_options *shared, const bench_settings *usual,
                const char *const spellings[2], const case_list *list) {
    side sides[2] = {{.chunk = 0}, {.chunk = 0}};
    json_writer json = {.stream = stdout};
    int status = side_open(&sides[0], spellings[0], shared, usual);
    if (status == STATUS_OK) status = side_open(&sides[1], spellings[1], shared, usual);
    if (status == STATUS_OK) status = compare_cases(sides, list, shared->json ? &json : NULL);
    side_close(&sides[0]);
    side_close(&sides[1]);
    return status;
}
