#include "tensors.h"

#include "base/lists.h"
#include "base/report.h"

#include <stdlib.h>
#include <string.h>

pm_tensor_info tensor_at(const pm_file *file, size_t index) {
    pm_tensor_info info = PM_INIT(pm_tensor_info);
    pm_file_tensor(file, index, &info, NULL);
    return info;
}

bool tensors_alike(const pm_tensor_info *a, const pm_tensor_info *b) {
    return a->m == b->m && a->k == b->k && a->count == b->count &&
           strcmp(a->format, b->format) == 0;
}

/* A name that holds commas or a pattern's characters still stands for itself. */
static bool is_named(const char *names, const char *name) {
    return strcmp(names, name) == 0 || list_matches(names, name);
}

static int require_name(const pm_file *file, const char *pattern) {
    const char *problem = NULL;
    for (size_t i = 0; i < pm_file_tensor_count(file); i++) {
        pm_tensor_info info = tensor_at(file, i);
        if (!is_named(pattern, info.name)) continue;
        if (!info.problem) return STATUS_OK;
        problem = info.problem;
    }
    if (problem) return FAIL("'%s' cannot be a weight: %s", pattern, problem);
    pm_error error;
    size_t index;
    return checked(pm_file_find(file, pattern, &index, &error), &error);
}

static int require_names(const pm_file *file, const char *names) {
    size_t index;
    if (names && pm_file_find(file, names, &index, NULL) == PM_OK) return require_name(file, names);
    for (list_item name; list_next(&names, &name);) TRY(require_name(file, name.text));
    return STATUS_OK;
}

int tensors_choose(const pm_file *file, const tensor_filter *filter, size_t **indices,
                   size_t *count) {
    TRY(require_names(file, filter->names));
    size_t *chosen = calloc(pm_file_tensor_count(file) + 1, sizeof *chosen), used = 0, left = 0;
    if (!chosen) return FAIL("out of memory");
    pm_tensor_info first_left = {0};
    for (size_t i = 0; i < pm_file_tensor_count(file); i++) {
        pm_tensor_info info = tensor_at(file, i);
        bool wanted = filter->names ? is_named(filter->names, info.name) : info.rank > 1;
        wanted = wanted && formats_hold(filter->formats, info.format);
        if (wanted && info.problem && left++ == 0) first_left = info;
        if (info.problem) continue;
        for (size_t j = 0; wanted && !filter->names && !filter->all && j < used; j++) {
            pm_tensor_info other = tensor_at(file, chosen[j]);
            wanted = !tensors_alike(&info, &other);
        }
        if (wanted) chosen[used++] = i;
    }
    if (left)
        report(PM_LOG_WARNING,
               "left out %zu of the tensors, as 'packmul inspect' shows. The first is '%s': %s",
               left, first_left.name, first_left.problem);
    if (!used) {
        free(chosen);
        return FAIL("the model has no weight matrix%s", filter->formats ? " of that type" : "");
    }
    *indices = chosen;
    *count = used;
    return STATUS_OK;
}
