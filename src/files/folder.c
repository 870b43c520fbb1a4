#include "files/folder.h"

#include "files/safetensors.h"
#include "files/shown.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

static const char INDEX_SUFFIX[] = ".safetensors.index.json", SAFETENSORS_SUFFIX[] = ".safetensors";

typedef struct listing {
    const char *folder;
    struct dirent **entries; /* sorted */
    size_t count;
} listing;

/* This also passes over the "._model.safetensors" that macOS leaves on other file systems. */
static int is_visible(const struct dirent *entry) { return entry->d_name[0] != '.'; }

static int compare_entries(const struct dirent **a, const struct dirent **b) {
    return strcmp((*a)->d_name, (*b)->d_name);
}

static bool matches(const char *name, const char *prefix, const char *suffix) {
    return strncmp(name, prefix, strlen(prefix)) == 0 && pm_has_suffix(name, suffix);
}

static const char *first_match(const listing *list, const char *prefix, const char *suffix) {
    for (size_t i = 0; i < list->count; i++)
        if (matches(list->entries[i]->d_name, prefix, suffix)) return list->entries[i]->d_name;
    return NULL;
}

/* Whether `name` is a further shard of the model that `earlier` belongs to. */
static bool continues(const char *earlier, const char *name) {
    pm_shard_name shard;
    pm_path path;
    if (!earlier || !pm_shard_name_parse(name, &shard)) return false;
    pm_shard_name first;
    if (!pm_shard_name_parse(earlier, &first) || pm_path_inside("", name, &path, NULL) != PM_OK)
        return false;
    pm_shard_renumber(&path, &shard, first.number);
    return strcmp(path.text, earlier) == 0;
}

/* Adds a file or, if its name is a shard's, every shard that the name implies. */
static pm_status add_series(pm_file *file, const char *folder, const char *name, pm_error *error) {
    pm_path path;
    pm_shard_name shard;
    PM_TRY(pm_path_inside(folder, name, &path, error));
    if (!pm_shard_name_parse(path.text, &shard)) return pm_safetensors_add(file, path.text, error);
    unsigned first, last;
    pm_shard_range(&path, &shard, &first, &last);
    for (unsigned number = first; number <= last; number++) {
        pm_shard_renumber(&path, &shard, number);
        PM_TRY(pm_as_shard(pm_safetensors_add(file, path.text, error), number, shard.count, error));
    }
    return PM_OK;
}

static pm_status add_matching(pm_file *file, const listing *list, const char *prefix,
                              pm_error *error) {
    const char *previous = NULL;
    for (size_t i = 0; i < list->count; i++) {
        const char *name = list->entries[i]->d_name;
        if (!matches(name, prefix, SAFETENSORS_SUFFIX) || continues(previous, name)) continue;
        PM_TRY(add_series(file, list->folder, name, error));
        previous = name;
    }
    return PM_OK;
}

static pm_status add_indexed(pm_file *file, const char *folder, const char *name, bool *stale,
                             pm_error *error) {
    pm_path path;
    pm_mapping index;
    PM_TRY(pm_path_inside(folder, name, &path, error));
    PM_TRY(pm_mapping_open(path.text, &index, error));
    pm_status status = pm_safetensors_read_index(file, &index, stale, error);
    pm_mapping_close(&index);
    return status;
}

/* Sets *only to the one model with such a name, or to NULL if there is none. */
static pm_status find_only(const listing *list, const char *prefix, const char *suffix,
                           const char **only, pm_error *error) {
    *only = NULL;
    for (size_t i = 0; i < list->count; i++) {
        const char *name = list->entries[i]->d_name;
        /* A vision projector comes with a model, and is not what was meant. */
        if (!matches(name, prefix, suffix) || strstr(name, "mmproj") || continues(*only, name))
            continue;
        if (*only)
            return PM_FAIL(error, PM_ERROR_ARGUMENT,
                           "'%s' holds several models, such as '%s' and '%s': name one of them",
                           pm_show(list->folder).text, pm_show(*only).text, pm_show(name).text);
        *only = name;
    }
    return PM_OK;
}

static pm_status refuse_folder(const listing *list, pm_error *error) {
    const char *hint = "";
    if (first_match(list, "config", ".json")) hint = "; is the download incomplete?";
    if (first_match(list, "pytorch_model", ".bin"))
        hint = "; convert its PyTorch files to safetensors";
    if (first_match(list, "snapshots", "")) hint = "; name one of the folders in its 'snapshots'";
    return PM_FAIL(error, PM_ERROR_NOT_FOUND,
                   "the folder '%s' holds no .safetensors or .gguf model%s",
                   pm_show(list->folder).text, hint);
}

static pm_status read_listing(pm_file *file, const listing *list, pm_path *gguf, pm_error *error) {
    /* Adapters and consolidated copies lie beside a model under other names. */
    bool has_usual_name =
        first_match(list, "model", SAFETENSORS_SUFFIX) || first_match(list, "model", INDEX_SUFFIX);
    const char *prefix = has_usual_name ? "model" : "", *name;
    bool has_tensors = first_match(list, prefix, SAFETENSORS_SUFFIX) != NULL, stale = false;

    PM_TRY(find_only(list, prefix, INDEX_SUFFIX, &name, error));
    if (name) {
        /* Converters copy the original's index beside shards of their own. */
        PM_TRY(add_indexed(file, list->folder, name, has_tensors ? &stale : NULL, error));
        if (!stale) return PM_OK;
    }
    if (has_tensors) return add_matching(file, list, prefix, error);
    PM_TRY(find_only(list, "", ".gguf", &name, error));
    return name ? pm_path_inside(list->folder, name, gguf, error) : refuse_folder(list, error);
}

pm_status pm_folder_read(pm_file *file, const char *folder, pm_path *gguf, pm_error *error) {
    gguf->text[0] = '\0';
    listing list = {.folder = folder};
    int count = scandir(folder, &list.entries, is_visible, compare_entries);
    if (count < 0 && errno == ENOMEM) return PM_FAIL_MEMORY(error);
    if (count < 0) {
        const char *cause = strerror(errno);
        return PM_FAIL(error, PM_ERROR_IO, "cannot list '%s': %s", pm_show(folder).text, cause);
    }
    list.count = (size_t)count;
    pm_status status = read_listing(file, &list, gguf, error);
    for (size_t i = 0; i < list.count; i++) free(list.entries[i]);
    free(list.entries);
    return status;
}
