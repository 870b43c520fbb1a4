#include "files/json_text.h"

#include "files/shown.h"
#include "files/sniff.h"

#include <json-c/json_tokener.h>
#include <stdlib.h>
#include <string.h>

/* What json-c spends at most on an object and on a member. The size of the text alone would bound
 * the memory badly; counting brackets and commas, even inside strings, does it well. */
enum { OBJECT_BYTES = 1024, VALUE_BYTES = 320 };
enum { DEEPEST_NESTING = 64, MOST_BRACKETS = 1 << 19, MOST_COMMAS = 1 << 21 };

/* json-c does not survive every failed allocation, so ask for the most that it could need first.
 * That catches a limit such as `ulimit -v`, which is what makes small allocations fail. */
static pm_status check_memory(size_t size, size_t brackets, size_t commas, pm_error *error) {
    void *volatile room = malloc(4 * size + (brackets + 1) * OBJECT_BYTES + commas * VALUE_BYTES);
    if (!room) return PM_FAIL_MEMORY(error);
    free(room);
    return PM_OK;
}

static pm_status check_limits(const pm_mapping *origin, pm_bytes text, pm_error *error) {
    if (text.size > PM_LARGEST_JSON)
        return PM_FAIL(error, PM_ERROR_BAD_FILE, "'%s' has %zu bytes of JSON; the limit is %d",
                       pm_show(origin->path).text, text.size, PM_LARGEST_JSON);
    size_t brackets = 0, commas = 0;
    for (size_t at = 0; at < text.size; at++) {
        brackets += text.start[at] == '{' || text.start[at] == '[';
        commas += text.start[at] == ',';
    }
    if (brackets <= MOST_BRACKETS && commas <= MOST_COMMAS)
        return check_memory(text.size, brackets, commas, error);
    return PM_FAIL(
        error, PM_ERROR_BAD_FILE,
        "'%s' has JSON with %zu opening brackets and %zu commas; the limits are %d and %d",
        pm_show(origin->path).text, brackets, commas, MOST_BRACKETS, MOST_COMMAS);
}

static pm_status explain(const pm_mapping *origin, pm_bytes text, json_tokener *tokener,
                         pm_error *error) {
    enum json_tokener_error cause = json_tokener_get_error(tokener);
    pm_shown path = pm_show(origin->path);
    if (cause == json_tokener_continue)
        return PM_FAIL(error, PM_ERROR_BAD_FILE,
                       "'%s' is incomplete or damaged: its JSON ends too early", path.text);
    if (cause == json_tokener_error_depth)
        return PM_FAIL(error, PM_ERROR_BAD_FILE, "'%s' has JSON nested past the limit of %d levels",
                       path.text, DEEPEST_NESTING);
    if (cause == json_tokener_success)
        return PM_FAIL(error, PM_ERROR_BAD_FILE, "'%s' does not hold a JSON object", path.text);
    size_t end = json_tokener_get_parse_end(tokener), line = 1;
    for (size_t at = 0; at < end && at < text.size; at++) line += text.start[at] == '\n';
    return PM_FAIL(error, PM_ERROR_BAD_FILE, "'%s' has invalid JSON in line %zu, at byte %zu: %s",
                   path.text, line, (size_t)(text.start - origin->bytes) + end,
                   json_tokener_error_desc(cause));
}

pm_status pm_json_parse(const pm_mapping *origin, pm_bytes text, json_object **root,
                        pm_error *error) {
    *root = NULL;
    PM_TRY(check_limits(origin, text, error));
    json_tokener *tokener = json_tokener_new_ex(DEEPEST_NESTING);
    if (!tokener) return PM_FAIL_MEMORY(error);
    /* Even so it takes Infinity and NaN, which Python writes into some models' config.json. */
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    *root = json_tokener_parse_ex(tokener, (const char *)text.start, (int)text.size);
    pm_status status = PM_OK;
    if (!json_object_is_type(*root, json_type_object)) {
        status = explain(origin, text, tokener, error);
        json_object_put(*root);
        *root = NULL;
    }
    json_tokener_free(tokener);
    return status;
}

pm_status pm_json_parse_file(const pm_mapping *mapping, json_object **root, pm_error *error) {
    *root = NULL;
    if (pm_sniff(mapping) != PM_CONTENT_JSON)
        return PM_FAIL_CONTENT(mapping, "a JSON object", error);
    size_t mark = mapping->size > 3 && memcmp(mapping->bytes, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    return pm_json_parse(mapping, (pm_bytes){mapping->bytes + mark, mapping->size - mark}, root,
                         error);
}

json_object *pm_json_member(json_object *object, const char *key, json_type type) {
    json_object *member;
    if (!json_object_object_get_ex(object, key, &member)) return NULL;
    return json_object_is_type(member, type) ? member : NULL;
}

bool pm_json_count(json_object *value, uint64_t *count) {
    bool is_double = json_object_is_type(value, json_type_double);
    if (!is_double && !json_object_is_type(value, json_type_int)) return false;
    double real = json_object_get_double(value);
    if (is_double && !(real >= 0 && real < 0x1p53 && real == (double)(int64_t)real)) return false;
    /* json-c clamps what is larger. */
    int64_t number = json_object_get_int64(value);
    *count = (uint64_t)number;
    return number >= 0 && number < INT64_MAX;
}
