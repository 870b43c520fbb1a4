#include "table.h"

#include "problem/basics.h"
#include "progress.h"
#include "shared.h"
#include "text.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

typedef struct row {
    const bench_case *item;
    const standings *result;
    const entrant *ours;
    double seconds;
    double ratio; /* the peer's time over ours */
    bool cut;
} row;

static bool is_cut(const table *self, const standings *result, const entrant *each) {
    return each && verdict_passed(&each->outcome) &&
           (each->products < METHOD_PRODUCTS || each->samples < METHOD_SAMPLES ||
            result->usage.copies < result->usage.wanted_copies ||
            settings_warmup(self->settings) < METHOD_WARMUP);
}

static void begin_json(table *self) {
    const bench_settings *settings = self->settings;
    const ggml_library *ggml = settings->ggml;
    json_writer *json = &self->json;
    settings_begin_json(settings, json);
    json_put_number(json, "budget_seconds", settings->seconds);
    json_put_number(json, "warmup_seconds", settings->warmup);
    json_put_number(json, "read_gigabytes_per_second", settings->read_bandwidth / 1e9);
    if (ggml) {
        json_begin_object(json, "peer");
        json_put_text(json, "name", "ggml");
        json_put_text(json, "version", ggml->api.version());
        json_put_text(json, "library", ggml->path);
        json_put_text(json, "device", ggml->api.backend_dev_name(ggml->device));
        json_put_list(json, "features", ggml->features);
        json_put_list(json, "lacks", ggml->lacks);
        json_end_object(json);
    } else {
        json_put_null(json, "peer");
    }
    json_begin_array(json, "results");
}

static void begin_text(const table *self) {
    const bench_settings *settings = self->settings;
    const ggml_library *ggml = settings->ggml;
    settings_print(settings);
    if (ggml)
        printf(", against ggml %s on %s", ggml->api.version(),
               ggml->api.backend_dev_name(ggml->device));
    if (ggml && *ggml->features) printf(" (%s)", ggml->features);
    if (!isnan(settings->read_bandwidth))
        printf("\nReading memory on %zu thread%s: %.1f GB/s", settings->threads,
               settings->threads == 1 ? "" : "s", settings->read_bandwidth / 1e9);
    printf("\n\n%-9s %-*s %6s %5s %6s %6s %10s  %7s %7s %7s  %-*s", "class", self->format_width,
           "type", "m", "n", "k", "batch", "us", "GB/s", "TFLOPS", "error", self->route_width,
           "route");
    if (settings->routes) printf(" %10s", "estimate");
    if (ggml) printf(" %10s  %7s %6s", "ggml us", "error", "ratio");
    if (self->has_targets) printf(" %7s %7s", "target", "floor");
    if (self->has_outliers) printf("  activations");
    puts(settings->model ? "  tensor" : "");
}

void table_begin(table *self, const case_list *list) {
    const pm_context *context = self->settings->context;
    self->json.stream = stdout;
    self->format_width = (int)strlen("type");
    for (const bench_case *item = list->cases; item < list->cases + list->count; item++) {
        self->has_targets = self->has_targets || item->target > 0 || item->floor > 0;
        self->has_outliers = self->has_outliers || item->x_kind == ACTIVATIONS_OUTLIERS;
        self->format_width = (int)larger((uint64_t)self->format_width, strlen(item->format.name));
    }
    for (size_t i = 0; i < pm_route_count(context); i++) {
        pm_route_info route = PM_INIT(pm_route_info);
        if (pm_route_describe(context, i, NULL, &route, NULL) == PM_OK)
            self->route_width = (int)larger((uint64_t)self->route_width, strlen(route.name) + 2);
    }
    if (self->as_json)
        begin_json(self);
    else
        begin_text(self);
    fflush(stdout);
}

static void put_measurement(json_writer *json, const entrant *each) {
    json_put_number(json, "microseconds", entrant_seconds(each) * 1e6);
    json_put_number(json, "error", each->outcome.error);
    json_put_text(json, "failure", verdict_passed(&each->outcome) ? NULL : each->outcome.fault);
    json_put_count(json, "products", each->products);
    json_put_count(json, "samples", each->samples);
}

static void put_row(json_writer *json, const row *line) {
    const bench_case *item = line->item;
    const pm_route_info *route = &line->ours->route;
    json_begin_object(json, NULL);
    json_put_text(json, "class", item->class_name);
    case_put_shape(json, item, item->n);
    json_put_text(json, "route", route->name);
    json_put_text(json, "family", route->family);
    json_put_text(json, "precision", route->name ? precision_name(route->precision) : NULL);
    json_put_bool(json, "chosen", line->ours->chosen);
    put_measurement(json, line->ours);
    json_put_number(json, "low_microseconds", entrant_low_seconds(line->ours) * 1e6);
    json_put_number(json, "high_microseconds", entrant_high_seconds(line->ours) * 1e6);
    json_put_count(json, "copies", line->result->usage.copies);
    json_put_bool(json, "cut", line->cut);
    json_put_number(json, "device_microseconds", entrant_device_seconds(line->ours) * 1e6);
    json_put_number(json, "estimated_microseconds", route->estimated_seconds * 1e6);
    json_put_number(json, "modelled_microseconds", route->modelled_seconds * 1e6);
    json_put_number(json, "gigabytes_per_second",
                    line->result->usage.weight_bytes / line->seconds / 1e9);
    json_put_number(json, "teraflops", line->result->usage.operations / line->seconds / 1e12);
    json_put_number(json, "target_microseconds", item->target);
    json_put_number(json, "floor_microseconds", item->floor);
    if (line->result->peer) {
        json_begin_object(json, "peer");
        put_measurement(json, line->result->peer);
        json_put_number(json, "ratio", line->ratio);
        json_end_object(json);
    } else {
        json_put_null(json, "peer");
    }
    json_end_object(json);
}

static void print_time(const table *self, const standings *result, const entrant *each) {
    if (isnan(entrant_seconds(each)) && !each->is_peer)
        printf(" %10s", "FAILED");
    else
        print_number(10, entrant_seconds(each) * 1e6);
    putchar(is_cut(self, result, each) ? '~' : ' ');
}

static void print_error(const entrant *each) {
    if (isnan(each->outcome.error))
        printf(" %7s", "-");
    else
        printf(" %7.1e", each->outcome.error);
}

static void print_row(const table *self, const row *line) {
    const bench_case *item = line->item;
    const entrant *ours = line->ours, *peer = line->result->peer;
    char route[64];
    snprintf(route, sizeof route, "%s%s", ours->route.name ? ours->route.name : "-",
             self->settings->routes && ours->chosen ? " *" : "");
    print_padded(stdout, item->class_name, 9);
    printf(" %-*s %6" PRIu64 " %5" PRIu64 " %6" PRIu64 " %6s", self->format_width,
           item->format.name, item->m, item->n, item->k, case_batch(item).text);
    print_time(self, line->result, ours);
    print_number(7, line->result->usage.weight_bytes / line->seconds / 1e9);
    print_number(7, line->result->usage.operations / line->seconds / 1e12);
    print_error(ours);
    printf("  %-*s", self->route_width, route);
    if (self->settings->routes) print_number(10, ours->route.estimated_seconds * 1e6);
    if (peer) {
        print_time(self, line->result, peer);
        print_error(peer);
        print_number(6, line->ratio);
    } else if (self->settings->ggml) {
        printf(" %10s  %7s %6s", "-", "-", "-");
    }
    if (self->has_targets) print_number(7, item->target);
    if (self->has_targets) print_number(7, item->floor);
    if (self->has_outliers)
        printf("  %-*s", item->tensor ? (int)strlen("activations") : 0,
               ACTIVATIONS_NAMES[item->x_kind]);
    if (item->tensor) fputs("  ", stdout);
    if (item->tensor) print_escaped(stdout, item->tensor);
    putchar('\n');
}

static void keep_row(table *self, const row *line) {
    const entrant *ours = line->ours, *peer = line->result->peer;
    result_row kept = {.item = *line->item,
                       .chosen = ours->chosen,
                       .time = line->seconds * 1e6,
                       .low = entrant_low_seconds(ours) * 1e6,
                       .high = entrant_high_seconds(ours) * 1e6,
                       .peer_time = peer ? entrant_seconds(peer) * 1e6 : NAN,
                       .weight_bytes = line->result->usage.weight_bytes,
                       .operations = line->result->usage.operations,
                       .cut = line->cut};
    snprintf(kept.route, sizeof kept.route, "%s", ours->route.name ? ours->route.name : "");
    self->failures += results_add(self->kept, &kept) != STATUS_OK;
}

static void add_regret(table *self, const entrant *ours, const standings *result) {
    double regret = entrant_seconds(ours) / entrant_seconds(result->entrants);
    if (ours->chosen) ratio_summary_add(&self->regrets, regret);
    if (ours->chosen_untuned) ratio_summary_add(&self->untuned_regrets, regret);
    self->any_tuned = self->any_tuned || ours->chosen != ours->chosen_untuned;
}

void table_add(table *self, const bench_case *item, const standings *result) {
    const entrant *peer = result->peer;
    progress_clear();
    self->skipped_routes += result->skipped_routes;
    if (!result->routes && !result->skipped_routes)
        case_report(PM_LOG_WARNING, item, NULL, "no matching route applies");
    if (peer && !verdict_passed(&peer->outcome))
        case_report(PM_LOG_WARNING, item, "the peer", peer->outcome.fault);
    if (!self->as_json && self->rows && result->routes > 1) putchar('\n');
    for (size_t i = 0; i < result->routes; i++) {
        const entrant *ours = &result->entrants[i];
        row line = {item, result, ours, entrant_seconds(ours), NAN, is_cut(self, result, ours)};
        if (peer) line.ratio = entrant_seconds(peer) / line.seconds;
        line.cut = line.cut || is_cut(self, result, peer);
        self->any_cut = self->any_cut || line.cut;
        self->rows++;
        if (i == 0) ratio_summary_add(&self->ratios, line.ratio);
        keep_row(self, &line);
        if (self->settings->routes) add_regret(self, ours, result);
        if (self->as_json)
            put_row(&self->json, &line);
        else
            print_row(self, &line);
        fflush(stdout);
        if (verdict_passed(&ours->outcome)) continue;
        self->failures++;
        case_report(PM_LOG_ERROR, item, ours->route.name, ours->outcome.fault);
    }
}

void table_add_failure(table *self, const bench_case *item, const pm_error *error) {
    entrant none = {.outcome = verdict_of_error(error),
                    .route = {.estimated_seconds = NAN, .modelled_seconds = NAN}};
    table_add(self, item, &(standings){.entrants = &none, .routes = 1});
}

static void print_regret(const char *who, const ratio_summary *regrets) {
    if (regrets->count)
        printf("  %s takes %.3f× the fastest route's time in the geometric mean, and %.2f× at "
               "worst.\n",
               who, ratio_summary_mean(regrets), regrets->greatest);
}

static void end_text(const table *self) {
    const bench_settings *settings = self->settings;
    size_t count = self->ratios.count;
    if (count || settings->routes || self->any_cut) putchar('\n');
    if (count)
        printf("Geometric mean of ggml's time over %s: %.2fx in %zu case%s, and %.2fx at least.\n",
               settings->routes ? "the fastest route's" : "ours", ratio_summary_mean(&self->ratios),
               count, count == 1 ? "" : "s", self->ratios.least);
    if (count && *settings->ggml->lacks)
        printf("That may be unfair to ggml: this build does without %s.\n", settings->ggml->lacks);
    if (settings->routes) puts("* The planner's choice.");
    print_regret("It", &self->regrets);
    if (self->any_tuned) print_regret("The untuned choice", &self->untuned_regrets);
    if (self->skipped_routes)
        printf("  --time-limit left out %zu rows of slow routes, estimated at over %d times its "
               "time.\n",
               self->skipped_routes, HOPELESS_RATIO);
    if (self->any_cut)
        printf("~ The method was cut: fewer products, copies or samples, or less warm-up, to fit "
               "--seconds %g%s%s.\n",
               settings->seconds, isfinite(settings->time_limit) ? " and --time-limit" : "",
               settings->routes ? " or as the route is far behind" : "");
}

void table_end(table *self) {
    json_writer *json = &self->json;
    progress_clear();
    if (!self->as_json) {
        end_text(self);
        return;
    }
    json_end_array(json);
    json_put_number(json, "mean_ratio", ratio_summary_mean(&self->ratios));
    json_put_count(json, "failures", self->failures);
    json_put_number(json, "mean_regret", ratio_summary_mean(&self->regrets));
    json_put_number(json, "mean_untuned_regret", ratio_summary_mean(&self->untuned_regrets));
    json_put_count(json, "skipped_cases", self->skipped_cases);
    json_put_count(json, "skipped_routes", self->skipped_routes);
}
