#include "lists.h"

#include "report.h"
#include "text.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool list_next(const char **list, list_item *item) {
    if (!*list) return false;
    const char *start = *list + strspn(*list, ",");
    size_t length = strcspn(start, ",");
    snprintf(item->text, sizeof item->text, "%.*s", (int)length, start);
    *list = start + length;
    return length > 0;
}

bool list_matches(const char *patterns, const char *name) {
    if (!patterns) return true;
    for (list_item pattern; list_next(&patterns, &pattern);)
        if (fnmatch(pattern.text, name, FNM_CASEFOLD) == 0) return true;
    return false;
}

bool formats_hold(const char *formats, const char *format) {
    if (!formats) return true;
    pm_format_info wanted = PM_INIT(pm_format_info), listed = PM_INIT(pm_format_info);
    if (pm_format_describe(format, &wanted, NULL) != PM_OK) return false;
    for (list_item name; list_next(&formats, &name);) {
        if (pm_format_describe(name.text, &listed, NULL) == PM_OK &&
            strcmp(listed.name, wanted.name) == 0)
            return true;
    }
    return false;
}

bool parse_size(const char *text, uint64_t *size) {
    if (!*text || text[strspn(text, "0123456789")]) return false;
    *size = strtoull(text, NULL, 10);
    return *size <= INT32_MAX;
}

int parse_tokens(const char *command, const char *text, size_list *list) {
    const char *rest = text;
    bool valid = true;
    list->count = 0;
    for (list_item item; valid && list_next(&rest, &item);) {
        char *dots = strstr(item.text, "..");
        if (dots) *dots = '\0';
        uint64_t first = 0, last = 0;
        valid = parse_size(item.text, &first) && parse_size(dots ? dots + 2 : item.text, &last) &&
                first > 0 && first <= last && last - first < COUNT_OF(list->sizes) - list->count;
        while (valid && first <= last) list->sizes[list->count++] = first++;
    }
    if (valid && list->count) return STATUS_OK;
    return FAIL_USAGE(command,
                      "-n takes up to %zu numbers from 1 to %d, as in 1,8..12,512, not '%s'",
                      COUNT_OF(list->sizes), INT32_MAX, text);
}

pm_route_info route_at(const pm_context *context, size_t index) {
    pm_route_info route = PM_INIT(pm_route_info);
    pm_route_describe(context, index, NULL, &route, NULL);
    return route;
}

int require_routes(const char *command, const pm_context *context, const char *patterns) {
    for (list_item pattern; list_next(&patterns, &pattern);) {
        char names[4096] = "";
        bool found = false;
        for (size_t i = 0; i < pm_route_count(context) && !found; i++) {
            found = list_matches(pattern.text, route_at(context, i).name);
            append_item(names, sizeof names, ", ", route_at(context, i).name);
        }
        if (!found)
            return FAIL_USAGE(command, "no route matches '%s'; this device has %s", pattern.text,
                              names);
    }
    return STATUS_OK;
}

int require_formats(const char *command, const char *formats) {
    for (list_item name; list_next(&formats, &name);) {
        pm_error error;
        pm_format_info format = PM_INIT(pm_format_info);
        if (pm_format_describe(name.text, &format, &error) != PM_OK)
            return FAIL_USAGE(command, "%s", error.message);
    }
    return STATUS_OK;
}
