/* Text for people: escaping, sizes and suggestions. */
#ifndef CLI_BASE_TEXT_H
#define CLI_BASE_TEXT_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

/* The length of the valid UTF-8 sequence at `text`, or 0 if there is none. */
size_t utf8_decode(const char *text, uint32_t *code);
/* Controls, and the characters that reorder or break a line without being seen. */
bool is_hidden_character(uint32_t code);

/* Prints hidden characters and invalid UTF-8 as \xNN. Returns the characters printed. With a NULL
 * stream it only counts them. */
size_t print_escaped(FILE *stream, const char *text);
/* The same, with spaces up to `width`. */
void print_padded(FILE *stream, const char *text, size_t width);

/* Appends an item to a list, after `separator` unless it is the first. What does not fit is cut. */
void append_item(char *list, size_t size, const char *separator, const char *item);

/* Returned by value, so that it can be an argument of printf: format_bytes(size).text. */
typedef struct short_text {
    char text[32];
} short_text;

/* "512 B", "1.50 MiB". */
short_text format_bytes(uint64_t bytes);
/* "8", "9..12", or "1025.." if `last` is UINT64_MAX. */
short_text format_interval(uint64_t first, uint64_t last);
/* On stdout, after a space, with at least three digits that count; "-" for NaN. */
void print_number(int width, double value);

/* Finds the known word that `typed` was probably meant to be. Start it as {.typed = word}. */
typedef struct suggestion {
    const char *typed;
    const char *nearest; /* NULL while none is near */
    size_t distance;
} suggestion;

void suggestion_offer(suggestion *search, const char *known);

#endif
