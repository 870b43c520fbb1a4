#include "startup.h"

#include "problem/basics.h"
#include "progress.h"
#include "side.h"

#include <math.h>

/* Seconds, but for the rate. */
typedef struct startup_times {
    double packing, product; /* the first of each */
    double bytes_per_second; /* of source, in the median packing */
    const char *route;
} startup_times;

/* Choosing the route, its self-check, compiling and running. */
static pm_status time_first_product(arena *field, startup_times *times, pm_error *error) {
    entrant runner = {.run = arena_submit, .products = 1};
    PASS_ON(arena_expect(field, error));
    double start = seconds_now();
    pm_status status = side_record(&(side){.settings = *field->settings}, field, &runner, error);
    times->product = seconds_now() - start;
    if (status == PM_OK) arena_verify(field, &runner);
    pm_recording_release(runner.state);
    PASS_ON(status);
    if (!verdict_passed(&runner.outcome))
        return REFUSE(error, PM_ERROR_DRIVER, "%s", runner.outcome.fault);
    times->product += runner.wall[0];
    times->route = runner.route.name;
    return PM_OK;
}

/* The copies are all kept, so that each gets new memory, as a model's weights do. */
static pm_status time_packing(arena *field, startup_times *times, pm_error *error) {
    double samples[METHOD_SAMPLES] = {times->packing};
    double end = seconds_now() + settings_row_seconds(field->settings, 1);
    size_t count = 1;
    for (; count < smaller(METHOD_SAMPLES, field->usage.wanted_copies) && seconds_now() < end;
         count++) {
        PASS_ON(arena_grow(field, count + 1, error));
        samples[count] = field->packing_seconds;
    }
    times->bytes_per_second =
        (double)matrices_bytes(&field->weights->host) / sorted_median(samples, count);
    return PM_OK;
}

static pm_status time_case(const bench_settings *settings, const bench_case *item,
                           startup_times *times, pm_error *error) {
    stock weights = {0};
    arena field;
    pm_status status = arena_open(&field, settings, item, &weights, error);
    *times = (startup_times){.packing = field.packing_seconds, .bytes_per_second = NAN};
    if (status == PM_OK) status = time_first_product(&field, times, error);
    if (status == PM_OK && !field.data.task.unpacked) status = time_packing(&field, times, error);
    arena_close(&field);
    stock_release(&weights, settings);
    return status;
}

static void begin(const bench_settings *settings, json_writer *json) {
    if (json) {
        settings_begin_json(settings, json);
        json_put_number(json, "opening_seconds", settings->opening_seconds);
        json_begin_array(json, "startups");
        return;
    }
    settings_print(settings);
    printf("\nOpening the device: %.1f ms\n\n" CASE_SHAPE_HEADING " %10s %10s %10s  route\n",
           settings->opening_seconds * 1e3, "packing ms", "MB/s", "product ms");
}

static void report_case(const bench_case *item, const startup_times *times, json_writer *json) {
    if (json) {
        json_begin_object(json, NULL);
        case_put_shape(json, item, item->n);
        json_put_text(json, "route", times->route);
        json_put_number(json, "packing_seconds", times->packing);
        json_put_number(json, "packing_megabytes_per_second", times->bytes_per_second / 1e6);
        json_put_number(json, "first_product_seconds", times->product);
        json_end_object(json);
        return;
    }
    case_print_shape(item);
    print_number(10, times->packing * 1e3);
    print_number(10, times->bytes_per_second / 1e6);
    print_number(10, times->product * 1e3);
    printf("  %s\n", times->route);
    fflush(stdout);
}

int startup_run(bench_settings *settings, const case_list *list, json_writer *json) {
    size_t done = 0, failures = 0;
    double first_result = NAN;
    begin(settings, json);
    for (; done < list->count && settings_share_time(settings, 1, list->count - done); done++) {
        pm_error error;
        startup_times times;
        if (time_case(settings, &list->cases[done], &times, &error) != PM_OK) {
            failures++;
            case_report(PM_LOG_ERROR, &list->cases[done], NULL, error.message);
            continue;
        }
        report_case(&list->cases[done], &times, json);
        if (done == 0) first_result = settings->opening_seconds + times.packing + times.product;
    }
    if (json) {
        json_end_array(json);
        json_put_number(json, "first_result_seconds", first_result);
        json_put_count(json, "failures", failures);
        json_put_count(json, "skipped_cases", list->count - done);
        json_end_object(json);
    } else if (!isnan(first_result)) {
        printf(
            "\nThe first result took %.3f s: opening, and the first row's packing and product.\n",
            first_result);
    }
    return failures ? STATUS_FAILED : STATUS_OK;
}
