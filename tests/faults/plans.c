#include "plans.h"

#include <stdio.h>
#include <string.h>

#define LINE_END " ns=1000\n"

const char *plans_text(fixture *f, size_t first_m, size_t count) {
    enum { LONGEST_LINE = 160 };
    pm_route_info route = PM_INIT(pm_route_info);
    ASSERT_OK(f, pm_route_describe(f->context, 0, NULL, &route, &f->error));
    char *text = fixture_alloc(f, (count + 1) * LONGEST_LINE);
    char *end = stpcpy(text, "packmul-plans 1\n[plans]\nprecision: int8\n");
    for (size_t m = first_m; m < first_m + count; m++)
        end += snprintf(end, LONGEST_LINE,
                        "product format=q4_0 m=%zu k=32 kind=packed matrices=1 batch=1 n=1..1 "
                        "route=%s" LINE_END,
                        m, route.name);
    return text;
}

size_t count_plans(const char *text) {
    size_t count = 0;
    for (const char *line = text; (line = strstr(line, "product ")); line++, count++) {
        const char *end = strchr(line, '\n');
        assert_non_null(end);
        assert_ptr_equal(strstr(line, LINE_END) + strlen(LINE_END) - 1, end);
    }
    return count;
}

size_t count_saved_plans(const pm_context_options *options) {
    pm_context *context;
    char *text;
    assert_int_equal(pm_context_open(options, &context, NULL), PM_OK);
    assert_int_equal(pm_plans_export(context, &text, NULL), PM_OK);
    size_t count = count_plans(text);
    pm_text_release(text);
    pm_context_release(context);
    return count;
}
