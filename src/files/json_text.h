/* JSON from a model's files, parsed by json-c within limits. */
#ifndef PM_FILES_JSON_TEXT_H
#define PM_FILES_JSON_TEXT_H

#include "files/model.h"

#include <json-c/json_object.h>
#include <json-c/linkhash.h>

/* docs/files.md states the limits. */
enum { PM_LARGEST_JSON = 100 * 1000 * 1000 };

/* `text` is an object, somewhere in `origin`. Release *root with json_object_put(). */
pm_status pm_json_parse(const pm_mapping *origin, pm_bytes text, json_object **root,
                        pm_error *error);
/* The same for a whole file. */
pm_status pm_json_parse_file(const pm_mapping *mapping, json_object **root, pm_error *error);

/* NULL unless `object` is an object, with such a member of that type. */
json_object *pm_json_member(json_object *object, const char *key, json_type type);
/* False unless `value` is a whole number from 0 to 2^63 - 2. */
bool pm_json_count(json_object *value, uint64_t *count);

#endif
