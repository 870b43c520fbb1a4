/* A GGUF model of one file or of several, opened by any of them. */
#include "files/gguf.h"

#include "files/checkpoints.h"
#include "files/paths.h"
#include "files/shown.h"

#include <inttypes.h>
#include <stdio.h>

enum { MOST_LINKS = 40 };

/* Finds the name that leads to the other shards, which may be behind a link with a shorter name. */
static pm_status find_shard_name(const char *opened, const pm_gguf_header *header, pm_path *path,
                                 pm_shard_name *name, pm_error *error) {
    PM_TRY(pm_path_inside("", opened, path, error));
    for (int links = 0; links < MOST_LINKS; links++) {
        if (pm_shard_name_parse(path->text, name) && name->count == header->split_count &&
            name->number == header->split_number + 1)
            return PM_OK;
        if (!pm_path_follow(path)) break;
    }
    return PM_FAIL(error, PM_ERROR_BAD_FILE,
                   "'%s' is shard %" PRIu64 " of %" PRIu64 " of a split model; to find the others, "
                   "its name must end in -%05" PRIu64 "-of-%05" PRIu64 ".gguf",
                   pm_show(opened).text, header->split_number + 1, header->split_count,
                   header->split_number + 1, header->split_count);
}

static pm_status read_shard(pm_file *file, const char *path, const pm_gguf_header *expected,
                            pm_gguf_header *header, pm_error *error) {
    pm_mapping mapping;
    PM_TRY(pm_as_shard(pm_model_map(file, path, &mapping, error), expected->split_number + 1,
                       expected->split_count, error));
    PM_TRY(pm_gguf_read(file, &mapping, expected->alignment, header, error));
    if (header->split_number != expected->split_number ||
        header->split_count != expected->split_count)
        return PM_FAIL(error, PM_ERROR_BAD_FILE,
                       "'%s' should be shard %" PRIu64 " of %" PRIu64
                       ", but its header says %" PRIu64 " of %" PRIu64,
                       pm_show(path).text, expected->split_number + 1, expected->split_count,
                       header->split_number + 1, header->split_count ? header->split_count : 1);
    if (header->split_tensors && expected->split_tensors &&
        header->split_tensors != expected->split_tensors)
        return PM_FAIL(error, PM_ERROR_BAD_FILE,
                       "'%s' is a shard of another model: one of %" PRIu64 " tensors, not %" PRIu64,
                       pm_show(path).text, header->split_tensors, expected->split_tensors);
    return PM_OK;
}

static pm_status read_shards(pm_file *file, const char *opened, pm_gguf_header expected,
                             pm_error *error) {
    pm_path path;
    pm_shard_name name;
    PM_TRY(find_shard_name(opened, &expected, &path, &name, error));
    expected.alignment = 0;
    for (unsigned i = 0; i < name.count; i++) {
        pm_gguf_header header;
        pm_shard_renumber(&path, &name, i + 1);
        expected.split_number = i;
        PM_TRY(read_shard(file, path.text, &expected, &header, error));
        if (i == 0) expected.alignment = header.alignment;
    }
    if (expected.split_tensors && expected.split_tensors != file->tensor_count)
        return PM_FAIL(error, PM_ERROR_BAD_FILE,
                       "the shards of '%s' hold %zu tensors, but should hold %" PRIu64,
                       pm_show(opened).text, file->tensor_count, expected.split_tensors);
    snprintf(file->kind, sizeof file->kind, "GGUF version %" PRIu64 ", %u shards", expected.version,
             name.count);
    return PM_OK;
}

static pm_status read_model(pm_file *file, const pm_mapping *mapping, pm_error *error) {
    pm_gguf_header header;
    PM_TRY(pm_gguf_read(NULL, mapping, 0, &header, error));
    /* A merged model keeps the keys, with a count of 0. */
    if (header.split_count > 1) return read_shards(file, mapping->path, header, error);
    snprintf(file->kind, sizeof file->kind, "GGUF version %" PRIu64, header.version);
    return pm_gguf_read(file, mapping, 0, &header, error);
}

pm_status pm_gguf_open(pm_file *file, const pm_mapping *mapping, pm_error *error) {
    PM_TRY(read_model(file, mapping, error));
    PM_TRY(pm_model_index(file, error));
    PM_TRY(pm_checkpoint_combine_gguf(file, error));
    for (size_t i = 0; i < file->mapping_count; i++)
        PM_TRY(pm_gguf_check_metadata(file, &file->mappings[i], error));
    return pm_gguf_fold_scales(file, error);
}
