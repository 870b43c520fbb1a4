
#include "text.h"

#include <math.h>
#include <string.h>

size_t utf8_decode(const char *text, uint32_t *code) {
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    *code = bytes[0];
    if (bytes[0] < 0x80) return 1;
    if (bytes[0] < 0xc0 || bytes[0] > 0xf4) return 0;
    size_t length = 2 + (size_t)(bytes[0] >= 0xe0) + (size_t)(bytes[0] >= 0xf0);
    *code &= 0x7fu >> length;
    for (size_t at = 1; at < length; at++) {
        if ((bytes[at] & 0xc0) != 0x80) return 0;
        *code = *code << 6 | (bytes[at] & 0x3f);
    }
    bool surrogate = *code >= 0xd800 && *code <= 0xdfff;
    return *code < smallest[length] || *code > 0x10ffff || surrogate ? 0 : length;
}

bool is_hidden_character(uint32_t code) {
    return code < 0x20 || (code >= 0x7f && code <= 0x9f) || code == 0x61c ||
           (code >= 0x200b && code <= 0x200f) || (code >= 0x2028 && code <= 0x202e) ||
           (code >= 0x2066 && code <= 0x2069) || code == 0xfeff;
}

size_t print_escaped(FILE *stream, const char *text) {
    size_t printed = 0;
    while (*text) {
        uint32_t code;
        size_t length = utf8_decode(text, &code);
        if (length && !is_hidden_character(code)) {
            if (stream) fwrite(text, 1, length, stream);
            text += length;
            printed++;
        } else {
            if (stream) fprintf(stream, "\\x%02x", (unsigned char)*text);
            text++;
            printed += 4;
        }
    }
    return printed;
}

void print_padded(FILE *stream, const char *text, size_t width) {
    for (size_t at = print_escaped(stream, text); at < width; at++) fputc(' ', stream);
}

void append_item(char *list, size_t size, const char *separator, const char *item) {
    size_t used = strlen(list);
    snprintf(list + used, size - used, "%s%s", used ? separator : "", item);
}

short_text format_bytes(uint64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (uint64_t rest = bytes; rest >= 1024; rest /= 1024, unit++) value /= 1024;
    short_text result;
    snprintf(result.text, sizeof result.text, "%.*f %s", unit ? 2 : 0, value, units[unit]);
    return result;
}

enum { LONGEST_WORD = 32 };

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

/* Insertions, deletions, replacements and swaps of neighbours. */
static size_t edit_distance(const char *a, const char *b) {
    size_t rows = strnlen(a, LONGEST_WORD), columns = strnlen(b, LONGEST_WORD);
    size_t cost[LONGEST_WORD + 1][LONGEST_WORD + 1];
    for (size_t i = 0; i <= rows; i++) {
        for (size_t j = 0; j <= columns; j++) {
            size_t best = i + j;
            if (i && j) {
                best = smaller(cost[i - 1][j], cost[i][j - 1]) + 1;
                best = smaller(best, cost[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            }
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = smaller(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = best;
        }
    }
    return cost[rows][columns];
}

void suggestion_offer(suggestion *search, const char *known) {
    const char *typed = search->typed + strspn(search->typed, "-");
    const char *word = known + strspn(known, "-");
    size_t length = strlen(typed), distance = edit_distance(typed, word);
    if (length > 1 && distance > 1 && strncmp(typed, word, length) == 0) distance = 1;
    if (distance > (length + 1) / 3) return;
    if (search->nearest && distance >= search->distance) return;
    search->nearest = known;
    search->distance = distance;
}

void print_number(int width, double value) {
    if (isnan(value))
        printf(" %*s", width, "-");
    else if (value < 1)
        printf(" %*.*f", width, value < 0.01 ? 5 : 3, value);
    else
        printf(" %*.*f", width, value < 10 ? 2 : value < 1000 ? 1 : 0, value);
}

short_text format_interval(uint64_t first, uint64_t last) {
    short_text result;
    int length = snprintf(result.text, sizeof result.text, "%llu%s", (unsigned long long)first,
                          first == last ? "" : "..");
    if (first != last && last != UINT64_MAX)
        snprintf(result.text + length, sizeof result.text - (size_t)length, "%llu",
                 (unsigned long long)last);
    return result;
}
