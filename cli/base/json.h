/* Writes one JSON object through json-c, always as valid UTF-8. Start it as {.stream = stdout}.
 * `key` is a literal, or NULL for the outermost object and inside arrays.
 *
 * json-c can only print a finished value. So that a long run shows its rows as they come, and keeps
 * them if it is killed, the outermost object and its arrays are printed one member at a time. */
#ifndef CLI_BASE_JSON_H
#define CLI_BASE_JSON_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

typedef struct json_writer {
    FILE *stream;
    unsigned streamed; /* brackets that are printed and not yet closed */
    bool after_value;
    size_t built; /* objects and arrays inside those that are not yet finished */
    struct {
        const char *key;
        struct json_object *value;
    } open[8];
} json_writer;

void json_begin_object(json_writer *json, const char *key);
void json_end_object(json_writer *json);
void json_begin_array(json_writer *json, const char *key);
void json_end_array(json_writer *json);

/* NULL becomes null, and each byte of invalid UTF-8 becomes U+FFFD. */
void json_put_text(json_writer *json, const char *key, const char *text);
void json_put_count(json_writer *json, const char *key, uint64_t count);
void json_put_counts(json_writer *json, const char *key, const uint64_t *counts, size_t length);
/* Infinities and NaN become null. */
void json_put_number(json_writer *json, const char *key, double number);
void json_put_bool(json_writer *json, const char *key, bool value);
void json_put_null(json_writer *json, const char *key);

#endif
