#include "plan.h"

#include "base/report.h"
#include "problem/tensors.h"

#include <stdlib.h>
#include <string.h>

enum { MODEL_SLOTS = 4 };

static const reach REACHES[][DEPTH_FULL + 1] = {
    [KIND_EVERY_ROUTE] = {REACH_ALL, REACH_ALL, REACH_ALL},
    [KIND_EVERY_FAMILY] = {REACH_FAMILIES, REACH_ALL, REACH_ALL},
    [KIND_FORMATS] = {REACH_ONE, REACH_FAMILIES, REACH_ALL},
    [KIND_FORM] = {REACH_ONE, REACH_FAMILIES, REACH_ALL},
    [KIND_HARD] = {REACH_ONE, REACH_ALL, REACH_ALL},
};

/* Data depend on names alone, so that a filter reproduces what a whole run found. */
static uint64_t seed_of(uint64_t seed, const char *name) {
    for (; *name; name++) seed = random_stream(seed, (unsigned char)*name);
    return seed;
}

/* Appends `item` for each n. */
static int append(plan *self, const plan_request *request, const char *format, trial item) {
    const check_case *origin = item.origin;
    pm_error error;
    size_list tokens;
    item.format = (pm_format_info)PM_INIT(pm_format_info);
    TRY(checked(pm_format_describe(format, &item.format, &error), &error));
    TRY(parse_tokens("check", request->tokens ? request->tokens : origin->tokens, &tokens));
    uint64_t steps = divide_up(item.task.k, item.format.k_multiple) | origin->odd_groups;
    item.task.k = steps * item.format.k_multiple;
    item.task.seed = seed_of(seed_of(0, origin->name), item.format.name);
    item.task = problem_completed(item.task);
    item.routes = request->routes;
    item.routes_reached = REACHES[origin->kind][request->level];
    if (origin->heavy && request->level == DEPTH_QUICK) item.routes_reached = REACH_FASTEST;

    trial *grown = realloc(self->trials, (self->count + tokens.count) * sizeof *grown);
    if (!grown) return FAIL("out of memory");
    self->trials = grown;
    for (size_t i = 0; i < tokens.count; i++) {
        item.task.n = tokens.sizes[i];
        item.number = self->count;
        self->trials[self->count++] = item;
    }
    return STATUS_OK;
}

static bool is_wanted(const plan_request *request, const check_case *origin) {
    if (origin->task.gather && !list_matches(request->routes, "gather")) return false;
    if (origin->least_depth <= request->level) return list_matches(request->cases, origin->name);
    /* A deeper case runs too if it is named in full. */
    const char *names = request->cases;
    for (list_item name; list_next(&names, &name);)
        if (strcmp(name.text, origin->name) == 0) return true;
    return false;
}

/* --quick deals the formats out among these cases. */
static bool takes_dealt_formats(const plan_request *request, const check_case *origin) {
    return !origin->formats && is_wanted(request, origin);
}

static int append_every_format(plan *self, const plan_request *request, trial item) {
    size_t hands = 0, hand = 0;
    for (const check_case *each = SUITE; each < SUITE + SUITE_COUNT; each++) {
        if (each == item.origin) hand = hands;
        hands += takes_dealt_formats(request, each);
    }
    for (size_t i = 0; pm_format_name(i); i++) {
        if (request->level == DEPTH_QUICK && hands && i % hands != hand) continue;
        /* All cases of a format pick the same routes, and so share their pipelines. */
        item.rotation = request->level == DEPTH_QUICK && hands ? i + i / hands : i;
        TRY(append(self, request, pm_format_name(i), item));
    }
    return STATUS_OK;
}

static int append_case(plan *self, const plan_request *request, const check_case *origin) {
    trial item = {.origin = origin, .task = origin->task, .rotation = (uint64_t)(origin - SUITE)};
    bool every_format = request->level == DEPTH_FULL || !origin->formats ||
                        (origin->kind == KIND_FORMATS && request->level != DEPTH_QUICK);
    if (every_format && !origin->fixed_formats && !request->formats)
        return append_every_format(self, request, item);
    const char *formats =
        request->formats && !origin->fixed_formats ? request->formats : origin->formats;
    for (list_item format; list_next(&formats, &format);) {
        if (!formats_hold(request->formats, format.text)) continue;
        TRY(append(self, request, format.text, item));
        if (request->level == DEPTH_QUICK && !request->formats) break;
    }
    return STATUS_OK;
}

int plan_suite(plan *self, const plan_request *request) {
    const char *patterns = request->cases;
    for (list_item pattern; list_next(&patterns, &pattern);) {
        size_t i = 0;
        while (i < SUITE_COUNT && !list_matches(pattern.text, SUITE[i].name)) i++;
        if (i == SUITE_COUNT)
            return FAIL_USAGE("check", "no case matches '%s'; --list shows them", pattern.text);
    }
    for (size_t i = 0; i < SUITE_COUNT; i++)
        if (is_wanted(request, &SUITE[i])) TRY(append_case(self, request, &SUITE[i]));
    return STATUS_OK;
}

static int append_tensor(plan *self, const plan_request *request, const pm_file *file,
                         size_t index) {
    static const check_case product = {"model/product", KIND_EVERY_FAMILY, .tokens = "1,9,70"};
    static const check_case gather = {"model/gather", KIND_EVERY_FAMILY, .tokens = "70",
                                      .task.gather = true};
    pm_tensor_info info = tensor_at(file, index);
    trial item = {.origin = &product, .tensor = info.name, .tensor_index = index};
    item.task = (problem){.m = info.m, .k = info.k};
    if (info.count > 1) {
        item.task.experts = info.count;
        item.task.batch[0] = MODEL_SLOTS;
        item.task.x.order = "r1";
    }
    if (is_wanted(request, &product)) TRY(append(self, request, info.format, item));
    item.origin = &gather;
    item.task = (problem){.m = info.m, .k = info.k, .weight_batch = {info.count}, .gather = true};
    return is_wanted(request, &gather) ? append(self, request, info.format, item) : STATUS_OK;
}

int plan_model(plan *self, const plan_request *request, const pm_file *file) {
    size_t *indices, count;
    tensor_filter filter = {request->tensors, request->formats, request->all_tensors};
    TRY(tensors_choose(file, &filter, &indices, &count));
    int status = STATUS_OK;
    for (size_t i = 0; i < count && status == STATUS_OK; i++)
        status = append_tensor(self, request, file, indices[i]);
    free(indices);
    return status;
}

static int by_family(const void *a, const void *b) {
    const pm_route_info *left = a, *right = b;
    int order = strcmp(left->family, right->family);
    return order ? order : strcmp(left->name, right->name);
}

/* Moves one of each family to the front, and returns how many families there are. */
static size_t pick_from_families(pm_route_info *routes, size_t count, uint64_t rotation) {
    size_t families = 0;
    for (size_t first = 0, end; first < count; first = end) {
        for (end = first + 1; end < count; end++)
            if (strcmp(routes[end].family, routes[first].family) != 0) break;
        routes[families++] = routes[first + rotation % (end - first)];
    }
    return families;
}

size_t plan_routes(const trial *item, pm_route_info *routes, size_t count) {
    if (!count || item->routes_reached == REACH_ALL) return count;
    if (item->routes_reached == REACH_FASTEST) {
        for (size_t i = 1; i < count; i++)
            if (routes[i].estimated_seconds < routes[0].estimated_seconds) routes[0] = routes[i];
        return 1;
    }
    qsort(routes, count, sizeof *routes, by_family);
    if (item->routes_reached == REACH_FAMILIES)
        return pick_from_families(routes, count, item->rotation);
    /* The member is drawn apart from the family, or each family would always show the same few. */
    size_t families = pick_from_families(routes, count, random_stream(item->rotation, 0));
    routes[0] = routes[item->rotation % families];
    return 1;
}
