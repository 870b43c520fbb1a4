/* Paths of a model's files. Links are never resolved wholesale: in a Hugging Face cache, each file
 * is a link to a blob, and only the links have the names that lead to their neighbours. */
#ifndef PM_FILES_PATHS_H
#define PM_FILES_PATHS_H

#include "packmul.h"

typedef struct pm_path {
    char text[4096];
} pm_path;

/* What follows the last slash. */
const char *pm_path_name(const char *path);
bool pm_has_suffix(const char *text, const char *suffix);
/* True also for a link that leads nowhere. */
bool pm_path_exists(const char *path);

pm_status pm_path_inside(const char *folder, const char *name, pm_path *path, pm_error *error);
pm_status pm_path_beside(const char *neighbour, const char *name, pm_path *path, pm_error *error);
/* Replaces a link by its target, one step. False if it is no link. */
bool pm_path_follow(pm_path *path);
/* Creates the folder and those above it. A failure shows when a file is opened in it. */
void pm_path_make_folders(pm_path folder);

/* A name such as "model-00002-of-00003.gguf". */
typedef struct pm_shard_name {
    unsigned number, count;
    size_t number_at; /* where in the path its five digits are */
} pm_shard_name;

bool pm_shard_name_parse(const char *path, pm_shard_name *name);
/* Changes `path`, which `name` was parsed from, to that of another shard. */
void pm_shard_renumber(pm_path *path, const pm_shard_name *name, unsigned number);
/* The numbers of the series' first and last shard. Some publishers count from 0, and then may or
 * may not reach the count in the name. It leaves `path` renumbered. */
void pm_shard_range(pm_path *path, const pm_shard_name *name, unsigned *first, unsigned *last);

#endif
