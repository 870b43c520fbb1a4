#include "ledger.h"

#include "base/report.h"
#include "base/text.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct command_line {
    char text[2048];
} command_line;

struct failure {
    failure *next;
    const trial *item;
    const char *route;
    verdict found;
};

static account *account_of(accounts *all, const char *name) {
    for (size_t i = 0; i < all->count; i++)
        if (strcmp(all->items[i].name, name) == 0) return &all->items[i];
    account *grown = realloc(all->items, (all->count + 1) * sizeof *grown);
    if (!grown) {
        report(PM_LOG_ERROR, "out of memory");
        return NULL;
    }
    all->items = grown;
    grown[all->count] = (account){.largest_error = NAN};
    snprintf(grown[all->count].name, sizeof grown->name, "%s", name);
    return &grown[all->count++];
}

void ledger_expect_route(ledger *self, const pm_route_info *route, const trial *chance) {
    pthread_mutex_lock(&self->lock);
    account *entry = account_of(&self->routes, route->name);
    if (entry) entry->route = *route;
    if (entry && chance && (!entry->first_chance || chance->number < entry->first_chance->number))
        entry->first_chance = chance;
    pthread_mutex_unlock(&self->lock);
}

void ledger_expect_trial(ledger *self, const trial *item) {
    pthread_mutex_lock(&self->lock);
    account_of(&self->formats, item->format.name);
    account_of(&self->cases, item->origin->name);
    pthread_mutex_unlock(&self->lock);
}

/* Appends " OPTION VALUE", quoted for a shell where need be, unless the value is NULL. */
static void append_option(command_line *line, const char *option, const char *value) {
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
                                "0123456789_-+=:,./";
    if (!value) return;
    const char *quote = value[strspn(value, plain)] ? "'" : "";
    if (*option) append_item(line->text, sizeof line->text, " ", option);
    append_item(line->text, sizeof line->text, " ", quote);
    for (; *value; value++)
        append_item(line->text, sizeof line->text, "",
                    *value == '\'' ? "'\\''" : (char[]){*value, 0});
    append_item(line->text, sizeof line->text, "", quote);
}

static command_line command_for(const ledger *self, const trial *item, const char *route) {
    command_line line = {"packmul check"};
    char tokens[24];
    snprintf(tokens, sizeof tokens, "%" PRIu64, item->task.n);
    append_option(&line, "", self->model);
    append_option(&line, "--device", self->options->device);
    append_option(&line, "--disable", self->options->disable);
    append_option(&line, "--limits", self->options->limits);
    append_option(&line, "--case", item->origin->name);
    append_option(&line, item->tensor ? "--tensor" : "--type",
                  item->tensor ? item->tensor : item->format.name);
    append_option(&line, "-n", tokens);
    append_option(&line, "--route", route);
    return line;
}

static void book(accounts *all, const char *name, const verdict *found) {
    account *entry = account_of(all, name);
    if (!entry) return;
    entry->checks++;
    entry->failures += !verdict_passed(found);
    entry->largest_error = fmax(entry->largest_error, found->error);
}

static bool precedes(const failure *a, const failure *b) {
    if (a->item->number != b->item->number) return a->item->number < b->item->number;
    return b->route && (!a->route || strcmp(a->route, b->route) < 0);
}

void ledger_add(ledger *self, const trial *item, const pm_route_info *route, const verdict *found) {
    const char *name = route ? route->name : NULL;
    bool passed = verdict_passed(found);
    failure *entry = passed ? NULL : malloc(sizeof *entry);
    pthread_mutex_lock(&self->lock);
    self->checks++;
    self->failed += !passed;
    if (name) book(&self->routes, name, found);
    book(&self->formats, item->format.name, found);
    book(&self->cases, item->origin->name, found);
    if (entry) {
        *entry = (failure){NULL, item, name, *found};
        failure **link = &self->failures;
        while (*link && precedes(*link, entry)) link = &(*link)->next;
        entry->next = *link;
        *link = entry;
    }
    pthread_mutex_unlock(&self->lock);
    if (!passed)
        report(PM_LOG_ERROR, "%s (m=%" PRIu64 " k=%" PRIu64 "): %s",
               command_for(self, item, name).text, item->task.m, item->task.k, found->fault);
}

void ledger_show_progress(ledger *self, size_t done, size_t total, double busy, double preparing) {
    char label[128];
    pthread_mutex_lock(&self->lock);
    self->busy += busy;
    self->preparing += preparing;
    snprintf(label, sizeof label,
             "%" PRIu64 " checks, %" PRIu64 " failed; preparing kernels took %.0f%% of the time",
             self->checks, self->failed, self->busy > 0 ? 100 * self->preparing / self->busy : 0);
    pthread_mutex_unlock(&self->lock);
    progress_show_or_log(label, done, total);
}

static void put_accounts(json_writer *json, const char *key, const accounts *all) {
    json_begin_array(json, key);
    for (const account *entry = all->items; entry < all->items + all->count; entry++) {
        json_begin_object(json, NULL);
        json_put_text(json, "name", entry->name);
        if (entry->route.name) {
            json_put_text(json, "family", entry->route.family);
            json_put_text(json, "precision", precision_name(entry->route.precision));
        }
        json_put_count(json, "checks", entry->checks);
        json_put_count(json, "failures", entry->failures);
        json_put_number(json, "largest_error", entry->largest_error);
        json_end_object(json);
    }
    json_end_array(json);
}

static void put_failure(const ledger *self, json_writer *json, const failure *entry) {
    const trial *item = entry->item;
    json_begin_object(json, NULL);
    json_put_text(json, "case", item->origin->name);
    json_put_text(json, "tensor", item->tensor);
    json_put_text(json, "format", item->format.name);
    json_put_count(json, "m", item->task.m);
    json_put_count(json, "n", item->task.n);
    json_put_count(json, "k", item->task.k);
    json_put_text(json, "route", entry->route);
    json_put_number(json, "error", entry->found.error);
    json_put_text(json, "failure", entry->found.fault);
    json_put_text(json, "command", command_for(self, item, entry->route).text);
    json_end_object(json);
}

static void print_json(const ledger *self, const pm_device_info *device, depth level,
                       double seconds) {
    json_writer json = {.stream = stdout};
    print_heading(&json, device, NULL);
    json_put_text(&json, "depth", DEPTH_NAMES[level]);
    json_put_bool(&json, "passed", self->checks && !self->failed && !report_had_error());
    json_put_count(&json, "checks", self->checks);
    json_put_count(&json, "failures", self->failed);
    json_put_number(&json, "seconds", seconds);
    put_accounts(&json, "routes", &self->routes);
    put_accounts(&json, "formats", &self->formats);
    put_accounts(&json, "cases", &self->cases);
    json_begin_array(&json, "failed");
    for (const failure *entry = self->failures; entry; entry = entry->next)
        put_failure(self, &json, entry);
    json_end_array(&json);
    json_end_object(&json);
}

static size_t count_reached(const accounts *all) {
    size_t reached = 0;
    for (size_t i = 0; i < all->count; i++) reached += all->items[i].checks > 0;
    return reached;
}

static void print_text(const ledger *self, const pm_device_info *device, double seconds) {
    const accounts *routes = &self->routes;
    int width = (int)strlen("route");
    for (size_t i = 0; i < routes->count; i++)
        width = (int)larger((uint64_t)width, strlen(routes->items[i].name));
    print_heading(NULL, device, NULL);
    printf("\n\n%-*s  precision  checks  failed  largest error\n", width, "route");
    for (const account *entry = routes->items; entry < routes->items + routes->count; entry++) {
        printf("%-*s  %-9s %7" PRIu64 " %7" PRIu64, width, entry->name,
               precision_name(entry->route.precision), entry->checks, entry->failures);
        if (isnan(entry->largest_error))
            puts(entry->checks ? "  -" : "  not reached");
        else
            printf("  %.1e\n", entry->largest_error);
    }
    printf("\n%s: %" PRIu64 " of %" PRIu64 " checks failed (cases: %zu, formats: %zu, routes: %zu "
           "of %zu) in %.1f s\n",
           self->checks && !self->failed && !report_had_error() ? "PASSED" : "FAILED", self->failed,
           self->checks, count_reached(&self->cases), count_reached(&self->formats),
           count_reached(routes), routes->count, seconds);
}

void ledger_print(const ledger *self, const pm_device_info *device, depth level, double seconds) {
    progress_clear();
    if (self->options->json)
        print_json(self, device, level, seconds);
    else
        print_text(self, device, seconds);
    fflush(stdout);
    size_t missed = self->routes.count - count_reached(&self->routes);
    if (missed && self->checks)
        report(PM_LOG_WARNING, "no case reached %zu of the routes, so they are unchecked", missed);
}

void ledger_release(ledger *self) {
    while (self->failures) {
        failure *next = self->failures->next;
        free(self->failures);
        self->failures = next;
    }
    free(self->routes.items);
    free(self->formats.items);
    free(self->cases.items);
    pthread_mutex_destroy(&self->lock);
}
