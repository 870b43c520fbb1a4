/* The usual run: times each case, and prints its rows as a table or as JSON as soon as they are
 * known. */
#include "base/report.h"
#include "contest.h"
#include "modes.h"
#include "ratio.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct table {
    session *on;
    results *kept;
    bool has_targets, has_outliers, any_cut, any_tuned;
    int format_width, route_width;
    size_t skipped_routes;
    ratio_summary ratios, regrets, untuned_regrets;
} table;

typedef struct row {
    const bench_case *item;
    const standings *result;
    const entrant *ours;
    double seconds;
    double ratio; /* the peer's time over ours */
    bool cut;
} row;

static bool is_cut(const table *self, const standings *result, const entrant *each) {
    return each && !entrant_fault(each) &&
           (each->timer.products < METHOD_PRODUCTS || each->timer.samples < METHOD_SAMPLES ||
            result->usage.copies < result->usage.wanted_copies ||
            session_warmup(self->on) < PM_TIMER_WARMUP_SECONDS);
}

static void begin_json(const session *on) {
    const ggml_library *ggml = on->ggml;
    json_writer *json = on->json;
    json_put_number(json, "budget_seconds", on->seconds);
    json_put_number(json, "warmup_seconds", on->warmup);
    json_put_number(json, "read_gigabytes_per_second", on->read_bandwidth / 1e9);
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
    const session *on = self->on;
    const ggml_library *ggml = on->ggml;
    if (ggml)
        printf(", against ggml %s on %s", ggml->api.version(),
               ggml->api.backend_dev_name(ggml->device));
    if (ggml && *ggml->features) printf(" (%s)", ggml->features);
    if (!isnan(on->read_bandwidth))
        printf("\nReading memory on %zu thread%s: %.1f GB/s", on->threads,
               on->threads == 1 ? "" : "s", on->read_bandwidth / 1e9);
    printf("\n\n%-9s %-*s %6s %5s %6s %6s %10s  %7s %7s %7s  %-*s", "class", self->format_width,
           "type", "m", "n", "k", "batch", "us", "GB/s", "TFLOPS", "error", self->route_width,
           "route");
    if (on->routes) printf(" %10s", "estimate");
    if (ggml) printf(" %10s  %7s %6s", "ggml us", "error", "ratio");
    if (self->has_targets) printf(" %7s %7s", "target", "floor");
    if (self->has_outliers) printf("  activations");
    puts(on->model ? "  tensor" : "");
}

static void begin(table *self) {
    const pm_context *context = self->on->context;
    const case_list *list = &self->on->list;
    self->format_width = (int)strlen("type");
    for (const bench_case *item = list->cases; item < list->cases + list->count; item++) {
        self->has_targets = self->has_targets || item->target > 0 || item->floor > 0;
        self->has_outliers = self->has_outliers || item->x_kind == ACTIVATIONS_OUTLIERS;
        self->format_width = (int)larger((uint64_t)self->format_width, strlen(item->format.name));
    }
    for (size_t i = 0; i < pm_route_count(context); i++)
        self->route_width =
            (int)larger((uint64_t)self->route_width, strlen(route_at(context, i).name) + 2);
    session_begin_report(self->on);
    if (self->on->json)
        begin_json(self->on);
    else
        begin_text(self);
}

static void put_measurement(json_writer *json, const entrant *each) {
    json_put_number(json, "microseconds", entrant_times(each).median * 1e6);
    json_put_number(json, "error", each->error);
    json_put_text(json, "failure", entrant_fault(each));
    json_put_count(json, "products", each->timer.products);
    json_put_count(json, "samples", each->timer.samples);
}

static void put_row(json_writer *json, const row *line) {
    const bench_case *item = line->item;
    const pm_route_info *route = &line->ours->route;
    const pm_timer *timer = &line->ours->timer;
    json_begin_object(json, NULL);
    json_put_text(json, "class", item->class_name);
    case_put_shape(json, item, item->n);
    json_put_text(json, "route", route->name);
    json_put_text(json, "family", route->family);
    json_put_text(json, "precision", route->name ? precision_name(route->precision) : NULL);
    json_put_bool(json, "chosen", line->ours->chosen);
    put_measurement(json, line->ours);
    json_put_number(json, "low_microseconds", entrant_times(line->ours).low * 1e6);
    json_put_number(json, "high_microseconds", entrant_times(line->ours).high * 1e6);
    json_put_count(json, "copies", line->result->usage.copies);
    json_put_bool(json, "cut", line->cut);
    json_put_number(
        json, "device_microseconds",
        pm_quartiles_of(timer->device, entrant_fault(line->ours) ? 0 : timer->samples).median *
            1e6);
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
    if (isnan(entrant_times(each).median) && !each->is_peer)
        printf(" %10s", "FAILED");
    else
        print_number(10, entrant_times(each).median * 1e6);
    putchar(is_cut(self, result, each) ? '~' : ' ');
}

static void print_error(const entrant *each) {
    if (isnan(each->error))
        printf(" %7s", "-");
    else
        printf(" %7.1e", each->error);
}

static void print_row(const table *self, const row *line) {
    const bench_case *item = line->item;
    const entrant *ours = line->ours, *peer = line->result->peer;
    char route[64];
    snprintf(route, sizeof route, "%s%s", ours->route.name ? ours->route.name : "-",
             self->on->routes && ours->chosen ? " *" : "");
    print_padded(stdout, item->class_name, 9);
    printf(" %-*s %6" PRIu64 " %5" PRIu64 " %6" PRIu64 " %6s", self->format_width,
           item->format.name, item->m, item->n, item->k, case_batch(item).text);
    print_time(self, line->result, ours);
    print_number(7, line->result->usage.weight_bytes / line->seconds / 1e9);
    print_number(7, line->result->usage.operations / line->seconds / 1e12);
    print_error(ours);
    printf("  %-*s", self->route_width, route);
    if (self->on->routes) print_number(10, ours->route.estimated_seconds * 1e6);
    if (peer) {
        print_time(self, line->result, peer);
        print_error(peer);
        print_number(6, line->ratio);
    } else if (self->on->ggml) {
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
                       .low = entrant_times(ours).low * 1e6,
                       .high = entrant_times(ours).high * 1e6,
                       .peer_time = peer ? entrant_times(peer).median * 1e6 : NAN,
                       .weight_bytes = line->result->usage.weight_bytes,
                       .operations = line->result->usage.operations,
                       .cut = line->cut};
    snprintf(kept.route, sizeof kept.route, "%s", ours->route.name ? ours->route.name : "");
    self->on->failures += results_add(self->kept, &kept) != STATUS_OK;
}

static void add_regret(table *self, const entrant *ours, const standings *result) {
    double regret = entrant_times(ours).median / entrant_times(result->entrants).median;
    if (ours->chosen) ratio_summary_add(&self->regrets, regret);
    if (ours->chosen_untuned) ratio_summary_add(&self->untuned_regrets, regret);
    self->any_tuned = self->any_tuned || ours->chosen != ours->chosen_untuned;
}

/* It also reports each fault on stderr. */
static void add_case(table *self, const bench_case *item, const standings *result) {
    const entrant *peer = result->peer;
    progress_clear();
    self->skipped_routes += result->skipped_routes;
    if (!result->routes && !result->skipped_routes)
        case_report(PM_LOG_WARNING, item, NULL, "no matching route applies");
    if (peer && entrant_fault(peer))
        case_report(PM_LOG_WARNING, item, "the peer", entrant_fault(peer));
    if (!self->on->json && self->kept->count && result->routes > 1) putchar('\n');
    for (size_t i = 0; i < result->routes; i++) {
        const entrant *ours = &result->entrants[i];
        row line = {
            item, result, ours, entrant_times(ours).median, NAN, is_cut(self, result, ours)};
        if (peer) line.ratio = entrant_times(peer).median / line.seconds;
        line.cut = line.cut || is_cut(self, result, peer);
        self->any_cut = self->any_cut || line.cut;
        if (i == 0) ratio_summary_add(&self->ratios, line.ratio);
        keep_row(self, &line);
        if (self->on->routes) add_regret(self, ours, result);
        if (self->on->json)
            put_row(self->on->json, &line);
        else
            print_row(self, &line);
        fflush(stdout);
        if (!entrant_fault(ours)) continue;
        self->on->failures++;
        case_report(PM_LOG_ERROR, item, ours->route.name, entrant_fault(ours));
    }
}

static void print_regret(const char *who, const ratio_summary *regrets) {
    if (regrets->count)
        printf("  %s takes %.3f× the fastest route's time in the geometric mean, and %.2f× at "
               "worst.\n",
               who, regrets->mean, regrets->greatest);
}

static void end_text(const table *self) {
    const session *on = self->on;
    size_t count = self->ratios.count;
    if (count || on->routes || self->any_cut) putchar('\n');
    if (count)
        printf("Geometric mean of ggml's time over %s: %.2fx in %zu case%s, and %.2fx at least.\n",
               on->routes ? "the fastest route's" : "ours", self->ratios.mean, count,
               count == 1 ? "" : "s", self->ratios.least);
    if (count && *on->ggml->lacks)
        printf("That may be unfair to ggml: this build does without %s.\n", on->ggml->lacks);
    if (on->routes) puts("* The planner's choice.");
    print_regret("It", &self->regrets);
    if (self->any_tuned) print_regret("The untuned choice", &self->untuned_regrets);
    if (self->skipped_routes)
        printf("  --time-limit left out %zu rows of slow routes, estimated at over %d times its "
               "time.\n",
               self->skipped_routes, HOPELESS_RATIO);
    if (self->any_cut)
        printf("~ The method was cut: fewer products, copies or samples, or less warm-up, to fit "
               "--seconds %g%s%s.\n",
               on->seconds, isfinite(on->time_limit) ? " and --time-limit" : "",
               on->routes ? " or as the route is far behind" : "");
}

void table_run(session *on, results *kept) {
    table self = {.on = on,
                  .kept = kept,
                  .ratios = NO_RATIOS,
                  .regrets = NO_RATIOS,
                  .untuned_regrets = NO_RATIOS};
    begin(&self);
    while (session_next(on)) {
        standings result;
        entrant none = {.route = {.estimated_seconds = NAN, .modelled_seconds = NAN}, .error = NAN};
        bool ran = contest_run(on, on->item, &result, &none.timer.failure) == PM_OK;
        add_case(&self, on->item, ran ? &result : &(standings){.entrants = &none, .routes = 1});
        free(result.entrants);
    }
    if (!on->json) {
        end_text(&self);
        return;
    }
    json_end_array(on->json);
    json_put_number(on->json, "mean_ratio", self.ratios.mean);
    json_put_number(on->json, "mean_regret", self.regrets.mean);
    json_put_number(on->json, "mean_untuned_regret", self.untuned_regrets.mean);
    json_put_count(on->json, "skipped_routes", self.skipped_routes);
}
