/* --startup: what comes before a product's first result. */
#include "arena.h"
#include "base/report.h"
#include "modes.h"

#include <math.h>

/* Seconds, but for the rate. */
typedef struct startup_times {
    double packing, product; /* the first of each */
    double bytes_per_second; /* of source, in the median packing */
    const char *route;
} startup_times;

/* Choosing the route, its self-check, compiling and running. */
static pm_status time_first_product(arena *field, startup_times *times, pm_error *error) {
    entrant runner = entrant_make(field->on);
    double start = seconds_now();
    arena_record(field, &runner);
    times->product = seconds_now() - start;
    arena_verify(field, &runner);
    pm_recording_release(runner.timer.recording);
    PASS_ON(pm_timer_status(&(pm_timer *){&runner.timer}, 1, error));
    times->product += runner.timer.wall[0];
    times->route = runner.route.name;
    return PM_OK;
}

/* The copies are all kept, so that each gets new memory, as a model's weights do. */
static pm_status time_packing(arena *field, startup_times *times, pm_error *error) {
    double samples[METHOD_SAMPLES] = {times->packing};
    double end = seconds_now() + session_row_seconds(field->on, 1);
    size_t count = 1;
    for (; count < smaller(METHOD_SAMPLES, field->usage.wanted_copies) && seconds_now() < end;
         count++) {
        PASS_ON(arena_grow(field, count + 1, error));
        samples[count] = field->packing_seconds;
    }
    times->bytes_per_second =
        (double)matrices_bytes(&field->weights->host) / pm_quartiles_of(samples, count).median;
    return PM_OK;
}

static pm_status time_case(session *on, startup_times *times, pm_error *error) {
    arena field;
    pm_status status = arena_open(&field, on, on->context, on->item, error);
    *times = (startup_times){.packing = field.packing_seconds, .bytes_per_second = NAN};
    if (status == PM_OK) status = time_first_product(&field, times, error);
    if (status == PM_OK && !field.data.task.unpacked) status = time_packing(&field, times, error);
    arena_close(&field);
    session_drop_stocks(on, 0);
    return status;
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
}

int startup_run(session *on) {
    double first_result = NAN;
    session_begin_report(on);
    if (on->json) {
        json_put_number(on->json, "opening_seconds", on->opening_seconds);
        json_begin_array(on->json, "startups");
    } else {
        printf("\nOpening the device: %.1f ms\n\n" CASE_SHAPE_HEADING " %10s %10s %10s  route\n",
               on->opening_seconds * 1e3, "packing ms", "MB/s", "product ms");
    }
    for (startup_times times; session_next(on);) {
        if (!session_passed(on, time_case(on, &times, &on->error))) continue;
        report_case(on->item, &times, on->json);
        if (on->done == 0) first_result = on->opening_seconds + times.packing + times.product;
    }
    if (on->json) {
        json_end_array(on->json);
        json_put_number(on->json, "first_result_seconds", first_result);
    } else if (!isnan(first_result)) {
        printf(
            "\nThe first result took %.3f s: opening, and the first row's packing and product.\n",
            first_result);
    }
    return session_end_report(on);
}
