/* JSON from a model's files, read within limits. */
#ifndef PM_FILES_JSON_TEXT_H
#define PM_FILES_JSON_TEXT_H

#include "files/json.h"
#include "files/model.h"

/* docs/files.md states the limits. */
enum { PM_LARGEST_JSON = 100 * 1000 * 1000 };

/* `text` is an object, somewhere in `origin`. free(*root) releases all of it. */
pm_status pm_json_parse(const pm_mapping *origin, pm_bytes text, pm_json **root, pm_error *error);
/* The same for a whole file. */
pm_status pm_json_parse_file(const pm_mapping *mapping, pm_json **root, pm_error *error);

#endif
