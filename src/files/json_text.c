#include "files/json_text.h"

#include "files/shown.h"
#include "files/sniff.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_BRACKETS = 1 << 19, MOST_COMMAS = 1 << 21 };

/* Every value but the first follows a bracket or a comma. Those inside strings only add room. */
static pm_status count_values(const pm_mapping *origin, pm_bytes text, size_t *most,
                              pm_error *error) {
    if (text.size > PM_LARGEST_JSON)
        return PM_FAIL(error, PM_ERROR_BAD_FILE, "'%s' has %zu bytes of JSON; the limit is %d",
                       pm_show(origin->path).text, text.size, PM_LARGEST_JSON);
    size_t brackets = 0, commas = 0;
    for (size_t at = 0; at < text.size; at++) {
        brackets += text.start[at] == '{' || text.start[at] == '[';
        commas += text.start[at] == ',';
    }
    *most = 1 + brackets + commas;
    if (brackets <= MOST_BRACKETS && commas <= MOST_COMMAS) return PM_OK;
    return PM_FAIL(
        error, PM_ERROR_BAD_FILE,
        "'%s' has JSON with %zu opening brackets and %zu commas; the limits are %d and %d",
        pm_show(origin->path).text, brackets, commas, MOST_BRACKETS, MOST_COMMAS);
}

static pm_status explain(const pm_mapping *origin, pm_bytes text, pm_json_result result, size_t end,
                         pm_error *error) {
    pm_shown path = pm_show(origin->path);
    if (result == PM_JSON_CUT_SHORT)
        return PM_FAIL(error, PM_ERROR_BAD_FILE,
                       "'%s' is incomplete or damaged: its JSON ends too early", path.text);
    if (result == PM_JSON_TOO_DEEP)
        return PM_FAIL(error, PM_ERROR_BAD_FILE, "'%s' has JSON nested past the limit of %d levels",
                       path.text, PM_JSON_DEEPEST);
    if (result == PM_JSON_READ)
        return PM_FAIL(error, PM_ERROR_BAD_FILE, "'%s' does not hold a JSON object", path.text);
    size_t line = 1;
    for (size_t at = 0; at < end; at++) line += text.start[at] == '\n';
    return PM_FAIL(error, PM_ERROR_BAD_FILE,
                   "'%s' has invalid JSON in line %zu, at byte %zu: unexpected character",
                   path.text, line, (size_t)(text.start - origin->bytes) + end);
}

pm_status pm_json_parse(const pm_mapping *origin, pm_bytes text, pm_json **root, pm_error *error) {
    *root = NULL;
    size_t most, end;
    PM_TRY(count_values(origin, text, &most, error));
    pm_json *values = malloc(most * sizeof *values + text.size);
    if (!values) return PM_FAIL_MEMORY(error);
    pm_json_result result =
        pm_json_read(text.start, text.size, values, most, (char *)(values + most), &end);
    if (result != PM_JSON_READ || values->type != PM_JSON_OBJECT) {
        free(values);
        return explain(origin, text, result, end, error);
    }
    *root = values;
    return PM_OK;
}

pm_status pm_json_parse_file(const pm_mapping *mapping, pm_json **root, pm_error *error) {
    *root = NULL;
    if (pm_sniff(mapping) != PM_CONTENT_JSON)
        return PM_FAIL_CONTENT(mapping, "a JSON object", error);
    size_t mark = mapping->size > 3 && memcmp(mapping->bytes, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    return pm_json_parse(mapping, (pm_bytes){mapping->bytes + mark, mapping->size - mark}, root,
                         error);
}
