/* safetensors files, and the index that lists a model's shards. */
#ifndef PM_FILES_SAFETENSORS_H
#define PM_FILES_SAFETENSORS_H

#include "files/model.h"

/* Adds the tensors of one file. Formats are dtypes in lower case. */
pm_status pm_safetensors_read(pm_file *file, const pm_mapping *mapping, pm_error *error);
/* Maps a file and does the same. */
pm_status pm_safetensors_add(pm_file *file, const char *path, pm_error *error);
/* Adds the tensors of a file that was asked for by itself. If it is one of a series of shards, the
 * others' tensors are added as `elsewhere`, since a layer may be cut in two. */
pm_status pm_safetensors_read_alone(pm_file *file, const pm_mapping *mapping, pm_error *error);

/* Writers' orders mean nothing, so this sorts by name, with layer 2 before layer 10. */
void pm_safetensors_sort(pm_file *file);

/* Adds the tensors of every shard that an index names. If none of them exists and `stale` is not
 * NULL, it sets that instead of failing. */
pm_status pm_safetensors_read_index(pm_file *file, const pm_mapping *index, bool *stale,
                                    pm_error *error);

#endif
