#include "files/suggest.h"

#include "core/numbers.h"
#include "files/paths.h"
#include "files/shown.h"

#include <stdio.h>

enum { SUGGESTIONS = 3, WORD_BITS = 64 };

/* The end of the typed name, as a bit for each place where a byte occurs. */
typedef struct pattern {
    uint64_t places[256];
    size_t length, skipped;
} pattern;

/* The edit distance, by Myers's bit-vector method: one step for each byte of `name`. */
static size_t distance_to(const pattern *typed, const char *name) {
    uint64_t rises = UINT64_MAX, falls = 0, last = (uint64_t)1 << (typed->length - 1);
    size_t distance = typed->length;
    for (name += strnlen(name, typed->skipped); *name; name++) {
        uint64_t matches = typed->places[(unsigned char)*name] | falls;
        uint64_t level = (((matches & rises) + rises) ^ rises) | matches;
        uint64_t up = falls | ~(level | rises), down = rises & level;
        distance = distance + ((up & last) != 0) - ((down & last) != 0);
        up = up << 1 | 1;
        falls = up & level;
        rises = down << 1 | ~(up | level);
    }
    return distance;
}

void pm_suggest_names(const pm_file *file, const char *typed, char *text, size_t size) {
    pattern tail = {.length = pm_min(strlen(typed), WORD_BITS)};
    tail.skipped = strlen(typed) - tail.length;
    for (size_t at = 0; at < tail.length; at++)
        tail.places[(unsigned char)typed[tail.skipped + at]] |= (uint64_t)1 << at;

    struct {
        const char *name;
        size_t distance;
    } best[SUGGESTIONS + 1] = {{0}};
    for (size_t i = 0; i < file->tensor_count; i++) {
        const char *name = file->tensors[i].name;
        /* A name without its ".weight", or with a "model." too many, is as close as can be. */
        bool overlaps = !tail.length || strstr(name, typed) || pm_has_suffix(typed, name);
        size_t distance = overlaps ? 0 : distance_to(&tail, name);
        size_t rank = SUGGESTIONS;
        for (; rank && (!best[rank - 1].name || best[rank - 1].distance > distance); rank--)
            best[rank] = best[rank - 1];
        best[rank].name = name;
        best[rank].distance = distance;
    }

    text[0] = '\0';
    for (size_t i = 0, used = 0; i < SUGGESTIONS && best[i].name && used < size; i++)
        used += (size_t)snprintf(text + used, size - used, "%s'%s'", i ? ", " : "",
                                 pm_show(best[i].name).text);
}
