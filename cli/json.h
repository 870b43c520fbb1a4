/* Writes one indented JSON document, always valid UTF-8. Start it as {.stream = stdout}.
 * `key` is NULL for the outermost value and inside arrays. */
#ifndef CLI_JSON_H
#define CLI_JSON_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

typedef struct json_writer {
    FILE *stream;
    unsigned depth;
    bool after_value;
} json_writer;

void json_begin_object(json_writer *json, const char *key);
void json_end_object(json_writer *json);
void json_begin_array(json_writer *json, const char *key);
void json_end_array(json_writer *json);

/* NULL becomes null, and each byte of invalid UTF-8 becomes U+FFFD. */
void json_put_text(json_writer *json, const char *key, const char *text);
void json_put_count(json_writer *json, const char *key, uint64_t count);
/* An array on one line. */
void json_put_counts(json_writer *json, const char *key, const uint64_t *counts, size_t length);
/* Infinities and NaN become null. */
void json_put_number(json_writer *json, const char *key, double number);
void json_put_bool(json_writer *json, const char *key, bool value);
void json_put_null(json_writer *json, const char *key);

#endif
