/* A reader of JSON. The library has its own since it must survive any failed allocation, which
 * json-c does not, and must take the NaN and Infinity that Python writes, which others do not. */
#ifndef PM_FILES_JSON_H
#define PM_FILES_JSON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum pm_json_type {
    PM_JSON_NULL,
    PM_JSON_COUNT, /* a whole number from 0 to 2^63 - 1, with no exponent */
    PM_JSON_STRING,
    PM_JSON_ARRAY,
    PM_JSON_OBJECT,
    PM_JSON_OTHER /* true, false or any other number */
} pm_json_type;

typedef struct pm_json {
    pm_json_type type;
    uint32_t length; /* of `items` */
    const char *key; /* of an object's member */
    union {
        uint64_t count;
        const char *string;
        const struct pm_json *items; /* an object's are sorted by key; of equal keys, the last */
    };
} pm_json;

typedef enum pm_json_result {
    PM_JSON_READ,
    PM_JSON_INVALID,
    PM_JSON_CUT_SHORT,
    PM_JSON_TOO_DEEP
} pm_json_result;

enum { PM_JSON_DEEPEST = 64 };

/* Reads one value into values[0], and allocates nothing. `values` has room for one more than the
 * text has commas and opening brackets, and `strings` for as many bytes as the text. White space or
 * zeros may follow the value. `*end` receives where reading stopped. */
pm_json_result pm_json_read(const unsigned char *text, size_t size, pm_json *values, size_t room,
                            char *strings, size_t *end);

/* NULL unless `object` is an object with such a member. */
const pm_json *pm_json_find(const pm_json *object, const char *key);
/* The same, for a member of that type. */
const pm_json *pm_json_member(const pm_json *object, const char *key, pm_json_type type);

#endif
