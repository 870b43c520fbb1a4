/* An index only tells which files to read: converters often copy one whose tensor names are stale.
 */
#include "files/safetensors.h"

#include "files/json_text.h"
#include "files/paths.h"
#include "files/shown.h"
#include "files/sniff.h"

#include <stdlib.h>
#include <string.h>

static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static bool stays_in_folder(const char *name) {
    if (!*name || *name == '/') return false;
    for (const char *part = name; *part; part += strspn(part, "/")) {
        size_t length = strcspn(part, "/");
        if (length == 2 && strncmp(part, "..", 2) == 0) return false;
        part += length;
    }
    return true;
}

/* Fills `names` with the distinct file names, sorted. */
static pm_status list_shards(const pm_mapping *index, json_object *weight_map, const char **names,
                             size_t *count, pm_error *error) {
    size_t listed = 0;
    json_object_iter member;
    json_object_object_foreachC(weight_map, member) {
        bool is_text = json_object_is_type(member.val, json_type_string);
        names[listed] = is_text ? json_object_get_string(member.val) : "";
        if (!stays_in_folder(names[listed++]))
            return PM_FAIL(error, PM_ERROR_BAD_FILE,
                           "'%s' is damaged: it does not put '%s' in a file inside its own folder",
                           pm_show(index->path).text, pm_show(member.key).text);
    }
    qsort(names, listed, sizeof *names, compare_names);
    *count = 0;
    for (size_t i = 0; i < listed; i++)
        if (*count == 0 || strcmp(names[*count - 1], names[i]) != 0) names[(*count)++] = names[i];
    if (*count <= PM_MOST_SHARDS) return PM_OK;
    return PM_FAIL(error, PM_ERROR_BAD_FILE, "'%s' names %zu shards; the limit is %d",
                   pm_show(index->path).text, *count, PM_MOST_SHARDS);
}

static pm_status read_shards(pm_file *file, const char *index, const char *const *names,
                             size_t count, bool *stale, pm_error *error) {
    pm_path path;
    size_t present = 0;
    for (size_t i = 0; i < count; i++) {
        PM_TRY(pm_path_beside(index, names[i], &path, error));
        present += pm_path_exists(path.text);
    }
    if (stale && present == 0) {
        *stale = true;
        return PM_OK;
    }
    for (size_t i = 0; i < count; i++) {
        PM_TRY(pm_path_beside(index, names[i], &path, error));
        PM_TRY(pm_as_shard(pm_safetensors_add(file, path.text, error), i + 1, count, error));
    }
    return PM_OK;
}

static pm_status read_weight_map(pm_file *file, const pm_mapping *index, json_object *root,
                                 bool *stale, pm_error *error) {
    json_object *weight_map = pm_json_member(root, "weight_map", json_type_object);
    if (!weight_map) {
        if (strcmp(pm_path_name(index->path), "config.json") == 0)
            return PM_FAIL(error, PM_ERROR_BAD_FILE, "'%s' holds no tensors: name its folder",
                           pm_show(index->path).text);
        return PM_FAIL_CONTENT(index, "a model, nor an index with a weight_map", error);
    }
    size_t count = (size_t)json_object_object_length(weight_map);
    if (count == 0)
        return PM_FAIL(error, PM_ERROR_BAD_FILE, "'%s' has an empty weight_map",
                       pm_show(index->path).text);
    const char **names = calloc(count, sizeof *names);
    if (!names) return PM_FAIL_MEMORY(error);
    pm_status status = list_shards(index, weight_map, names, &count, error);
    if (status == PM_OK) status = read_shards(file, index->path, names, count, stale, error);
    free(names);
    return status;
}

pm_status pm_safetensors_read_index(pm_file *file, const pm_mapping *index, bool *stale,
                                    pm_error *error) {
    json_object *root;
    PM_TRY(pm_json_parse_file(index, &root, error));
    pm_status status = read_weight_map(file, index, root, stale, error);
    json_object_put(root);
    return status;
}
